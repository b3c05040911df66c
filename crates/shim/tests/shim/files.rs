//! The files on the node.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use aliquot_shim::{Directories, Limits, Managed, Mps, Shim};
use tempfile::TempDir;

use crate::gpu::memory;

/// Mounts nothing.
#[derive(Debug)]
struct Plain;

impl Directories for Plain {
    fn bound(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self, dir: &Path) -> io::Result<()> {
        fs::remove_dir(dir)
    }
}

pub fn install(dir: impl AsRef<Path>) -> Shim {
    let dir = dir.as_ref();
    Shim::install(dir.join("shim"), dir.join("shares"), Box::new(Plain)).unwrap()
}

#[test]
fn this_releases_limits_can_always_be_read() {
    let text = "id=1\nmemory=2\ncompute=3\nmps=1\nmps-user=4\nmps-threads=5\n\
                mps-process-memory=6\nresident-memory=7\nquantum-ms=8\nversion=1\n";
    let limits = Limits {
        id: 1,
        memory: 2,
        max_memory: None,
        bookable: None,
        compute: Some(3),
        mps: Some(Mps {
            user: Some(4),
            threads: Some(5),
            process_memory: Some(6),
        }),
        managed: Some(Managed {
            resident_memory: 7,
            quantum_ms: 8,
        }),
        is_elastic: false,
    };
    assert_eq!(limits.to_string(), text);
    assert_eq!(Limits::parse(&format!("later=9\n{text}")), Some(limits));
}

#[test]
fn a_container_can_write_its_ledger_and_nothing_else() {
    let dir = TempDir::new().unwrap();
    let shim = install(&dir);
    let mut mounts = shim.add_share("a", 0, "GPU-0", memory(1)).unwrap();
    mounts.extend(shim.preload());
    mounts.retain(|mount| mount.writable);
    assert!(
        matches!(&mounts[..], [one] if one.path.ends_with("ledger") && one.host_path.is_file())
    );
}

#[test]
fn adding_a_share_again_keeps_its_ledger() {
    let dir = TempDir::new().unwrap();
    let add = || install(&dir).add_share("a", 0, "GPU-0", memory(1)).unwrap();
    let ledger = add().into_iter().find(|mount| mount.writable).unwrap();
    fs::write(&ledger.host_path, "in use").unwrap();
    add();
    assert_eq!(fs::read(&ledger.host_path).unwrap(), b"in use");
}

#[test]
fn resizing_a_share_that_a_reboot_has_cleared_does_nothing() {
    let dir = TempDir::new().unwrap();
    let shim = install(&dir);
    shim.resize_share("a", 0, "GPU-0", memory(2)).unwrap();
    assert_eq!(shim.share_use("a", 0, "GPU-0"), None);
}

#[test]
fn an_upgrade_leaves_the_library_of_running_containers_alone() {
    let dir = TempDir::new().unwrap();
    let path = install(&dir).preload().remove(0).host_path;
    fs::write(&path, "the last release").unwrap();
    let in_use = fs::File::open(&path).unwrap();
    install(&dir);
    assert_eq!(in_use.metadata().unwrap().size(), 16);
    assert!(fs::read(&path).unwrap().starts_with(b"\x7fELF"));
}

#[test]
fn removing_a_claim_takes_its_files_and_no_others() {
    let dir = TempDir::new().unwrap();
    let shim = install(&dir);
    shim.add_share("a", 0, "GPU-0", memory(1)).unwrap();
    shim.add_share("a", 1, "GPU-1", memory(1)).unwrap();
    let kept = shim.add_share("ab", 0, "GPU-0", memory(1)).unwrap();
    shim.remove_claim("a").unwrap();
    assert!(kept.iter().all(|mount| mount.host_path.exists()));
    for _ in 0..2 {
        shim.remove_claim("ab").unwrap();
        assert!(!dir.path().join("shares").exists());
    }
}
