//! Whether a GPU or a MIG instance has been at work.

use std::thread::sleep;
use std::time::Duration;

use aliquot_api::MigPlacement;

use super::assert_fails_with;
use crate::fixture::{Node, eventually};

/// This is longer than the driver's sample period.
const MOMENT: Duration = Duration::from_millis(450);

const BURST: &str = "cuda-probe --kernels 20 --hold";

#[test]
fn a_burst_that_has_ended_is_work_in_any_period_that_reaches_back_to_it() {
    let node = Node::with_gpus("T4:1");
    let (nvml, gpu) = (node.open_nvml(), node.gpu(0));
    sleep(MOMENT);
    assert!(!nvml.work(&gpu, MOMENT * 100).unwrap().is_busy);

    let _worker = node.container(1000).start(BURST);
    let has_ended = || (node.state().gpus[0].processes.iter()).any(|it| it.busy_ms >= 20);
    eventually("the burst has ended", has_ended);
    sleep(MOMENT * 2);
    assert_eq!(nvml.activity(&gpu).unwrap().compute_percent, Some(0));
    assert!(!nvml.work(&gpu, MOMENT).unwrap().is_busy);
    let work = nvml.work(&gpu, MOMENT * 100).unwrap();
    assert!(work.is_busy && work.seen_for >= MOMENT * 2, "{work:?}");
}

#[test]
fn only_a_hopper_says_which_of_its_instances_have_worked() {
    let node = Node::with_gpus("H100:1,A100-40:1");
    let create = |gpu: usize, profile: &str, start: u8| {
        node.sim(&format!("gpu {gpu} enable-mig"));
        node.sim(&format!("gpu {gpu} create-instance {profile} {start}"));
        let (profile, size) = (profile.into(), 1);
        MigPlacement {
            profile,
            start,
            size,
        }
    };
    let both = [0, 1].map(|start| create(0, "1g.10gb", start));
    let (old, nvml) = (create(1, "1g.5gb", 0), node.open_nvml());
    assert_fails_with(nvml.instance_work(&node.gpu(1), &old), "counters");
    assert_fails_with(nvml.work(&node.gpu(0), MOMENT), "utilisation");

    let look = || {
        both.each_ref()
            .map(|at| nvml.instance_work(&node.gpu(0), at).unwrap())
    };
    assert_eq!(look().map(|it| it.seen_for), [Duration::ZERO; 2]);
    let state = node.state();
    let uuid = &state.gpus[0].mig.instances[1].compute_instances[0].uuid;
    let container = node.container(0).env("CUDA_VISIBLE_DEVICES", uuid);
    let (code, said) = container.run("cuda-probe --kernels 1");
    assert_eq!(code, 0, "{said}");
    sleep(MOMENT);
    assert_eq!(look().map(|it| it.is_busy), [false, true]);
    sleep(MOMENT);
    assert!(look().iter().all(|it| !it.is_busy && it.seen_for >= MOMENT));
}
