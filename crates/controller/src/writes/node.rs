//! A node's empty ResourceSlice, and its annotations.

use aliquot_api::DRIVER;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Resource};
use serde_json::Value;

use super::Writer;

/// The longest name that a ResourceSlice may have, as a Node may.
const MAX_NAME: usize = 253;

const SLICE_SUFFIX: &str = "-gpu.aliquot.dev";

#[derive(Clone, Debug)]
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

impl Writer {
    /// The state asks again until the watches show the result.
    pub(super) async fn update_node(&self, update: &NodeUpdate) {
        let node = &update.node;
        let _ = match update.has_slice {
            Some(true) => self.attempt(node, self.create_slice(node)).await,
            Some(false) => self.attempt(node, self.delete_slice(node)).await,
            None => Ok(()),
        };
        if let Some(patch) = &update.annotations {
            let nodes = Api::<Node>::all(self.client.clone());
            let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
            let annotate = nodes.patch_metadata(node, &params, &patch);
            let _ = self.attempt(node, annotate).await;
        }
    }

    /// The slice belongs to the chart's DeviceClass, so that it goes however Aliquot is removed. It
    /// cannot belong to its Node too, since an object stays while any of its owners does.
    async fn create_slice(&self, node: &str) -> kube::Result<()> {
        let classes = Api::<DeviceClass>::all(self.client.clone());
        let owner = classes.get(DRIVER).await?.owner_ref(&());
        let slice = ResourceSlice {
            metadata: ObjectMeta {
                name: Some(slice_name(node)),
                owner_references: Some(Vec::from_iter(owner)),
                ..ObjectMeta::default()
            },
            spec: ResourceSliceSpec {
                driver: DRIVER.into(),
                node_name: Some(node.into()),
                pool: ResourcePool {
                    name: node.into(),
                    generation: 1,
                    resource_slice_count: 1,
                },
                ..ResourceSliceSpec::default()
            },
        };
        let slices = Api::all(self.client.clone());
        (slices.create(&PostParams::default(), &slice).await).map(drop)
    }

    async fn delete_slice(&self, node: &str) -> kube::Result<()> {
        let slices = Api::<ResourceSlice>::all(self.client.clone());
        let (name, params) = (slice_name(node), DeleteParams::default());
        slices.delete(&name, &params).await.map(drop)
    }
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
