//! The order of the node's steps.

mod crashes;
mod fake;
mod outages;
mod refusals;
mod resizes;
mod reuse;
mod rig;

use std::time::Duration;

use aliquot_api::Bytes;
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::fake::Notes;
use self::rig::{LINGER, Rig, mps, sliced};
use crate::cluster::events::Event;
use crate::error::{Error, chain};

#[tokio::test(start_paused = true)]
async fn preparing_twice_books_once() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "40Gi", sliced()).await;
    rig.prepare(&claim).await.unwrap();
    rig.prepared("b", &[0], "40Gi", sliced()).await;
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_overbooks_a_gpu_is_refused_even_after_a_restart() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "60Gi", sliced()).await;
    let rig = rig.restart().await;
    let error = rig
        .prepare(&rig.grant("b", &[0], "30Gi", sliced()))
        .await
        .unwrap_err();
    assert!(chain(&error).ends_with("GPU-0 has 20Gi free, but the claim was granted 30Gi"));
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_is_older_than_a_reservation_is_honoured() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "80Gi", sliced());
    (rig.fake.notes().cache).set_reservations("2Gi".parse().ok());
    rig.prepare(&claim).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_releasing_grant_is_not_prepared() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", sliced());
    rig.release(&claim);
    assert!(matches!(rig.prepare(&claim).await, Err(Error::NoGrant)));
}

#[tokio::test(start_paused = true)]
async fn a_prepare_waits_for_a_grant_that_is_being_restored() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", sliced());
    let grants = std::mem::take(&mut rig.fake.notes().ledger);
    let restore = async {
        sleep(Duration::from_secs(1)).await;
        rig.fake.notes().ledger = grants;
    };
    tokio::join!(rig.prepare(&claim), restore).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_release_is_acknowledged_only_once_the_claim_is_unprepared() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", sliced()).await;
    rig.release(&claim);
    assert_eq!(rig.acknowledged(), 0);
    rig.node.claims().unprepare(&claim).await.unwrap();
    assert_eq!(rig.acknowledged(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_release_is_not_acknowledged_during_a_prepare() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", sliced());
    rig.fake.notes().no_driver = true;
    let release = async {
        sleep(Duration::from_secs(1)).await;
        rig.release(&claim);
        assert_eq!(rig.acknowledged(), 0);
    };
    assert!(tokio::join!(rig.prepare(&claim), release).0.is_err());
    assert_eq!(rig.acknowledged(), 1);
}

#[tokio::test(start_paused = true)]
async fn concurrent_shares_get_one_daemon_whose_shm_follows_them() {
    let rig = Rig::new().await;
    let [a, b] = ["a", "b"].map(|name| rig.grant(name, &[0], "1Gi", mps()));
    tokio::try_join!(rig.prepare(&a), rig.prepare(&b)).unwrap();
    assert_eq!(rig.shm_sizes(), [Bytes::gib(2)]);
    let leave = async {
        sleep(LINGER).await;
        rig.finish(&a).await;
    };
    tokio::join!(rig.run_for(LINGER * 3), leave);
    assert_eq!(rig.shm_sizes(), [Bytes::gib(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_starts_when_it_is_granted_and_lingers_when_it_is_left() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", mps());
    rig.run_for(LINGER * 2).await;
    let early = rig.setups();
    assert_eq!(early.len(), 1);

    rig.prepare(&claim).await.unwrap();
    rig.finish(&claim).await;
    rig.run_for(LINGER / 2).await;
    assert_eq!(rig.setups(), early);
    rig.run_for(LINGER * 2).await;
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn a_lingering_daemon_gives_way_to_a_claim_on_any_of_its_gpus() {
    let rig = Rig::new().await;
    rig.finish(&rig.prepared("a", &[0, 1], "1Gi", mps()).await)
        .await;
    rig.prepared("b", &[1], "1Gi", sliced()).await;
    assert!(rig.setups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_early_start_leaves_a_gpu_that_is_in_use_alone() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "1Gi", sliced()).await;
    rig.grant("b", &[0], "1Gi", mps());
    rig.run_for(LINGER).await;
    assert!(rig.setups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_slow_daemon_does_not_delay_another_gpu() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_hang = true;
    let slow = rig.grant("a", &[0], "1Gi", mps());
    let other = async {
        sleep(Duration::from_secs(1)).await;
        rig.prepared("b", &[1], "1Gi", sliced()).await;
        rig.fake.notes().daemons_hang = false;
    };
    let both = timeout(LINGER, async { tokio::join!(rig.prepare(&slow), other) });
    both.await.unwrap().0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_prepare_leaves_nothing() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_fail = true;
    let error = rig
        .prepare(&rig.grant("a", &[0], "1Gi", mps()))
        .await
        .unwrap_err();
    assert!(error.to_string().ends_with("it crashed"));
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn a_second_prepare_that_fails_leaves_the_running_claim_alone() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", mps()).await;
    rig.fake.notes().daemons_fail = true;
    rig.prepare(&claim).await.unwrap_err();
    assert_eq!(
        (rig.setups().len(), rig.fake.notes().published.len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_prepare_that_was_cut_off_is_undone_after_a_restart() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_hang = true;
    let claim = rig.grant("a", &[0], "1Gi", mps());
    timeout(LINGER, rig.prepare(&claim)).await.unwrap_err();
    assert_eq!(rig.setups().len(), 1);

    let rig = rig.restart().await;
    rig.run_for(LINGER * 2).await;
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn a_prepare_after_a_reboot_sets_everything_up_again() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", mps()).await;
    *rig.fake.notes() = Notes::default();
    let rig = rig.restart().await;
    rig.prepare(&claim).await.unwrap();
    assert_eq!(
        (rig.setups().len(), rig.fake.notes().published.len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_prepare_waits_for_a_driver_that_is_late() {
    let rig = Rig::new().await;
    rig.fake.notes().no_driver = true;
    let arrive = async {
        sleep(Duration::from_secs(20)).await;
        rig.fake.notes().no_driver = false;
    };
    tokio::join!(rig.prepared("a", &[0], "1Gi", sliced()), arrive);
}

#[tokio::test(start_paused = true)]
async fn unprepare_needs_no_driver_and_the_gpu_is_put_back_when_it_returns() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", mps()).await;
    rig.fake.notes().no_driver = true;
    rig.finish(&claim).await;
    rig.node.claims().unprepare(&claim).await.unwrap();
    rig.run_for(LINGER * 2).await;
    assert!(!rig.holds_nothing());

    rig.fake.notes().no_driver = false;
    rig.run_for(LINGER).await;
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn mig_mode_outlives_its_instances_and_then_goes_too() {
    let rig = Rig::new().await;
    let [a, b] = [("a", 0), ("b", 1)].map(|(name, start)| rig.grant_instance(name, 1, start));
    tokio::try_join!(rig.prepare(&a), rig.prepare(&b)).unwrap();
    assert_eq!(rig.setups().len(), 3);

    rig.finish(&a).await;
    rig.run_for(LINGER * 2).await;
    assert_eq!(rig.setups().len(), 2);
    rig.finish(&b).await;
    rig.run_for(LINGER * 2).await;
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn instances_that_are_not_yet_destroyed_give_way() {
    let rig = Rig::new().await;
    for (name, size, start) in [("a", 1, 1), ("b", 2, 0)] {
        let claim = rig.grant_instance(name, size, start);
        rig.prepare(&claim).await.unwrap();
        assert_eq!(rig.setups().len(), 2);
        rig.finish(&claim).await;
    }
    rig.prepared("c", &[0], "1Gi", sliced()).await;
    assert!(rig.setups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_whole_gpu_is_not_prepared_while_another_process_is_on_it() {
    let rig = Rig::new().await;
    let gpus = json!({"GPU-0": {"memory": "80Gi"}});
    let claim = rig.grant_request(
        "a",
        json!({"name": "gpu", "whole": true, "sharing": sliced(), "gpus": gpus}),
    );
    rig.fake.notes().outsider = Some(7);
    let error = rig.prepare(&claim).await.unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("GPU-0 is in use by process 7")
    );
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_vanishes_comes_back_and_only_its_own_claims_are_told() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "1Gi", mps()).await;
    let own = rig.setups();
    rig.prepared("b", &[1], "1Gi", mps()).await;
    rig.fake.notes().applied.remove(&own[0]);

    rig.run_for(LINGER).await;
    assert_eq!(rig.setups().len(), 2);
    let event = [Event::MpsFailed("it is gone".into()), Event::MpsRestarted];
    assert_eq!(
        rig.fake.notes().recorded,
        event.map(|event| (vec!["a".into()], event))
    );
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_instance_was_lost_is_unpublished_before_another_is_made_and_then_repaired() {
    let rig = Rig::new().await;
    let a = rig.grant_instance("a", 1, 0);
    rig.prepare(&a).await.unwrap();
    rig.fake.notes().applied.clear();

    let b = rig.grant_instance("b", 1, 1);
    rig.prepare(&b).await.unwrap();
    assert_eq!(rig.fake.notes().published, [b.clone()].into());
    rig.run_for(LINGER).await;
    assert_eq!(rig.fake.notes().published, [a, b].into());
    assert_eq!(rig.setups().len(), 3);
}
