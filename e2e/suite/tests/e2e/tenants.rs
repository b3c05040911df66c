//! What a tenant, with rights to one namespace, can see and change.

use std::process::Command;
use std::time::Duration;

use aliquot_api::{API_VERSION, DRIVER};
use aliquot_e2e::{
    DeviceClass, Namespace, Node, gpu, kubectl, output_of, run, until, within, yaml,
};
use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};

use crate::assert_mentions;
use crate::budgets::{child, label, limit};

/// A service account that is `admin` of one namespace, and may patch the namespace itself.
struct Tenant {
    namespace: String,
    kubeconfig: tempfile::NamedTempFile,
}

impl Tenant {
    fn of(namespace: &Namespace<'_>) -> Self {
        let namespace = namespace.name();
        let account = format!("--serviceaccount={namespace}:default");
        let create = |args: &[&str]| kubectl(&[&["create", "-n", namespace], args].concat());
        create(&["rolebinding", "admin", "--clusterrole=admin", &account]);
        create(&[
            "role",
            "label",
            "--verb=get,patch",
            "--resource=namespaces,namespaces/status",
        ]);
        create(&["rolebinding", "label", "--role=label", &account]);

        let mut config = yaml(&kubectl(&["config", "view", "--minify", "--flatten"]));
        config["users"][0]["user"] = json!({"token": create(&["token", "default"]).trim()});
        config["contexts"][0]["context"]["namespace"] = json!(namespace);
        let kubeconfig = tempfile::NamedTempFile::new().expect("a file can be made");
        serde_json::to_writer(&kubeconfig, &config).expect("it can be written");
        Self {
            namespace: namespace.into(),
            kubeconfig,
        }
    }

    /// What `kubectl` prints if it succeeds, or else its complaint.
    fn kubectl(&self, args: &str) -> Result<String, String> {
        let mut kubectl = Command::new("kubectl");
        kubectl.env("KUBECONFIG", self.kubeconfig.path());
        output_of(kubectl.args(args.split(' ')))
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_tenant_reads_its_budget_and_changes_neither_that_nor_its_place() {
    let node = Node::lease();
    let parent = node.namespace();
    let team = child(&node, &parent);
    limit(&team, "{gpus: 2}");
    let tenant = Tenant::of(&team);
    let (own, above) = (&tenant.namespace, parent.name());
    until("the tenant to see its budget", || {
        tenant
            .kubectl("get gpubudgets")
            .is_ok_and(|table| table.contains("0/2"))
    });
    tenant
        .kubectl(&format!("label namespace {own} colour=blue"))
        .unwrap();

    let orphan = r#"--type=merge --patch={"metadata":{"labels":{"aliquot.dev/parent":null}}}"#;
    let by_policy = "may create GpuBudgets";
    for (command, refusal) in [
        ("delete gpubudget gpus".to_owned(), "cannot delete"),
        ("annotate gpubudget gpus a=b".to_owned(), "cannot patch"),
        (format!("get gpubudgets -n {above}"), "cannot list"),
        (format!("get gpuallowances -n {above}"), "cannot list"),
        ("get nodeallocationstates".to_owned(), "cannot list"),
        (
            format!("label namespace {own} aliquot.dev/parent-"),
            by_policy,
        ),
        (
            format!("label namespace {own} --overwrite aliquot.dev/parent=default"),
            by_policy,
        ),
        (
            format!("label namespace {own} entitlement.aliquot.dev/gold=true"),
            by_policy,
        ),
        (
            format!("label namespace {own} entitlement.aliquot.dev/admin-access=true"),
            by_policy,
        ),
        (
            format!("patch namespace {own} --subresource=status {orphan}"),
            by_policy,
        ),
    ] {
        assert_mentions(&tenant.kubectl(&command).expect_err(&command), &[refusal]);
    }

    // Other drivers' operators set this label with no more rights than this tenant has.
    let for_all_drivers = "resource.kubernetes.io/admin-access=true";
    (tenant.kubectl(&format!("label namespace {own} {for_all_drivers}"))).unwrap();
    let monitor = team.pod("monitor").gpu(gpu("{}").with("adminAccess: true"));
    let reason = monitor.create().wait_for_verdict("NotEntitled");
    assert_mentions(&reason, &["entitlement.aliquot.dev/admin-access"]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_tenant_sees_the_catalog_with_what_its_ancestors_budget_leaves() {
    let node = Node::lease().with_gpus(2);
    let parent = node.namespace();
    let [team, sibling] = [(); 2].map(|()| child(&node, &parent));
    limit(&parent, "{memory: 14Gi}");
    let name = format!("{}-small", team.name());
    let uuid = &node.gpus()[0].uuid;
    let class = DeviceClass::from_manifest(yaml(&format!(
        r#"{{metadata: {{name: {name}, annotations:
            {{aliquot.dev/entitlement: gold, aliquot.dev/max-per-pod: "1"}}}},
        spec: {{
          selectors: [{{cel: {{expression: 'device.driver == "{DRIVER}"'}}}},
            {{cel: {{expression: 'device.attributes["{DRIVER}"].uuid == "{uuid}"'}}}}],
          config: [{{opaque: {{driver: {DRIVER},
            parameters: {{apiVersion: {API_VERSION}, kind: GpuConfig, memory: 4Gi,
              sharing: {{strategy: MPS}}}}}}}}]}}}}"#
    )));
    let tenant = Tenant::of(&team);
    let wait_for = |budget: &str, left: u64, free: u64| {
        within(Duration::from_secs(30), || {
            let report = yaml(&tenant.kubectl("aliquot catalog -o json")?);
            let mut classes = report["classes"].as_array().into_iter().flatten();
            let class = classes.find(|class| class["name"] == *name);
            let class = class.unwrap_or(&Value::Null);
            let found = json!([class["budget"], class["remainingBudget"], class["free"]]);
            (found == json!([budget, left, free]))
                .then_some(())
                .ok_or(report.to_string())
        });
    };
    let units = node.gpus()[0].bookable_memory.as_mib() / 4096;
    wait_for("NotEntitled", 0, units);
    let pod = team.pod("small").gpu(gpu("{}").class(&class)).create();
    assert_mentions(&pod.wait_for_verdict("NotEntitled"), &[&name, "gold=true"]);

    for namespace in [&parent, &team] {
        label(namespace, "entitlement.aliquot.dev/gold=true");
    }
    pod.wait_until_running();
    // All that is left of the GPU is under the team's own daemon.
    wait_for("Available", 2, units - 1);

    sibling
        .pod("neighbour")
        .gpu(gpu("{memory: 8Gi}").on(node.gpus()[1].uuid.as_str()))
        .start();
    wait_for("Spent", 0, units - 1);

    let table = tenant.kubectl("aliquot catalog").unwrap();
    assert_mentions(&table, &["0 (spent)", "memory 2Gi"]);
    let readable = tenant
        .kubectl("get gpucatalogs,gpuallowances -o yaml")
        .unwrap();
    for secret in [node.name(), uuid.as_str(), sibling.name(), parent.name()] {
        assert!(!readable.contains(secret), "{secret} is in {readable}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn claims_that_other_pods_were_given_take_no_pod_past_its_classs_maximum() {
    let node = Node::lease();
    let namespace = node.namespace();
    let class = DeviceClass::new("{memory: 1Gi}");
    kubectl(&[
        "annotate",
        "deviceclass",
        class.name(),
        "aliquot.dev/max-per-pod=1",
    ]);
    let claims = [0, 1]
        .map(|at| namespace.claim(&[gpu("{}").class(&class).on(node.gpus()[at].uuid.as_str())]));
    let greedy = || {
        let pod = namespace.pod("greedy").claim(&claims[0]).claim(&claims[1]);
        namespace.dry_run::<core::Pod>(pod.manifest())
    };
    let gated = namespace.pod("gated").claim(&claims[0]).claim(&claims[1]);
    let gates = "{schedulingGates: [{name: example.com/first}, {name: example.com/last}]}";
    gated.spec(gates).create();
    let remove_gate = || {
        let patch = r#"--patch=[{"op":"remove","path":"/spec/schedulingGates/0"}]"#;
        let within = format!("--namespace={}", namespace.name());
        run(
            "kubectl",
            &["patch", "pod/gated", &within, "--type=json", patch],
        )
    };
    namespace.pod("a").claim(&claims[0]).start();
    greedy().expect("the allocator has a say in its second claim");
    namespace.pod("b").claim(&claims[1]).start();
    assert_mentions(&greedy().unwrap_err(), &["allows 1 for each pod"]);
    remove_gate().expect("the other gate still holds the pod back");
    assert_mentions(&remove_gate().unwrap_err(), &["allows 1 for each pod"]);
}
