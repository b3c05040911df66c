//! A pod's own rules, among so many nodes that trying each in turn would take far too long.

use std::collections::BTreeMap;
use std::time::Instant;

use aliquot_e2e::{
    FakeNode, Fleet, Namespace, Node, Pod, PodBuilder, controller, create_global, gpu, until, yaml,
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use nvidia_sim_protocol::Model;

const NODES: usize = 200;
const ZONES: usize = 4;
const REPLICAS: usize = 20;
const ZONE: &str = "topology.kubernetes.io/zone";

/// Left to itself, this would put every pod on the fullest node.
const PACKED: &str = "{memory: 25%, placement: {node: Binpack}}";

#[test]
#[ignore = "needs a cluster"]
fn among_200_nodes_a_pod_is_placed_where_it_can_run_at_the_first_try() {
    let real = Node::lease();
    let fleet = Fleet::new(&real, NODES, |n, name| {
        FakeNode::new(name, &[Model::H100; 8]).label(ZONE, &format!("zone-{}", n * ZONES / NODES))
    });
    let namespace = real.namespace();
    let claim = namespace.template(&[gpu(PACKED)]);
    let pod = |name: &str| namespace.pod(name).claim(&claim).among(&fleet);
    let replicas = |app: &str, rule: &str| {
        let pods = (0..REPLICAS).map(|n| pod(&format!("{app}-{n}")).label("app", app).spec(rule));
        let pods: Vec<_> = pods.map(PodBuilder::create).collect();
        Vec::from_iter(pods.iter().map(Pod::wait_until_bound))
    };

    let rule = "affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [
        {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: apart}}}]}}";
    let nodes = timed("20 anti-affine replicas bound", || replicas("apart", rule));
    assert_eq!(counts(nodes), [1; REPLICAS]);

    let rule = format!(
        "topologySpreadConstraints: [{{topologyKey: {ZONE}, maxSkew: 1,
            whenUnsatisfiable: DoNotSchedule, labelSelector: {{matchLabels: {{app: spread}}}}}}]"
    );
    let nodes = timed("20 replicas bound across zones", || {
        replicas("spread", &rule)
    });
    let zones = nodes.iter().map(|name| {
        let node = fleet.nodes.iter().find(|node| node.name == *name);
        node.unwrap().labels[ZONE].to_string()
    });
    assert_eq!(counts(zones), [REPLICAS / ZONES; ZONES]);

    // These two may go to any node, as far as selectors and taints are concerned.
    let anywhere = |name| pod(name).spec("{nodeSelector: null, terminationGracePeriodSeconds: 1}");
    let _volume = bound_volume(&namespace, real.name());
    let stored = anywhere("stored")
        .spec("volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]")
        .main("volumeMounts: [{name: data, mountPath: /data}]");
    let named = anywhere("named").spec(&format!("nodeName: {}", real.name()));
    for (what, pod) in [("a volume on one node", stored), ("a nodeName", named)] {
        let pod = timed(&format!("A pod with {what} running"), || pod.start());
        assert!(real.granted_gpus().contains(&pod.probe()[0].uuid));
    }

    // The scheduler may bind a pod out of turn, before its zone is due, and so refuse it once.
    let log = controller::leader().log();
    let tries = |app| {
        log.matches(&format!("allocating claim={}/{app}-", namespace.name()))
            .count()
    };
    assert_eq!(["apart", "stored", "named"].map(tries), [REPLICAS, 1, 1]);
    eprintln!(
        "The replicas across zones took {} allocations",
        tries("spread")
    );
}

/// The target is 10 s. Only the harness's far longer deadline fails the test, as the machine may
/// be busy.
fn timed<T>(what: &str, run: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = run();
    eprintln!("{what} after {:.1?}", start.elapsed());
    result
}

/// How often each different value occurs.
fn counts(values: impl IntoIterator<Item = String>) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts.into_values().collect()
}

/// Makes the PersistentVolumeClaim `data`, whose volume only `node` can reach.
fn bound_volume(namespace: &Namespace<'_>, node: &str) -> impl Drop + use<> {
    let name = namespace.name();
    let volume = create_global::<PersistentVolume>(yaml(&format!(
        "{{metadata: {{name: {name}}}, spec: {{
            accessModes: [ReadWriteOnce], capacity: {{storage: 1Mi}}, hostPath: {{path: /tmp}},
            nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [
                {{key: kubernetes.io/hostname, operator: In, values: [{node}]}}]}}]}}}}}}}}"
    )));
    namespace.create::<PersistentVolumeClaim>(yaml(&format!(
        "{{metadata: {{name: data}}, spec: {{volumeName: {name}, storageClassName: '',
            accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Mi}}}}}}}}"
    )));
    until("the volume to be bound", || {
        let status = namespace.get::<PersistentVolumeClaim>("data").status;
        status.and_then(|status| status.phase).as_deref() == Some("Bound")
    });
    volume
}
