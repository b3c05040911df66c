//! What is written for node autoscalers: a node's empty ResourceSlice, and the annotations that keep
//! them from removing it.

use kube::api::ObjectMeta;
use serde_json::{Value, json};

/// The first is Cluster Autoscaler's, and the second is Karpenter's.
const KEYS: [&str; 2] = [
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
];

/// Lists the keys that Aliquot set, so that a later leader removes those and no others.
const MANAGED: &str = "aliquot.dev/managed-annotations";

/// Which autoscalers are to leave a node alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeptFrom {
    pub cluster_autoscaler: bool,
    pub karpenter: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Setter {
    #[default]
    Nobody,
    Aliquot,
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScaleDownAnnotations {
    /// The Node's `resourceVersion`.
    version: u64,
    /// In the order of [`KEYS`].
    setters: [Setter; 2],
    /// [`MANAGED`] lists a key that somebody has since changed or removed.
    is_outdated: bool,
}

impl ScaleDownAnnotations {
    pub fn of(node: &ObjectMeta) -> Self {
        let get = |key: &str| node.annotations.as_ref()?.get(key).map(String::as_str);
        let managed = get(MANAGED).unwrap_or_default();
        let setters = KEYS.map(|key| match get(key) {
            None => Setter::Nobody,
            Some("true") if managed.split(',').any(|listed| listed == key) => Setter::Aliquot,
            Some(_) => Setter::Other,
        });
        Self {
            version: super::key::version(node),
            setters,
            is_outdated: managed != list(setters),
        }
    }

    /// What Aliquot has set.
    pub fn ours(&self) -> KeptFrom {
        let [cluster_autoscaler, karpenter] = self.setters.map(|it| it == Setter::Aliquot);
        KeptFrom {
            cluster_autoscaler,
            karpenter,
        }
    }

    /// The merge patch that gives the Node `wanted`, unless there is nothing to change. It leaves
    /// another's value alone, and fails if the Node has changed.
    pub fn patch(&self, wanted: KeptFrom) -> Option<Value> {
        let mut setters = self.setters;
        let wanted = [wanted.cluster_autoscaler, wanted.karpenter];
        let mut changes = Vec::new();
        for ((key, setter), is_wanted) in KEYS.into_iter().zip(&mut setters).zip(wanted) {
            *setter = match (*setter, is_wanted) {
                (Setter::Nobody, true) => Setter::Aliquot,
                (Setter::Aliquot, false) => Setter::Nobody,
                _ => continue,
            };
            changes.push((key, is_wanted.then_some("true")));
        }
        if changes.is_empty() && !self.is_outdated {
            return None;
        }
        let managed = list(setters);
        changes.push((MANAGED, (!managed.is_empty()).then_some(&managed)));
        let (version, changes) = (self.version.to_string(), Value::from_iter(changes));
        Some(json!({"metadata": {"resourceVersion": version, "annotations": changes}}))
    }
}

/// The value of [`MANAGED`].
fn list(setters: [Setter; 2]) -> String {
    let ours = (KEYS.into_iter().zip(setters)).filter(|(_, setter)| *setter == Setter::Aliquot);
    Vec::from_iter(ours.map(|(key, _)| key)).join(",")
}

/// The longest name that a ResourceSlice may have, as a Node may.
const MAX_NAME: usize = 253;

const SLICE_SUFFIX: &str = "-gpu.aliquot.dev";

#[derive(Clone, Debug, derive_new::new)]
pub struct NodeUpdate {
    pub node: String,
    /// Creates the slice, or deletes it.
    pub has_slice: Option<bool>,
    /// A merge patch.
    pub annotations: Option<Value>,
}

pub fn slice_name(node: &str) -> String {
    match node.len() + SLICE_SUFFIX.len() {
        ..=MAX_NAME => format!("{node}{SLICE_SUFFIX}"),
        _ => node.into(),
    }
}

/// The reverse of [`slice_name`].
pub fn node_of_slice(name: &str) -> Option<&str> {
    let node = name.strip_suffix(SLICE_SUFFIX).unwrap_or(name);
    (slice_name(node) == name).then_some(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slices_name_is_valid_and_tells_its_node_however_long_that_is() {
        for length in [1, 237, 238, MAX_NAME] {
            let node = "n".repeat(length);
            let name = slice_name(&node);
            assert!(name.len() <= MAX_NAME);
            assert_eq!(node_of_slice(&name), Some(&*node));
        }
        assert_eq!(node_of_slice("n"), None);
    }
}
