//! What is written for a node's autoscaler: its empty ResourceSlice, and its annotations.

use serde_json::Value;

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
