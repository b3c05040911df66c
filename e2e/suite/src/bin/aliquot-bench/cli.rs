//! How long `kubectl aliquot` takes, from the start of its process to its end.

use std::os::unix::process::CommandExt;
use std::process::Command;

use aliquot_api::NodeAllocationState;
use aliquot_e2e::{block_on, client, within};
use kube::Api;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use crate::control_plane::{self, Controller, Job, program};
use crate::mix::Mix;
use crate::table::{Figure, Limit, growth};
use crate::times::{PATIENCE, Times};
use crate::usage::wait_until_quiet;
use crate::{offline, plugins};

const CLAIMS_ON_A_NODE: usize = 20;

/// A command is not run again once it has taken this long in all.
const ENOUGH_SECONDS: f64 = 5.0;

const LEDGERS: &str = "/apis/aliquot.dev/v1alpha1/nodeallocationstates?resourceVersion=0";

#[derive(clap::Args, Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Args {
    /// The larger of the two clusters. Each node has twenty claims, and for every ten, a pod waits
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    /// How often to run each command, unless it is slow
    #[arg(long, default_value_t = 5)]
    runs: usize,
}

/// One command line.
pub struct Case {
    title: String,
    command: Command,
    /// What it must print.
    expected: &'static str,
    limit_millis: Option<Limit>,
}

impl Case {
    pub fn new(words: &str, expected: &'static str) -> Self {
        let mut command = Command::new(program("kubectl-aliquot"));
        command.args(words.split(' '));
        Self {
            title: words.into(),
            command,
            expected,
            limit_millis: None,
        }
    }

    pub fn titled(self, title: &str) -> Self {
        let title = title.into();
        Self { title, ..self }
    }

    pub fn under(mut self, millis: f64) -> Self {
        self.limit_millis = Some(Limit::Under(millis));
        self
    }

    /// What kubectl runs when Tab is pressed after these words.
    fn completing(words: &str, expected: &'static str) -> Self {
        let mut case = Self::new(words, expected).titled(&format!("{words}<Tab>"));
        case.command.arg0("kubectl_complete-aliquot");
        case
    }

    /// A warning fails it too, since a command that leaves something out is quicker.
    fn execute(&mut self) -> Result<String, String> {
        let output = self.command.output().expect("it starts");
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
        let (stdout, stderr) = (stdout.unwrap_or_default(), stderr.unwrap_or_default());
        if output.status.success() && stderr.is_empty() && stdout.contains(self.expected) {
            return Ok(stdout);
        }
        Err(format!("{}: {stderr:.2000}{stdout:.2000}", self.title))
    }
}

pub fn run(args: &Args) -> bool {
    let sizes = [args.nodes.div_ceil(10), args.nodes];
    let online = sizes.map(|nodes| {
        let figures = control_plane::run(&Job::Cli(Args { nodes, ..*args }));
        (format!("{nodes} nodes"), figures)
    });
    let title = "Median milliseconds of kubectl aliquot, with twenty claims for each node";
    let has_met_limits = growth(title, online);

    let dir = tempfile::tempdir().expect("there is a directory for temporary files");
    let offline = sizes.map(|nodes| {
        let cases = offline::cases(dir.path(), 10 * nodes);
        (format!("N = {}", 10 * nodes), time(cases, args.runs))
    });
    growth("Without a cluster", offline) && has_met_limits
}

pub fn measure(args: &Args, plane: &control_plane::Args) -> Vec<Figure> {
    let (claims, waiting) = (args.nodes * CLAIMS_ON_A_NODE, args.nodes.div_ceil(10));
    let mut mix = Mix::new(args.nodes);
    mix.store_busy_nodes(CLAIMS_ON_A_NODE);
    mix.store_waiting_pods(waiting);
    mix.create_budgets();
    let ledgers = Api::<NodeAllocationState>::all(client());
    let ledgers = block_on(ledgers.list(&ListParams::default())).expect("ledgers can be listed");
    plugins::answer(&ledgers.items);
    let _controller = Controller::lead(plane);
    within(PATIENCE, || {
        let text = Case::new("inspect", "").execute()?;
        let totals = text.lines().last().unwrap_or_default();
        let is_all = totals.contains(&format!("{claims} granted, {waiting} pod"));
        (is_all.then_some(())).ok_or_else(|| format!("inspect says {totals}"))
    });
    wait_until_quiet();

    let grants = ledgers.items[0].spec.grants.values();
    let claim = grants.map(|grant| &grant.claim).min_by_key(|c| &c.name);
    let claim = claim.expect("a node has claims");
    let running = format!("explain -n {} {}", claim.namespace, claim.name);
    let mut baseline = Case::new("", "node-0").titled("kubectl get --raw, of the ledgers alone");
    baseline.command = Command::new("kubectl");
    baseline.command.args(["get", "--raw", LEDGERS]);
    let cases = vec![
        baseline,
        Case::new("inspect", "node-0").under(1000.0),
        Case::new("inspect -o json", "node-0").under(1000.0),
        Case::new("inspect -d", "node-0-job-0"),
        Case::new("inspect -d node-0", "node-0-job-0"),
        Case::new("top", "node-0-job-0"),
        Case::new("top node-0", "node-0-job-0"),
        Case::new("explain -n team-0 waiting-0", "NoRoom").titled("explain, a pod that waits"),
        Case::new(&running, "Running").titled("explain, a pod that runs"),
        Case::new("doctor", "runs and answers"),
        Case::new("doctor node-0", "runs and answers"),
        Case::new("catalog -n team-0", "Budget left").under(200.0),
        Case::new("cordon node-0 3", "3 cordoned"),
        Case::new("uncordon node-0 3", "3 uncordoned"),
        Case::new("managed-memory on", "still have it off"),
        Case::new("managed-memory off", "No running claim differs"),
        Case::new("managed-memory status", "No running claim differs"),
        Case::new("completion bash", "complete"),
        Case::completing("inspect node-", "node-0"),
        Case::completing("explain -n team-0 wait", "waiting-0"),
    ];
    time(cases, args.runs)
}

/// The cases run in turn, so that one can undo another.
fn time(cases: Vec<Case>, runs: usize) -> Vec<Figure> {
    let mut cases = Vec::from_iter(cases.into_iter().map(|case| (case, Times::default())));
    for _ in 0..runs {
        for (case, times) in &mut cases {
            if times.total() < ENOUGH_SECONDS {
                let output = times.time(|| case.execute());
                output.unwrap_or_else(|error| panic!("{error}"));
            }
        }
    }
    let figure = |(case, times): (Case, Times)| {
        Figure::new(case.title, times.median() * 1e3, case.limit_millis)
    };
    cases.into_iter().map(figure).collect()
}
