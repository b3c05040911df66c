//! Selectors of labels: pods', namespaces' and nodes'.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

pub type Labels = BTreeMap<String, String>;

/// Requirements that must all hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_new::new)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Requirement {
    fn holds(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|v| v == value));
        let number = |text: Option<&str>| text?.parse::<i64>().ok();
        let numbers = || number(value).zip(number(self.values.first().map(String::as_str)));
        match self.operator.as_str() {
            "In" => listed(),
            "NotIn" => !listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let value = |key| labels.get(key).map(String::as_str);
        self.0.iter().all(|it| it.holds(value(&it.key)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// This selector, narrowed to objects that have all of `labels`.
    pub fn and(mut self, labels: impl IntoIterator<Item = (String, String)>) -> Self {
        let equals = |(key, value)| Requirement::new(key, "In".into(), vec![value]);
        self.0.extend(labels.into_iter().map(equals));
        self
    }

    fn of_nodes(requirements: Option<Vec<NodeSelectorRequirement>>) -> Self {
        let all = requirements.into_iter().flatten();
        let all =
            all.map(|it| Requirement::new(it.key, it.operator, it.values.unwrap_or_default()));
        Self(all.collect())
    }
}

impl From<LabelSelector> for Selector {
    fn from(selector: LabelSelector) -> Self {
        let all = selector.match_expressions.into_iter().flatten();
        let all =
            all.map(|it| Requirement::new(it.key, it.operator, it.values.unwrap_or_default()));
        Self(all.collect()).and(selector.match_labels.unwrap_or_default())
    }
}

/// A node must meet one of these terms. Each tests its labels and its name.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeTerms(Vec<(Selector, Selector)>);

impl NodeTerms {
    pub fn named(node: impl Into<String>) -> Self {
        let by_name = Selector::default().and([("metadata.name".into(), node.into())]);
        Self(vec![(Selector::default(), by_name)])
    }

    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.0.iter().any(|(by_labels, by_name)| {
            by_labels.matches(labels) && by_name.0.iter().all(|required| required.holds(Some(name)))
        })
    }
}

impl From<NodeSelector> for NodeTerms {
    fn from(selector: NodeSelector) -> Self {
        let terms = selector.node_selector_terms.into_iter().map(|term| {
            let by_labels = Selector::of_nodes(term.match_expressions);
            (by_labels, Selector::of_nodes(term.match_fields))
        });
        // An empty term matches no node, unlike an empty label selector.
        Self(terms.filter(|term| *term != Default::default()).collect())
    }
}
