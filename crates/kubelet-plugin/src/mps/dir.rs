//! One daemon's directory on the host.
//!
//! ```text
//! plan.json         what to run; without it the supervisor runs nothing
//! gpu-nodes.json    the device nodes of its GPUs
//! devices.json      the capability nodes of its MIG instance, if it has one
//! supervisor.sock
//! multi-user        there if root's daemon has been opened to all users
//! shared/           a tmpfs that holds all that clients can write: pipe/, log/ and shm/
//! ```
//!
//! Clean-up unmounts the tmpfs and never walks it, so nothing that a client left there matters.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use aliquot_api::Bytes;
use aliquot_gpu::{ContainerFiles, DeviceNode, FileMount, MpsPlan};
use aliquot_shim::{MPS_EXIT, MPS_LOG_DIR, MPS_PIPE_DIR};
use nix::sys::sysinfo::sysinfo;

use crate::error::{Error, already_gone};
use crate::system::files::write_json;
use crate::system::tmpfs;

/// Room for the daemon's own files, beside what its claims ask for.
const OVERHEAD: Bytes = Bytes::mib(16);

pub struct Devices {
    pub gpus: Vec<DeviceNode>,
    /// The device nodes that open a MIG instance.
    pub capabilities: Vec<DeviceNode>,
}

#[derive(Clone, Debug)]
pub struct DaemonDir(pub PathBuf);

impl DaemonDir {
    pub fn plan(&self) -> PathBuf {
        self.0.join("plan.json")
    }

    pub fn gpu_nodes(&self) -> PathBuf {
        self.0.join("gpu-nodes.json")
    }

    pub fn multi_user(&self) -> PathBuf {
        self.0.join("multi-user")
    }

    pub fn capability_nodes(&self) -> PathBuf {
        self.0.join("devices.json")
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("supervisor.sock")
    }

    pub fn pipe(&self) -> PathBuf {
        self.shared().join("pipe")
    }

    pub fn log(&self) -> PathBuf {
        self.shared().join("log")
    }

    /// Clients can call this socket, and cannot replace it, since they have the log read-only.
    pub fn exit_socket(&self) -> PathBuf {
        self.log().join(MPS_EXIT)
    }

    pub fn shm(&self) -> PathBuf {
        self.shared().join("shm")
    }

    fn shared(&self) -> PathBuf {
        self.0.join("shared")
    }

    /// Makes a container a client of this daemon, with the limits in `plan`. Unless `files` sizes its
    /// pod's own `/dev/shm`, it gets the daemon's.
    pub fn add_client(&self, plan: &MpsPlan, files: &mut ContainerFiles) {
        files.env.extend(plan.client_env(MPS_PIPE_DIR, MPS_LOG_DIR));
        let mounts = [
            (MPS_PIPE_DIR, self.pipe(), true),
            (MPS_LOG_DIR, self.log(), false),
        ];
        let shm = files.shm.is_none().then(|| ("/dev/shm", self.shm(), true));
        let mounts = mounts.into_iter().chain(shm);
        files
            .mounts
            .extend(mounts.map(|(path, host_path, writable)| FileMount {
                path: path.into(),
                host_path,
                writable,
            }));
    }

    /// Creates whatever is missing, and sizes the tmpfs. This blocks.
    pub fn create(&self, plan: &MpsPlan, devices: &Devices, shm_size: Bytes) -> Result<(), Error> {
        let create = || {
            fs::create_dir_all(self.shared())?;
            // The sockets are open to every user, so the parent directory keeps the host's users
            // out. The container runtime may have made both directories, with a mode of its own.
            fs::set_permissions(self.0.join(".."), Permissions::from_mode(0o700))?;
            fs::set_permissions(&self.0, Permissions::from_mode(0o755))?;
            tmpfs::ensure(&self.shared(), capped(shm_size)?)?;
            for (dir, mode) in [
                (self.pipe(), 0o755),
                (self.log(), 0o755),
                (self.shm(), 0o1777),
            ] {
                fs::create_dir_all(&dir)?;
                fs::set_permissions(dir, Permissions::from_mode(mode))?;
            }
            Ok(())
        };
        create().map_err(Error::io("set up", &self.0))?;
        write_json(&self.gpu_nodes(), &devices.gpus)?;
        if !devices.capabilities.is_empty() {
            write_json(&self.capability_nodes(), &devices.capabilities)?;
        }
        write_json(&self.plan(), plan)
    }

    /// This blocks.
    pub fn resize(&self, shm_size: Bytes) -> io::Result<()> {
        if tmpfs::is_mounted(&self.shared())? {
            tmpfs::ensure(&self.shared(), capped(shm_size)?)?;
        }
        Ok(())
    }

    /// This blocks.
    pub fn remove(&self) -> Result<(), Error> {
        tmpfs::remove(&self.shared())
            .and_then(|()| fs::remove_dir_all(&self.0).or_else(already_gone))
            .map_err(Error::io("remove", &self.0))
    }
}

/// Caps the tmpfs at half of the RAM, because files outlive their pod and so its memory limit.
fn capped(shm_size: Bytes) -> io::Result<Bytes> {
    Ok((shm_size + OVERHEAD).min(Bytes::floor(sysinfo()?.ram_total() / 2)))
}
