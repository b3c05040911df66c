use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;

use super::NodeTerms;

/// The scheduler writes this on a claim, and then waits in PreBind for the volume to be made.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeClaim {
    /// The name of the volume that it is bound to.
    pub volume: Option<String>,
    /// The node for which its volume is being made. Until then its pods can go to no other.
    pub selected_node: Option<NodeTerms>,
    /// It was made for one pod, whose replacement would get another.
    pub is_ephemeral: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    /// `None` if every node can use it.
    pub node_affinity: Option<NodeTerms>,
}

impl From<PersistentVolumeClaim> for VolumeClaim {
    fn from(claim: PersistentVolumeClaim) -> Self {
        let selected_node = (claim.annotations().get(SELECTED_NODE)).map(NodeTerms::named);
        let is_ephemeral = (claim.owner_references().iter())
            .any(|owner| owner.kind == "Pod" && owner.controller == Some(true));
        let volume = claim.spec.and_then(|spec| spec.volume_name);
        Self {
            selected_node: selected_node.filter(|_| volume.is_none()),
            volume,
            is_ephemeral,
        }
    }
}

impl From<PersistentVolume> for Volume {
    fn from(volume: PersistentVolume) -> Self {
        let required = volume.spec.and_then(|spec| spec.node_affinity?.required);
        let node_affinity = required.map(NodeTerms::from);
        Self { node_affinity }
    }
}
