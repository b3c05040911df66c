//! `nvidia-cuda-mps-server`: holds the daemon's GPUs on behalf of its clients. It runs as their
//! user, who must therefore be able to reach the pipe directory, the libraries and the device nodes.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::sync::mpsc;
use std::{process, thread};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use nix::unistd::getuid;
use nvidia_sim_protocol::mps::{self, Endpoint, Role};
use nvidia_sim_protocol::{Driver, Request, access};

use super::Settings;

pub fn run() -> Result<()> {
    // SAFETY: the simulated library runs no code when it is loaded.
    unsafe { Library::new("libcuda.so.1") }.context("loading libcuda.so.1")?;
    let mut daemon = mps::connect(&mps::pipe_directory(), &Role::Server)
        .context("connecting to the control daemon")?;
    let settings: Settings = daemon.receive()?;

    let mut driver = Driver::open().context("opening /dev/nvidiactl")?;
    ensure!(access::can_open_uvm(), "cannot open /dev/nvidia-uvm");
    let gpus = access::narrowed_by_environment(access::in_cuda_order(driver.visible_gpus()?));
    ensure!(!gpus.is_empty(), "no CUDA-capable device is detected");
    let uuids: Vec<_> = gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
    let pid = process::id();
    let start = Request::StartMpsServer {
        pid,
        daemon: parent_id(),
        devices: gpus.iter().map(|gpu| gpu.target).collect(),
        multi_user: settings.multi_user,
        defaults: settings.on(&uuids),
    };
    driver.call::<()>(&start).context("taking the GPUs")?;

    let shared_memory = (driver.state()?.driver_version.shares_shm_under_mps())
        .then(|| create_shared_memory(settings.multi_user))
        .transpose()?;
    daemon.send(&Endpoint {
        pid,
        gpus: uuids,
        shared_memory: shared_memory.clone(),
    })?;

    let (stop, stopped) = mpsc::channel();
    let stop_too = stop.clone();
    thread::spawn(move || {
        daemon.wait_until_closed();
        stop.send(())
    });
    thread::spawn(move || {
        driver.wait_until_unloaded();
        stop_too.send(())
    });
    stopped.recv()?;
    // Whoever mounted `/dev/shm` may have cleared it already.
    let _ = shared_memory.map(fs::remove_file);
    Ok(())
}

fn create_shared_memory(multi_user: bool) -> Result<PathBuf> {
    let (uid, pid) = (getuid().as_raw(), process::id());
    let path = PathBuf::from(format!("/dev/shm/cuda.shm.{uid:x}.{pid:x}.1"));
    let mode = if multi_user { 0o666 } else { 0o600 };
    File::create(&path)
        .and_then(|file| file.set_permissions(Permissions::from_mode(mode)))
        .with_context(|| format!("creating {}", path.display()))?;
    Ok(path)
}
