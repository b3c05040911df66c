//! The SELinux labels that let containers use the plugin's files. Everything here blocks.

use std::fs;

/// Every container may read, write and run files with this label. It has no categories, so any
/// level fits.
const SHARED: &str = "system_u:object_r:container_file_t:s0";

/// On Bottlerocket, the runtime may start a container's process only from files with a few labels.
/// This is the only one that a pod may set, and other policies do not have it.
const BOTTLEROCKET_PROGRAM: &str = "system_u:object_r:data_t:s0";

/// The label for the files that this thread makes from now on. An empty line restores the default.
const NEW_FILES: &str = "/proc/thread-self/attr/fscreate";

fn is_enabled() -> bool {
    fs::read_to_string("/proc/filesystems").is_ok_and(|list| list.contains("selinuxfs"))
}

/// `None` on a host without SELinux.
pub fn shared_label() -> Option<&'static str> {
    is_enabled().then_some(SHARED)
}

/// Runs `make`, and labels the files that it creates so that the runtime may run them in a
/// container. This matters on a file system that could not be given the [`shared_label`].
pub fn making_programs<T>(make: impl FnOnce() -> T) -> T {
    let is_set = is_enabled() && fs::write(NEW_FILES, BOTTLEROCKET_PROGRAM).is_ok();
    let made = make();
    if is_set {
        fs::write(NEW_FILES, "\n").expect("a thread that set a label can clear it");
    }
    made
}
