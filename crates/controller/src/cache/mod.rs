//! The cluster as the watches show it, with the indexes that decisions need.
//!
//! As in kube-scheduler, a pod can be assumed on a node before it is bound there.

mod groups;
mod other_systems;
mod pod;
mod pods_by_node;
mod taints;
mod update;
mod volumes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub use self::groups::edit_group;
use self::other_systems::OtherSystems;
pub use self::other_systems::Sign;
pub use self::pod::{BoundBy, CachedPod, QueueOrder};
use self::pods_by_node::PodsByNode;
use self::taints::TaintRules;
use self::volumes::Volumes;
use crate::model::{
    Allocation, Claim, ClaimState, DisruptionBudget, Key, Labels, Node, NodeTerms, Pod, PodRef,
    Rules,
};
use crate::request::Classes;

#[derive(Default)]
pub struct Cache {
    /// Every kind of object has been listed once.
    pub has_synced: bool,
    /// The time at the last tick, in seconds since the epoch.
    pub time_of_day: i64,
    /// Counts the changes that may matter to pod affinity and topology spread.
    pub neighbours_version: u64,
    pub nodes: HashMap<String, Node>,
    pub namespaces: HashMap<String, Labels>,
    pub classes: Classes,
    pub taint_rules: TaintRules,
    pub volumes: Volumes,
    pub disruption_budgets: BTreeMap<Key, DisruptionBudget>,
    pub other_systems: OtherSystems,
    pub pods_by_node: PodsByNode,
    /// Only the pods that have claims are kept whole.
    pods: HashMap<Key, Arc<CachedPod>>,
    arrivals: u64,
    /// The pods that have volumes, and are not bound yet.
    with_volumes: HashSet<Key>,
    claims: HashMap<Key, Claim>,
    /// The pods that name each claim.
    consumers: HashMap<Key, Vec<Key>>,
    /// The claims that are allocated on each node.
    allocated: HashMap<String, BTreeSet<Key>>,
}

impl Cache {
    pub fn pod(&self, key: &Key) -> Option<&Arc<CachedPod>> {
        self.pods.get(key)
    }

    /// `None` if the pod has gone, even if another has taken its name.
    pub fn same_pod(&self, pod: &PodRef) -> Option<&Arc<CachedPod>> {
        self.pods.get(&pod.key).filter(|it| it.uid == pod.uid)
    }

    pub fn pod_keys(&self) -> impl Iterator<Item = &Key> {
        self.pods.keys()
    }

    pub fn claim(&self, key: &Key) -> Option<&Claim> {
        self.claims.get(key)
    }

    pub fn claim_keys(&self) -> impl Iterator<Item = &Key> {
        self.claims.keys()
    }

    pub fn allocation(&self, claim: &Key) -> Option<&Allocation> {
        self.claim(claim)?.allocation()
    }

    /// The allocations of the pod's claims.
    pub fn allocations_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Allocation> {
        pod.claim_keys().filter_map(|key| self.allocation(key))
    }

    /// Those of the pod's claims that exist.
    pub fn claims_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = (&'a Key, &'a Claim)> {
        (pod.claim_keys()).filter_map(|key| Some((key, self.claim(key)?)))
    }

    /// The pod's claims that Aliquot has allocated, and that no other pod has reserved.
    pub fn own_claims(&self, pod: &Pod) -> Vec<Key> {
        let own = self.claims_of(pod).filter(|(_, claim)| {
            claim.allocation().is_some() && *claim.reserved_for == [pod.uid.as_str()]
        });
        own.map(|(key, _)| key.clone()).collect()
    }

    /// The pods that name the claim.
    pub fn consumers<'a>(
        &'a self,
        claim: &Key,
    ) -> impl Iterator<Item = &'a CachedPod> + Clone + use<'a> {
        let keys = self.consumers.get(claim).into_iter().flatten();
        keys.map(|key| &*self.pods[key])
    }

    pub fn allocations_on<'a>(
        &'a self,
        node: &str,
    ) -> impl Iterator<Item = (&'a Key, &'a Allocation)> + use<'a> {
        let keys = self.allocated.get(node).into_iter().flatten();
        keys.filter_map(|key| Some((key, self.allocation(key)?)))
    }

    pub fn served_node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).filter(|node| node.is_served())
    }

    /// The node terms of the pod's volumes and of its other drivers' claims, or `None` if one of
    /// those does not exist. For a bound pod, this leaves out what its replacement would get anew.
    pub fn node_affinity(&self, pod: &Pod, rules: Option<&Rules>) -> Option<Vec<&NodeTerms>> {
        let mut all = self.volumes.affinity(pod, rules)?;
        for key in pod.claim_keys() {
            let claim = self.claim(key)?;
            if let ClaimState::Foreign(Some(terms)) = &claim.state
                && !(pod.node.is_some() && claim.generated)
            {
                all.push(terms);
            }
        }
        Some(all)
    }

    /// Whether the scheduler waits for one of the pod's volumes to be made where its GPUs are.
    pub fn is_provisioning(&self, pod: &Pod) -> bool {
        let mut allocations = self.allocations_of(pod);
        self.with_volumes.contains(&pod.key)
            && allocations.any(|it| self.volumes.is_provisioning(pod, &it.node))
    }
}
