//! A node's empty ResourceSlice, and its annotations.

use aliquot_api::DRIVER;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource};
use serde_json::Value;

use crate::model::slice_name;

/// Creates the node's slice, or deletes it.
///
/// The slice belongs to the chart's DeviceClass, so that it goes however Aliquot is removed. It
/// cannot belong to its Node too, since an object stays while any of its owners does.
pub async fn set_slice(client: &Client, node: &str, exists: bool) -> kube::Result<()> {
    let (slices, name) = (Api::<ResourceSlice>::all(client.clone()), slice_name(node));
    if !exists {
        let params = DeleteParams::default();
        return slices.delete(&name, &params).await.map(drop);
    }
    let classes = Api::<DeviceClass>::all(client.clone());
    let owner = classes.get(DRIVER).await?.owner_ref(&());
    let slice = ResourceSlice {
        metadata: ObjectMeta {
            name: Some(name),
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
    let params = PostParams::default();
    slices.create(&params, &slice).await.map(drop)
}

pub async fn annotate(client: &Client, node: &str, patch: Value) -> kube::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    nodes.patch_metadata(node, &params, &patch).await.map(drop)
}
