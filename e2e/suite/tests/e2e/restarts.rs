//! Losing the plugin or the controller under running pods.

use aliquot_e2e::{Node, controller, until};
use nvidia_sim_protocol::Timeslice;

#[test]
#[ignore = "needs a cluster"]
fn a_new_plugin_takes_over_what_the_last_one_set_up() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace();
    let mps = "{sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 1Gi}}}";
    let claim = namespace.claim(&[mps.into()]);
    let client = namespace.pod("client").claim(&claim).holding().create();
    let sliced = "{memory: 1Gi, sharing: {timeSlicingConfig: {interval: Long}}}";
    let sliced = namespace.pod("sliced").gpu(sliced).holding().create();
    let uuid = sliced.report().remove(0).uuid;
    client.report();
    let (daemons, before) = (node.daemons(), node.driver().mps_servers.remove(0));

    node.restart_plugin();

    let later = namespace.pod("later").claim(&claim).filling().create();
    assert_eq!(later.report()[0].limit_mib(), 1024);
    let after = node.driver().mps_servers.remove(0);
    assert_eq!((after.pid, after.clients.len()), (before.pid, 2));
    assert_eq!(node.daemons(), daemons);
    assert_eq!(node.driver_gpu(&uuid).timeslice, Timeslice::Long);
    assert!(client.is_running() && sliced.is_running());

    namespace.clear();
    node.wait_until_as_found();
}

#[test]
#[ignore = "needs a cluster"]
fn a_new_controller_counts_what_is_held_and_frees_what_was_let_go() {
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let namespace = node.namespace();
    let uuid = node.leave_one_gpu(&namespace);
    let half = |name| namespace.pod(name).gpu("{memory: 50%}").holding();
    let [staying, leaving] = ["staying", "leaving"].map(|name| half(name).start());

    let stopped = controller::scale(&nodes, 0);
    leaving.delete();
    let next = half("next").create();
    assert_eq!(staying.probe()[0].uuid, uuid);
    assert_eq!(next.node(), None);

    drop(stopped);
    assert_eq!(next.report()[0].uuid, uuid);
    half("one-too-many").create().wait_for_verdict("NoRoom");
    assert_eq!(node.driver_gpu(&uuid).processes.len(), 2);
}

#[test]
#[ignore = "needs a cluster"]
fn one_replica_allocates_and_another_takes_over_from_it() {
    let nodes = Node::lease_all();
    let _two = controller::scale(&nodes, 2);
    let namespace = nodes[0].namespace();
    let leader = controller::leader();
    let before = namespace.pod("before").gpu("{memory: 1Gi}").start();
    for replica in controller::replicas() {
        let allocated = replica.log().contains(namespace.name());
        assert_eq!(allocated, replica.name() == leader.name());
    }

    leader.delete();
    let after = namespace.pod("after").gpu("{memory: 1Gi}").start();
    assert!(controller::leader().log().contains(after.name()));
    before.delete();
    until("its grant to go", || nodes[0].grants().len() == 1);
}
