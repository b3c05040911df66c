//! Compares the [lives](crate::life) of pods with and without a claim, on one node.

use std::num::NonZeroUsize;
use std::time::Instant;

use aliquot_e2e::{Namespace, Node, gpu};
use fastrand::Rng;

use crate::life::{Ask, Lives};
use crate::mix::SEED;
use crate::table::{Limit, Table, number};
use crate::times::{PATIENCE, Times};

/// Times a plain pod's start.
const WITH_NO_DAEMON_TO_START: Limit = Limit::AtMost(1.2);
const WITH_A_DAEMON_TO_START: Limit = Limit::AtMost(1.6);
const WITH_AN_INSTANCE_AND_A_DAEMON: Limit = Limit::AtMost(2.5);
const EIGHT_DAEMONS_AT_ONCE: Limit = Limit::AtMost(3.0);

const AS_FOUND_SECONDS: Limit = Limit::Under(30.0);
const REFUSED_SECONDS: Limit = Limit::Under(1.0);
const PLUGIN_MIB: Limit = Limit::Under(20.0);

const GPUS: usize = 8;

type Case = (&'static str, Ask);

const MPS_SHARE: &str = "{memory: SIZE%, compute: SIZE, sharing: {strategy: MPS}}";
const WHOLE: Case = ("Whole GPU", Ask::Claim("{}"));
const SLICED: Case = ("Time-sliced share", Ask::Claim("{memory: SIZE%}"));
const SHORT_FORM: Case = (
    "Short form",
    Ask::Limits("{aliquot.dev/gpu-memory-percentage: 'SIZE'}"),
);
const MANAGED: Case = (
    "Managed memory",
    Ask::Claim("{memory: SIZE%, managedMemory: true}"),
);
const MIG: Case = ("MIG instance", Ask::Claim("{memory: SIZE%, mig: {}}"));
const JOINING: Case = ("Joining a running MPS daemon", Ask::Claim(MPS_SHARE));
const FIRST_MPS: Case = ("First MPS pod on a GPU", Ask::Claim(MPS_SHARE));
const FIRST_MPS_BARE: Case = (
    "First MPS pod, neither having a volume",
    Ask::Claim(MPS_SHARE),
);
const WHOLE_BARE: Case = ("Whole GPU, neither having a volume", WHOLE.1);
const MPS: Case = ("MPS share", Ask::Claim(MPS_SHARE));
const MPS_WHOLE: Case = (
    "MPS on a whole GPU",
    Ask::Claim("{sharing: {strategy: MPS}}"),
);
const MPS_ON_MIG: Case = (
    "MPS on a MIG instance",
    Ask::Claim("{memory: SIZE%, mig: {}, sharing: {strategy: MPS}}"),
);

#[derive(clap::Args)]
pub struct Args {
    /// How often to time the first MPS pod on a GPU, which is the case of the line `ratio:`
    #[arg(long, default_value = "7")]
    rounds: NonZeroUsize,
    /// How often to time each other single pod that needs no new daemon
    #[arg(long, default_value = "5")]
    singles: NonZeroUsize,
    /// How often to time the rest, which take longer to tear down
    #[arg(long, default_value = "2")]
    bursts: NonZeroUsize,
    /// Run only the case of the line `ratio:`
    #[arg(long)]
    headline: bool,
}

struct Bench<'a> {
    node: &'a Node,
    rng: Rng,
    starts: Table,
    ends: Table,
}

pub fn run(args: &Args) -> bool {
    let node = Node::lease().with_gpus(GPUS);
    let mut bench = Bench::new(&node);
    // Deleting a namespace keeps the control plane busy, so they all stay until the end.
    let shared = node.namespace();
    let fresh = Vec::from_iter((0..2 * args.rounds.get()).map(|_| node.namespace()));
    let mut unused = fresh.iter();
    let lives = interleave(&[FIRST_MPS], args.rounds, |ask, lives| {
        lives.add(&node, unused.next().expect("each has its own"), ask, &[25]);
    });
    let ratio = lives[1].start.median() / lives[0].start.median();
    bench.record(&[FIRST_MPS], 1, Some(WITH_A_DAEMON_TO_START), &lives);

    let mut rest = Table::new("The plugin", &["", ""]);
    if !args.headline {
        bench.compare_the_rest(&shared, args);
        let cell = rest.judge(plugin_resident_mib(&node), PLUGIN_MIB);
        rest.row(["Resident when idle, after these runs, MiB".into(), cell]);
        let refused = until_a_failed_gpu_is_refused(&node, &shared);
        let cell = rest.judge(refused.median(), REFUSED_SECONDS);
        rest.row([
            "From XID 79 until a new pod is refused that GPU, s".into(),
            cell,
        ]);
    }
    let has_met_limits =
        bench.starts.print() & bench.ends.print() & (args.headline || rest.print());
    println!("ratio: {ratio:.2}");
    has_met_limits
}

impl<'a> Bench<'a> {
    fn new(node: &'a Node) -> Self {
        Self {
            node,
            rng: Rng::with_seed(SEED),
            starts: Table::new(
                "Seconds from creating pods to the last one's first output: median (range)",
                &[
                    "",
                    "Pods",
                    "With a claim",
                    "With none",
                    "Ratio",
                    "Failed prepares",
                ],
            ),
            ends: Table::new(
                "Median seconds from deleting pods",
                &[
                    "",
                    "Pods",
                    "Gone",
                    "Gone, with no claim",
                    "GPUs free",
                    "Node as found",
                ],
            ),
        }
    }

    fn compare_the_rest(&mut self, namespace: &Namespace<'_>, args: &Args) {
        let resident = MPS_SHARE.replace("SIZE", "25");
        let resident = namespace.pod("resident").gpu(resident.as_str()).start();
        let limit = Some(WITH_NO_DAEMON_TO_START);
        let singles = [WHOLE, SLICED, SHORT_FORM, MANAGED, MIG, JOINING];
        self.compare(namespace, &singles, 1, args.singles, limit);
        resident.delete();
        self.node.wait_until_as_found();

        // With no wait for a volume to hide behind, these show all that a claim adds.
        let bare = [WHOLE_BARE, FIRST_MPS_BARE];
        let lives = interleave(&bare, args.bursts, |ask, lives| {
            lives.has_no_volume = true;
            lives.add(self.node, namespace, ask, &[25]);
        });
        self.record(&bare, 1, None, &lives);

        let limit = Some(WITH_AN_INSTANCE_AND_A_DAEMON);
        self.compare(namespace, &[MPS_ON_MIG], 1, args.bursts, limit);
        let limit = Some(EIGHT_DAEMONS_AT_ONCE);
        self.compare(namespace, &[MPS_WHOLE], GPUS, args.bursts, limit);
        let tens = [SLICED, SHORT_FORM, MANAGED, MIG, MPS];
        self.compare(namespace, &tens, 10, args.bursts, None);
    }

    fn compare(
        &mut self,
        namespace: &Namespace<'_>,
        cases: &[Case],
        pods: usize,
        rounds: NonZeroUsize,
        limit: Option<Limit>,
    ) {
        let lives = interleave(cases, rounds, |ask, lives| {
            let sizes = Vec::from_iter((0..pods).map(|_| self.rng.u8(5..=45)));
            lives.add(self.node, namespace, ask, &sizes);
        });
        self.record(cases, pods, limit, &lives);
    }

    fn record(&mut self, cases: &[Case], pods: usize, limit: Option<Limit>, lives: &[Lives]) {
        let plain = &lives[0];
        for ((title, _), lives) in cases.iter().zip(&lives[1..]) {
            let names = [title.to_string(), pods.to_string()];
            let cells = [
                lives.start.to_string(),
                plain.start.to_string(),
                (self.starts).judge(lives.start.median() / plain.start.median(), limit),
                (self.starts).judge(lives.failed_prepares as f64, Limit::AtMost(0.0)),
            ];
            self.starts.row(names.iter().cloned().chain(cells));

            let cells = [&lives.gone, &plain.gone, &lives.free].map(|times| number(times.median()));
            let as_found = Some(&lives.as_found).filter(|times| !times.is_empty());
            let as_found = as_found.map(|times| self.ends.judge(times.median(), AS_FOUND_SECONDS));
            self.ends
                .row(names.into_iter().chain(cells).chain(as_found));
        }
    }
}

/// Runs a plain pod and then each case, once a round. Each round starts one case later, so that
/// none always follows the same other.
fn interleave(
    cases: &[Case],
    rounds: NonZeroUsize,
    mut run: impl FnMut(Ask, &mut Lives),
) -> Vec<Lives> {
    let asks = Vec::from_iter([Ask::Nothing].into_iter().chain(cases.iter().map(|c| c.1)));
    let mut lives = Vec::from_iter(asks.iter().map(|_| Lives::default()));
    let titles = Vec::from_iter(cases.iter().map(|case| case.0)).join(", ");
    for round in 0..rounds.get() {
        eprintln!("Round {} of {rounds}: {titles}", round + 1);
        for case in (0..asks.len()).map(|n| (n + round) % asks.len()) {
            run(asks[case], &mut lives[case]);
        }
    }
    lives
}

/// From the command that raises XID 79 until the controller has refused that GPU to a new pod.
fn until_a_failed_gpu_is_refused(node: &Node, namespace: &Namespace<'_>) -> Times {
    let mut times = Times::default();
    for (at, card) in node.gpus().iter().enumerate() {
        let claim = namespace.claim(&[gpu("{}").on(card.uuid.as_str())]);
        let start = Instant::now();
        let _lost = node.harm(card.uuid.as_str(), "xid 79");
        while node.inventory().gpus[at].unhealthy.is_none() {
            assert!(start.elapsed() < PATIENCE, "the XID goes unnoticed");
        }
        let pod = namespace.pod(&format!("pod-{at}")).claim(&claim).create();
        pod.wait_for_verdict("NoRoom");
        times.add(start.elapsed());
        pod.delete();
    }
    times
}

fn plugin_resident_mib(node: &Node) -> f64 {
    let script = r#"awk '/^VmRSS/ { print $2 }' "/proc/$(pidof aliquot-kubelet-plugin)/status""#;
    let kib: f64 = node.sh(script).trim().parse().expect("VmRSS is a number");
    kib / 1024.0
}
