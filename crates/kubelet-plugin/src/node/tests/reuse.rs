//! A claim never gets a daemon or a MIG instance in the state in which another claim left it.

use super::rig::{LINGER, Rig, mps};

#[tokio::test(start_paused = true)]
async fn a_daemon_is_reset_once_its_last_claim_has_left() {
    let rig = Rig::new().await;
    let first = rig.prepared("a", &[0], "1Gi", mps()).await;
    let second = rig.prepared("b", &[0], "1Gi", mps()).await;
    let daemon = rig.setups();

    rig.finish(&first).await;
    rig.run_for(LINGER / 4).await;
    assert!(rig.fake.notes().resets.is_empty());

    rig.finish(&second).await;
    rig.run_for(LINGER / 4).await;
    assert_eq!(rig.fake.notes().resets, daemon);
    rig.prepared("c", &[0], "1Gi", mps()).await;
    assert_eq!(rig.setups(), daemon);
    assert_eq!(rig.fake.notes().resets, daemon);
}

#[tokio::test(start_paused = true)]
async fn a_restart_of_the_plugin_does_not_skip_that() {
    let rig = Rig::new().await;
    rig.finish(&rig.prepared("a", &[0], "1Gi", mps()).await)
        .await;
    let rig = rig.restart().await;
    rig.prepared("b", &[0], "1Gi", mps()).await;
    let daemon = rig.setups();
    assert_eq!(rig.fake.notes().resets, daemon);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_that_cannot_be_reset_is_replaced() {
    let rig = Rig::new().await;
    rig.fake.notes().resets_fail = true;
    let first = rig.prepared("a", &[0], "1Gi", mps()).await;
    let old = rig.setups();
    rig.finish(&first).await;
    rig.prepared("b", &[0], "1Gi", mps()).await;
    assert!(matches!(&rig.setups()[..], [new] if !old.contains(new)));
}

#[tokio::test(start_paused = true)]
async fn an_instance_is_made_anew_for_a_claim_that_follows_at_once() {
    let rig = Rig::new().await;
    let first = rig.grant_instance("a", 1, 0);
    rig.prepare(&first).await.unwrap();
    let old = rig.setups();
    rig.finish(&first).await;
    let second = rig.grant_instance("b", 1, 0);
    rig.prepare(&second).await.unwrap();
    let kept = rig.setups().into_iter().filter(|id| old.contains(id));
    assert_eq!((rig.setups().len(), kept.count()), (2, 1));
}
