//! One GPU, going from one mode to the next.

use aliquot_e2e::{Node, Pod, until};
use nvidia_sim_protocol::ComputeMode::{Default, ExclusiveProcess};
use nvidia_sim_protocol::Timeslice;

const MPS: &str = "{memory: 1Gi, sharing: {strategy: MPS}}";
const SLICED: &str = "{memory: 1Gi, sharing: {timeSlicingConfig: {interval: Long}}}";

#[test]
#[ignore = "needs a cluster"]
fn a_gpu_goes_from_mps_to_time_slicing_to_whole_and_back() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);

    let mut previous: Option<Pod> = None;
    for (name, config, mode, timeslice) in [
        ("mps", MPS, ExclusiveProcess, Timeslice::Default),
        ("sliced", SLICED, Default, Timeslice::Long),
        ("whole", "{}", Default, Timeslice::Default),
        ("mps-again", MPS, ExclusiveProcess, Timeslice::Default),
    ] {
        let pod = namespace.pod(name).gpu(config).holding().create();
        if let Some(previous) = previous {
            pod.wait_for_verdict("NoRoom");
            previous.delete();
        }
        let (seen, mps) = (pod.report().remove(0), config == MPS);
        assert_eq!((&seen.uuid, seen.mps), (&uuid, mps), "{name}");
        let gpu = node.driver_gpu(&uuid);
        assert_eq!((gpu.compute_mode, gpu.timeslice), (mode, timeslice));
        assert_eq!(node.daemons().len(), usize::from(mps), "{name}");
        previous = Some(pod);
    }

    namespace.clear();
    node.wait_until_as_found();
}

#[test]
#[ignore = "needs a cluster"]
fn a_compute_mode_that_an_admin_set_is_put_back() {
    let node = Node::lease();
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let _preset = node.preset(&uuid, "--compute-mode ExclusiveProcess");

    let pod = namespace.pod("pod").gpu("{memory: 1Gi}").holding().create();
    pod.report();
    assert_eq!(pod.probe()[0].uuid, uuid, "a second process gets in");
    assert_eq!(node.driver_gpu(&uuid).compute_mode, Default);

    pod.delete();
    until("the admin's mode", || {
        node.driver_gpu(&uuid).compute_mode == ExclusiveProcess
    });
}
