//! A process on the node. The plugin and the supervisors share the node's PID namespace.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};

use nix::libc::{O_NONBLOCK, O_PATH};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{major, minor};
use nix::unistd::Pid;

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub cgroups: String,
}

impl Process {
    /// `None` if it has exited.
    pub fn find(pid: u32) -> Option<Self> {
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        Some(Self { pid, cgroups })
    }

    /// The processes that run in the pod with this UID. This blocks.
    pub fn all_in(pod: &str) -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?))
            .filter(|process| process.is_in(pod))
            .collect()
    }

    /// Whether it has not exited, and its PID has not gone to a process elsewhere.
    pub fn is_alive(&self) -> bool {
        Self::find(self.pid).is_some_and(|now| now.cgroups == self.cgroups)
    }

    /// Whether it runs in the pod with this UID, or the container with this ID. Every runtime and
    /// cgroup driver names cgroups after them, though systemd writes `_` for `-`.
    pub fn is_in(&self, id: &str) -> bool {
        !id.is_empty()
            && (self.cgroups.contains(id) || self.cgroups.contains(&id.replace('-', "_")))
    }

    /// Whether it dies when the process `pid` does, by being that one or by being in the container of
    /// which that is the first.
    pub fn dies_with(&self, pid: u32) -> bool {
        let is_first = |other: Self| {
            let pids = other.status(&["NSpid"]).concat();
            other.cgroups == self.cgroups && pids.ends_with("\t1")
        };
        self.pid == pid || Self::find(pid).is_some_and(is_first)
    }

    /// Whether it has chosen to outlive SIGTERM, to finish its work.
    pub fn handles_sigterm(&self) -> bool {
        // A program that waits for signals, rather than catches them, blocks them.
        (self.status(&["SigCgt", "SigIgn", "SigBlk"]).iter())
            .filter_map(|mask| u64::from_str_radix(mask, 16).ok())
            .any(|mask| mask >> (Signal::SIGTERM as i32 - 1) & 1 == 1)
    }

    /// Whether one of its open files holds the lock on that byte of a file. This blocks.
    pub fn has_lock(&self, device: u64, inode: u64, byte: usize) -> bool {
        let (major, minor) = (major(device), minor(device));
        let lock = format!(" WRITE -1 {major:02x}:{minor:02x}:{inode} {byte} {byte}\n");
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.pid));
        let mut files = files.into_iter().flatten().flatten();
        files.any(|file| fs::read_to_string(file.path()).is_ok_and(|it| it.contains(&lock)))
    }

    /// Writes to its standard error, if that is a pipe with room. Anything else could be a file that
    /// the process itself may not write.
    pub fn say(&self, line: &str) {
        let write = || -> io::Result<()> {
            let path = format!("/proc/{}/fd/2", self.pid);
            let found = File::options().read(true).custom_flags(O_PATH).open(path)?;
            if found.metadata()?.file_type().is_fifo() {
                let path = format!("/proc/self/fd/{}", found.as_raw_fd());
                let pipe = File::options()
                    .write(true)
                    .custom_flags(O_NONBLOCK)
                    .open(path);
                pipe?.write_all(line.as_bytes())?;
            }
            Ok(())
        };
        let _ = write();
    }

    pub fn kill(&self) {
        if self.is_alive() {
            // This fails only if it has exited since.
            let _ = kill(Pid::from_raw(self.pid.cast_signed()), Signal::SIGKILL);
        }
    }

    /// The values of these fields of its status. There are none once it has exited.
    fn status(&self, names: &[&str]) -> Vec<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let fields = status.lines().filter_map(|line| line.split_once(':'));
        fields
            .filter(|(name, _)| names.contains(name))
            .map(|(_, value)| value.trim().to_owned())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        for cgroups in [
            "0::/kubepods/besteffort/pod12-34/abcd",
            "0::/kubepods.slice/kubepods-pod12_34.slice/cri-containerd-abcd.scope",
        ] {
            let process = Process {
                pid: 1,
                cgroups: cgroups.into(),
            };
            assert!(process.is_in("12-34") && process.is_in("abcd"));
            assert!(!process.is_in("12-35") && !process.is_in(""));
        }
    }
}
