//! Times the admission of pods with GPU limits, beside that of pods without, and of claims.
//!
//! They are dry runs, which go through all of admission and are not stored. The API server's own
//! histogram of its calls to the webhook has a bucket at 5 ms, which is the limit for the 99th
//! percentile.

use std::num::NonZeroUsize;

use aliquot_api::DRIVER;
use aliquot_e2e::{IMAGE, Namespace, kubectl, yaml};
use fastrand::Rng;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, json};

use crate::mix::SEED;
use crate::share::{Share, Strategy};
use crate::table::{Figure, Limit, growth};
use crate::times::Times;

const HISTOGRAM: &str = "apiserver_admission_webhook_admission_duration_seconds";
const PERCENT_WITHIN_5_MS: Limit = Limit::AtLeast(99.0);

/// Enough for the API server to connect, and to compile the match conditions.
const WARM_UP: usize = 20;

struct Case {
    title: &'static str,
    /// The webhook's entry that takes it.
    entry: &'static str,
    /// Each container's, in which SIZE is a number from 1 to 7. A claim has none.
    limits: Option<&'static str>,
}

const CASES: [Case; 5] = [
    Case {
        title: "No GPU",
        entry: "none",
        limits: Some("{cpu: 'SIZE'}"),
    },
    Case {
        title: "Short form",
        entry: "short-form",
        limits: Some("{aliquot.dev/gpu-memory: SIZEGi}"),
    },
    Case {
        title: "HAMi",
        entry: "hami.namespace",
        limits: Some("{nvidia.com/gpu: '2', nvidia.com/gpumem: SIZEk}"),
    },
    Case {
        title: "Volcano",
        entry: "volcano.namespace",
        limits: Some("{volcano.sh/vgpu-number: '1', volcano.sh/vgpu-cores: 'SIZE0'}"),
    },
    Case {
        title: "A claim",
        entry: "claims",
        limits: None,
    },
];

#[derive(clap::Args)]
pub struct Args {
    /// How many objects of each kind and size to admit
    #[arg(long, default_value = "1000")]
    pods: NonZeroUsize,
}

pub fn run(args: &Args) -> bool {
    let sizes = [1, 10].map(|parts| (format!("N = {parts}"), measure(args.pods.get(), parts)));
    let title = "Admission, of pods with N containers and claims with N requests, in N namespaces";
    growth(title, sizes)
}

fn measure(rounds: usize, parts: usize) -> Vec<Figure> {
    let speaking =
        |dialect| Vec::from_iter((0..parts).map(|_| Namespace::on(&[]).speaking(dialect)));
    let (hami, volcano) = (speaking("hami"), speaking("volcano"));
    let mut rng = Rng::with_seed(SEED);
    let mut admit = |rounds| {
        let mut times = CASES.map(|_| Times::default());
        for _ in 0..rounds {
            for (case, times) in CASES.iter().zip(&mut times) {
                let is_volcano = case.entry.starts_with("volcano");
                let namespace = &(if is_volcano { &volcano } else { &hami })[rng.usize(..parts)];
                let sizes = (0..parts).map(|_| rng.u64(1..=7));
                let admitted = match case.limits {
                    Some(limits) => {
                        let pod = pod(limits, sizes);
                        times.time(|| namespace.dry_run::<Pod>(pod).map(drop))
                    }
                    None => {
                        let claim = claim(sizes);
                        times.time(|| namespace.dry_run::<ResourceClaim>(claim).map(drop))
                    }
                };
                admitted.expect("it is admitted");
            }
        }
        times
    };
    let metrics = || kubectl(&["get", "--raw", "/metrics"]);
    admit(WARM_UP);
    let (before, times, after) = (metrics(), admit(rounds), metrics());

    let mut figures = Vec::new();
    for (Case { title, entry, .. }, times) in CASES.into_iter().zip(times) {
        let mut add = |name, value, limit| {
            figures.push(Figure::new(format!("{title}: {name}"), value, limit));
        };
        add("the whole request, p50 ms", times.median() * 1e3, None);
        add(
            "the whole request, p99 ms",
            times.percentile(99) * 1e3,
            None,
        );
        let (before, after) = (calls(&before, entry), calls(&after, entry));
        let [count, seconds, quick] = [0, 1, 2].map(|at| after[at] - before[at]);
        if entry != "none" {
            add("the webhook, mean ms", seconds / count * 1e3, None);
            let quick = quick / count * 100.0;
            add(
                "percent of calls within 5 ms",
                quick,
                Some(PERCENT_WITHIN_5_MS),
            );
        }
    }
    figures
}

fn pod(limits: &str, sizes: impl Iterator<Item = u64>) -> Value {
    let containers = sizes.enumerate().map(|(number, size)| {
        let limits = yaml(&limits.replace("SIZE", &size.to_string()));
        json!({"name": format!("part-{number}"), "image": IMAGE, "resources": {"limits": limits}})
    });
    let metadata = json!({"name": "pod", "annotations": {"nvidia.com/use-gputype": "A100,H100"}});
    json!({"metadata": metadata, "spec": {"containers": Value::from_iter(containers)}})
}

fn claim(sizes: impl Iterator<Item = u64>) -> Value {
    let parts = sizes.enumerate().map(|(number, size)| {
        let (name, share) = (format!("part-{number}"), Share::new(Strategy::Mps, size));
        (
            json!({"name": name, "exactly": {"deviceClassName": DRIVER}}),
            json!({"requests": [name], "opaque": {"driver": DRIVER, "parameters": share.config()}}),
        )
    });
    let (requests, config): (Vec<_>, Vec<_>) = parts.unzip();
    let devices = json!({"requests": requests, "config": config});
    json!({"metadata": {"name": "claim"}, "spec": {"devices": devices}})
}

/// The API server's totals for one entry: calls, their seconds, and those of at most 5 ms.
fn calls(metrics: &str, entry: &str) -> [f64; 3] {
    let name = format!("name=\"{entry}.aliquot.dev\"");
    [("count", ""), ("sum", ""), ("bucket", "le=\"0.005\"")].map(|(suffix, label)| {
        let series = format!("{HISTOGRAM}_{suffix}{{");
        let lines = metrics.lines().filter(|line| line.starts_with(&series));
        let lines = lines.filter(|line| line.contains(&name) && line.contains(label));
        lines
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    })
}
