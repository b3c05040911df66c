//! Messages to the MPS control daemon, and the limits that its servers and clients read.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};

use crate::{Channel, Device, MpsDefaults, access};

/// The first message on a connection to the daemon.
#[derive(Serialize, Deserialize)]
pub enum Role {
    /// Sends command lines, and gets the text of each reply.
    FrontEnd,
    /// Gets its settings, sends an [`Endpoint`], and runs until the connection closes.
    Server,
    /// Gets an `Option<Admission>`, and is a client until it closes the connection.
    Client,
}

/// How to use a running server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub pid: u32,
    /// UUIDs, in the order of the daemon's ordinals.
    pub gpus: Vec<String>,
    /// A file in the server's `/dev/shm`, which a client must be able to open. Driver 580 has none.
    pub shared_memory: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub server: Endpoint,
    pub limits: MpsDefaults,
}

pub fn pipe_directory() -> PathBuf {
    env::var_os("CUDA_MPS_PIPE_DIRECTORY").map_or("/tmp/nvidia-mps".into(), PathBuf::from)
}

pub fn packet_socket() -> io::Result<OwnedFd> {
    let (kind, flags) = (SockType::SeqPacket, SockFlag::SOCK_CLOEXEC);
    Ok(socket::socket(AddressFamily::Unix, kind, flags, None)?)
}

pub fn connect(pipe_directory: &Path, role: &Role) -> io::Result<Channel> {
    let socket = packet_socket()?;
    let address = UnixAddr::new(&pipe_directory.join("control"))?;
    socket::connect(socket.as_raw_fd(), &address)?;
    let mut channel = Channel::new(socket.into());
    channel.send(role)?;
    Ok(channel)
}

/// Parses a percentage in (0, 100]. Like `scanf`, it ignores whatever follows the number.
pub fn parse_percentage(text: &str) -> Option<f64> {
    let number = text
        .split(|c: char| !c.is_ascii_digit() && c != '.')
        .next()?;
    number.parse().ok().filter(|&n| n > 0.0 && n <= 100.0)
}

/// Parses a size as the real daemon does: an integer, in GiB if a `G` follows and otherwise in MiB,
/// so that `500K` is 500 MiB and `1.5G` is 1 MiB. Zero is no limit.
pub fn parse_mib(text: &str) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number: u64 = text.strip_suffix(unit)?.parse().ok()?;
    let scale = if unit.starts_with(['G', 'g']) {
        1024
    } else {
        1
    };
    number.checked_mul(scale).filter(|&mib| mib > 0)
}

pub fn percentage_from_environment() -> Option<f64> {
    parse_percentage(&env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok()?)
}

impl MpsDefaults {
    /// Applies the variables of a process that sees `gpus`. They can only lower a limit, except
    /// that naming a GPU the process cannot see cancels every memory limit, the server's included.
    pub fn lower_by_environment(&mut self, gpus: &[Device]) {
        if let Some(percentage) = percentage_from_environment() {
            self.active_thread_percentage = self.active_thread_percentage.min(percentage);
        }
        let limits = &mut self.pinned_memory_limits_mib;
        let list = env::var("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT").unwrap_or_default();
        for (device, size) in list.split(',').filter_map(|entry| entry.split_once('=')) {
            let Some(gpu) = access::find(gpus, device) else {
                return limits.clear();
            };
            if let Some(mib) = parse_mib(size) {
                let limit = limits.entry(gpu.uuid.clone()).or_insert(mib);
                *limit = mib.min(*limit);
            }
        }
    }
}
