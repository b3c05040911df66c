//! The attributes by which selectors and constraints know a GPU.

use crate::{DRIVER, Driver, Gpu};

/// The domain of the attributes that Kubernetes defines for every driver.
const STANDARD: &str = "resource.kubernetes.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Attribute {
    Uuid,
    Index,
    ProductName,
    Brand,
    Architecture,
    CudaComputeCapability,
    DriverVersion,
    CudaDriverVersion,
    PciBusId,
    PcieRoot,
    NumaNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AttributeValue<'a> {
    String(&'a str),
    Int(i64),
    /// Major, minor and patch.
    Version([u64; 3]),
}

impl Attribute {
    pub const ALL: [Self; 11] = [
        Self::Uuid,
        Self::Index,
        Self::ProductName,
        Self::Brand,
        Self::Architecture,
        Self::CudaComputeCapability,
        Self::DriverVersion,
        Self::CudaDriverVersion,
        Self::PciBusId,
        Self::PcieRoot,
        Self::NumaNode,
    ];

    /// The attribute that is written `domain/name`, if GPUs have it.
    pub fn find(qualified: &str) -> Option<Self> {
        let name = qualified.split_once('/')?;
        Self::ALL
            .into_iter()
            .find(|attribute| attribute.name() == name)
    }

    /// Its domain, and its name there.
    pub fn name(self) -> (&'static str, &'static str) {
        match self {
            Self::Uuid => (DRIVER, "uuid"),
            Self::Index => (DRIVER, "index"),
            Self::ProductName => (DRIVER, "productName"),
            Self::Brand => (DRIVER, "brand"),
            Self::Architecture => (DRIVER, "architecture"),
            Self::CudaComputeCapability => (DRIVER, "cudaComputeCapability"),
            Self::DriverVersion => (DRIVER, "driverVersion"),
            Self::CudaDriverVersion => (DRIVER, "cudaDriverVersion"),
            Self::PciBusId => (STANDARD, "pciBusID"),
            Self::PcieRoot => (STANDARD, "pcieRoot"),
            Self::NumaNode => (STANDARD, "numaNode"),
        }
    }

    /// `None` where the node does not know its topology.
    pub fn of<'a>(self, driver: &'a Driver, gpu: &'a Gpu) -> Option<AttributeValue<'a>> {
        use AttributeValue::{Int, String, Version};
        Some(match self {
            Self::Uuid => String(gpu.uuid.as_str()),
            Self::Index => Int(gpu.index.into()),
            Self::ProductName => String(&gpu.product_name),
            Self::Brand => String(&gpu.brand),
            Self::Architecture => String(&gpu.architecture),
            Self::CudaComputeCapability => Version(gpu.cuda_compute_capability.parts()),
            Self::DriverVersion => Version(driver.version.parts()),
            Self::CudaDriverVersion => Version(driver.cuda_version.parts()),
            Self::PciBusId => String(&gpu.pci_bus_id),
            Self::PcieRoot => String(gpu.pcie_root.as_deref()?),
            Self::NumaNode => Int(gpu.numa_node?.into()),
        })
    }
}
