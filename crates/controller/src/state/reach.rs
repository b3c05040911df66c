//! Where a pod's volumes and other drivers' devices let it go.

use std::collections::HashMap;

use super::claim_keys;
use crate::objects::{Claim, ClaimState, Key, Pod, Volume, VolumeClaim};
use crate::suit::{Labels, NodeTerms, Rules};

#[derive(Default)]
pub struct Storage {
    pub volumes: HashMap<String, Volume>,
    pub claims: HashMap<Key, VolumeClaim>,
}

impl Storage {
    /// The terms that the pod's node must meet, or `None` if one of its claims does not exist. For a
    /// pod that is bound, they leave out what its replacement would get anew.
    pub fn reach<'a>(
        &'a self,
        key: &Key,
        pod: &Pod,
        rules: Option<&Rules>,
        resource_claims: &'a HashMap<Key, Claim>,
    ) -> Option<Vec<&'a NodeTerms>> {
        let is_bound = pod.node.is_some();
        let mut reach = Vec::new();
        for claim in self.claims_of(key, rules) {
            let claim = claim?;
            if !(is_bound && claim.is_ephemeral) {
                let volume = (claim.volume.as_ref()).and_then(|name| self.volumes.get(name));
                reach.extend(volume.and_then(|volume| volume.reach.as_ref()));
                reach.extend(&claim.selected_node);
            }
        }
        for claim in claim_keys(key, pod) {
            let claim = resource_claims.get(&claim)?;
            if let ClaimState::Foreign(Some(terms)) = &claim.state
                && !(is_bound && claim.generated)
            {
                reach.push(terms);
            }
        }
        Some(reach)
    }

    /// Whether one of the pod's volumes is being made for `node`.
    pub fn is_provisioning(&self, key: &Key, pod: &Pod, node: &str) -> bool {
        let claims = self.claims_of(key, pod.rules.as_deref()).flatten();
        let mut selected = claims.flat_map(|claim| &claim.selected_node);
        selected.any(|selected| selected.matches(node, &Labels::new()))
    }

    fn claims_of<'a>(
        &'a self,
        pod: &Key,
        rules: Option<&Rules>,
    ) -> impl Iterator<Item = Option<&'a VolumeClaim>> {
        let names = rules.into_iter().flat_map(|rules| &rules.volumes);
        names.map(|name| self.claims.get(&Key::new(&pod.namespace, name)))
    }
}
