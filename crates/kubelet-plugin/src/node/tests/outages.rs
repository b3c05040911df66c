//! What the ledger says of daemons that cannot serve.

use super::rig::{LINGER, Rig, mps};
use crate::node::Machine;

/// Whether each GPU is reported with a daemon that cannot serve.
fn failures(rig: &Rig) -> Vec<bool> {
    let inventory = rig.fake.inventory().unwrap();
    let gpus = rig.node.status(inventory).inventory.gpus;
    gpus.iter().map(|gpu| gpu.mps_failure.is_some()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_daemon_is_reported_from_its_failure_until_it_is_back() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "1Gi", mps()).await;
    let own = rig.setups();
    rig.prepared("b", &[1], "1Gi", mps()).await;
    rig.fake.notes().applied.remove(&own[0]);
    rig.fake.notes().daemons_hang = true;
    rig.run_for(LINGER).await;
    assert_eq!(failures(&rig), [true, false]);

    rig.fake.notes().daemons_hang = false;
    rig.run_for(LINGER).await;
    assert_eq!(failures(&rig), [false, false]);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_cannot_start_is_reported_for_as_long_as_a_claim_is_booked_onto_it() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_fail = true;
    let claim = rig.grant("a", &[1], "1Gi", mps());
    rig.prepare(&claim).await.unwrap_err();
    rig.run_for(LINGER).await;
    assert_eq!(failures(&rig), [false, true]);

    rig.node.set_grants([].into());
    assert_eq!(failures(&rig), [false, false]);
}
