//! Divides what the driver says of each process among the claims.

use std::collections::BTreeMap;
use std::time::Duration;

use aliquot_api::{
    Booking, ClaimRef, ClaimUid, GpuUuid, GrantedRequest, NodeUsage, Percent, ShareUsage, Sharing,
    Use,
};
use aliquot_gpu::Activity;
use tokio::time::Instant;

use crate::checkpoint::Checkpoint;
use crate::cluster::pods::Pod;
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
    /// Each share's use, and when it last ran a kernel or was first measured.
    shares: BTreeMap<ShareId, (Use, Instant)>,
}

type ShareId = (ClaimUid, String, GpuUuid);

/// One GPU of one prepared request.
struct Share<'a> {
    claim: &'a ClaimRef,
    request: &'a GrantedRequest,
    gpu: &'a GpuUuid,
}

impl<'a> Share<'a> {
    fn all(checkpoint: &'a Checkpoint) -> impl Iterator<Item = Self> {
        checkpoint.prepared().flat_map(|prepared| {
            let (claim, requests) = (&prepared.grant.claim, prepared.grant.requests.iter());
            let requests = requests.filter(|request| !request.admin);
            requests.flat_map(move |request| {
                (request.gpus.keys()).map(move |gpu| Self {
                    claim,
                    request,
                    gpu,
                })
            })
        })
    }

    fn id(&self) -> ShareId {
        (
            self.claim.uid.clone(),
            self.request.name.clone(),
            self.gpu.clone(),
        )
    }

    fn users<'p>(&self, pods: &'p BTreeMap<String, Pod>) -> Vec<&'p Pod> {
        let mut pods: Vec<_> = pods.values().filter(|pod| pod.uses(self.claim)).collect();
        pods.sort_by_key(|pod| &pod.name);
        pods
    }
}

impl Measurement {
    pub fn next(
        &self,
        checkpoint: &Checkpoint,
        pods: &BTreeMap<String, Pod>,
        samples: &BTreeMap<GpuUuid, Sample>,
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
            let containers = Vec::from_iter(containers.map(|it| it.id.as_str()));
            let used = used(sample, share.request, &containers, neighbours.count() == 1);
            let last = self.shares.get(&share.id());
            let last = last.filter(|_| used.compute_percent == Some(0));
            Some((share.id(), (used, last.map_or(now, |(_, busy)| *busy))))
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
        }
    }

    /// Lists every share that is prepared now, whether or not it has been measured.
    pub fn report(
        &self,
        checkpoint: &Checkpoint,
        pods: &BTreeMap<String, Pod>,
        now: Instant,
    ) -> NodeUsage {
        let taken = self.taken.filter(|taken| now < *taken + STALE_AFTER);
        let shares = Share::all(checkpoint).map(|share| {
            let measured = self.shares.get(&share.id()).zip(taken);
            ShareUsage {
                claim: share.claim.clone(),
                request: share.request.request_name().into(),
                pods: Vec::from_iter(share.users(pods).iter().map(|pod| pod.name.clone())),
                gpu: share.gpu.clone(),
                granted: granted(&share.request.gpus[share.gpu]),
                used: measured.map(|((used, _), _)| *used),
                idle_seconds: measured.and_then(|((used, busy), taken)| {
                    used.compute_percent.map(|_| (taken - *busy).as_secs())
                }),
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

fn used(sample: &Sample, request: &GrantedRequest, containers: &[&str], is_alone: bool) -> Use {
    let own = (sample.processes.iter())
        .filter(|process| containers.iter().any(|id| process.is_in(id)))
        .filter_map(|process| sample.activity.processes.get(&process.pid));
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
    fn a_share_is_listed_at_once_and_its_use_only_while_that_is_known() {
        let (prepared, now) = (checkpoint(), Instant::now());
        let measure = |checkpoint, pods, samples| {
            Measurement::default().next(checkpoint, &pods, &samples, now)
        };
        let used = |measured: &Measurement, at| {
            let share = measured
                .report(&prepared, &pods("abcd"), at)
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
