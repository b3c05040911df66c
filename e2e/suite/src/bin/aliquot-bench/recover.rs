//! How long a new pod waits in a busy cluster: for a preemption, and for a new leader.

use std::time::Instant;

use aliquot_e2e::{block_on, client, create_global};
use futures::future::{Either, join, select};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::Api;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::control_plane::{self, Controller};
use crate::mix::{Mix, create_each, team};
use crate::plugins;
use crate::scale::MEMORY_MIB;
use crate::share::{Share, Strategy};
use crate::table::{Figure, Limit};
use crate::times::{PATIENCE, Times, count_done};
use crate::usage::wait_until_quiet;
use crate::workload::{Allocator, pod_and_claim};

/// From the victims' exit, which takes no time here.
const PREEMPTION_SECONDS: Limit = Limit::Under(5.0);

const URGENT: &str = "urgent";

/// No budget is over it.
const UNLIMITED: &str = "default";

/// From the creation of pods that ask for one, two or four whole GPUs, until the last is bound.
pub fn by_preemption(mix: &mut Mix) -> [Figure; 2] {
    let class = json!({"metadata": {"name": URGENT}, "value": 1000});
    let _class = create_global::<PriorityClass>(class);
    let mut total = 0;
    let mut preempt = |pods: usize, rounds: usize| {
        let mut times = Times::default();
        for _ in 0..rounds {
            let objects = (total..total + pods).map(|number| {
                let whole = Share::new(Strategy::Whole, 100);
                let spec = Allocator::Aliquot.claim_spec(mix.pick(&[1, 2, 4]), &whole);
                let [mut pod, claim] =
                    pod_and_claim(UNLIMITED, &format!("{URGENT}-{number}"), spec);
                pod["spec"]["priorityClassName"] = json!(URGENT);
                [pod, claim]
            });
            let objects = objects.collect();
            total += pods;
            let (all, plugins) = (
                Api::<Pod>::namespaced(client(), UNLIMITED),
                plugins::let_go(),
            );
            let bound = count_done(all, "spec.nodeName!=", |_| true, total, PATIENCE);
            let created = Box::pin(join(create(objects), bound));
            match times.time(|| block_on(select(created, Box::pin(plugins)))) {
                Either::Left((((), (bound, _)), _)) => {
                    assert_eq!(bound, total, "each is bound in time")
                }
                Either::Right(_) => panic!("the watch of the ledgers has ended"),
            }
        }
        times.median()
    };
    [
        Figure::new("A pod preempts, s", preempt(1, 5), PREEMPTION_SECONDS),
        Figure::new(
            "Ten pods preempt at once, s",
            preempt(10, 1),
            PREEMPTION_SECONDS,
        ),
    ]
}

/// From the signal to the leader until a claim that is made as it ends has been allocated.
/// One under a budget has to wait until the new leader has fenced every ledger.
pub fn by_failover(mix: &Mix, plane: &control_plane::Args, mut leader: Controller) -> Vec<Figure> {
    let mut figures = Vec::new();
    mix.create_budgets();
    for (how, signal) in [("stopped", Signal::SIGTERM), ("killed", Signal::SIGKILL)] {
        let (next, name) = (Controller::stand_by(plane, how), format!("after-{how}"));
        let start = Instant::now();
        leader.end(signal);
        let allocated = |namespace: &str| {
            let spec = Allocator::Aliquot.claim_spec(1, &Share::new(Strategy::TimeSliced, 5));
            let created = create(vec![pod_and_claim(namespace, &name, spec)]);
            let claims = Api::<ResourceClaim>::namespaced(client(), namespace);
            let only = format!("metadata.name={name}");
            async move {
                created.await;
                let (count, when) = count_done(claims, &only, is_allocated, 1, PATIENCE).await;
                assert_eq!(count, 1, "the claim is allocated in time");
                (when - start).as_secs_f64()
            }
        };
        let (free, budgeted) = block_on(join(allocated(UNLIMITED), allocated(&team(0))));
        figures.extend([
            Figure::new(format!("Leader {how}: the next allocation, s"), free, None),
            Figure::new(format!("Leader {how}: under a budget, s"), budgeted, None),
        ]);
        leader = next;
        wait_until_quiet();
    }
    let peak = leader.peak_mib();
    figures.push(Figure::new(
        "A new leader's peak memory, MiB",
        peak,
        MEMORY_MIB,
    ));
    figures
}

fn is_allocated(claim: &ResourceClaim) -> bool {
    (claim.status.as_ref()).is_some_and(|status| status.allocation.is_some())
}

fn create(pods_and_claims: Vec<[Value; 2]>) -> impl Future<Output = ()> {
    let (pods, claims): (Vec<_>, Vec<_>) = pods_and_claims.into_iter().map(Into::into).unzip();
    let client = client();
    async move {
        create_each::<ResourceClaim>(client.clone(), claims).await;
        create_each::<Pod>(client, pods).await;
    }
}
