//! The controller in a large, full cluster: its memory, what pods that cannot fit cost it, and how
//! soon it [recovers](crate::recover) room or the lead.

use std::thread;
use std::time::{Duration, Instant};

use aliquot_e2e::within;
use clap::builder::RangedU64ValueParser;
use serde::{Deserialize, Serialize};

use crate::control_plane::{self, Controller, Job};
use crate::mix::Mix;
use crate::recover;
use crate::table::{Figure, Limit, growth};
use crate::times::PATIENCE;
use crate::usage::{CONTROLLER, Writes, cpu_millis, wait_until_quiet};

pub const MEMORY_MIB: Limit = Limit::Under(500.0);

const CLAIMS_ON_A_NODE: usize = 10;

/// A tenth of them must have GPUs for all the pods that preempt.
const FEWEST_NODES: u64 = 100;

#[derive(clap::Args, Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Args {
    /// The larger of the two clusters. For each node, ten pods run and one waits
    #[arg(long, default_value_t = 5000, value_parser = RangedU64ValueParser::<usize>::new().range(FEWEST_NODES..))]
    nodes: usize,
    /// For how many seconds to watch the idle controller
    #[arg(long, default_value_t = 10)]
    idle: u64,
}

pub fn run(args: &Args) -> bool {
    let sizes = [args.nodes.div_ceil(10), args.nodes].map(|nodes| {
        let figures = control_plane::run(&Job::Scale(Args { nodes, ..*args }));
        (format!("{nodes} nodes"), figures)
    });
    let title = "The controller, with ten running pods and one that cannot fit for each node";
    growth(title, sizes)
}

pub fn measure(args: &Args, plane: &control_plane::Args) -> Vec<Figure> {
    let mut mix = Mix::new(args.nodes);
    // What is stored together shares a revision, so a watch that resumes amid it skips the rest.
    // Kubernetes would then never free the claims of those pods, once they are preempted.
    plane.while_stopped(|| {
        mix.store_busy_nodes(CLAIMS_ON_A_NODE);
        mix.store_waiting_pods(args.nodes);
    });

    let (at_start, start) = (Writes::so_far(), Instant::now());
    let controller = Controller::lead(plane);
    let read = start.elapsed().as_secs_f64();
    wait_until_explained(&at_start, args.nodes);
    let explained = start.elapsed().as_secs_f64();
    wait_until_quiet();

    let (at_rest, cpu) = (Writes::so_far(), cpu_millis(CONTROLLER));
    thread::sleep(Duration::from_secs(args.idle));
    let idle_percent = (cpu_millis(CONTROLLER) - cpu) / 10.0 / args.idle as f64;
    let idle_writes = Writes::so_far().since(&at_rest).total();
    let writes = at_rest.since(&at_start).0;
    eprintln!("Writes: {writes:?}");
    // It would have released or restored any grant that it did not take for its own, and made one
    // for a pod that fits.
    assert!(!(writes.keys()).any(|what| what.contains("nodeallocationstates")));

    let mut figures = vec![
        Figure::new("Until it has read the cluster, s", read, None),
        Figure::new("Until each waiting pod is told why, s", explained, None),
        Figure::new("Idle: percent of a core", idle_percent, None),
        Figure::new(
            "Idle: writes, leases apart",
            idle_writes,
            Limit::AtMost(0.0),
        ),
        Figure::new("Peak memory, MiB", controller.peak_mib(), MEMORY_MIB),
    ];
    figures.extend(recover::by_preemption(&mut mix));
    figures.extend(recover::by_failover(&mix, plane, controller));
    figures
}

/// Waits for a condition and an event for each pod.
fn wait_until_explained(at_start: &Writes, pods: usize) {
    within(PATIENCE, || {
        thread::sleep(Duration::from_secs(1));
        let writes = Writes::so_far().since(at_start);
        let is_done = |what| writes.0.get(what) >= Some(&(pods as f64));
        let done = (is_done("PATCH pods/status") && is_done("POST events")).then_some(());
        done.ok_or_else(|| format!("the controller has made only {writes:?}"))
    });
}
