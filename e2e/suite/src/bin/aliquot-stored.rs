//! Adds this release's directory to `e2e/stored`.
//!
//! It brings a node into every state that is stored, and leaves it so. Run it on a cluster of its
//! own, with `make stored`.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, process};

use aliquot_api::{AliquotConfig, ENTITLEMENT_PREFIX, GpuBudget, PARENT_LABEL};
use aliquot_e2e::{
    DeviceClass, Local, Namespace, Node, Pod, controller, create_global, eventually, gpu, kubectl,
    until, yaml,
};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};

const DIR: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../stored/",
    env!("CARGO_PKG_VERSION")
);

const CHECKPOINT: &str = "var/lib/kubelet/plugins/gpu.aliquot.dev/checkpoint.json";

/// The controller never writes the first, and the simulated GPUs are on no PCI bus.
const UNREACHABLE: [&str; 2] = [
    "gpucatalog.spec.classes.units.cost.classes",
    "nodeallocationstate.status.gpus.pcieRoot",
];

const CUSTOM_RESOURCES: [&str; 5] = [
    "aliquotconfig",
    "gpuallowance",
    "gpubudget",
    "gpucatalog",
    "nodeallocationstate",
];

const CONFIG: &str = "{metadata: {name: default}, spec: {maxClaimsPerGpu: 32,
    placement: {node: Binpack, gpu: Binpack}, managedMemory: {quantumSeconds: 5}}}";

const CLASS: &str = r#"{metadata: {name: small, annotations: {aliquot.dev/display-name: Small,
        aliquot.dev/description: A seventh of a GPU, aliquot.dev/max-per-pod: "2",
        aliquot.dev/entitlement: research}},
    spec: {selectors: [{cel: {expression: 'device.driver == "gpu.aliquot.dev"'}}],
        config: [{opaque: {driver: gpu.aliquot.dev, parameters:
            {apiVersion: aliquot.dev/v1alpha1, kind: GpuConfig, mig: {profile: 1g.10gb}}}}]}}"#;

const BUDGET: &str = "{metadata: {name: total},
    spec: {limits: {memory: 900Gi, compute: 900, gpus: 20, classes: {small: 2}}}}";

fn main() {
    assert!(
        !Path::new(DIR).exists(),
        "this release has its directory already"
    );
    let local = Local::cluster().expect("this needs the local cluster");
    let node = Node::lease().with_gpus(9);
    let uuids = Vec::from_iter(node.gpus().iter().map(|gpu| gpu.uuid.as_str()));

    let _config = create_global::<AliquotConfig>(yaml(CONFIG));
    let _class = DeviceClass::from_manifest(yaml(CLASS));
    let _preset = node.preset(
        uuids[0],
        "--compute-mode ExclusiveProcess --timeslice Short",
    );
    let _instances = node.admin_mig(uuids[7], &["3g.40gb 4", "1g.10gb 0 --bare"]);
    let (parent, orphan) = (node.namespace(), node.namespace());
    let namespace = node.namespace().with_admin_access();
    let label = |of: &Namespace<'_>, label: String| kubectl(&["label", "ns", of.name(), &label]);
    label(&namespace, format!("{PARENT_LABEL}={}", parent.name()));
    for tenant in [&parent, &namespace] {
        label(tenant, format!("{ENTITLEMENT_PREFIX}research=true"));
    }
    label(&orphan, format!("{PARENT_LABEL}=missing"));
    for tenant in [&namespace, &orphan] {
        tenant.create::<GpuBudget>(yaml(BUDGET));
    }

    let leaving = namespace.pod("leaving");
    let leaving = leaving
        .gpu(gpu("{memory: 1Gi, sharing: {strategy: MPS}}").on(uuids[8]))
        .start();
    let supervisor = Pod::new(&node.system_pods("mps-daemon")[0]);
    hold_every_kind_of_claim(&namespace, &uuids);

    let mut files = BTreeMap::from([
        ("plan", on_node(&node, "run/aliquot/mps/*/plan.json")),
        ("devices", on_node(&node, "run/aliquot/mps/*/devices.json")),
        ("resourceclaim", objects("resourceclaim")),
        ("gpucatalog", objects("gpucatalog")),
    ]);

    let _outsider = node.outside_process(uuids[0], 64);
    until("the outsider", || {
        node.inventory().gpus[0].used_from_outside
    });
    let _lost = node.harm(uuids[1], "lose");
    until("the lost GPU", || node.inventory().problem.is_some());
    namespace.create::<PodDisruptionBudget>(yaml(
        "{metadata: {name: all}, spec: {minAvailable: 100, selector: {}}}",
    ));
    let upgrade = "nvidia.com/gpu-driver-upgrade-state=pod-deletion-required";
    kubectl(&["label", "node", node.name(), upgrade]);
    until("the node to close", || node.ledger().spec.closed.is_some());

    // The rest are passing states, which last while the programs that end them are paused.
    let kubelet = local.pause_kubelet(&node);
    leaving.delete_by_force();
    until("the release", || {
        node.grants().iter().any(|grant| grant.releasing)
    });
    let leader = controller::leader();
    let _paused = [&leader, &supervisor].map(|pod| local.pause(pod));
    drop(kubelet);
    let checkpoint = eventually("a daemon that is yet to be reset", || {
        Some(on_node(&node, CHECKPOINT)).filter(|found| found[0].to_string().contains("soiled"))
    });
    files.insert("checkpoint", checkpoint);
    until("the acknowledgement", || {
        (node.ledger().status).is_some_and(|status| !status.released.is_empty())
    });

    let mut missing = Vec::new();
    for kind in CUSTOM_RESOURCES {
        let found = files.entry(kind).or_insert_with(|| objects(kind));
        missing.extend(unset_fields(kind, &schema(kind), &Vec::from_iter(&*found)));
    }
    missing.retain(|field| !UNREACHABLE.contains(&field.as_str()));
    assert!(missing.is_empty(), "nothing here sets {missing:?}");
    fs::create_dir(DIR).expect("the directory can be made");
    for (name, found) in files {
        let text = format!("{:#}\n", json!(found));
        fs::write(format!("{DIR}/{name}.json"), text).expect("the file can be written");
    }
    // Nothing is put back, since the cluster goes.
    process::exit(0);
}

fn hold_every_kind_of_claim(namespace: &Namespace<'_>, uuids: &[&str]) {
    let sliced = "{memory: 2Gi, compute: 20, sharing: {timeSlicingConfig: {interval: Long}}}";
    let whole_mps = "{sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 2Gi,
        defaultActiveThreadPercentage: 50, multiUser: true, shmSize: 128Mi}}}";
    let mps = gpu("{memory: 25%, compute: 25, sharing: {strategy: MPS}}").count(2);
    for (name, request) in [
        ("whole", gpu("{}").on(uuids[1])),
        ("monitor", gpu("{}").on(uuids[1]).with("adminAccess: true")),
        ("whole-mps", gpu(whole_mps).on(uuids[2])),
        (
            "mps",
            mps.selecting("device.attributes['gpu.aliquot.dev'].index in [3, 4]"),
        ),
        (
            "managed",
            gpu("{memory: 60Gi, managedMemory: true}").on(uuids[5]),
        ),
        ("mig", gpu("{mig: {profile: 1g.10gb}}").on(uuids[6])),
        (
            "mig-mps",
            gpu("{mig: {profile: 3g.40gb}, sharing: {strategy: MPS}}").on(uuids[6]),
        ),
        ("admins-mig", gpu("{mig: {profile: 3g.40gb}}").on(uuids[7])),
    ] {
        namespace.pod(name).gpu(request).start();
    }

    let replica = namespace.pod("sliced").gpu(gpu(sliced).on(uuids[0]));
    let replica = replica.label("app", "sliced").spec("restartPolicy: Always");
    namespace.create::<ReplicaSet>(json!({
        "metadata": {"name": "sliced"},
        "spec": {"selector": {"matchLabels": {"app": "sliced"}}, "template": replica.manifest()},
    }));
    let is_replica = |pod: &Pod| pod.name().starts_with("sliced");
    eventually("the replica", || {
        namespace.pods().into_iter().find(is_replica)
    })
    .wait_until_running();
}

/// The JSON files that match `pattern`, below the node's root.
fn on_node(node: &Node, pattern: &str) -> Vec<Value> {
    let text = node.sh(&format!("cat /proc/1/root/{pattern}"));
    let values = serde_json::Deserializer::from_str(&text).into_iter();
    values
        .collect::<Result<_, _>>()
        .expect("the files are JSON")
}

/// With no more metadata than their names.
fn objects(kind: &str) -> Vec<Value> {
    let list = yaml(&kubectl(&[
        "get",
        kind,
        "--all-namespaces",
        "--output=json",
    ]));
    let mut objects = list["items"].as_array().expect("a list has items").clone();
    for object in &mut objects {
        object["metadata"] = json!({"name": object["metadata"]["name"]});
    }
    objects
}

fn schema(kind: &str) -> Value {
    let crd = format!("crd/{kind}s.aliquot.dev");
    let output = "--output=jsonpath={.spec.versions[0].schema.openAPIV3Schema}";
    yaml(&kubectl(&["get", &crd, output]))
}

/// The paths of the fields in `schema` that none of `values` has.
fn unset_fields(path: &str, schema: &Value, values: &[&Value]) -> Vec<String> {
    if values.is_empty() {
        return vec![path.into()];
    }
    if let Some(element) = schema.get("items").or(schema.get("additionalProperties")) {
        let items = values.iter().filter_map(|value| value.as_array()).flatten();
        let entries = values
            .iter()
            .filter_map(|value| value.as_object())
            .flatten();
        let elements = items.chain(entries.map(|(_, value)| value));
        return unset_fields(path, element, &Vec::from_iter(elements));
    }
    let fields = schema["properties"].as_object().into_iter().flatten();
    let unset = fields.flat_map(|(name, field)| {
        let set = values.iter().filter_map(|value| value.get(name));
        unset_fields(&format!("{path}.{name}"), field, &Vec::from_iter(set))
    });
    unset.collect()
}
