//! What a pod requires of its node.

use k8s_openapi::api::core::v1::{
    PodAffinityTerm, PodSpec, Taint, Toleration, TopologySpreadConstraint,
};

use super::Node;
use super::labels::{Labels, NodeTerms, Selector};

/// All of a pod's rules but its anti-affinity, which outlasts its placement and so is in its
/// `PodInfo`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    node_selector: Selector,
    node_affinity: Option<NodeTerms>,
    tolerations: Vec<Toleration>,
    pub affinity: Vec<PodTerm>,
    pub spreads: Vec<Spread>,
    /// The names of its PersistentVolumeClaims.
    pub volumes: Vec<String>,
}

/// Selects some pods. A node counts as near one if it has the same value of `topology_key`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    pods: Option<Selector>,
    namespaces: Vec<String>,
    more_namespaces: Option<Selector>,
    pub topology_key: String,
}

/// A hard topology spread constraint.
#[derive(Clone, Debug, PartialEq)]
pub struct Spread {
    pub term: PodTerm,
    pub max_skew: usize,
    pub min_domains: usize,
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

impl Rules {
    pub fn new(namespace: &str, name: &str, labels: &Labels, spec: PodSpec) -> Self {
        let affinity = spec.affinity.unwrap_or_default();
        let near = affinity.pod_affinity.unwrap_or_default();
        let near = near.required_during_scheduling_ignored_during_execution;
        let near = near.into_iter().flatten();
        let nodes = affinity.node_affinity.unwrap_or_default();
        let nodes = nodes.required_during_scheduling_ignored_during_execution;
        let spreads = spec.topology_spread_constraints.into_iter().flatten();
        let hard = spreads.filter(|spread| spread.when_unsatisfiable == "DoNotSchedule");
        let volumes = spec.volumes.into_iter().flatten().filter_map(|volume| {
            let generated = volume.ephemeral.map(|_| format!("{name}-{}", volume.name));
            let named = volume.persistent_volume_claim.map(|claim| claim.claim_name);
            named.or(generated)
        });
        Self {
            node_selector: Selector::default().and(spec.node_selector.unwrap_or_default()),
            node_affinity: nodes.map(NodeTerms::from),
            tolerations: spec.tolerations.unwrap_or_default(),
            affinity: near.map(|term| PodTerm::new(namespace, term)).collect(),
            spreads: hard.map(|it| Spread::new(namespace, labels, it)).collect(),
            volumes: volumes.collect(),
        }
    }

    pub fn selects(&self, node: &Node) -> bool {
        let affinity = self.node_affinity.as_ref();
        self.node_selector.matches(&node.labels)
            && affinity.is_none_or(|terms| terms.matches(&node.name, &node.labels))
    }

    pub fn tolerates(&self, node: &Node) -> bool {
        let is_tolerated = |taint| self.tolerations.iter().any(|it| tolerates(it, taint));
        node.taints.iter().all(is_tolerated)
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    ["", &taint.key].contains(&text(&toleration.key))
        && ["", &taint.effect].contains(&text(&toleration.effect))
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

impl PodTerm {
    /// A term of a pod in `namespace`. The API server has put its `matchLabelKeys` in its selector.
    pub fn new(namespace: &str, term: PodAffinityTerm) -> Self {
        let mut namespaces = term.namespaces.unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(namespace.into());
        }
        Self {
            pods: term.label_selector.map(Selector::from),
            namespaces,
            more_namespaces: term.namespace_selector.map(Selector::from),
            topology_key: term.topology_key,
        }
    }

    pub fn matches(&self, labels: &Labels, namespace: &str, its_labels: Option<&Labels>) -> bool {
        let selected = |selector: &Selector| selector.matches(its_labels.unwrap_or(&Labels::new()));
        (self.namespaces.iter().any(|name| name == namespace)
            || self.more_namespaces.as_ref().is_some_and(selected))
            && self.pods.as_ref().is_some_and(|pods| pods.matches(labels))
    }
}

impl Spread {
    fn new(namespace: &str, labels: &Labels, spread: TopologySpreadConstraint) -> Self {
        let keys = spread.match_label_keys.into_iter().flatten();
        let own = keys.filter_map(|key| labels.get(&key).cloned().map(|value| (key, value)));
        let count = |number: i32| usize::try_from(number).unwrap_or(1);
        let pods = spread.label_selector.map(|it| Selector::from(it).and(own));
        Self {
            term: PodTerm {
                // Here, unlike anywhere else, the scheduler takes an empty selector to match no pod.
                pods: pods.filter(|selector| !selector.is_empty()),
                namespaces: vec![namespace.into()],
                more_namespaces: None,
                topology_key: spread.topology_key,
            },
            max_skew: count(spread.max_skew),
            min_domains: spread.min_domains.map_or(1, count),
            honours_affinity: spread.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: spread.node_taints_policy.as_deref() == Some("Honor"),
        }
    }
}
