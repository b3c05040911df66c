//! How long decisions take on 500 and 5,000 nodes of 8 GPUs: `cargo bench -p aliquot-allocator`.
//!
//! A timed decision includes learning the pod, and booking its GPUs and resources. The run fails
//! if a row that has a limit misses it.

#[expect(dead_code, reason = "the tests use more of the builders")]
#[path = "../tests/allocator/cluster.rs"]
mod cluster;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use aliquot_allocator::{Cluster, Node, NodeId, Placement, Pod, Relation, Resources};
use aliquot_api::{Attribute, Bytes, GpuUuid, GrantedRequest, Inventory, Measure, Policy};
use fastrand::Rng;
use serde_json::json;

use crate::cluster::{
    book, constraint, mig, n_gpus, named, one_gpu, pod, selecting, server, with_mig,
};

const NODES: [usize; 2] = [500, 5000];
/// The limit on the p99 of an ordinary decision.
const LIMIT: Duration = Duration::from_millis(1);
const SAMPLES: usize = 1500;
const SIZES: [u64; 4] = [80, 80, 40, 24];
const PROFILES: [&str; 4] = ["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"];
const TOTAL: Resources = Resources {
    cpu_millis: 128_000,
    memory_bytes: 1 << 40,
    pods: 110,
};

#[derive(Clone, Copy, Debug)]
enum Fill {
    Empty,
    /// Filled by the default policy.
    Packed90,
    /// Filled with small shares on random nodes, which leaves every GPU in a different state.
    Scattered90,
    /// Filled with MIG instances on random nodes, up to a third of the cluster's memory.
    Partitioned,
}

#[derive(Clone, Copy, Debug)]
enum Pods {
    Plain,
    Selectors,
    /// Only one node in a hundred passes the caller's filter.
    Picky,
    /// Each pod has sizes and a selector that have not been seen before.
    Unseen,
    /// Each pod has a selector of its own that compares UUIDs with a literal.
    UnseenUuid,
    ThreeRequests,
    /// One MIG instance. Half of the nodes could have them.
    Mig,
    /// Four instances of one GPU.
    FourMig,
    /// Plain pods, under a budget.
    Budgeted,
}

struct Bench {
    cluster: Cluster,
    ids: Vec<NodeId>,
    free: Vec<Resources>,
    booked: Bytes,
    rng: Rng,
}

fn main() -> ExitCode {
    println!(
        "nodes {:<12} {:<15} {:>7} {:>9} {:>9} {:>9} {:>9}",
        "cluster", "question", "placed", "p50", "p99", "max", "p99 limit"
    );
    let mut is_within = true;
    for nodes in NODES {
        for fill in [
            Fill::Empty,
            Fill::Packed90,
            Fill::Scattered90,
            Fill::Partitioned,
        ] {
            is_within &= measure(nodes, fill);
        }
    }
    if is_within {
        ExitCode::SUCCESS
    } else {
        eprintln!("A decision missed its limit.");
        ExitCode::FAILURE
    }
}

/// Prints the rows of one cluster, and says whether they are within their limits.
fn measure(nodes: usize, fill: Fill) -> bool {
    let mut bench = Bench::new(nodes, fill);
    let row = |question: &str| format!("{nodes:>5} {:<12} {question:<15}", format!("{fill:?}"));
    let mut is_within = true;
    for pods in [
        Pods::Plain,
        Pods::Selectors,
        Pods::Picky,
        Pods::Unseen,
        Pods::UnseenUuid,
        Pods::ThreeRequests,
        Pods::Mig,
        Pods::FourMig,
        Pods::Budgeted,
    ] {
        let samples = if matches!(pods, Pods::UnseenUuid) {
            SAMPLES / 10
        } else {
            SAMPLES
        };
        let has_limit = matches!(fill, Fill::Empty | Fill::Packed90)
            && matches!(pods, Pods::Plain | Pods::Selectors);
        is_within &= report(
            &row(&format!("{pods:?}")),
            has_limit.then_some(LIMIT),
            (0..samples).map(|_| bench.decide_and_undo(pods)),
        );
    }

    let hostile = hostile();
    let cluster = &mut bench.cluster;
    report(
        &row("hostile"),
        None,
        (0..20).map(|_| timed(|| cluster.place(&hostile, |_| true).is_some())),
    );
    let mut waiting = pod(&[n_gpus(
        8,
        json!({"memory": "90Gi", "sharing": {"strategy": "MPS"}}),
    )]);
    let among = bench
        .ids
        .chunks(1)
        .map(|node| timed(|| cluster.place_among(&waiting, node, |_| true).is_some()));
    report(&row("miss on 1 node"), None, among);
    let explained = (0..nodes).map(|replica| {
        waiting.claims[0].claim.name = format!("replica-{replica}");
        timed(|| cluster.explain(&waiting, |_| true).to_string().is_empty())
    });
    report(&row("explain"), None, explained);
    let large = pod(&[n_gpus(8, json!({}))]);
    report(
        &row("nearest"),
        None,
        (0..100).map(|_| timed(|| cluster.nearest(&large, |_| true).is_some())),
    );
    is_within
}

impl Bench {
    fn new(nodes: usize, fill: Fill) -> Self {
        let mut bench = Self {
            cluster: Cluster::default(),
            ids: Vec::new(),
            free: vec![TOTAL; nodes],
            booked: Bytes::ZERO,
            rng: Rng::with_seed(1),
        };
        for at in 0..nodes {
            let id = bench.cluster.add_node();
            bench.cluster.set_gpus(id, Node::new(&machine(at), []));
            bench.cluster.set_resources(id, TOTAL, TOTAL);
            bench.ids.push(id);
        }
        let capacity = Bytes::gib(SIZES.iter().cycle().take(nodes).sum::<u64>() * 8);
        let percent = match fill {
            Fill::Empty => 0,
            Fill::Partitioned => 33,
            Fill::Packed90 | Fill::Scattered90 => 90,
        };
        while bench.booked.as_mib() < capacity.as_mib() * percent / 100 {
            // Choosing among a few nodes at a time keeps the filling quick.
            let (pod, few) = match fill {
                Fill::Scattered90 => (bench.scattering_pod(), 1),
                Fill::Partitioned => (bench.pod(Pods::Mig), 1),
                _ => (bench.pod(Pods::Plain), 100),
            };
            let first = bench.rng.usize(..nodes / few) * few;
            bench.cluster.learn(&pod);
            if let Some(placement) =
                (bench.cluster).place_among(&pod, &bench.ids[first..][..few], |_| true)
            {
                bench.book(&pod, &placement);
                let bookings = placement.claims[0]
                    .iter()
                    .flat_map(|r: &GrantedRequest| r.gpus.values());
                bench.booked = bench.booked + bookings.map(|booking| booking.memory).sum();
            }
        }
        bench
    }

    fn decide_and_undo(&mut self, pods: Pods) -> (bool, Duration) {
        let pod = self.pod(pods);
        let mut before = None;
        let result = timed(|| {
            self.cluster.learn(&pod);
            let is_feasible = |id: NodeId| !matches!(pods, Pods::Picky) || id.index() % 101 == 100;
            let placement = self.cluster.place(&pod, is_feasible);
            placement.is_some_and(|placement| {
                let id = placement.node;
                before = Some((id, self.cluster.gpus(id).clone(), self.free[id.index()]));
                self.book(&pod, &placement);
                true
            })
        });
        if let Some((id, node, free)) = before {
            self.cluster.set_gpus(id, node);
            self.cluster.set_resources(id, TOTAL, free);
            self.free[id.index()] = free;
        }
        result
    }

    fn book(&mut self, pod: &Pod, placement: &Placement) {
        book(&mut self.cluster, placement);
        let free = &mut self.free[placement.node.index()];
        *free = free.saturating_sub(pod.resources);
        self.cluster.set_resources(placement.node, TOTAL, *free);
    }

    fn pod(&mut self, pods: Pods) -> Pod {
        let (rng, nodes) = (&mut self.rng, self.ids.len());
        let requests = match pods {
            Pods::ThreeRequests => 3,
            Pods::FourMig => 4,
            _ => 1,
        };
        let subrequests = (0..requests).map(|at| {
            let memory = match pods {
                Pods::Unseen => format!("{}Mi", rng.u32(1000..20_000)),
                _ => ["10%", "25%", "50%", "4Gi", "10Gi", "20Gi"][rng.usize(..6)].to_owned(),
            };
            let compute = [None, Some(10), Some(25)][rng.usize(..3)];
            let strategy = if rng.u8(..4) == 0 { "MPS" } else { "TimeSlicing" };
            let subrequest = match rng.u8(..20) {
                0 => n_gpus(1 << rng.u8(1..=3), json!({})),
                1..5 => one_gpu(json!({})),
                _ => one_gpu(json!({"memory": memory, "compute": compute, "sharing": {"strategy": strategy}})),
            };
            let size = SIZES[rng.usize(..SIZES.len())];
            match pods {
                Pods::Plain | Pods::Picky | Pods::ThreeRequests | Pods::Budgeted => subrequest,
                Pods::Mig => mig(PROFILES[rng.usize(..PROFILES.len())]),
                Pods::FourMig => mig(PROFILES[at]),
                Pods::Selectors => selecting(&format!("productName == 'Card {size}GB'"), subrequest),
                Pods::Unseen => selecting(&format!("productName in ['Card {size}GB', '{}']", rng.u64(..)), subrequest),
                Pods::UnseenUuid => selecting(&format!("uuid != 'GPU-{}-0'", rng.usize(..nodes)), subrequest),
            }
        });
        let mut pod = pod(&subrequests.collect::<Vec<_>>());
        match pods {
            Pods::FourMig => {
                pod.claims[0].constraints = vec![constraint(Relation::Match, Attribute::Uuid, &[])];
            }
            Pods::Budgeted => {
                let limits = [
                    (Measure::Memory, 200 << 10),
                    (Measure::Gpus, 8 * Measure::ONE_GPU),
                ];
                pod.allowance = limits.into_iter().collect();
            }
            _ => {}
        }
        pod.claims[0].claim.namespace = format!("team-{}", rng.u8(..20));
        pod.owner = Some(format!("owner-{}", rng.u8(..)));
        pod.resources.cpu_millis = rng.u64(500..6000);
        pod.resources.memory_bytes = rng.u64(1..32) << 30;
        pod
    }

    fn scattering_pod(&mut self) -> Pod {
        let mut subrequest =
            one_gpu(json!({"memory": format!("{}Mi", self.rng.u32(2000..12_000))}));
        subrequest.policy = Policy::Spread;
        Pod {
            owner: Some(format!("owner-{}", self.rng.u8(..))),
            ..pod(&[subrequest])
        }
    }
}

fn machine(at: usize) -> Inventory {
    let gib = SIZES[at % SIZES.len()];
    let mut inventory = server(8);
    for gpu in &mut inventory.gpus {
        gpu.uuid = GpuUuid::new(format!("GPU-{at}-{}", gpu.index));
        gpu.product_name = format!("Card {gib}GB");
        gpu.bookable_memory = Bytes::gib(gib);
        gpu.nvlink_peers = (0..8)
            .filter(|peer| gib == 80 && *peer != gpu.index)
            .collect();
    }
    if gib == 80 {
        with_mig(inventory)
    } else {
        inventory
    }
}

/// 32 small shares, of which the last five need five PCIe roots. Nodes have four.
fn hostile() -> Pod {
    let share = |at| {
        named(
            &format!("r{at}"),
            one_gpu(json!({"memory": format!("{}Mi", 100 + at)})),
        )
    };
    let mut pod = pod(&(0..32).map(share).collect::<Vec<_>>());
    let last = ["r27", "r28", "r29", "r30", "r31"];
    pod.claims[0].constraints = vec![constraint(Relation::Distinct, Attribute::PcieRoot, &last)];
    pod
}

fn timed(run: impl FnOnce() -> bool) -> (bool, Duration) {
    let start = Instant::now();
    (run(), start.elapsed())
}

/// Prints a row, and says whether its p99 is under `limit`.
fn report(
    row: &str,
    limit: Option<Duration>,
    samples: impl Iterator<Item = (bool, Duration)>,
) -> bool {
    let (placed, mut times): (Vec<_>, Vec<_>) = samples.unzip();
    times.sort();
    let placed = placed.iter().filter(|placed| **placed).count() * 100 / times.len();
    let [p50, p99, max] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    let is_within = limit.is_none_or(|limit| p99 < limit);
    let verdict = if is_within { "ok" } else { "MISSED" };
    let limit = limit.map_or_else(String::new, |limit| format!(" {limit:>9.1?} {verdict}"));
    println!("{row} {placed:>6}% {p50:>9.1?} {p99:>9.1?} {max:>9.1?}{limit}");
    is_within
}
