//! Divides what the driver says of each process among the claims.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{Booking, GpuUuid, GrantedRequest, NodeUsage, Percent, ShareUsage, Sharing, Use};
use aliquot_gpu::Activity;
use tokio::time::Instant;

use super::history::History;
use super::record::Sighting;
use super::share::{Share, ShareId};
use super::signals::Signals;
use crate::checkpoint::Checkpoint;
use crate::cluster::pods::{Pod, Role};
use crate::system::process::Process;

pub struct Sample {
    pub activity: Activity,
    /// The GPU's processes that have not exited since.
    pub processes: Vec<Process>,
}

/// An older measurement is not reported. One can get that old while the driver hangs.
const STALE_AFTER: Duration = Duration::from_secs(30);

/// One round of samples, divided among the claims. A GPU or share that it lacks has no known use.
#[derive(Default)]
pub struct Measurement {
    taken: Option<Instant>,
    gpus: BTreeMap<GpuUuid, Use>,
    /// Each share's use, and its PIDs.
    shares: BTreeMap<ShareId, (Use, Vec<u32>)>,
    signals: Signals,
}

impl Measurement {
    pub fn new(
        checkpoint: &Checkpoint,
        pods: &BTreeMap<String, Pod>,
        samples: &BTreeMap<GpuUuid, Sample>,
        signals: Signals,
        now: Instant,
    ) -> Self {
        let shares = Share::all(checkpoint).filter_map(|share| {
            let (sample, pods) = (samples.get(share.gpu)?, share.users(pods));
            if !sample.can_be_divided_among(&pods) {
                return None;
            }
            let neighbours = checkpoint
                .requests()
                .filter(|r| !r.admin && r.gpus.contains_key(share.gpu));
            let containers = pods.iter().flat_map(|pod| &pod.containers);
            let containers = containers.filter(|it| it.uses(share.claim, share.request));
            let own = (sample.processes.iter())
                .filter(|process| containers.clone().any(|it| process.is_in(&it.id)));
            let pids = Vec::from_iter(own.map(|process| process.pid));
            let used = used(sample, share.request, &pids, neighbours.count() == 1);
            Some((share.id(), (used, pids)))
        });
        let gpus = samples.iter().map(|(gpu, Sample { activity, .. })| {
            let used = Use {
                memory_bytes: activity.memory_bytes,
                compute_percent: activity.compute_percent,
            };
            (gpu.clone(), used)
        });
        Self {
            taken: Some(now),
            gpus: gpus.collect(),
            shares: shares.collect(),
            signals,
        }
    }

    pub fn sight(&self, share: &Share<'_>, pods: &BTreeMap<String, Pod>) -> Sighting {
        let (id, pods) = (share.id(), share.users(pods));
        let mut containers = pods.iter().flat_map(|pod| &pod.containers);
        let measured = self.shares.get(&id);
        Sighting {
            memory: measured.map(|(used, _)| used.memory_bytes),
            pids: measured.map(|(_, pids)| pids.clone()).unwrap_or_default(),
            is_starting: containers.any(|it| it.role == Role::Main && it.id.is_empty()),
            work: self.signals.work.get(&id).cloned(),
            shim: self.signals.shims.get(&id).copied(),
        }
    }

    /// Lists every share that is prepared now, whether or not it has been measured.
    pub fn report(
        &self,
        checkpoint: &Checkpoint,
        pods: &BTreeMap<String, Pod>,
        history: &History,
        now: Instant,
    ) -> NodeUsage {
        let taken = self.taken.filter(|taken| now < *taken + STALE_AFTER);
        let shares = Share::all(checkpoint).map(|share| {
            let (id, record) = (share.id(), history.get(&share));
            let shim = taken.and(self.signals.shims.get(&id));
            ShareUsage {
                claim: share.claim.clone(),
                request: share.request.request_name().into(),
                pods: Vec::from_iter(share.users(pods).iter().map(|pod| pod.name.clone())),
                gpu: share.gpu.clone(),
                granted: granted(share.booking),
                used: taken.and(self.shares.get(&id)).map(|(used, _)| *used),
                borrowed_memory_bytes: share.booking.max_memory.and(shim).map(|it| it.borrowed),
                peak_memory_bytes: record.and_then(|it| it.peak),
                idle_seconds: taken.and(record).and_then(|it| Some(it.idle()?.as_secs())),
                idle_timeout_seconds: share.request.idle_timeout_seconds,
            }
        });
        NodeUsage {
            gpus: taken.map(|_| self.gpus.clone()).unwrap_or_default(),
            shares: shares.collect(),
        }
    }
}

impl Sample {
    /// Whether it is known what each container of a claim's pods runs on the GPU. The kubelet
    /// reports a container's ID only some time after it has started.
    fn can_be_divided_among(&self, pods: &[&Pod]) -> bool {
        let has_unreported = |pod: &&Pod| {
            let mut own = self.processes.iter().filter(|it| it.is_in(&pod.uid));
            own.any(|process| !pod.containers.iter().any(|it| process.is_in(&it.id)))
        };
        self.activity.lists_processes && !pods.is_empty() && !pods.iter().any(has_unreported)
    }
}

fn granted(booking: &Booking) -> Use {
    Use {
        memory_bytes: booking.memory.as_mib() << 20,
        compute_percent: booking.compute.map(Percent::get),
    }
}

fn used(sample: &Sample, request: &GrantedRequest, pids: &[u32], is_alone: bool) -> Use {
    let own = pids
        .iter()
        .filter_map(|pid| sample.activity.processes.get(pid));
    let of_gpu = sample.activity.compute_percent;
    let compute_percent = match request.sharing {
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

#[cfg(test)]
mod tests {
    use aliquot_gpu::ProcessActivity;
    use serde_json::{from_value, json};

    use super::*;
    use crate::cluster::pods::Container;

    fn checkpoint() -> Checkpoint {
        let request = json!({"name": "gpu", "gpus": {"GPU-0": {"memory": "1Gi"}},
            "sharing": {"timeSlicing": {"interval": "Default"}}});
        let grant =
            json!({"claim": {"namespace": "a", "name": "c", "uid": "c"}, "requests": [request]});
        let claim = json!({"grantId": "g", "grant": grant, "phase": "Prepared"});
        from_value(json!({"claims": {"c": claim}, "setups": {}})).unwrap()
    }

    /// The claim's pod, with the ID that the kubelet has reported for its container.
    fn pods(id: &str) -> BTreeMap<String, Pod> {
        let container = Container {
            id: id.into(),
            claims: vec![("c".into(), None)],
            ..Container::default()
        };
        let pod = Pod {
            namespace: "a".into(),
            uid: "1234".into(),
            claims: vec!["c".into()],
            containers: vec![container],
            ..Pod::default()
        };
        BTreeMap::from([(pod.uid.clone(), pod)])
    }

    /// The container `abcd` holds 100 bytes.
    fn samples(lists_processes: bool) -> BTreeMap<GpuUuid, Sample> {
        let process = ProcessActivity {
            memory_bytes: 100,
            compute_percent: Some(0),
            only_draws: false,
        };
        let activity = Activity {
            memory_bytes: 100,
            compute_percent: Some(0),
            processes: BTreeMap::from([(7, process)]),
            lists_processes,
        };
        let cgroups = "0::/kubepods/pod1234/abcd".into();
        let processes = vec![Process { pid: 7, cgroups }];
        BTreeMap::from([(
            GpuUuid::new("GPU-0"),
            Sample {
                activity,
                processes,
            },
        )])
    }

    #[test]
    fn a_share_is_starting_until_its_pods_containers_have_ids() {
        let prepared = checkpoint();
        let share = Share::all(&prepared).next().unwrap();
        let is_starting = |id| Measurement::default().sight(&share, &pods(id)).is_starting;
        assert!(is_starting("") && !is_starting("abcd"));
    }

    #[test]
    fn a_share_is_listed_at_once_and_its_use_only_while_that_is_known() {
        let (prepared, now) = (checkpoint(), Instant::now());
        let measure = |checkpoint, pods, samples| {
            Measurement::new(checkpoint, &pods, &samples, Signals::default(), now)
        };
        let used = |measured: &Measurement, at| {
            let share = measured
                .report(&prepared, &pods("abcd"), &History::default(), at)
                .shares
                .remove(0);
            assert_eq!(share.granted.memory_bytes, 1 << 30);
            share.used.map(|used| used.memory_bytes)
        };
        let known = measure(&prepared, pods("abcd"), samples(true));
        assert_eq!(used(&known, now), Some(100));
        assert_eq!(used(&known, now + STALE_AFTER), None);
        let empty = Checkpoint::default();
        for (cause, unknown) in [
            ("no sample yet", Measurement::default()),
            (
                "prepared since",
                measure(&empty, pods("abcd"), samples(true)),
            ),
            (
                "no pods yet",
                measure(&prepared, BTreeMap::new(), samples(true)),
            ),
            (
                "no container ID yet",
                measure(&prepared, pods(""), samples(true)),
            ),
            (
                "a silent GPU",
                measure(&prepared, pods("abcd"), BTreeMap::new()),
            ),
            (
                "no list of processes",
                measure(&prepared, pods("abcd"), samples(false)),
            ),
        ] {
            assert_eq!(used(&unknown, now), None, "{cause}");
        }
    }
}
