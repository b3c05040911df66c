//! NVML: the GPUs, and their compute mode. Every call here and in the submodules blocks.
//!
//! A GPU is offered if NVML finds it and gives its UUID and its size. Any other query may fail, as
//! each does on some card or driver, and then only the feature that depends on it is lost.
#![expect(unsafe_code, reason = "nvml-wrapper lacks some of NVML's calls")]

mod activity;
mod health;
mod instances;
mod memory;
mod mig;
mod topology;
mod work;

use std::collections::BTreeMap;
use std::path::Path;

use aliquot_api::{Driver, Gpu, GpuUuid, Inventory, MigProfile, Version};
use nvml_wrapper::enum_wrappers::device::ComputeMode as RawMode;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, cuda_driver_version_major, cuda_driver_version_minor};
use serde::{Deserialize, Serialize};

pub use self::activity::{Activity, ProcessActivity};
pub use self::health::{GpuEvent, Listener};
pub(crate) use self::mig::InstanceIds;
pub use self::work::Work;
use crate::installation::NVML;
use crate::{Error, Installation};

/// Calls one of the C functions of the NVML that `device` belongs to.
macro_rules! call {
    ($device:expr, $name:ident($($argument:expr),*)) => {
        nvml_wrapper::error::nvml_sym($device.nvml().lib().$name.as_ref())
            .and_then(|function| nvml_wrapper::error::nvml_try(function($($argument),*)))
    };
}
use call;

/// Stands for a name that NVML does not give, or that is newer than the bindings.
const UNKNOWN: &str = "Unknown";

/// The container's own sysfs is enough, because it shows the host's PCI devices.
const SYSFS: &str = "/sys";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ComputeMode {
    Default,
    Prohibited,
    ExclusiveProcess,
}

/// An open NVML. While it is open the GPUs stay initialised, and so keep their settings.
#[derive(Debug)]
pub struct Nvml {
    library: nvml_wrapper::Nvml,
    instances: instances::Locks,
    counters: work::Counters,
}

impl Drop for Nvml {
    fn drop(&mut self) {
        self.counters.clear(&self.library);
    }
}

impl Nvml {
    pub fn open(driver: &Installation) -> Result<Self, Error> {
        let library = driver.library(NVML)?.local().as_os_str();
        let nvml = nvml_wrapper::Nvml::builder().lib_path(library).init();
        Ok(Self {
            library: nvml.map_err(cannot("start"))?,
            instances: instances::Locks::default(),
            counters: work::Counters::default(),
        })
    }

    /// The driver and its GPUs. A GPU that does not answer is left out, and named as the problem.
    /// Every MIG instance is listed, whoever made it.
    pub fn inventory(&self, driver: &Installation) -> Result<Inventory, Error> {
        let version = self
            .library
            .sys_driver_version()
            .map_err(cannot("read the driver's version"))?;
        let version = Version::new(version);
        if version != driver.version {
            return Err(Error::VersionMismatch {
                files: driver.version.clone(),
                loaded: version,
            });
        }
        let cuda = self.cuda_version().unwrap_or(0);
        let (major, minor) = (
            cuda_driver_version_major(cuda),
            cuda_driver_version_minor(cuda),
        );

        let mut inventory = Inventory {
            driver: Some(Driver {
                version,
                cuda_version: Version::new(format!("{major}.{minor}")),
                mps: driver.has_mps(),
            }),
            ..Inventory::default()
        };
        for index in 0..self
            .library
            .device_count()
            .map_err(cannot("count the GPUs"))?
        {
            match self.describe(index, &mut inventory.mig_profiles) {
                Ok(gpu) => inventory.gpus.push(gpu),
                Err(error) => inventory.problem = Some(format!("GPU {index}: {error}")),
            }
        }
        self.find_nvlink_peers(&mut inventory.gpus);
        Ok(inventory)
    }

    /// A GPU that cannot say is taken to be in the default mode.
    pub fn compute_mode(&self, gpu: &GpuUuid) -> Result<ComputeMode, Error> {
        Ok(compute_mode(&self.device(gpu)?).unwrap_or(ComputeMode::Default))
    }

    /// Does nothing if the GPU is in `mode` already.
    pub fn set_compute_mode(&self, gpu: &GpuUuid, mode: ComputeMode) -> Result<(), Error> {
        let mut device = self.device(gpu)?;
        let current = compute_mode(&device);
        if current == Some(mode) {
            return Ok(());
        }
        let raw = match mode {
            ComputeMode::Default => RawMode::Default,
            ComputeMode::Prohibited => RawMode::Prohibited,
            ComputeMode::ExclusiveProcess => RawMode::ExclusiveProcess,
        };
        let result = device.set_compute_mode(raw);
        // A GPU that has no compute modes runs as in the default one.
        let has_none = current.is_none() && matches!(result, Err(NvmlError::NotSupported));
        if has_none && mode == ComputeMode::Default {
            return Ok(());
        }
        result.map_err(cannot(format!("set the compute mode of {gpu} to {mode:?}")))
    }

    pub(crate) fn minor_number(&self, gpu: &GpuUuid) -> Result<u32, Error> {
        let minor = self.device(gpu)?.minor_number();
        minor.map_err(cannot(format!("read the minor number of {gpu}")))
    }

    /// This avoids the `_v2` call, which fails unless the loader finds `libcuda.so.1`.
    fn cuda_version(&self) -> Result<i32, NvmlError> {
        let function = nvml_sym(self.library.lib().nvmlSystemGetCudaDriverVersion.as_ref())?;
        let mut version = 0;
        // SAFETY: `version` outlives the call.
        nvml_try(unsafe { function(&mut version) })?;
        Ok(version)
    }

    fn device(&self, gpu: &GpuUuid) -> Result<Device<'_>, Error> {
        self.library
            .device_by_uuid(gpu.as_str())
            .map_err(cannot(format!("find {gpu}")))
    }

    /// Asks anew each time, because switches come up only once NVIDIA's fabric manager has started.
    fn find_nvlink_peers(&self, gpus: &mut [Gpu]) {
        let open = |gpu: &Gpu| self.library.device_by_index(gpu.index).ok();
        let devices: Vec<_> = gpus.iter().map(open).collect();
        for (a, b) in (0..gpus.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            if let (Some(first), Some(second)) = (&devices[a], &devices[b])
                && topology::joined_by_nvlink(first, second)
            {
                let indexes = (gpus[a].index, gpus[b].index);
                gpus[a].nvlink_peers.push(indexes.1);
                gpus[b].nvlink_peers.push(indexes.0);
            }
        }
    }

    fn describe(
        &self,
        index: u32,
        mig_profiles: &mut BTreeMap<String, Vec<MigProfile>>,
    ) -> Result<Gpu, NvmlError> {
        let device = self.library.device_by_index(index)?;
        let (memory, bookable_memory) = memory::sizes(&device)?;
        let capability = device.cuda_compute_capability();
        let (major, minor) = capability.map_or((0, 0), |known| (known.major, known.minor));
        let pci_bus_id = (device.pci_info())
            .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device))
            .unwrap_or_default();
        let name = |known: Result<String, NvmlError>| known.unwrap_or_else(|_| UNKNOWN.into());
        let product_name = name(device.name());
        let uuid = GpuUuid::new(device.uuid()?);
        let (mig, profiles) = self
            .instances
            .hold(&uuid, || mig::describe(&device))
            .unzip();
        if let Some(profiles) = profiles.filter(|profiles| !profiles.is_empty()) {
            mig_profiles.insert(product_name.clone(), profiles);
        }
        Ok(Gpu {
            uuid,
            index,
            product_name,
            brand: name(device.brand().map(|brand| format!("{brand:?}"))),
            architecture: name(device.architecture().map(|arch| arch.to_string())),
            cuda_compute_capability: Version::new(format!("{major}.{minor}")),
            pcie_root: topology::pcie_root(Path::new(SYSFS), &pci_bus_id),
            pci_bus_id,
            numa_node: topology::numa_node(&device),
            nvlink_peers: Vec::new(),
            memory,
            bookable_memory,
            reserved_memory: None,
            no_mps: (compute_mode(&device).is_none())
                .then(|| "it has no exclusive-process mode".into()),
            no_interval: None,
            mig,
            unhealthy: health::ailment(&device),
            used_from_outside: false,
            mps_failure: None,
        })
    }
}

fn compute_mode(device: &Device<'_>) -> Option<ComputeMode> {
    Some(match device.compute_mode().ok()? {
        RawMode::Default => ComputeMode::Default,
        RawMode::Prohibited => ComputeMode::Prohibited,
        RawMode::ExclusiveProcess | RawMode::ExclusiveThread => ComputeMode::ExclusiveProcess,
    })
}

/// The first word of a versioned struct.
fn struct_version<T>(number: u32) -> u32 {
    u32::try_from(size_of::<T>()).expect("NVML's structs are small") | number << 24
}

fn cannot(action: impl Into<String>) -> impl FnOnce(NvmlError) -> Error {
    move |source| Error::Nvml {
        action: action.into(),
        source,
    }
}
