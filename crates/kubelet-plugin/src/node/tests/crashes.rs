//! Kills the plugin at each step of a claim's life, for every strategy, beside a claim that runs on.
//! A share's life includes a resize.
//!
//! A write of the checkpoint is atomic, and lies between two of the machine's steps.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::{ClaimUid, GrantId};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::rig::{LINGER, Rig, mps, sliced};
use crate::checkpoint::SetupSpec;

/// What happens once the plugin is back.
#[derive(Clone, Copy, Debug)]
enum Sequel {
    KubeletCallsAgain,
    PodIsDeleted,
    NodeRebootsAndKubeletCallsAgain,
}

/// Pairs of a request and its neighbour's, which shares its setup wherever that is possible.
fn strategies() -> Vec<[Value; 2]> {
    let long = || json!({"timeSlicing": {"interval": "Long"}});
    let share = |sharing: Value, gpus: &[&str]| {
        let gpus = gpus.iter().map(|gpu| (*gpu, json!({"memory": "1Gi"})));
        json!({"name": "gpu", "sharing": sharing, "gpus": gpus.collect::<Value>()})
    };
    let whole = |sharing| {
        let mut request = share(sharing, &["GPU-0"]);
        request["whole"] = true.into();
        request
    };
    let instance = |sharing, start: u8| {
        let mut request = share(sharing, &["GPU-0"]);
        let at = json!({"profile": "1g", "start": start, "size": 1});
        request["gpus"]["GPU-0"] = json!({"memory": "1Gi", "compute": 14, "mig": at});
        request
    };
    let alone = [
        whole(sliced()),
        whole(mps()),
        share(sliced(), &["GPU-0"]),
        share(long(), &["GPU-0"]),
        share(mps(), &["GPU-0"]),
        instance(sliced(), 0),
        instance(mps(), 0),
    ];
    let mut pairs = Vec::from(alone.map(|request| [request, share(mps(), &["GPU-1"])]));
    pairs.extend([
        [
            share(long(), &["GPU-0", "GPU-1"]),
            share(long(), &["GPU-1"]),
        ],
        [(); 2].map(|()| share(mps(), &["GPU-0", "GPU-1"])),
        [instance(mps(), 0), instance(sliced(), 1)],
    ]);
    pairs
}

#[tokio::test(start_paused = true)]
async fn wherever_the_plugin_dies_the_next_one_finishes_or_undoes_its_work() {
    use Sequel::{KubeletCallsAgain, NodeRebootsAndKubeletCallsAgain, PodIsDeleted};
    for requests in strategies() {
        for sequel in [
            KubeletCallsAgain,
            PodIsDeleted,
            NodeRebootsAndKubeletCallsAgain,
        ] {
            let mut steps = 0;
            while dies_and_recovers(&requests, steps, sequel).await {
                steps += 1;
            }
            assert!(steps >= 5, "{} took only {steps} steps", requests[0]);
        }
    }
}

/// Returns false if the claim's whole life took no more than `steps`.
async fn dies_and_recovers([own, other]: &[Value; 2], steps: usize, sequel: Sequel) -> bool {
    println!("{own}: dies after {steps} steps, then {sequel:?}");
    let rig = Rig::new().await;
    let neighbour = rig.grant_request("neighbour", other.clone());
    rig.prepare(&neighbour).await.unwrap();
    let neighbours_setups = rig.setups();
    let claim = rig.grant_request("claim", own.clone());

    let is_share = own["whole"].is_null() && own["gpus"]["GPU-0"]["mig"].is_null();
    rig.fake.notes().steps_left = Some(steps);
    let (mut has_run, mut has_ended) = (false, false);
    let life = async {
        rig.prepare(&claim).await.unwrap();
        has_run = true;
        if is_share {
            rig.resize(&claim, 2);
        }
        sleep(Duration::from_secs(1)).await;
        has_ended = true;
        rig.finish(&claim).await;
    };
    let both = async { tokio::join!(life, rig.node.run(LINGER)) };
    timeout(LINGER * 3, both).await.unwrap_err();
    rig.fake.notes().steps_left = None;
    if !std::mem::take(&mut rig.fake.notes().is_dead) {
        return false;
    }

    let has_rebooted = matches!(sequel, Sequel::NodeRebootsAndKubeletCallsAgain);
    if has_rebooted {
        rig.fake.notes().applied.clear();
        rig.fake.notes().published.clear();
        rig.fake.notes().limits.clear();
    }
    let rig = rig.restart().await;
    rig.node.set_grants(rig.fake.notes().ledger.clone());
    if has_rebooted {
        rig.prepare(&neighbour).await.unwrap();
    }
    if !has_ended && !matches!(sequel, Sequel::PodIsDeleted) {
        if has_rebooted || !has_run {
            rig.prepare(&claim).await.unwrap();
        }
        assert_serves(&rig, &[&claim, &neighbour]).await;
        let is_resized = has_run && is_share;
        let answer = rig.answer(&claim).map(|answer| answer.refusal);
        assert_eq!(answer, is_resized.then_some(None));
        let gib = if is_resized { 2 } else { 1 };
        assert!(rig.limits(&claim).iter().all(|limit| *limit == gib));
    }

    rig.finish(&claim).await;
    assert_serves(&rig, &[&neighbour]).await;
    assert_eq!((rig.setups(), rig.acknowledged()), (neighbours_setups, 1));
    rig.finish(&neighbour).await;
    rig.run_for(LINGER * 3).await;
    assert!(rig.holds_nothing());
    true
}

/// Once it has settled, the machine has what those claims need, and nothing else.
async fn assert_serves(rig: &Rig, claims: &[&ClaimUid]) {
    rig.run_for(LINGER * 3).await;
    let notes = rig.fake.notes();
    assert_eq!(Vec::from_iter(&notes.published), claims);
    let grants = claims
        .iter()
        .map(|uid| &notes.ledger[&GrantId::new(uid.as_str())]);
    let specs = grants
        .flat_map(|grant| &grant.requests)
        .flat_map(SetupSpec::of);
    let is_default = |spec: &SetupSpec| matches!(spec, SetupSpec::TimeSlicing { interval, .. } if *interval == Default::default());
    let specs = specs
        .filter(|spec| !is_default(spec))
        .map(|spec| format!("{spec:?}"));
    let applied = notes.applied.values().map(|(spec, _)| format!("{spec:?}"));
    assert_eq!(BTreeSet::from_iter(applied), BTreeSet::from_iter(specs));
}
