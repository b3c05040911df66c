//! Gives a pod's `/dev/shm` the size that its MPS requests ask for.
//!
//! A mount in the CDI spec would hide a volume there, and be the same for every pod of a shared claim.
//! So the tmpfs that the runtime has made for the pod is resized instead.

use std::collections::BTreeMap;
use std::path::Path;

use aliquot_api::Bytes;
use aliquot_gpu::ShmPart;
use anyhow::Result;
use rustix::fs::{CWD, XattrFlags, getxattr, setxattr};
use rustix::io::Errno;
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_string, fspick};
use rustix::system::sysinfo;

/// This attribute records the sizes that the pod's earlier containers added, by request. Only the
/// host's root can write it.
const PARTS: &str = "trusted.aliquot.shm-parts";

/// The most that Linux stores in an attribute.
const LONGEST_ATTRIBUTE: usize = 64 << 10;

/// `source` is what the container has at `/dev/shm`. A volume, or the host's own, is left alone.
pub fn resize(source: &Path, part: &ShmPart) -> Result<()> {
    if !is_the_runtimes(source) {
        return Ok(());
    }
    let mut stored = vec![0; LONGEST_ATTRIBUTE];
    let mut parts: BTreeMap<String, Bytes> = match getxattr(source, PARTS, &mut stored) {
        Ok(length) => serde_json::from_slice(&stored[..length])?,
        Err(Errno::NODATA | Errno::NOTSUP) => BTreeMap::new(),
        Err(error) => return Err(error.into()),
    };
    parts.insert(part.request.clone(), part.size);
    match setxattr(
        source,
        PARTS,
        &serde_json::to_vec(&parts)?,
        XattrFlags::empty(),
    ) {
        Ok(()) | Err(Errno::NOTSUP) => {}
        Err(error) => return Err(error.into()),
    }

    // The size is capped, so that a pod with no memory limit cannot exhaust the node's memory.
    let half_the_ram = Bytes::floor(sysinfo().totalram / 2);
    let size = parts.into_values().sum::<Bytes>().min(half_the_ram);
    let tmpfs = fspick(CWD, source, FsPickFlags::FSPICK_CLOEXEC)?;
    fsconfig_set_string(&tmpfs, "size", format!("{}m", size.as_mib()))?;
    match fsconfig_reconfigure(&tmpfs) {
        // `EINVAL` means that the tmpfs already holds more than the new size.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Whether the runtime made this directory. containerd's is `<sandbox ID>/shm`, and CRI-O's is
/// `<sandbox ID>/userdata/shm`. No name that a pod chooses is as long as an ID.
fn is_the_runtimes(source: &Path) -> bool {
    let is_id = |name: &str| name.len() == 64 && name.bytes().all(|b| b.is_ascii_hexdigit());
    let names = Vec::from_iter(
        source
            .iter()
            .rev()
            .map(|name| name.to_str().unwrap_or_default()),
    );
    matches!(names[..], ["shm", "userdata", id, ..] | ["shm", id, ..] if is_id(id))
}
