use std::collections::HashMap;

use crate::model::{Key, Labels, NodeTerms, Pod, Rules, Volume, VolumeClaim};

#[derive(Default)]
pub struct Volumes {
    pub volumes: HashMap<Key, Volume>,
    pub claims: HashMap<Key, VolumeClaim>,
}

impl Volumes {
    pub(super) fn affinity(&self, pod: &Pod, rules: Option<&Rules>) -> Option<Vec<&NodeTerms>> {
        let mut all = Vec::new();
        for name in rules.iter().flat_map(|rules| &rules.volumes) {
            let claim = self.claims.get(&pod.key.sibling(name))?;
            if !(pod.node.is_some() && claim.is_ephemeral) {
                let volume =
                    (claim.volume.as_ref()).and_then(|it| self.volumes.get(&Key::new("", it)));
                all.extend(volume.and_then(|volume| volume.node_affinity.as_ref()));
                all.extend(&claim.selected_node);
            }
        }
        Some(all)
    }

    /// Whether one of the pod's volumes is being made for `node`.
    pub(super) fn is_provisioning(&self, pod: &Pod, node: &str) -> bool {
        let names = pod.rules.iter().flat_map(|rules| &rules.volumes);
        let claims = names.filter_map(|name| self.claims.get(&pod.key.sibling(name)));
        let mut selected = claims.flat_map(|claim| &claim.selected_node);
        selected.any(|selected| selected.matches(node, &Labels::new()))
    }
}
