//! Pods bound per second, from the first pod's creation to the last one's binding.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::time::{Duration, Instant};

use aliquot_e2e::{DeviceClass, Namespace, block_on, client, create_all, until};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::api::{ListParams, PartialObjectMeta};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::controller::Launcher;
use crate::etcd;
use crate::usage::{CONTROLLER, Writes, cpu_millis};
use crate::workload::{Allocator, FINALIZER, GPUS, Share, pod, slice_class};

const QUARTER: Share = Share {
    gpus: 0..1,
    percent: 25,
};
const QUARTERS_PER_GPU: usize = 4;

/// In the order of the table's columns.
const PROCESSES: [&str; 5] = [
    "kube-apiserver",
    "etcd",
    "kube-scheduler",
    "kube-controller",
    CONTROLLER,
];

#[derive(clap::Args)]
pub struct Args {
    allocator: Allocator,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    #[arg(long, default_value_t = 2000)]
    pods: usize,
    /// Leave only a fifth more room than the pods need
    #[arg(long)]
    nearly_full: bool,
    /// Stop after this many seconds, and count the pods that are bound by then
    #[arg(long, default_value_t = 120)]
    limit: u64,
}

pub fn run(args: &Args, launcher: &Launcher) {
    let allocator = args.allocator;
    etcd::store((0..args.nodes).flat_map(|node| allocator.node(node, &args.held_on(node))));
    let _class = DeviceClass::from_manifest(slice_class());
    let _controller = (allocator == Allocator::Aliquot).then(|| launcher.start());
    // It goes with the control plane.
    let namespace = std::mem::ManuallyDrop::new(Namespace::on(&[]));
    let template = json!({"spec": allocator.claim_spec(&QUARTER)});
    namespace
        .create::<ResourceClaimTemplate>(json!({"metadata": {"name": "gpu"}, "spec": template}));
    wait_until_quiet();

    let claim =
        (allocator != Allocator::Nobody).then(|| json!({"resourceClaimTemplateName": "gpu"}));
    let pods = (0..args.pods).map(|n| pod(&format!("pod-{n}"), claim.clone()));
    let bound = Api::namespaced(client(), namespace.name());
    let (writes, cpu) = (Writes::so_far(), PROCESSES.map(cpu_millis));
    let (api, start) = (namespace.api::<Pod>(), Instant::now());
    let (_, bound) = block_on(futures::future::join(
        create_all(&api, pods),
        count_bound(bound, args),
    ));
    let (seconds, cpu_after) = (start.elapsed().as_secs_f64(), PROCESSES.map(cpu_millis));
    let writes = Writes::so_far().since(&writes);
    eprintln!("Writes: {:?}", writes.0);
    if allocator == Allocator::Aliquot {
        assert_eq!(bound, args.pods, "every pod is bound in time");
        check_allocations(&namespace);
    }

    let cluster = if args.nearly_full {
        "nearly full"
    } else {
        "empty"
    };
    let each = |total: f64| total / bound as f64;
    print!(
        "{allocator:?}\t{cluster}\t{bound}\t{:.1}",
        1.0 / each(seconds)
    );
    print!("\t{:.1}", each(writes.total()));
    for (before, after) in cpu.into_iter().zip(cpu_after) {
        print!("\t{:.1}", each(after - before));
    }
    println!();
}

impl Args {
    /// One resident holds all that is taken of a node. The idle GPUs are dealt out evenly.
    fn held_on(&self, node: usize) -> Vec<Share> {
        let idle_in_all = (self.pods + self.pods / 5).div_ceil(QUARTERS_PER_GPU);
        let idle_below = |node| node * idle_in_all / self.nodes;
        let gpus = idle_below(node + 1) - idle_below(node)..GPUS;
        let held = self.nearly_full && !gpus.is_empty();
        Vec::from_iter(held.then_some(Share { gpus, percent: 100 }))
    }
}

/// Waits for every component to have taken in the starting state.
fn wait_until_quiet() {
    until("the control plane to be quiet", || {
        let spent = || PROCESSES.map(cpu_millis).iter().sum::<f64>();
        let before = spent();
        std::thread::sleep(Duration::from_secs(1));
        spent() - before < 100.0
    });
}

async fn count_bound(pods: Api<PartialObjectMeta<Pod>>, args: &Args) -> usize {
    let config = watcher::Config::default().fields("spec.nodeName!=");
    let pods = watcher(pods, config).default_backoff().applied_objects();
    let mut pods = pin!(pods.take_until(tokio::time::sleep(Duration::from_secs(args.limit))));
    let mut bound = HashSet::new();
    while bound.len() < args.pods
        && let Some(pod) = pods.next().await
    {
        bound.extend(pod.map(|pod| pod.name_any()));
    }
    bound.len()
}

fn check_allocations(namespace: &Namespace<'_>) {
    let claims = block_on(
        namespace
            .api::<ResourceClaim>()
            .list(&ListParams::default()),
    );
    let mut shares = HashMap::<_, usize>::new();
    for claim in claims.expect("claims can be listed") {
        assert_eq!(claim.finalizers(), [FINALIZER]);
        let results = claim.status.and_then(|s| s.allocation?.devices?.results);
        for result in results.expect("each claim is allocated") {
            *shares.entry((result.pool, result.device)).or_default() += 1;
        }
    }
    let most = shares.values().max();
    assert!(most <= Some(&QUARTERS_PER_GPU), "a GPU is overbooked");
}
