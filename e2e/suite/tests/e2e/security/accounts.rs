//! The rights of Aliquot's own pods, and who may read their ports.

use aliquot_api::{CLI_ACCOUNT, DRIVER, HTTP_PORT};
use aliquot_e2e::{Node, Pod, SYSTEM_NAMESPACE, block_on, client, controller, token};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::ListParams;
use kube::{Api, Client, Config};
use serde_json::json;

use crate::assert_mentions;

/// `what` is a verb, a group, a resource, perhaps a subresource, and perhaps a name.
fn may(account: &str, namespace: &str, what: &str) -> bool {
    let mut words = what.split(' ');
    let mut attributes = json!({"namespace": namespace});
    for field in ["verb", "group", "resource", "subresource", "name"] {
        attributes[field] = words.next().unwrap_or("").trim_matches('-').into();
    }
    let user = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:aliquot-{account}");
    let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
    let review: SubjectAccessReview = serde_json::from_value(review).unwrap();
    let reviews = Api::all(client());
    let review = block_on(reviews.create(&Default::default(), &review));
    review.unwrap().status.unwrap().allowed
}

#[test]
#[ignore = "needs a cluster"]
fn each_account_has_its_own_rights_and_no_others() {
    let (own, other) = (SYSTEM_NAMESPACE, "default");
    for (account, namespace, what, allowed) in [
        // Kubernetes asks for these two from 1.36 on, so no other test would miss them.
        (
            "controller",
            other,
            "arbitrary-node:patch resource.k8s.io resourceclaims driver gpu.aliquot.dev",
            true,
        ),
        (
            "controller",
            other,
            "patch resource.k8s.io resourceclaims binding",
            true,
        ),
        (
            "controller",
            own,
            "patch coordination.k8s.io leases - aliquot-controller",
            true,
        ),
        (
            "controller",
            own,
            "patch coordination.k8s.io leases - another",
            false,
        ),
        ("controller", own, "get - secrets - another", false),
        ("controller", other, "create - pods", false),
        ("controller", "", "patch - nodes status", false),
        (
            "controller",
            "",
            "patch aliquot.dev nodeallocationstates status",
            false,
        ),
        ("kubelet-plugin", own, "create apps deployments", true),
        ("kubelet-plugin", own, "patch apps deployments", false),
        ("kubelet-plugin", other, "create apps deployments", false),
        (
            "kubelet-plugin",
            own,
            "get - secrets - aliquot-webhook",
            false,
        ),
        (
            "kubelet-plugin",
            "",
            "patch aliquot.dev nodeallocationstates",
            false,
        ),
        (
            "kubelet-plugin",
            other,
            "patch resource.k8s.io resourceclaims status",
            false,
        ),
        ("mps-daemon", own, "list - pods", false),
    ] {
        assert_eq!(may(account, namespace, what), allowed, "{account}: {what}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn the_controller_runs_without_privilege_on_a_read_only_root() {
    // This keeps away the tests that replace the controller.
    let _node = Node::lease();
    let on_its_node = format!("spec.nodeName={}", controller::leader().node().unwrap());
    let simulators = ListParams::default()
        .labels("app=nvidia-simulator")
        .fields(&on_its_node);
    let pods = Api::all(client());
    let simulator = Pod::new(&block_on(pods.list(&simulators)).unwrap().items[0]);
    let process =
        simulator.sh("cd /proc/$(pidof aliquot-controller | cut -d' ' -f1); cat status mountinfo");

    let status = [
        "Uid:\t65532",
        "CapEff:\t0000000000000000",
        "NoNewPrivs:\t1",
        "Seccomp:\t2",
    ];
    assert_mentions(&process, &status);
    assert_mentions(&process, &[" / ro,"]);
}

#[test]
#[ignore = "needs a cluster"]
fn only_the_probes_answer_a_tenant_and_a_readers_token_opens_nothing_else() {
    let node = Node::lease();
    let (namespace, plugin) = (node.namespace(), node.plugin());
    let tenant = namespace.pod("tenant").gpu("{memory: 1Gi}").start();
    let address = plugin.get().status.unwrap().pod_ip.unwrap();
    for (path, expected) in [
        ("/livez", " 200 "),
        ("/metrics", " 401 "),
        ("/usage", " 401 "),
        ("/checks/containerd/2", " 401 "),
    ] {
        let ask = format!(r#"printf "GET {path} HTTP/1.0\r\n\r\n" >&3; cat <&3"#);
        let answer = tenant.sh(&format!(
            "bash -c 'exec 3<>/dev/tcp/{address}/{HTTP_PORT}; {ask}'"
        ));
        assert!(answer.contains(expected), "{path}: {answer}");
    }

    let own = token(namespace.name(), "default", Some(DRIVER));
    let cli = token(SYSTEM_NAMESPACE, CLI_ACCOUNT, Some(DRIVER));
    let unbound = token(SYSTEM_NAMESPACE, CLI_ACCOUNT, None);
    let leader = controller::leader();
    for (pod, scheme, path, token, expected) in [
        (&plugin, "https", "/usage", &cli, 200),
        (&plugin, "http", "/usage", &cli, 403),
        (&plugin, "https", "/usage", &unbound, 401),
        (&plugin, "https", "/usage", &own, 403),
        (&plugin, "https", "/metrics", &own, 403),
        (&leader, "https", "/metrics", &own, 403),
    ] {
        let status = match block_on(pod.proxied(scheme, path, token)) {
            Ok(_) => 200,
            Err(kube::Error::Api(status)) => status.code,
            Err(error) => panic!("{error}"),
        };
        assert_eq!(status, expected, "{scheme} {path} of {}", pod.name());
    }

    // A node has seen both kinds of token, and may try them on the API server.
    let reader = token(SYSTEM_NAMESPACE, "aliquot-metrics-reader", None);
    for (token, expected) in [(cli, 401), (reader, 403)] {
        let answer = block_on(async {
            let mut config = Config::infer().await.unwrap();
            config.auth_info = serde_json::from_value(json!({"token": token})).unwrap();
            let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
            Client::try_from(config)
                .unwrap()
                .request_text(request)
                .await
        });
        assert!(matches!(answer, Err(kube::Error::Api(status)) if status.code == expected));
    }
}
