//! The two host volumes of a daemon's container, and the mounts that the supervisor makes in it.

use std::io;
use std::path::Path;

use k8s_openapi::api::core::v1::{HostPathVolumeSource, PodSpec, Volume, VolumeMount};
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::dir::DaemonDir;

pub const SUPERVISOR: &str = "aliquot-mps-supervisor";

const DAEMON_DIR: &str = "/mps";
const ABOVE_DRIVER_ROOT: &str = "/driver-root";

/// Gives the container that runs the supervisor its volumes and its arguments, in place of any that
/// it has. Returns `None` if the pod has no such container.
pub fn add_volumes(pod: &mut PodSpec, dir: &DaemonDir, driver_root: &Path) -> Option<()> {
    let (mut command, container) = pod.containers.iter_mut().find_map(|container| {
        let words = container.command.iter().chain(&container.args).flatten();
        let at = (words.clone()).position(|word| Path::new(word).ends_with(SUPERVISOR))?;
        Some((Vec::from_iter(words.take(at + 1).cloned()), container))
    })?;

    // The GPU Operator's driver root is a mount, which its pod replaces. A volume of the root
    // itself would keep the old mount, but a volume of the directory above follows the change.
    let above = driver_root.parent().unwrap_or(driver_root);
    let own_root = Path::new(ABOVE_DRIVER_ROOT).join(driver_root.file_name().unwrap_or_default());
    command.push(format!("--dir={DAEMON_DIR}"));
    command.push(format!("--driver-root={}", own_root.display()));
    (container.command, container.args) = (Some(command), None);

    for (name, host_path, path, read_only) in [
        ("aliquot-daemon", &*dir.0, DAEMON_DIR, false),
        ("aliquot-driver", above, ABOVE_DRIVER_ROOT, true),
    ] {
        let mounts = container.volume_mounts.get_or_insert_default();
        mounts.retain(|mount| Path::new(&mount.mount_path) != Path::new(path));
        mounts.push(VolumeMount {
            name: name.into(),
            mount_path: path.into(),
            read_only: Some(read_only),
            // After a reboot, the container starts before the daemon's tmpfs is back.
            mount_propagation: Some("HostToContainer".into()),
            ..VolumeMount::default()
        });
        pod.volumes.get_or_insert_default().push(Volume {
            name: name.into(),
            host_path: Some(HostPathVolumeSource {
                path: host_path.display().to_string(),
                type_: None,
            }),
            ..Volume::default()
        });
    }
    Some(())
}

/// Mounts what clients can write so that no link there is followed. The daemon and its control
/// program run as root, and a link could lead through `/proc` to the host's files, or to another
/// tenant's daemon. This blocks.
pub fn shared_with_clients(dir: &DaemonDir) -> io::Result<()> {
    use MountFlags as Flag;
    for (source, target) in [(dir.pipe(), dir.pipe()), (dir.shm(), "/dev/shm".into())] {
        mount_bind(source, &target)?;
        let flags = Flag::BIND | Flag::NOSYMFOLLOW | Flag::NOSUID | Flag::NODEV | Flag::NOEXEC;
        mount_remount(&target, flags, "")?;
    }
    Ok(())
}
