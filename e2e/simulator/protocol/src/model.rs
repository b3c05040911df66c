//! The cards that can be simulated.

use nix::sys::sysinfo::sysinfo;
use serde::{Deserialize, Serialize};

use crate::MIB;

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub enum Model {
    H100,
    #[serde(rename = "A100-40")]
    A100,
    T4,
    /// It has no memory of its own, and uses the machine's.
    GB10,
}

pub struct Spec {
    pub name: &'static str,
    pub total_mib: u64,
    /// The part of the total that the driver keeps for itself.
    pub reserved_mib: u64,
    pub multiprocessors: u32,
    pub compute_capability: (i32, i32),
    pub pci_device_id: u32,
}

impl Model {
    pub fn supports_mig(self) -> bool {
        self.profiles().next().is_some()
    }

    pub fn spec(self) -> Spec {
        match self {
            Self::H100 => Spec {
                name: "NVIDIA H100 80GB HBM3",
                total_mib: 81_559,
                reserved_mib: 480,
                multiprocessors: 132,
                compute_capability: (9, 0),
                pci_device_id: 0x2330_10de,
            },
            Self::A100 => Spec {
                name: "NVIDIA A100-SXM4-40GB",
                total_mib: 40_960,
                reserved_mib: 520,
                multiprocessors: 108,
                compute_capability: (8, 0),
                pci_device_id: 0x20b0_10de,
            },
            Self::T4 => Spec {
                name: "Tesla T4",
                total_mib: 15_360,
                reserved_mib: 448,
                multiprocessors: 40,
                compute_capability: (7, 5),
                pci_device_id: 0x1eb8_10de,
            },
            Self::GB10 => Spec {
                name: "NVIDIA GB10",
                total_mib: sysinfo().map_or(0, |machine| machine.ram_total() / MIB),
                reserved_mib: 0,
                multiprocessors: 48,
                compute_capability: (12, 1),
                pci_device_id: 0x2e12_10de,
            },
        }
    }
}

impl Spec {
    pub fn usable_mib(&self) -> u64 {
        self.total_mib - self.reserved_mib
    }
}
