//! Claims whose grants change their size.

use aliquot_api::{Bytes, GpuUuid};

use super::rig::{LINGER, Rig, sliced};

#[tokio::test(start_paused = true)]
async fn the_node_refuses_growth_that_does_not_fit_beside_what_it_holds() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "10Gi", sliced()).await;
    rig.prepared("b", &[0], "40Gi", sliced()).await;
    rig.resize(&claim, 41);
    assert_eq!(rig.answer(&claim), None);
    rig.run_for(LINGER).await;
    let refusal = rig.answer(&claim).unwrap().refusal.unwrap();
    assert!(refusal.ends_with("at most 40Gi"), "{refusal}");
    assert_eq!(rig.limits(&claim), [10]);

    rig.resize(&claim, 40);
    assert_eq!(rig.answer(&claim), None);
    rig.run_for(LINGER).await;
    assert_eq!(rig.answer(&claim).unwrap().refusal, None);
    assert_eq!(rig.limits(&claim), [40]);
    let late = rig.grant("c", &[0], "1Gi", sliced());
    rig.prepare(&late).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn a_refusal_on_one_gpu_undoes_the_others_and_stands_through_a_restart() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0, 1], "10Gi", sliced()).await;
    rig.fake.notes().used = [(GpuUuid::new("GPU-1"), Bytes::gib(6))].into();
    rig.resize(&claim, 5);
    rig.run_for(LINGER).await;
    rig.fake.notes().used.clear();
    let rig = rig.restart().await;
    rig.edit_grant(&claim, |_| {});
    rig.run_for(LINGER).await;
    assert!(rig.answer(&claim).unwrap().refusal.is_some());
    assert_eq!(rig.limits(&claim), [10, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_prepared_at_its_new_size_only_once_the_node_has_been_told() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "10Gi", sliced());
    rig.resize(&claim, 20);
    assert_eq!(rig.answer(&claim).unwrap().refusal, None);
    rig.prepare(&claim).await.unwrap();
    assert!(rig.limits(&claim) == [20] && rig.answer(&claim).is_some());

    // The controller had read a refusal from before the claim was last unprepared.
    rig.edit_grant(&claim, |grant| *grant = grant.before_resize());
    rig.run_for(LINGER).await;
    assert_eq!(rig.limits(&claim), [10]);

    rig.resize(&claim, 30);
    rig.edit_grant(&claim, |grant| {
        let held = grant.before_resize();
        *grant = held.resizing_to(&held, None).widened(grant);
    });
    rig.run_for(LINGER).await;
    assert_eq!(rig.limits(&claim), [10]);
    rig.node.claims().unprepare(&claim).await.unwrap();
    rig.prepare(&claim).await.unwrap();
    assert_eq!((rig.limits(&claim), rig.answer(&claim)), (vec![10], None));
}
