use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};

use crate::suit::NodeTerms;

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeClaim {
    /// The name of the volume that it is bound to.
    pub volume: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    /// `None` if every node can use it.
    pub reach: Option<NodeTerms>,
}

impl From<PersistentVolumeClaim> for VolumeClaim {
    fn from(claim: PersistentVolumeClaim) -> Self {
        Self {
            volume: claim.spec.and_then(|spec| spec.volume_name),
        }
    }
}

impl From<PersistentVolume> for Volume {
    fn from(volume: PersistentVolume) -> Self {
        Self {
            reach: volume
                .spec
                .and_then(|spec| spec.node_affinity?.required)
                .map(NodeTerms::from),
        }
    }
}
