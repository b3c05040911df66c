//! The mounts of a daemon's container, which its supervisor makes itself. Everything here blocks.
//!
//! The kubelet holds a pod that has any volume for 300 ms, and the daemon's first client would wait
//! that out on top of its own. So the pod has none.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;
use std::{io, iter, process, thread};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount_bind, mount_change,
    mount_remount, move_mount, open_tree,
};
use tracing::warn;

use super::dir::DaemonDir;
use crate::process::Process;

/// How often to look for a directory that a reboot has cleared.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// Mounts the daemon's directory, once it has its plan. The plugin writes that last, after the tmpfs.
pub fn daemon_dir(host: &DaemonDir, own: &DaemonDir) -> io::Result<()> {
    attach(&copy_from_host(&host.0, &host.plan())?, &own.0)
}

/// Mounts the driver's root read-only. What the host mounts there later shows too.
pub fn driver_root(host: &Path, own: &Path) -> io::Result<()> {
    attach(&copy_from_host(host, host)?, own)?;
    Ok(mount_remount(
        own,
        MountFlags::BIND | MountFlags::RDONLY,
        "",
    )?)
}

/// Mounts what clients can write so that no link there is followed. The daemon and its control
/// program run as root, and a link could lead through `/proc` to the host's files, or to another
/// tenant's daemon.
pub fn shared_with_clients(dir: &DaemonDir) -> io::Result<()> {
    use MountFlags as Flag;
    for (source, target) in [(dir.pipe(), dir.pipe()), (dir.shm(), "/dev/shm".into())] {
        mount_bind(source, &target)?;
        let flags = Flag::BIND | Flag::NOSYMFOLLOW | Flag::NOSUID | Flag::NODEV | Flag::NOEXEC;
        mount_remount(&target, flags, "")?;
    }
    Ok(())
}

/// A detached copy of the host's `dir` and of the mounts below it, made once `awaited` exists. It
/// follows the host's mounts, and passes none back.
fn copy_from_host(dir: &Path, awaited: &Path) -> io::Result<OwnedFd> {
    let host = runtimes_namespace()?;
    let copy = || -> io::Result<OwnedFd> {
        unshare(CloneFlags::CLONE_FS)?;
        setns(host, CloneFlags::CLONE_NEWNS)?;
        if !awaited.exists() {
            warn!(path = %awaited.display(), "waiting for the host to have it");
        }
        while !awaited.exists() {
            thread::sleep(LOOK_INTERVAL);
        }
        // A new namespace also leaves out the mounts that keep other namespaces alive, as snapd's
        // do. The kernel would refuse to attach a tree that has one.
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount_change(
            "/",
            MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
        )?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        Ok(open_tree(CWD, dir, flags)?)
    };
    // Only this thread leaves the container.
    thread::scope(|scope| scope.spawn(copy).join()).expect("copying does not panic")
}

fn attach(tree: &OwnedFd, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(move_mount(
        tree,
        "",
        CWD,
        target,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?)
}

/// The mount namespace in which the container runtime looks up `hostPath` volumes and CDI mounts.
/// It need not be PID 1's or the kubelet's, but it is that of the shim that waits for this container.
fn runtimes_namespace() -> io::Result<File> {
    let own = fs::read_link("/proc/self/ns/mnt")?;
    for ancestor in iter::successors(Process::find(process::id()), Process::parent) {
        let namespace = format!("/proc/{}/ns/mnt", ancestor.pid);
        if fs::read_link(&namespace)? != own {
            return File::open(namespace);
        }
    }
    Err(io::Error::other("the pod lacks hostPID"))
}
