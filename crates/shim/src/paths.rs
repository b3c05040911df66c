//! Where a container has the library. The plugin and the check both compile this file.
//!
//! A container that restarts after an upgrade has the new files at the paths that its claim was
//! prepared with, so these cannot change.

use core::ffi::CStr;

/// The library is in `/etc`, like the preload lists that name it. So if something is mounted over
/// `/run`, it still loads, finds no limits, and refuses.
pub const LIBRARY_PATH: &CStr = c"/etc/aliquot/libaliquot_shim.so";

/// Unlike `LD_PRELOAD`, these survive a cleared environment, and musl ignores them. Nix builds its
/// glibc to read the second.
pub const PRELOAD_PATHS: [&CStr; 2] = [c"/etc/ld.so.preload", c"/etc/ld-nix.so.preload"];
