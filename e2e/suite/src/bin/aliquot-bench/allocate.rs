//! Pods bound per second, from the first pod's creation to the last one's binding.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use aliquot_api::{Allocated, Bytes};
use aliquot_e2e::{DeviceClass, Namespace, SYSTEM_NAMESPACE, block_on, client};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::api::{ListParams, PartialObjectMeta};
use kube::{Api, ResourceExt};
use nvidia_sim_protocol::Model;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::control_plane::{self, Controller, Job};
use crate::etcd;
use crate::mix::{Mix, create_each};
use crate::share::{Share, Strategy};
use crate::table::{Limit, Table, number};
use crate::times::count_done;
use crate::usage::{PROCESSES, Writes, cpu_millis_of_each, wait_until_quiet};
use crate::workload::{self, Allocator, FINALIZER, GPUS, Resident, pod, slice_class};

const TIMES_THE_SCHEDULER: Limit = Limit::AtLeast(2.0);

const QUARTER: Share = Share::new(Strategy::TimeSliced, 25);
const QUARTERS_PER_GPU: usize = 4;

/// In the mixed case, there is a template for this many pods.
const REPLICAS: usize = 8;

#[derive(clap::Args, Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Args {
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    #[arg(long, default_value_t = 2000)]
    pods: usize,
    /// Stop a case once no pod has been bound for this many seconds, which then do not count
    #[arg(long, default_value_t = 20)]
    limit: u64,
    /// Run only the case of the line `ratio:`
    #[arg(long)]
    headline: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Case {
    allocator: Allocator,
    kind: Kind,
    size: Args,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    /// Quarters of an H100, in one namespace.
    Quarters,
    /// The same, with only a fifth more room than the pods need.
    NearlyFull,
    /// kube-scheduler gets the same percentages, models and namespaces, but knows no strategies.
    Mixed,
}

/// All but the first are for each pod that was bound.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    bound: usize,
    seconds: f64,
    writes: f64,
    cpu_millis: [f64; 5],
}

pub fn run(args: &Args) -> bool {
    let title = "Pods bound per second, and the API writes and milliseconds of CPU for each pod";
    let header = [
        "Pods",
        "Nodes",
        "Allocator",
        "Bound",
        "Pods/s",
        "Ratio",
        "Writes",
    ];
    let header = Vec::from_iter(header.into_iter().chain(PROCESSES.map(|(_, title)| title)));
    let mut table = Table::new(title, &header);
    let mut row = |allocator, kind, size: Args, baseline: Option<f64>| {
        let case = Case {
            allocator,
            kind,
            size,
        };
        let outcome: Outcome = control_plane::run(&Job::Allocate(case));
        // In a small cluster, a claim's writes outweigh the scheduler's search.
        let limit = (size.nodes == args.nodes).then_some(TIMES_THE_SCHEDULER);
        let ratio = baseline.map(|baseline| table.judge(baseline / outcome.seconds, limit));
        let cells = [
            format!("{kind:?}"),
            size.nodes.to_string(),
            format!("{allocator:?}"),
            outcome.bound.to_string(),
            number(1.0 / outcome.seconds),
            ratio.unwrap_or_default(),
            number(outcome.writes),
        ];
        table.row(cells.into_iter().chain(outcome.cpu_millis.map(number)));
        outcome.seconds
    };
    if !args.headline {
        row(Allocator::Nobody, Kind::Quarters, *args, None);
    }
    let mut compare = |kind, size| {
        let baseline = row(Allocator::Scheduler, kind, size, None);
        baseline / row(Allocator::Aliquot, kind, size, Some(baseline))
    };
    let ratio = compare(Kind::Quarters, *args);
    if !args.headline {
        let tenth = Args {
            nodes: args.nodes.div_ceil(10),
            pods: args.pods.div_ceil(10),
            ..*args
        };
        compare(Kind::NearlyFull, *args);
        compare(Kind::Mixed, tenth);
        compare(Kind::Mixed, *args);
    }
    let has_met_limits = table.print();
    println!("ratio: {ratio:.2}");
    has_met_limits
}

pub fn measure(case: &Case, plane: &control_plane::Args) -> Outcome {
    let (pods, watched) = match case.kind {
        Kind::Quarters | Kind::NearlyFull => quarters(case),
        Kind::Mixed => mixed(case),
    };
    let _class = DeviceClass::from_manifest(slice_class());
    let is_aliquot = case.allocator == Allocator::Aliquot;
    let _controller = is_aliquot.then(|| Controller::lead(plane));
    wait_until_quiet();

    let (wanted, limit) = (case.size.pods, Duration::from_secs(case.size.limit));
    // Each node's plugin has a pod too.
    let is_bound = format!("spec.nodeName!=,metadata.namespace!={SYSTEM_NAMESPACE}");
    let (writes, cpu, start) = (Writes::so_far(), cpu_millis_of_each(), Instant::now());
    let ((), (bound, last)) = block_on(futures::future::join(
        create_each::<Pod>(client(), pods),
        count_done(watched, &is_bound, |_| true, wanted, limit),
    ));
    let (seconds, cpu_after) = ((last - start).as_secs_f64(), cpu_millis_of_each());
    let writes = Writes::so_far().since(&writes);
    eprintln!("Writes: {:?}", writes.0);
    assert_ne!(bound, 0, "some pod is bound in time");
    if is_aliquot {
        assert_eq!(bound, wanted, "every pod is bound in time");
        check_allocations();
    }
    let each = |total: f64| total / bound as f64;
    Outcome {
        bound,
        seconds: each(seconds),
        writes: each(writes.total()),
        cpu_millis: std::array::from_fn(|at| each(cpu_after[at] - cpu[at])),
    }
}

/// The pods to create, and where to watch for them alone.
type Workload = (Vec<Value>, Api<PartialObjectMeta<Pod>>);

fn quarters(case: &Case) -> Workload {
    let Case {
        allocator, size, ..
    } = case;
    etcd::store((0..size.nodes).flat_map(|number| {
        let node = workload::node(number, Model::H100);
        allocator.objects(&node, case.resident_of(number).as_slice(), false)
    }));
    // It goes with the control plane.
    let namespace = ManuallyDrop::new(Namespace::on(&[]));
    let template = json!({"spec": allocator.claim_spec(1, &QUARTER)});
    namespace
        .create::<ResourceClaimTemplate>(json!({"metadata": {"name": "gpu"}, "spec": template}));
    let claim =
        (*allocator != Allocator::Nobody).then(|| json!({"resourceClaimTemplateName": "gpu"}));
    let pods = (0..size.pods).map(|n| pod(namespace.name(), &format!("pod-{n}"), claim.clone()));
    (pods.collect(), namespace.api())
}

fn mixed(
    Case {
        allocator, size, ..
    }: &Case,
) -> Workload {
    let mut mix = Mix::new(size.nodes);
    mix.store_empty_nodes(*allocator);
    let (mut templates, mut names) = (Vec::new(), Vec::new());
    for number in 0..size.pods.div_ceil(REPLICAS) {
        let (team, name, (count, share)) = (mix.any_team(), format!("gpu-{number}"), mix.request());
        templates.push(json!({"metadata": {"namespace": team, "name": name},
            "spec": {"spec": allocator.claim_spec(count, &share)}}));
        names.push((team, name));
    }
    block_on(create_each::<ResourceClaimTemplate>(client(), templates));
    let names = Vec::from_iter(&names);
    let pods = (0..size.pods).map(|n| {
        let (team, template) = mix.pick(&names);
        let claim = json!({"resourceClaimTemplateName": template});
        pod(team, &format!("pod-{n}"), Some(claim))
    });
    (pods.collect(), Api::all(client()))
}

impl Case {
    /// One resident holds all that is taken of a node. The idle GPUs are dealt out evenly.
    fn resident_of(&self, node: usize) -> Option<Resident> {
        let Args { nodes, pods, .. } = self.size;
        let idle_in_all = (pods + pods / 5).div_ceil(QUARTERS_PER_GPU);
        let idle_below = |node| node * idle_in_all / nodes;
        let gpus = idle_below(node + 1) - idle_below(node)..GPUS;
        (self.kind == Kind::NearlyFull && !gpus.is_empty()).then(|| Resident {
            namespace: "default".into(),
            gpus,
            share: Share::new(Strategy::TimeSliced, 100),
        })
    }
}

fn check_allocations() {
    let claims = Api::<ResourceClaim>::all(client());
    let claims = block_on(claims.list(&ListParams::default()));
    let mut booked = HashMap::new();
    for claim in claims.expect("claims can be listed") {
        assert_eq!(claim.finalizers(), [FINALIZER]);
        let held = (claim.status).and_then(|status| Allocated::read(status.allocation?.devices?));
        let requests = held.expect("each claim is allocated").grant.requests;
        for (gpu, booking) in requests.into_iter().flat_map(|request| request.gpus) {
            let sum = booked.entry(gpu).or_insert(Bytes::ZERO);
            *sum = *sum + booking.memory;
            assert!(Some(*sum) <= booking.bookable, "a GPU is overbooked");
        }
    }
}
