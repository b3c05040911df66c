//! Counts how many notebooks one H100 serves, with fixed shares and with elastic ones, and times a
//! resize.
//!
//! A notebook is a pod that runs one session after another. A session holds 4Gi, and now and then
//! 30Gi for a few seconds. Between sessions it holds nothing, so others can borrow its guarantee, and
//! the next session may have to reclaim that. Every run plays the same seeded schedules.

use std::fmt::Write;
use std::time::Duration;

use aliquot_e2e::{Node, Pod, aliquot, allocation_condition, eventually, gpu, within};
use fastrand::Rng;
use serde_json::json;

use crate::mix::SEED;
use crate::table::{Limit, Table, number};
use crate::times::Times;

const FIXED: &str = "{memory: 30Gi}";
const ELASTIC: &str = "{memory: 4Gi, maxMemory: 30Gi}";

const ENDING: &str = "aliquot: ending";

/// With its context, a session's process holds just under 4Gi, and a peak's adds just under 26Gi.
const SESSION_MIB: u32 = 3500;
const PEAK_MIB: u32 = 26_000;
const PEAK_SECONDS: u32 = 3;

/// A notebook is at its peak for about a twentieth of the time.
const MEAN_SECONDS_BETWEEN_PEAKS: u32 = 45;

/// A process prints one line of JSON once it has its memory, and an error if it is refused.
const COMMANDS: &str = r#"
hold() { cuda-probe --allocate "$2" --hold > >(sed "s/^/$1 /") 2>&1 & }
begin() { hold session "$1"; session=$!; }
end() { kill $session; wait $session; }
peak() { hold peak "$1"; peak=$!; sleep "$2"; kill $peak 2>/dev/null; wait $peak; }
until [ -e /tmp/start ]; do sleep 0.2; done
"#;

#[derive(clap::Args)]
pub struct Args {
    /// How long each run lasts
    #[arg(long, default_value = "120")]
    seconds: u32,
    /// How many elastic notebooks share the GPU, in each run
    #[arg(long, default_value = "8,12", value_delimiter = ',')]
    notebooks: Vec<usize>,
}

/// What the notebooks' logs say.
struct Run {
    notebooks: usize,
    log: String,
}

pub fn run(args: &Args) -> bool {
    let node = Node::lease();
    let fixed = play(&node, FIXED, 8, args.seconds);
    let header = [
        "Shares",
        "Notebooks",
        "Times as many",
        "Sessions",
        "Sessions refused",
        "Peaks",
        "Peaks refused",
        "Reclaims",
    ];
    let mut table = Table::new("Notebooks of 4Gi that peak at 30Gi, on one GPU", &header);
    let mut add = |name: &str, run: &Run, gain: Option<Limit>| {
        let times = run.notebooks as f64 / fixed.notebooks as f64;
        let ([sessions, no_session], [peaks, no_peak]) = (run.tries("session"), run.tries("peak"));
        let cells = [
            name.to_owned(),
            run.notebooks.to_string(),
            table.judge(times, gain),
            sessions.to_string(),
            table.judge(no_session as f64, Limit::AtMost(0.0)),
            peaks.to_string(),
            table.judge(no_peak as f64, Limit::Under(peaks as f64 / 2.0)),
            run.count(|line| line.contains(ENDING)).to_string(),
        ];
        table.row(cells);
    };
    add("Fixed", &fixed, None);
    for notebooks in &args.notebooks {
        let elastic = play(&node, ELASTIC, *notebooks, args.seconds);
        add("Elastic", &elastic, Some(Limit::AtLeast(4.0)));
    }
    table.print() & resize(&node)
}

/// Times the command from its start to its end, growing and shrinking a share in turn.
fn resize(node: &Node) -> bool {
    let namespace = node.namespace();
    let pod = namespace.pod("notebook").gpu(ELASTIC);
    let pod = pod.main("command: [cuda-probe, --hold]").start();
    let mut times = Times::default();
    for gib in [20, 4].repeat(20) {
        let line = format!("resize notebook -n {} --memory {gib}Gi", namespace.name());
        assert!(times.time(|| aliquot(&line)).succeeded, "{line} has failed");
    }
    assert_eq!(pod.restarts(), 0);
    let mut table = Table::new("kubectl aliquot resize", &["Median, s", "Slowest, s"]);
    let slowest = table.judge(times.percentile(100), Limit::Under(2.0));
    table.row([number(times.median()), slowest]);
    table.print()
}

/// Submits `wanted` notebooks for one GPU, and plays the schedules of those that get it.
fn play(node: &Node, config: &str, wanted: usize, seconds: u32) -> Run {
    let (namespace, card) = (node.namespace(), node.gpus()[0].uuid.as_str());
    let mut rng = Rng::with_seed(SEED);
    let mut pods = Vec::from_iter((0..wanted).map(|number| {
        let main = json!({"command": ["bash", "-c", script(&mut rng, seconds)]});
        let pod = namespace.pod(&format!("notebook-{number}"));
        pod.main(&main.to_string())
            .gpu(gpu(config).on(card))
            .create()
    }));
    pods.retain(|pod| eventually("a pod to run or be refused", || has_gpu(pod)));
    pods.iter().for_each(|pod| drop(pod.sh("touch /tmp/start")));
    std::thread::sleep(Duration::from_secs(seconds.into()));
    let log = |pod: &Pod| {
        within(Duration::from_secs(120), || match pod.log() {
            log if log.contains("finished") => Ok(log),
            log => Err(format!("{} has not finished: {log}", pod.name())),
        })
    };
    Run {
        notebooks: pods.len(),
        log: pods.iter().map(log).collect(),
    }
}

fn has_gpu(pod: &Pod) -> Option<bool> {
    let condition = allocation_condition(&pod.get());
    let is_refused = condition.is_some_and(|it| it.reason.as_deref() == Some("NoRoom"));
    (is_refused || pod.is_running()).then_some(!is_refused)
}

/// One notebook's schedule, with one step for each second.
fn script(rng: &mut Rng, seconds: u32) -> String {
    let (mut script, mut clock) = (COMMANDS.to_owned(), 0);
    let mut add = |line: String| writeln!(script, "{line}").expect("a string takes any text");
    while clock < seconds {
        let pause = rng.u32(0..=20);
        let end = seconds.min(clock + pause + rng.u32(15..=45));
        add(format!("sleep {pause}; begin {SESSION_MIB}; sleep 2"));
        clock += pause + 2;
        while clock < end {
            let (step, takes) = match rng.u32(..MEAN_SECONDS_BETWEEN_PEAKS) {
                0 => (format!("peak {PEAK_MIB} {PEAK_SECONDS}"), PEAK_SECONDS),
                _ => ("sleep 1".to_owned(), 1),
            };
            add(step);
            clock += takes;
        }
        add("end".into());
    }
    script + "sleep 1; echo finished; trap exit TERM; sleep infinity & wait"
}

impl Run {
    fn count(&self, is_wanted: impl Fn(&str) -> bool) -> usize {
        self.log.lines().filter(|line| is_wanted(line)).count()
    }

    /// How often a session or a peak asked for its memory, and how often it did not get it.
    fn tries(&self, kind: &str) -> [usize; 2] {
        let said = |what| self.count(|line| line.starts_with(kind) && line.contains(what));
        let tries = said("") - said(ENDING);
        [tries, tries - said("allocatedMiB")]
    }
}
