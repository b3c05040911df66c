//! A node's empty ResourceSlice, and its annotations.

use aliquot_api::DRIVER;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourcePool, ResourceSlice, ResourceSliceSpec};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource};
use serde_json::Value;

use crate::model::slice_name;

/// The slice belongs to the chart's DeviceClass, so that it goes however Aliquot is removed. It
/// cannot belong to its Node too, since an object stays while any of its owners does.
pub(super) async fn create_slice(client: &Client, node: &str) -> kube::Result<()> {
    let classes = Api::<DeviceClass>::all(client.clone());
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
    let slices = Api::all(client.clone());
    (slices.create(&PostParams::default(), &slice).await).map(drop)
}

pub(super) async fn delete_slice(client: &Client, node: &str) -> kube::Result<()> {
    let slices = Api::<ResourceSlice>::all(client.clone());
    let (name, params) = (slice_name(node), DeleteParams::default());
    slices.delete(&name, &params).await.map(drop)
}

pub(super) async fn annotate(client: &Client, node: &str, patch: &Value) -> kube::Result<()> {
    let (nodes, params) = (Api::<Node>::all(client.clone()), PatchParams::default());
    nodes
        .patch_metadata(node, &params, &Patch::Merge(patch))
        .await
        .map(drop)
}
