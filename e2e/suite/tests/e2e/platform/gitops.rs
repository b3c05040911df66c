//! Rendering the chart, and applying it again and again.

use std::fs;

use aliquot_e2e::{Node, SYSTEM_NAMESPACE, Undo, aliquot, controller, kubectl_line, run};

use crate::assert_mentions;
use crate::helm::{CHART, helm};

/// What Aliquot and its CLI write into, or beside, the chart's objects.
fn written_at_run_time() -> [String; 3] {
    [
        "mutatingwebhookconfiguration/aliquot-webhook validatingwebhookconfiguration/aliquot-webhook -o jsonpath={..caBundle}",
        "secret/aliquot-webhook -o jsonpath={.data}",
        "aliquotconfig/default -o jsonpath={.spec}",
    ]
    .map(|what| kubectl_line(&format!("get -n {SYSTEM_NAMESPACE} {what}")))
}

#[test]
#[ignore = "needs a cluster"]
fn the_chart_renders_the_same_without_a_cluster_and_applying_it_again_changes_nothing() {
    let _nodes = Node::lease_all();
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        let path = dir.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    let values = file(
        "values",
        &helm(&["get", "values", "aliquot", "-o=json"]).unwrap(),
    );
    let no_cluster = format!("--kubeconfig={}", file("kubeconfig", ""));
    let chart = ["aliquot", CHART, "--values", &values];
    let render = || helm(&[&["template", "--no-hooks", &no_cluster], &chart[..]].concat()).unwrap();
    let rendered = render();
    assert_eq!(rendered, render());
    let rendered = file("rendered.yaml", &rendered);

    let _config = Undo::new(|| {
        drop(kubectl_line(
            "delete --ignore-not-found aliquotconfig default",
        ))
    });
    assert_mentions(&aliquot("managed-memory on").text(), &["is on"]);
    let before = written_at_run_time();
    assert!(before.iter().all(|written| !written.is_empty()));
    // The controller would put a bundle back too soon for its loss to be seen, but not this count.
    let generations = || {
        let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations";
        kubectl_line(&format!("get {kinds} -o jsonpath={{..generation}}"))
    };
    let generations_before = generations();

    // diff fails if it finds a difference. Argo CD and Flux force conflicts too.
    let force = "--force-conflicts";
    for verb in ["diff", "apply"] {
        let options = ["--server-side", "--field-manager=gitops", "-f", &rendered];
        run("kubectl", &[&[verb, force], &options[..]].concat()).unwrap();
    }
    helm(&[&["upgrade", force], &chart[..]].concat()).unwrap();
    assert_eq!(written_at_run_time(), before);
    assert_eq!(generations(), generations_before);
    controller::try_webhook().unwrap();
}
