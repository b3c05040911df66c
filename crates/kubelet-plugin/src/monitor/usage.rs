//! Divides what the driver says of each process among the claims.

use std::collections::BTreeMap;

use aliquot_api::{
    Booking, ClaimRef, ClaimUid, GpuUuid, GrantedRequest, NodeUsage, Percent, ShareUsage, Sharing,
    Use,
};
use aliquot_gpu::Activity;
use tokio::time::Instant;

use crate::checkpoint::Checkpoint;
use crate::pods::Pod;
use crate::process::Process;

pub struct Sample {
    pub activity: Activity,
    /// Those of its processes that are still there.
    pub processes: Vec<Process>,
}

/// When each request last ran a kernel on each of its GPUs, or was first seen.
#[derive(Default)]
pub struct Idleness(BTreeMap<(ClaimUid, String, GpuUuid), Instant>);

pub fn attribute(
    checkpoint: &Checkpoint,
    pods: &BTreeMap<String, Pod>,
    samples: &BTreeMap<GpuUuid, Sample>,
    idleness: &mut Idleness,
    now: Instant,
) -> NodeUsage {
    let last_busy = std::mem::take(&mut idleness.0);
    let mut shares = Vec::new();
    for grant in checkpoint.prepared().map(|claim| &claim.grant) {
        let mut pods: Vec<_> = pods.values().filter(|pod| pod.uses(&grant.claim)).collect();
        pods.sort_by_key(|pod| &pod.name);
        for request in grant.requests.iter().filter(|request| !request.admin) {
            let containers = containers(&pods, &grant.claim, request);
            for (gpu, booking) in &request.gpus {
                let neighbours = checkpoint
                    .requests()
                    .filter(|r| !r.admin && r.gpus.contains_key(gpu));
                let is_alone = neighbours.count() == 1;
                let used = samples
                    .get(gpu)
                    .map(|sample| used(sample, request, &containers, is_alone));
                let used = used.unwrap_or_default();

                let key = (grant.claim.uid.clone(), request.name.clone(), gpu.clone());
                let since = last_busy
                    .get(&key)
                    .copied()
                    .filter(|_| used.compute_percent == Some(0));
                let since = *idleness.0.entry(key).or_insert(since.unwrap_or(now));
                shares.push(ShareUsage {
                    claim: grant.claim.clone(),
                    request: request.request_name().into(),
                    pods: pods.iter().map(|pod| pod.name.clone()).collect(),
                    gpu: gpu.clone(),
                    granted: granted(booking),
                    used,
                    idle_seconds: used.compute_percent.map(|_| (now - since).as_secs()),
                });
            }
        }
    }
    let gpus = samples.iter().map(|(gpu, Sample { activity, .. })| {
        let used = Use {
            memory_bytes: activity.memory_bytes,
            compute_percent: activity.compute_percent,
        };
        (gpu.clone(), used)
    });
    NodeUsage {
        gpus: gpus.collect(),
        shares,
    }
}

fn granted(booking: &Booking) -> Use {
    Use {
        memory_bytes: booking.memory.as_mib() << 20,
        compute_percent: booking.compute.map(Percent::get),
    }
}

/// The IDs of the containers that name the request.
fn containers<'a>(pods: &[&'a Pod], claim: &ClaimRef, request: &GrantedRequest) -> Vec<&'a str> {
    let names_it = |(name, only): &(String, Option<String>)| {
        *name == claim.name
            && only
                .as_ref()
                .is_none_or(|only| only == request.request_name())
    };
    let all = pods.iter().flat_map(|pod| &pod.containers);
    all.filter(|container| container.claims.iter().any(names_it))
        .map(|container| container.id.as_str())
        .collect()
}

fn used(sample: &Sample, request: &GrantedRequest, containers: &[&str], is_alone: bool) -> Use {
    let own = (sample.processes.iter())
        .filter(|process| containers.iter().any(|id| process.is_in(id)))
        .filter_map(|process| sample.activity.processes.get(&process.pid));
    let of_gpu = sample.activity.compute_percent;
    let compute_percent = match request.sharing {
        _ if !sample.activity.lists_processes => None,
        _ if own.clone().next().is_none() => Some(0),
        // The driver counts all of an MPS server's work as the server's own.
        Sharing::Mps(_) => of_gpu.filter(|percent| is_alone || *percent == 0),
        Sharing::TimeSlicing { .. } => own.clone().map(|process| process.compute_percent).sum(),
    };
    Use {
        memory_bytes: own.map(|process| process.memory_bytes).sum(),
        compute_percent: compute_percent.map(|percent| percent.min(100)),
    }
}
