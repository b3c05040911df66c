use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, from_value, json};

use super::Filter;
use crate::cache::Cache;
use crate::model::{Key, Node, Pod};

/// Nodes `a1`, `a2`, `b1` and `c1`, in the zones that their names start with.
fn zones() -> Cache {
    let mut cache = Cache::default();
    for (name, rank) in ["a1", "a2", "b1", "c1"].into_iter().zip(1..) {
        let labels = json!({"host": name, "zone": name[..1], "rank": format!("{rank}")});
        let node = json!({"metadata": {"name": name, "labels": labels}});
        add_node(&mut cache, node);
    }
    cache
}

fn add_node(cache: &mut Cache, node: Value) {
    let node = Node::from(from_value::<core::Node>(node).unwrap());
    cache.nodes.insert(node.name.clone(), node);
}

fn pod(namespace: &str, app: &str, mut spec: Value) -> Pod {
    spec["containers"] = json!([]);
    spec["resourceClaims"] = json!([{"name": "gpu"}]);
    let metadata = json!({"namespace": namespace, "labels": {"app": app}});
    let pod = json!({"metadata": metadata, "spec": spec});
    from_value::<core::Pod>(pod).unwrap().into()
}

fn put(cache: &mut Cache, node: &str, pod: &Pod) {
    let name = cache.pods_by_node.pods().count().to_string();
    let key = Key::new("", &name);
    cache.pods_by_node.add(key, node, pod.on_node());
}

fn feasible(cache: &Cache, pod: &Pod) -> String {
    let filter = Filter::new(pod.rules.as_ref().unwrap(), &pod.info, Vec::new(), cache);
    let nodes = cache.nodes.values().filter(|it| filter.check(it).is_ok());
    let mut names: Vec<_> = nodes.map(|node| node.name.as_str()).collect();
    names.sort_unstable();
    names.join(" ")
}

fn affinity(kind: &str, required: Value) -> Value {
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": required}}})
}

fn to_app(app: &str, key: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key})
}

fn zone_spread(more: Value) -> Value {
    let mut spread = to_app("web", "zone");
    spread["maxSkew"] = json!(1);
    spread["whenUnsatisfiable"] = json!("DoNotSchedule");
    json_patch::merge(&mut spread, &more);
    json!({"topologySpreadConstraints": [spread]})
}

#[test]
fn a_node_must_meet_one_affinity_term() {
    let rule =
        |key, operator, value| json!([{"key": key, "operator": operator, "values": [value]}]);
    for (terms, expected) in [
        (
            json!([{"matchExpressions": rule("zone", "NotIn", "a")}]),
            "b1 c1",
        ),
        (
            json!([{"matchExpressions": rule("rank", "Gt", "3")}, {"matchExpressions": rule("rank", "Lt", "2")}]),
            "a1 c1",
        ),
        (
            json!([{"matchFields": rule("metadata.name", "In", "a2")}]),
            "a2",
        ),
        (json!([{}]), ""),
    ] {
        let spec = affinity("nodeAffinity", json!({"nodeSelectorTerms": terms}));
        assert_eq!(feasible(&zones(), &pod("n", "web", spec)), expected);
    }
}

#[test]
fn taints_cordons_and_readiness_keep_pods_away_unless_tolerated() {
    let mut cache = Cache::default();
    let taint = |effect| json!({"taints": [{"key": "gpu", "value": "yes", "effect": effect}]});
    for (name, spec, ready) in [
        ("cordoned", json!({"unschedulable": true}), "True"),
        ("down", json!({}), "Unknown"),
        ("hard", taint("NoSchedule"), "True"),
        ("soft", taint("PreferNoSchedule"), "True"),
    ] {
        let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
        let node = json!({"metadata": {"name": name}, "spec": spec, "status": status});
        add_node(&mut cache, node);
    }
    let tolerating = |toleration| {
        let spec = json!({"tolerations": [toleration]});
        feasible(&cache, &pod("n", "web", spec))
    };
    assert_eq!(tolerating(json!({"key": "gpu", "value": "no"})), "soft");
    assert_eq!(
        tolerating(json!({"key": "gpu", "value": "yes"})),
        "hard soft"
    );
    assert_eq!(
        tolerating(json!({"operator": "Exists"})),
        "cordoned down hard soft"
    );
}

#[test]
fn anti_affinity_works_both_ways_and_within_its_namespace() {
    let apart = affinity("podAntiAffinity", json!([to_app("web", "zone")]));
    let shy = pod("n", "shy", apart);
    let mut cache = zones();
    put(&mut cache, "a1", &pod("n", "web", json!({})));
    put(&mut cache, "b1", &pod("other", "web", json!({})));
    assert_eq!(feasible(&cache, &shy), "b1 c1");
    put(&mut cache, "c1", &shy);
    assert_eq!(feasible(&cache, &pod("n", "web", json!({}))), "a1 a2 b1");
}

#[test]
fn a_namespace_selector_reaches_other_namespaces() {
    let mut term = to_app("web", "host");
    term["namespaceSelector"] = json!({"matchLabels": {"team": "x"}});
    let mut cache = zones();
    let labels = [("team".into(), "x".into())].into();
    cache.namespaces.insert("other".into(), labels);
    put(&mut cache, "a1", &pod("n", "web", json!({})));
    put(&mut cache, "b1", &pod("other", "web", json!({})));
    let fan = pod("n", "fan", affinity("podAffinity", json!([term])));
    assert_eq!(feasible(&cache, &fan), "b1");
}

#[test]
fn only_a_pod_that_matches_its_own_affinity_may_go_first() {
    let near_web = || affinity("podAffinity", json!([to_app("web", "zone")]));
    let mut cache = zones();
    assert_eq!(feasible(&cache, &pod("n", "fan", near_web())), "");
    assert_eq!(
        feasible(&cache, &pod("n", "web", near_web())),
        "a1 a2 b1 c1"
    );
    put(&mut cache, "a2", &pod("n", "web", near_web()));
    assert_eq!(feasible(&cache, &pod("n", "web", near_web())), "a1 a2");
}

#[test]
fn a_spread_fills_the_emptiest_zones_first() {
    let web = pod("n", "web", zone_spread(json!({})));
    let mut cache = zones();
    for (node, next) in [("a1", "b1 c1"), ("b1", "c1"), ("c1", "a1 a2 b1 c1")] {
        put(&mut cache, node, &web);
        assert_eq!(feasible(&cache, &web), next);
    }
    let wide = pod("n", "web", zone_spread(json!({"minDomains": 4})));
    assert_eq!(feasible(&cache, &wide), "");
}

#[test]
fn a_spread_counts_only_the_zones_that_the_pod_selects() {
    let in_zone_a = |more| {
        let mut spec = zone_spread(more);
        spec["nodeSelector"] = json!({"zone": "a"});
        pod("n", "web", spec)
    };
    let mut cache = zones();
    put(&mut cache, "a1", &in_zone_a(json!({})));
    assert_eq!(feasible(&cache, &in_zone_a(json!({}))), "a1 a2");
    assert_eq!(
        feasible(&cache, &in_zone_a(json!({"nodeAffinityPolicy": "Ignore"}))),
        ""
    );
}
