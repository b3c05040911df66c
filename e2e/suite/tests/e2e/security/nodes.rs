//! What a node's credentials can do. Each write is a dry run, made with a real pod-bound token.

use std::process::Command;

use aliquot_api::NodeAllocationState;
use aliquot_e2e::{
    FakeNode, Fleet, Namespace, Node, Pod, SYSTEM_NAMESPACE, Undo, block_on, kubectl, until, yaml,
};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::config::{AuthInfo, Kubeconfig};
use kube::{Api, Client, Config};
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};

use crate::assert_mentions;

const ACCOUNT: &str = "aliquot-kubelet-plugin";
const ID: &str = "0123456789ab";

/// Acts as the plugin's account, from `pod` or from nowhere.
fn client(namespace: &str, pod: Option<&Pod>) -> Client {
    let mut create = vec!["create", "token", ACCOUNT, "-n", namespace];
    if let Some(pod) = pod {
        create.extend(["--bound-object-kind=Pod", "--bound-object-name", pod.name()]);
    }
    let token = kubectl(&create);
    let kubeconfig = Kubeconfig::from_env().unwrap().unwrap();
    block_on(async {
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
        let mut config = config.unwrap();
        config.auth_info = AuthInfo {
            token: Some(token.trim().into()),
            ..AuthInfo::default()
        };
        config.default_namespace = namespace.into();
        config.try_into().unwrap()
    })
}

/// `admitted`, or the refusal.
pub fn outcome<T>(call: impl Future<Output = kube::Result<T>>) -> String {
    block_on(call).map_or_else(|error| error.to_string(), |_| "admitted".into())
}

fn dry_run() -> PostParams {
    PostParams {
        dry_run: true,
        ..PostParams::default()
    }
}

/// The built-in template, as the plugin on `node` would fill it in.
fn daemon(node: &str) -> Value {
    let template = include_str!("../../../../../templates/mps-daemon.yaml.hbs");
    let (_comment, text) = template.split_once('\n').unwrap();
    let text = (text.replace("{{name}}", "aliquot-mps-{{id}}"))
        .replace("{{id}}", ID)
        .replace("{{node}}", node);
    yaml(&text.replace("{{", "/").replace("}}", ""))
}

/// Creates `daemon` with the YAML `value` at `path`, in which `pod` and `main` are short forms.
fn create_edited(client: &Client, daemon: &Value, path: &str, value: &str) -> String {
    let path = (path.replace("main.", "pod.containers.0.")).replace("pod.", "spec.template.spec.");
    let mut daemon = daemon.clone();
    let field = path
        .split('.')
        .fold(&mut daemon, |parent, step| match step {
            "0" => &mut parent[0],
            step => &mut parent[step.replace('~', ".")],
        });
    *field = yaml(value);
    let daemon: Deployment = serde_json::from_value(daemon).unwrap();
    outcome(Api::default_namespaced(client.clone()).create(&dry_run(), &daemon))
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_can_create_only_a_daemon_that_reaches_no_further_than_the_node() {
    let node = Node::lease();
    let client = client(SYSTEM_NAMESPACE, Some(&node.plugin()));
    let daemon = daemon(node.name());
    let cases = include_str!("daemons.txt").lines().skip(1);
    let wrong = cases.filter(|line| !line.is_empty()).filter_map(|line| {
        let case = Vec::from_iter(line.split('|').map(str::trim));
        let outcome = create_edited(&client, &daemon, case[1], case[2]);
        (!outcome.contains(case[0])).then(|| format!("{line}: {outcome}"))
    });
    assert_eq!(Vec::from_iter(wrong), [""; 0]);

    let from_nowhere = self::client(SYSTEM_NAMESPACE, None);
    let outcome = create_edited(&from_nowhere, &daemon, "spec.replicas", "1");
    assert_mentions(&outcome, &["only on itself"]);
}

/// Installs the chart's policies for `namespace`, and returns a client of that installation's plugin.
fn install(namespace: &Namespace<'_>, options: &[&str]) -> (Client, Undo<'static>) {
    let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/aliquot");
    let mut helm = Command::new("helm");
    helm.args(["template", chart, "-s", "templates/node-policies.yaml"]);
    let output = helm.args(["-n", namespace.name()]).args(options).output();
    let policies = String::from_utf8(output.unwrap().stdout).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let own_names = policies.replace("aliquot-node", namespace.name());
    std::fs::write(&file, own_names).unwrap();
    let apply = move |verb| drop(kubectl(&[verb, "-f", file.path().to_str().unwrap()]));
    apply("create");
    let undo = Undo::new(move || apply("delete"));

    namespace.create::<ServiceAccount>(json!({"metadata": {"name": ACCOUNT}}));
    namespace.create::<RoleBinding>(json!({
        "metadata": {"name": ACCOUNT},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT}],
    }));
    let pod = namespace.pod("plugin");
    let pod = pod.spec(&format!("serviceAccountName: {ACCOUNT}")).create();
    pod.wait_until_bound();
    (client(namespace.name(), Some(&pod)), undo)
}

#[test]
#[ignore = "needs a cluster"]
fn an_admins_template_may_add_labels_and_a_daemon_of_any_template_can_be_deleted() {
    let node = Node::lease();
    let namespace = node.namespace();
    let template = "--set=mps.template=team: ml\n'example.com/note': x\n# controller";
    let (client, _policies) = install(&namespace, &[template, "--set=image.pullSecrets={pull}"]);
    let daemon = daemon(node.name());
    let create = |path: &str, value| create_edited(&client, &daemon, path, value);
    let label = |key| format!("spec.template.metadata.labels.{key}");
    until("the policies to take effect", || {
        create(&label("team"), "web").contains("only the labels")
    });

    for (path, value, expected) in [
        (&*label("team"), "ml", "admitted"),
        (
            "spec.template.metadata.annotations",
            "{example.com/note: any}",
            "admitted",
        ),
        ("pod.imagePullSecrets", "[{name: pull}]", "admitted"),
        (
            &label("app~kubernetes~io/component"),
            "controller",
            "only the labels",
        ),
    ] {
        assert_mentions(&create(path, value), &[expected]);
    }

    let deployments = Api::<Deployment>::default_namespaced(client.clone());
    for (name, on, expected) in [
        ("aliquot-mps-old", node.name(), "admitted"),
        ("aliquot-mps-theirs", "another", "only its own MPS daemons"),
        (
            "aliquot-controller",
            node.name(),
            "only its own MPS daemons",
        ),
    ] {
        let mut old = self::daemon(on);
        old["metadata"]["name"] = name.into();
        old["spec"]["replicas"] = 0.into();
        old["spec"]["template"]["spec"]["serviceAccountName"] = "default".into();
        namespace.create::<Deployment>(old);
        let deleted = outcome(deployments.delete(name, &DeleteParams::default().dry_run()));
        assert_mentions(&deleted, &[expected]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_can_write_only_its_own_status_and_only_of_a_sensible_size() {
    let node = Node::lease();
    let other = Fleet::new(&node, 1, |_, name| FakeNode::new(name, &[Model::T4]));
    let ledgers = Api::<NodeAllocationState>::all(client(SYSTEM_NAMESPACE, Some(&node.plugin())));
    let params = PatchParams::default().dry_run();
    let write = |ledger, status: Value| {
        outcome(ledgers.patch_status(ledger, &params, &Patch::Merge(json!({"status": status}))))
    };

    let (gpu, problem) = (json!(node.gpus()[0]), json!({"problem": "none"}));
    assert_eq!(
        write(node.name(), json!({"gpus": vec![&gpu; 64]})),
        "admitted"
    );
    assert_mentions(
        &write(&other.nodes[0].name, problem),
        &["only its own ledger"],
    );

    let mut long = gpu.clone();
    long["productName"] = "x".repeat(129).into();
    let profile =
        json!({"name": "1g", "memory": "1Gi", "compute": 1, "size": 1, "starts": [0], "most": 1});
    for absurd in [
        json!({"gpus": vec![&gpu; 65]}),
        json!({"gpus": [long]}),
        json!({"migProfiles": {"x": vec![profile; 33]}}),
    ] {
        assert_mentions(&write(node.name(), absurd), &["may report at most"]);
    }
    let emptied = Patch::Merge(json!({"spec": {"grants": null}}));
    assert_mentions(
        &outcome(ledgers.patch(node.name(), &params, &emptied)),
        &["forbidden"],
    );
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_can_record_events_only_in_its_own_name() {
    let node = Node::lease();
    let events = Api::namespaced(client(SYSTEM_NAMESPACE, Some(&node.plugin())), "default");
    for (author, kind, name, expected) in [
        (node.name(), "Node", node.name(), "admitted"),
        (node.name(), "Pod", "web", "admitted"),
        ("another", "Pod", "web", "in its own name"),
        (node.name(), "Node", "another", "only about itself"),
        (node.name(), "Service", "web", "only about itself"),
    ] {
        let event = json!({
            "metadata": {"name": "test"},
            "eventTime": "2030-01-01T00:00:00.000000Z",
            "type": "Normal", "reason": "Test", "action": "Test",
            "reportingController": "aliquot.dev/kubelet-plugin",
            "reportingInstance": author,
            "regarding": {"kind": kind, "name": name, "namespace": "default"},
        });
        let event: Event = serde_json::from_value(event).unwrap();
        assert_mentions(&outcome(events.create(&dry_run(), &event)), &[expected]);
    }
}
