//! How GPUs are connected to the machine and to each other. It only guides placement, so what
//! cannot be read is left unknown.

use std::ffi::c_ulong;
use std::fs;
use std::path::Path;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};

/// `NVML_AFFINITY_SCOPE_NODE`.
const NUMA_SCOPE: u32 = 0;

/// Room for the 1,024 NUMA nodes that Linux allows.
const NUMA_WORDS: usize = 1024 / c_ulong::BITS as usize;

/// The root complex above a device, such as `pci0000:00`, as every DRA driver spells it.
pub(super) fn pcie_root(sysfs: &Path, pci_bus_id: &str) -> Option<String> {
    let device = fs::read_link(sysfs.join("bus/pci/devices").join(pci_bus_id)).ok()?;
    let mut parents = device.to_str()?.split('/');
    let root = parents.find(|name| name.starts_with("pci") && name.contains(':'))?;
    Some(root.into())
}

/// The NUMA node nearest the GPU, if one is. (`nvmlDeviceGetNumaNodeId` answers another question:
/// which node the GPU's own memory is, on machines where it is one.)
pub(super) fn numa_node(gpu: &Device) -> Option<u32> {
    only_bit(&gpu.memory_affinity(NUMA_WORDS, NUMA_SCOPE).ok()?)
}

/// This asks about the pair, which also covers switches. Following each link would end at a switch.
pub(super) fn joined_by_nvlink(gpu: &Device, other: &Device) -> bool {
    let status = gpu.p2p_status(other, P2pCapabilitiesIndex::NvLink);
    matches!(status, Ok(P2pStatus::Ok))
}

fn only_bit(words: &[c_ulong]) -> Option<u32> {
    let (position, word) = (0..).zip(words).find(|(_, word)| **word != 0)?;
    let set: u32 = words.iter().map(|word| word.count_ones()).sum();
    (set == 1).then(|| position * c_ulong::BITS + word.trailing_zeros())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_pcie_root_is_the_first_on_the_way_to_the_device() {
        for (parents, root) in [
            ("pci0000:16/0000:16:02.0/0000:17:00.0", Some("pci0000:16")),
            ("pci0000:00/0000:00:0e.0/pci10000:e0", Some("pci0000:00")),
            ("platform/pcie-controller/pci0009:00", Some("pci0009:00")),
            ("virtual", None),
        ] {
            let sysfs = tempfile::tempdir().unwrap();
            let devices = sysfs.path().join("bus/pci/devices");
            fs::create_dir_all(&devices).unwrap();
            let target = format!("../../../devices/{parents}/0000:18:00.0");
            symlink(target, devices.join("0000:18:00.0")).unwrap();

            assert_eq!(pcie_root(sysfs.path(), "0000:18:00.0").as_deref(), root);
            assert_eq!(pcie_root(sysfs.path(), "0000:1c:00.0"), None);
        }
    }

    #[test]
    fn a_gpu_has_a_numa_node_only_if_one_is_nearest() {
        assert_eq!(only_bit(&[0b100, 0]), Some(2));
        assert_eq!(only_bit(&[0, 0b10]), Some(c_ulong::BITS + 1));
        assert_eq!(only_bit(&[0b11, 0]), None);
        assert_eq!(only_bit(&[0, 0]), None);
    }
}
