//! Where each of the driver's installers puts things.

use std::env::consts::ARCH;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Layout {
    /// The GPU Operator's driver container
    Operator,
    /// Google Kubernetes Engine's installer
    Gke,
    /// Debian's packages
    Debian,
    /// Ubuntu's packages, and NVIDIA's own installer there
    Ubuntu,
    /// The RPMs of Amazon Linux 2023 on EKS
    Eks,
    /// Azure Kubernetes Service's Ubuntu
    Aks,
    /// Talos 1.13
    Talos,
    /// Talos 1.12, which has NVML beside its glibc
    OlderTalos,
    Bottlerocket,
    /// Bottlerocket from before it used the usual directories
    OlderBottlerocket,
}

/// Directories below the root.
pub struct Places {
    pub libraries: String,
    pub nvml: String,
    /// For libraries whose SONAME has the driver's version.
    pub versioned: String,
    pub smi: &'static str,
    pub mps_control: &'static str,
    pub mps_server: &'static str,
    pub firmware: &'static str,
    /// What distributions call `/usr/share`.
    pub data: &'static str,
    pub vulkan: &'static str,
}

pub fn multiarch_dir() -> String {
    format!("usr/lib/{ARCH}-linux-gnu")
}

impl Layout {
    pub fn places(self) -> Places {
        match self {
            Self::Operator | Self::Ubuntu => Places::of(&multiarch_dir(), "usr/bin"),
            Self::Gke => Places {
                firmware: "firmware",
                vulkan: "vulkan",
                ..Places::of("lib64", "bin")
            },
            Self::Debian => Places {
                versioned: multiarch_dir(),
                smi: "usr/lib/nvidia/current",
                mps_server: "usr/sbin",
                firmware: "usr/lib/firmware",
                ..Places::of(&format!("{}/nvidia/current", multiarch_dir()), "usr/bin")
            },
            Self::Eks => Places::of("usr/lib64", "usr/bin"),
            Self::Aks => Places {
                vulkan: "etc/vulkan",
                ..Places::of("usr/bin/lib64", "usr/bin")
            },
            Self::Talos => Places {
                data: "usr/local/share",
                ..Places::of("usr/local/lib", "usr/local/bin")
            },
            Self::OlderTalos => Places {
                nvml: "usr/local/glibc/lib".into(),
                ..Self::Talos.places()
            },
            Self::Bottlerocket => Places::of("usr/lib", "usr/bin"),
            Self::OlderBottlerocket => {
                Places::of("usr/lib/nvidia/tesla", "usr/libexec/nvidia/tesla/bin")
            }
        }
    }
}

impl Places {
    fn of(libraries: &str, programs: &'static str) -> Self {
        Self {
            libraries: libraries.into(),
            nvml: libraries.into(),
            versioned: libraries.into(),
            smi: programs,
            mps_control: programs,
            mps_server: programs,
            firmware: "lib/firmware",
            data: "usr/share",
            vulkan: "usr/share/vulkan",
        }
    }
}
