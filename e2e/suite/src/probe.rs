//! What `cuda-probe` prints.

use nvidia_sim_protocol::Model;
use serde::Deserialize;

/// What the simulator charges for a context.
const CONTEXT_MIB: u64 = 256;

/// One GPU, as CUDA shows it to a process.
#[derive(Clone, Debug, Deserialize)]
pub struct CudaGpu {
    pub uuid: String,
    pub mps: bool,
    pub multiprocessors: u32,
    #[serde(rename = "allocatedMiB")]
    allocated_mib: Option<u64>,
}

impl CudaGpu {
    #[track_caller]
    pub(crate) fn parse(output: &str) -> Vec<Self> {
        #[derive(Deserialize)]
        struct Report {
            gpus: Vec<CudaGpu>,
        }
        match serde_json::from_str::<Report>(output) {
            Ok(report) => report.gpus,
            Err(_) => panic!("cuda-probe printed {output:?}"),
        }
    }

    /// All that the process held, its context included, when CUDA refused it more.
    pub fn limit_mib(&self) -> u64 {
        self.allocated_mib.expect("the probe ran with --fill") + CONTEXT_MIB
    }

    /// Whether it sees `percent` of a `model`'s multiprocessors, which come in pairs.
    pub fn has_percent_of(&self, model: Model, percent: u32) -> bool {
        self.multiprocessors == model.spec().multiprocessors * percent / 200 * 2
    }
}
