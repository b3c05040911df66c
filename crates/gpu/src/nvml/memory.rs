//! How much memory a GPU has, whether it is its own or the host's.

use aliquot_api::Bytes;
use nix::sys::sysinfo::sysinfo;
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

/// This is kept back on every GPU for an MPS server, which takes 74 MiB of an H100, and for what
/// the driver charges to no process. A share then has the same size under every strategy.
const MPS_SERVER_MEMORY: Bytes = Bytes::mib(128);

/// A GPU that uses the host's memory leaves one part in this many to the system and the pods' own
/// processes. That is 15 GiB of a GB10's 121.
const HOSTS_PART: u64 = 8;

/// All of the GPU's memory, and what claims may book of it.
pub(super) fn sizes(device: &Device<'_>) -> Result<(Bytes, Bytes), NvmlError> {
    let (total, kept) = match device.memory_info() {
        Ok(memory) => (memory.total, memory.reserved),
        Err(NvmlError::NotSupported) => {
            let total = sysinfo().or(Err(NvmlError::OperatingSystem))?.ram_total();
            (total, total / HOSTS_PART)
        }
        Err(error) => return Err(error),
    };
    let usable = Bytes::floor(total.saturating_sub(kept));
    Ok((
        Bytes::floor(total),
        usable.saturating_sub(MPS_SERVER_MEMORY),
    ))
}
