//! What runs on a GPU, and how much of it each process uses.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use aliquot_api::{GpuUuid, MigPlacement};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use super::work::{self, Work};
use super::{Nvml, cannot, instances};
use crate::Error;

/// How far back a process's compute is averaged. The driver gives each 200 ms to just one process.
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    pub memory_bytes: u64,
    /// `None` in MIG mode, where the driver does not measure it.
    pub compute_percent: Option<u32>,
    /// The processes by their PIDs in this process's PID namespace.
    pub processes: BTreeMap<u32, ProcessActivity>,
    /// False on a GPU that does not say what runs on it.
    pub lists_processes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessActivity {
    /// This leaves out the process's managed memory.
    pub memory_bytes: u64,
    /// The driver counts an MPS client's compute as its server's.
    pub compute_percent: Option<u32>,
    /// Whether the process has a graphics context, and none for CUDA.
    pub only_draws: bool,
}

impl Nvml {
    /// What has run on a GPU in the last `period`. This fails in MIG mode.
    pub fn work(&self, gpu: &GpuUuid, period: Duration) -> Result<Work, Error> {
        let work = work::of_gpu(&self.device(gpu)?, period);
        work.map_err(cannot(format!("read the utilisation of {gpu}")))
    }

    /// What has run on a MIG instance since the last such call. This fails on GPUs before Hopper.
    pub fn instance_work(&self, gpu: &GpuUuid, at: &MigPlacement) -> Result<Work, Error> {
        let device = self.device(gpu)?;
        let work = self.instances.hold(gpu, || {
            let instance = instances::find(&device, at)?.ok_or(NvmlError::NotFound)?;
            self.counters.of_instance(&device, (gpu, at), instance.id)
        });
        work.map_err(cannot(format!("read the counters of {at} on {gpu}")))
    }

    pub fn activity(&self, gpu: &GpuUuid) -> Result<Activity, Error> {
        let device = self.device(gpu)?;
        let computing = device.running_compute_processes();
        let lists_processes = computing.is_ok();
        // Some drivers list MPS clients only here.
        let clients = device.mps_running_compute_processes();
        let drawing = device.running_graphics_processes();
        // Each list has all of a process's memory, and a later entry replaces an earlier one.
        let lists = [(drawing, true), (computing, false), (clients, false)];
        let running = lists.into_iter().flat_map(|(list, only_draws)| {
            list.into_iter()
                .flatten()
                .map(move |process| (process, only_draws))
        });
        let running: Vec<_> = running.collect();

        let since = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .saturating_sub(WINDOW);
        let samples = match &running[..] {
            [] => None,
            _ => match device.process_utilization_stats(u64::try_from(since.as_micros()).ok()) {
                Err(NvmlError::NotFound) => Some(Vec::new()),
                other => other.ok(),
            },
        };
        let compute_of = |pid| {
            let own = samples.as_ref()?.iter().filter(|sample| sample.pid == pid);
            let (sum, count) = own.fold((0, 0), |(sum, count), s| (sum + s.sm_util, count + 1));
            Some(sum / u32::max(count, 1))
        };
        let processes = running.into_iter().map(|(process, only_draws)| {
            let memory_bytes = match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => bytes,
                UsedGpuMemory::Unavailable => 0,
            };
            let compute_percent = compute_of(process.pid);
            (
                process.pid,
                ProcessActivity {
                    memory_bytes,
                    compute_percent,
                    only_draws,
                },
            )
        });
        let processes: BTreeMap<_, _> = processes.collect();
        // A GPU that uses the host's memory reports no total, so its processes' figures are added up.
        let of_processes = |_| processes.values().map(|process| process.memory_bytes).sum();
        Ok(Activity {
            memory_bytes: device
                .memory_info()
                .map_or_else(of_processes, |memory| memory.used),
            compute_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            processes,
            lists_processes,
        })
    }
}
