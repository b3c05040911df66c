//! The variables by which another system told applications of their share.
//!
//! Those that depend on the GPU come through the downward API, from annotations that the controller
//! writes just ahead of the allocation.

use std::collections::BTreeMap;

use aliquot_api::{Bytes, Gpu};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Dialect;

const INDEX: &str = "aliquot.dev/gpu-index";
const TOTAL_MIB: &str = "aliquot.dev/gpu-total-mib";
const TOTAL_GIB: &str = "aliquot.dev/gpu-total-gib";

/// Sizes are in the dialect's unit, rounded down.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) enum Variable {
    GpuIndex,
    GpuMemory,
    PodMemory,
    ContainerMemory,
}

/// Whether a `fieldRef` with this path reads one of the [`gpu_annotations`].
pub fn reads_gpu_annotation(field_path: &str) -> bool {
    [INDEX, TOTAL_MIB, TOTAL_GIB]
        .into_iter()
        .any(|annotation| field_path == path(annotation))
}

/// The annotations that describe a pod's GPU, for a pod whose variables read them.
pub fn gpu_annotations(gpu: &Gpu) -> BTreeMap<&'static str, String> {
    let mib = gpu.memory.as_mib();
    BTreeMap::from([
        (INDEX, gpu.index.to_string()),
        (TOTAL_MIB, mib.to_string()),
        (TOTAL_GIB, (mib / 1024).to_string()),
    ])
}

fn path(annotation: &str) -> String {
    format!("metadata.annotations['{annotation}']")
}

impl Dialect {
    /// A container's `env` entries, given its memory and its pod's.
    pub(crate) fn env(&self, container: Bytes, pod: Bytes) -> impl Iterator<Item = Value> {
        let unit = self.memory_unit.unwrap_or(Bytes::mib(1));
        self.variables.iter().map(move |(name, variable)| {
            let size = |size: Bytes| {
                let units = size.as_mib() / unit.as_mib();
                json!({"name": name, "value": units.to_string()})
            };
            let from = |annotation| {
                let field = json!({"apiVersion": "v1", "fieldPath": path(annotation)});
                json!({"name": name, "valueFrom": {"fieldRef": field}})
            };
            match variable {
                Variable::GpuIndex => from(INDEX),
                Variable::GpuMemory if unit == Bytes::gib(1) => from(TOTAL_GIB),
                Variable::GpuMemory => from(TOTAL_MIB),
                Variable::PodMemory => size(pod),
                Variable::ContainerMemory => size(container),
            }
        })
    }
}
