//! GPUs that refuse a MIG change or an interval.

use std::time::Duration;

use aliquot_api::{Inventory, MigMode};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::rig::{LINGER, Rig, sliced};
use crate::node::Machine;

const MINUTES: Duration = Duration::from_secs(150);

fn long() -> Value {
    json!({"timeSlicing": {"interval": "Long"}})
}

impl Rig {
    fn no_interval(&self) -> Option<String> {
        self.fake.inventory().unwrap().gpus.remove(0).no_interval
    }

    fn mig_mode(&self) -> MigMode {
        let gpu = self.fake.inventory().unwrap().gpus.remove(0);
        gpu.mig.unwrap().mode
    }

    fn refused(&self) -> Vec<String> {
        let refused = self.node.status(Inventory::default()).refused;
        refused.iter().map(ToString::to_string).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_gpu_that_refuses_an_instance_serves_other_claims_until_a_try_of_the_plugins_own_works() {
    let rig = Rig::new().await;
    rig.fake.notes().refuses_to_make = true;
    let [a, b] = [("a", 0), ("b", 1)].map(|(name, start)| rig.grant_instance(name, 1, start));
    for claim in [&a, &b] {
        rig.prepare(claim).await.unwrap_err();
        rig.release(claim);
    }
    assert_eq!(rig.refused(), ["a", "b"]);
    rig.run_for(MINUTES).await;
    assert_eq!(rig.mig_mode(), MigMode::Off);

    let share = rig.prepared("c", &[0], "1Gi", sliced()).await;
    rig.fake.notes().refuses_to_make = false;
    rig.run_for(MINUTES).await;
    assert_eq!((rig.mig_mode(), rig.setups().len()), (MigMode::Off, 0));

    rig.finish(&share).await;
    rig.run_for(MINUTES).await;
    assert_eq!(rig.mig_mode(), MigMode::OnDemand);
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn the_tries_end_when_an_admin_reserves_memory_on_the_gpu() {
    let rig = Rig::new().await;
    rig.fake.notes().refuses_to_make = true;
    let claim = rig.grant_instance("a", 1, 0);
    rig.prepare(&claim).await.unwrap_err();
    rig.release(&claim);
    let cache = rig.fake.notes().cache.clone();
    cache.set_reservations("1Gi".parse().ok());
    rig.run_for(MINUTES).await;

    // Another try would have been refused, and remembered.
    cache.set_reservations("".parse().ok());
    assert_eq!(rig.mig_mode(), MigMode::OnDemand);
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_was_refused_is_never_prepared() {
    let rig = Rig::new().await;
    rig.fake.notes().refuses_to_make = true;
    let claim = rig.grant_instance("a", 1, 0);
    rig.prepare(&claim).await.unwrap_err();
    rig.fake.notes().refuses_to_make = false;
    rig.run_for(MINUTES).await;
    assert_eq!(rig.mig_mode(), MigMode::OnDemand);
    rig.prepare(&claim).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_gpu_that_is_busy_for_a_moment_has_not_refused() {
    let rig = Rig::new().await;
    rig.fake.notes().refuses_to_make = true;
    let claim = rig.grant_instance("a", 1, 0);
    let let_go = async {
        sleep(Duration::from_secs(5)).await;
        assert_eq!(rig.mig_mode(), MigMode::OnDemand);
        rig.fake.notes().refuses_to_make = false;
    };
    tokio::join!(rig.prepare(&claim), let_go).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_gpu_that_keeps_an_instance_serves_nothing_until_it_lets_go() {
    let rig = Rig::new().await;
    let claim = rig.grant_instance("a", 1, 0);
    rig.prepare(&claim).await.unwrap();
    rig.fake.notes().refuses_to_undo = true;
    rig.finish(&claim).await;
    let share = rig.grant("b", &[0], "1Gi", sliced());
    rig.prepare(&share).await.unwrap_err();
    assert_eq!(
        (rig.mig_mode(), rig.refused()),
        (MigMode::On, vec!["b".into()])
    );

    rig.fake.notes().refuses_to_undo = false;
    rig.run_for(LINGER * 2).await;
    assert_eq!(rig.mig_mode(), MigMode::OnDemand);
}

#[tokio::test(start_paused = true)]
async fn a_gpu_that_refuses_an_interval_gives_the_grant_back_until_a_try_works() {
    let rig = Rig::new().await;
    rig.fake.notes().refuses_to_make = true;
    let claim = rig.grant("a", &[0], "1Gi", long());
    rig.prepare(&claim).await.unwrap_err();
    assert_eq!(rig.refused(), ["a"]);
    rig.release(&claim);

    let plain = rig.prepared("b", &[0], "1Gi", sliced()).await;
    rig.finish(&plain).await;
    rig.run_for(MINUTES).await;
    assert_eq!(
        (rig.no_interval().is_some(), rig.mig_mode()),
        (true, MigMode::OnDemand)
    );

    rig.fake.notes().refuses_to_make = false;
    rig.run_for(MINUTES).await;
    assert_eq!(rig.no_interval(), None);
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn an_interval_that_fails_for_a_moment_is_not_refused() {
    let rig = Rig::new().await;
    rig.fake.notes().refuses_to_make = true;
    let claim = rig.grant("a", &[0], "1Gi", long());
    let pass = async {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(rig.no_interval(), None);
        rig.fake.notes().refuses_to_make = false;
    };
    tokio::join!(rig.prepare(&claim), pass).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_refused_interval_is_tried_again_beside_the_claims_that_have_it() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "1Gi", long()).await;
    let setups = rig.setups();
    rig.fake.notes().refuses_to_make = true;
    let claim = rig.grant("b", &[0], "1Gi", long());
    rig.prepare(&claim).await.unwrap_err();
    rig.release(&claim);
    assert!(rig.no_interval().is_some());

    rig.fake.notes().refuses_to_make = false;
    rig.run_for(MINUTES).await;
    assert_eq!((rig.no_interval(), rig.setups()), (None, setups));
}
