//! Removes the directories of daemons that have gone.
//!
//! A container runtime makes the source of a `hostPath` volume if it is missing. So if a daemon is
//! stopped while its pod is still starting, its directory comes back.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::warn;

use super::dir::DaemonDir;
use crate::checkpoint::CheckpointStore;
use crate::error::chain;

/// This is short because a node must be clean within 30 s of its last claim's end.
const INTERVAL: Duration = Duration::from_secs(5);

/// Never returns. `dirs` is in memory, so looking at it does not block.
pub async fn sweep_strays(dirs: PathBuf, store: &CheckpointStore) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        sweep(&dirs, |id| store.read(|c| c.setups.contains_key(id)));
    }
}

/// A daemon is recorded before its directory is made, and one that may be running has a plan.
fn sweep(dirs: &Path, is_recorded: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(dirs).into_iter().flatten().flatten() {
        let dir = DaemonDir(entry.path());
        if !is_recorded(&entry.file_name().to_string_lossy())
            && !dir.plan().exists()
            && let Err(error) = dir.remove()
        {
            warn!(error = chain(&error), "cannot remove a stray directory");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directory_with_neither_a_record_nor_a_plan_is_removed() {
        let dirs = tempfile::tempdir().unwrap();
        let all = ["starting", "running", "stray"].map(|id| DaemonDir(dirs.path().join(id)));
        for dir in &all {
            fs::create_dir_all(dir.shm()).unwrap();
        }
        fs::write(all[1].plan(), "{}").unwrap();
        sweep(dirs.path(), |id| id == "starting");
        assert_eq!(all.map(|dir| dir.0.exists()), [true, true, false]);
    }
}
