//! The signs that another system hands out a node's NVIDIA GPUs.

use std::collections::BTreeMap;

use aliquot_api::{DRIVER, Quantity};
use k8s_openapi::api::core::v1::{PodSpec, PodStatus};
use k8s_openapi::api::resource::v1::{DeviceAllocationResult, ResourceSlice};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Written;
use kube::api::ObjectMeta;
use serde::Deserialize;

/// How device plugins' names for GPUs begin. `nvidia.com/` has network cards too.
const RESOURCES: [&str; 6] = [
    "nvidia.com/gpu",
    "nvidia.com/mig-",
    "volcano.sh/vgpu-",
    "volcano.sh/gpu-",
    "aliyun.com/gpu-",
    "nvshare.com/gpu",
];

/// The DRA drivers of NVIDIA and of HAMi. Both name a pool after its node.
const DRIVERS: [&str; 2] = ["gpu.nvidia.com", "hami-core-gpu.project-hami.io"];

/// The GPUs of one node that another system offers in a slice, or has given to a pod or a claim.
#[derive(Clone, Debug, PartialEq)]
pub struct OtherGpus {
    pub node: String,
    /// A pod's resource names, or else the DRA driver's.
    pub names: Box<[String]>,
}

/// A ResourceSlice without its devices, which can take a hundred kilobytes.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = ResourceSlice)]
pub struct Slice {
    metadata: ObjectMeta,
    spec: SliceSpec,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SliceSpec {
    driver: String,
    node_name: Option<String>,
}

impl Slice {
    pub fn is_ours(&self) -> bool {
        self.spec.driver == DRIVER
    }
}

/// The device plugins' GPUs in a resource list, and whether it has any of each.
pub fn device_plugin_gpus(
    list: Option<&BTreeMap<String, Written>>,
) -> impl Iterator<Item = (String, bool)> {
    let gpus = (list.into_iter().flatten())
        .filter(|(name, _)| RESOURCES.iter().any(|start| name.starts_with(start)));
    gpus.map(|(name, amount)| {
        let amount = amount.0.parse().ok().and_then(Quantity::units);
        (name.clone(), amount != Some(0))
    })
}

impl OtherGpus {
    /// A pod holds its devices from when its kubelet admits it.
    pub fn of_pod(spec: &PodSpec, status: &PodStatus) -> Option<Box<Self>> {
        status.start_time.as_ref()?;
        let limits = super::container::all_containers(spec).flat_map(|container| {
            device_plugin_gpus(container.resources.as_ref().and_then(|r| r.limits.as_ref()))
        });
        let names = limits.filter_map(|(name, has_any)| has_any.then_some(name));
        Self::new(spec.node_name.as_ref()?, names.collect())
    }

    pub fn of_claim(devices: &DeviceAllocationResult) -> Option<Box<Self>> {
        let results = devices.results.iter().flatten();
        let mut booked = results.filter(|result| result.admin_access != Some(true));
        booked.find_map(|result| Self::of_driver(&result.pool, &result.driver))
    }

    pub fn of_slice(Slice { spec, .. }: Slice) -> Option<Box<Self>> {
        Self::of_driver(&spec.node_name?, &spec.driver)
    }

    fn of_driver(node: &str, driver: &str) -> Option<Box<Self>> {
        let known = DRIVERS.into_iter().filter(|known| *known == driver);
        Self::new(node, known.map(String::from).collect())
    }

    fn new(node: &str, names: Box<[String]>) -> Option<Box<Self>> {
        let node = (!names.is_empty()).then(|| node.into())?;
        Some(Box::new(Self { node, names }))
    }
}
