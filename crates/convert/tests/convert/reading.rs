//! Files as people save them.

use serde_json::json;

use crate::{assert_refused, converted, object, objects, yaml};

const CLAIM: &str = "\
apiVersion: resource.k8s.io/v1beta1
kind: ResourceClaim
metadata: {name: a}
spec: {devices: {requests: [{name: gpu, deviceClassName: gpu.nvidia.com}]}}
";

fn pod(metadata: &str, rest: &str) -> String {
    let claims = "resourceClaims: [{name: a, source: {resourceClaimName: a}}]";
    let spec = format!("spec:\n  containers: []\n  {claims}\n{rest}");
    object("v1", "Pod", metadata, &spec)
}

#[test]
fn every_way_of_saving_gives_the_same_objects() {
    let json = yaml(CLAIM).to_string();
    let expected = objects(&[CLAIM; 2].join("---\n"));
    assert_eq!(expected.len(), 2);
    for text in [
        format!("\u{feff}{CLAIM}---\n{CLAIM}").replace('\n', "\r\n"),
        format!(
            "%YAML 1.1\n---\n---\n# nothing\n--- # one\n{CLAIM}...\n---\nnull\n--- {json}\n---"
        ),
        format!("# Heading.\n{CLAIM}---\n{CLAIM}").replace('\n', "\r"),
        format!("{json}{json}"),
        format!("{:#}\n{json}\n", yaml(CLAIM)),
        format!("[{json}, {json}]"),
        format!("apiVersion: v1\nkind: List\nitems:\n- &one {json}\n- <<: *one\n"),
    ] {
        assert_eq!(objects(&text), expected, "{text}");
    }
}

#[test]
fn an_untouched_object_keeps_its_text_and_a_changed_one_its_heading() {
    let untouched =
        "# Why.\nkind: ConfigMap   # Really.\napiVersion: v1\ndata:\n    a: |+\n      ---\n\n";
    let output = converted(&format!("{untouched}---\n# The claim.\n{CLAIM}")).yaml;
    let start = format!("{untouched}---\n# The claim.\napiVersion: resource.k8s.io/v1\n");
    assert!(output.starts_with(&start), "{output}");
}

#[test]
fn scalars_mean_what_they_do_to_kubernetes_and_keys_keep_their_order() {
    let rest = "  z: ['yes', 'on', 'n', '0644', '1e3', '1_000', '12:30', '', 'null']\n  mode: 0644\n  a: yes";
    let output = converted(&pod("a", rest)).yaml;
    let strings = [
        "yes", "on", "n", "0644", "1e3", "1_000", "12:30", "", "null",
    ];
    let strings = strings.map(|text| format!("  - \"{text}\"\n")).concat();
    assert!(
        output.ends_with(&format!("  z:\n{strings}  mode: 420\n  a: true\n")),
        "{output}"
    );
}

#[test]
fn text_of_several_lines_is_a_block_unless_kubernetes_could_not_read_that() {
    for (written, printed) in [
        (r#""a\nb""#, "|-\n    a\n    b"),
        (r#""\ta\nb""#, r#""\ta\nb""#),
    ] {
        let output = converted(&pod("a", &format!("  x: {written}"))).yaml;
        assert!(output.ends_with(&format!("  x: {printed}\n")), "{output}");
    }
}

#[test]
fn what_a_cluster_added_is_taken_out() {
    let metadata = "a, uid: u, resourceVersion: '7', creationTimestamp: now, labels: {a: b}";
    let pod = &objects(&pod(metadata, "  nodeName: old\nstatus: {phase: Running}"))[0];
    assert_eq!(pod["metadata"], json!({"name": "a", "labels": {"a": "b"}}));
    assert_eq!(
        (pod.get("status"), pod["spec"].get("nodeName")),
        (None, None)
    );
}

#[test]
fn an_object_whose_owner_is_in_the_input_is_left_to_it() {
    let owner = object("apps/v1", "ReplicaSet", "a, uid: u", "");
    let pod = pod("a, ownerReferences: [{uid: u, controller: true}]", "");
    assert_eq!(objects(&(owner + &pod))[1], yaml(&pod));
}

#[test]
fn a_misspelt_kind_does_not_pass_in_silence() {
    let warnings = converted(&CLAIM.replace("ResourceClaim", "resourceclaim")).warnings;
    assert!(matches!(&warnings[..], [one] if one.contains("resourceclaim a: kind: ")));
}

#[test]
fn unreadable_input_is_named_by_its_line() {
    let bomb: String = (1..12)
        .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)))
        .collect();
    for (rest, part) in [
        ("a: 1\na: 2", "line 7"),
        ("a:\u{a0}1\nb: 2", "line 6 has a no-break space"),
        ("```yaml\na: 1\n```", "line 6 is a Markdown fence"),
        ("a: [", "in.yaml: "),
        ("replicas: 3", "in.yaml:6: this is no Kubernetes object"),
        (
            "kind: Pod\nname: {{ .Values.name }}",
            "line 7 looks like a Helm template",
        ),
        (
            "{{- if .Values.on }}\nkind: Pod\n{{- end }}",
            "line 6 looks like a Helm template",
        ),
        (&format!("a0: &a0 x\n{bomb}"), "too large or too complex"),
    ] {
        assert_refused(&format!("{CLAIM}---\n{rest}"), part);
    }
}

/// Puts each kind of wrong value in each place of real manifests.
#[test]
fn no_shape_of_input_panics() {
    fn pointers(value: &serde_json::Value, at: String, found: &mut Vec<String>) {
        let fields = value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(k, v)| (k.replace('/', "~1"), v));
        let items = value
            .as_array()
            .into_iter()
            .flatten()
            .zip(0..)
            .map(|(v, i)| (format!("{i}"), v));
        for (key, child) in fields.chain(items) {
            pointers(child, format!("{at}/{key}"), found);
        }
        found.push(at);
    }
    let options = crate::options();
    for text in [
        include_str!("../manifests/current-mig.yaml"),
        include_str!("../manifests/classic-mig.yaml"),
        include_str!("../manifests/hami.yaml"),
    ] {
        let whole = json!(serde_saphyr::from_multiple::<serde_json::Value>(text).unwrap());
        let mut places = Vec::new();
        pointers(&whole, String::new(), &mut places);
        for place in places {
            for wrong in [json!(null), json!("x"), json!([-1]), json!({})] {
                let mut broken = whole.clone();
                *broken.pointer_mut(&place).unwrap() = wrong;
                let outcome = crate::attempt(&broken.to_string(), &options);
                assert!(outcome.err().is_none_or(|problems| !problems.is_empty()));
            }
        }
    }
}
