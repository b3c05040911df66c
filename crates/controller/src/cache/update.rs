//! Takes changes into the cache, and notes the work that each makes. `None` is an object that has gone.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Instant;

use super::{Cache, CachedPod, Sign, edit_group};
use crate::model::{Claim, Key, Labels, NamedClass, Node, Pod, PodPatch, Volume, VolumeClaim};
use crate::work::Work;

impl Cache {
    pub fn put_pod(&mut self, key: Key, mut pod: Option<Pod>, now: Instant, work: &mut Work) {
        let gpus = pod.as_mut().and_then(|pod| pod.other_gpus.take());
        self.other_systems.put(Sign::Pod(key.clone()), gpus, work);
        let old = self.remove_pod(&key, work);
        let Some(mut pod) = pod else {
            return self.leave_node(&key, work);
        };
        let old = old.filter(|old| old.uid == pod.uid && !pod.claims.is_empty());
        pod.info = self.pods_by_node.intern(pod.info);
        match &pod.node {
            Some(node) if !pod.finished => self.assume(&pod, node, work),
            // The pod stays assumed wherever it is, until it is scheduled again.
            None if old.is_some() => {}
            _ => self.leave_node(&key, work),
        }
        if pod.claims.is_empty() {
            return;
        }

        let key = pod.key.clone();
        for claim in pod.claim_keys() {
            // Nearly every claim has one pod, and a growing vector would start with room for four.
            let consumers = self.consumers.entry(claim.clone());
            (consumers.or_insert_with(|| Vec::with_capacity(1))).push(key.clone());
        }
        if (pod.rules.as_ref()).is_some_and(|rules| !rules.volumes.is_empty()) {
            self.with_volumes.insert(key.clone());
        }
        let cached = if let Some(mut cached) = old {
            let has_changed = Arc::make_mut(&mut cached).update(pod, now);
            work.requeue(has_changed.then_some(&key));
            cached
        } else {
            work.requeue([&key]);
            self.arrivals += 1;
            Arc::new(CachedPod::new(pod, self.arrivals, self.has_synced, now))
        };
        self.pods.insert(key, cached);
    }

    fn remove_pod(&mut self, key: &Key, work: &mut Work) -> Option<Arc<CachedPod>> {
        let old = self.pods.remove(key)?;
        self.with_volumes.remove(key);
        for claim in old.claim_keys() {
            let leave = |pods: &mut Vec<Key>| pods.retain(|pod| pod != key);
            edit_group(&mut self.consumers, claim.clone(), leave);
            // The claim may have been left allocated for this pod's sake alone.
            let unreserved = self.claim(claim).filter(|it| it.reserved_for.is_empty());
            if let Some(allocation) = unreserved.and_then(Claim::allocation) {
                work.reconcile(&allocation.node);
            }
        }
        Some(old)
    }

    /// Counts the pod on `node`, whether or not it is bound there yet.
    pub fn assume(&mut self, pod: &Pod, node: &str, work: &mut Work) {
        let on_node = pod.on_node();
        if self.pods_by_node.get(&pod.key) != Some((node, &on_node)) {
            self.leave_node(&pod.key, work);
            self.pods_by_node.add(pod.key.clone(), node, on_node);
            work.nodes.insert(node.into());
            self.neighbours_version += 1;
        }
    }

    pub fn leave_node(&mut self, pod: &Key, work: &mut Work) {
        if let Some(node) = self.pods_by_node.remove(pod) {
            work.nodes.insert(node);
            self.neighbours_version += 1;
        }
    }

    /// In Kubernetes 1.34, the claim controller can erase some of a pod's claims from its status
    /// as it writes the others, over and over (kubernetes/kubernetes#138407). The pod would hold its
    /// GPUs and never be bound. What we write back has another owner, and so stays.
    pub fn restore_claim_names(&self, new: &mut Pod, work: &mut Work) {
        let Some(old) = self.pod(&new.key).filter(|old| old.uid == new.uid) else {
            return;
        };
        let mut erased = Vec::new();
        for claim in new.claims.iter_mut().filter(|claim| claim.key.is_none()) {
            let known = old.claims.iter().find(|known| known.alias == claim.alias);
            if let Some(known) = known.filter(|known| known.key.is_some()) {
                claim.clone_from(known);
                erased.push(known.clone());
            }
        }
        if !erased.is_empty() && self.claims_of(new).any(|(_, it)| self.classes.covers(it)) {
            work.patch_pod(new.reference(), PodPatch::NameClaims(erased));
        }
    }

    pub fn put_claim(&mut self, key: Key, mut claim: Option<Claim>, work: &mut Work) {
        let gpus = claim.as_mut().and_then(|claim| claim.other_gpus.take());
        self.other_systems.put(Sign::Claim(key.clone()), gpus, work);
        work.requeue(self.consumers.get(&key).into_iter().flatten());
        let old = self.claims.remove(&key);
        let before = old.as_ref().and_then(Claim::allocation);
        let after = claim.as_ref().and_then(Claim::allocation);
        let [lost, gained] = [before, after].map(|it| it.filter(|_| before != after));
        if let Some(lost) = lost {
            edit_group(&mut self.allocated, lost.node.clone(), |it| it.remove(&key));
        }
        if let Some(gained) = gained {
            let claims = self.allocated.entry(gained.node.clone()).or_default();
            claims.insert(key.clone());
        }
        let unreserved = claim.as_ref().filter(|claim| claim.reserved_for.is_empty());
        let [was, is] = [&old, &claim].map(|it| it.as_ref()?.resizing.as_ref());
        let resized = after.filter(|_| was != is);
        let changed = [lost, gained, unreserved.and(before), resized];
        for allocation in changed.into_iter().flatten() {
            work.reconcile(&allocation.node);
        }
        let lost = lost.map(|lost| lost.id.clone());
        if let Some(mut claim) = claim {
            let known = old.and_then(|old| old.past_grant);
            claim.past_grant = lost.or(claim.past_grant).or(known);
            self.claims.insert(key, claim);
        }
    }

    pub fn put_node(&mut self, name: &str, node: Option<Node>, work: &mut Work) {
        if replace(&mut self.nodes, name.into(), node) {
            work.nodes.insert(name.into());
            work.open(name);
            self.neighbours_version += 1;
            work.reconcile(name);
        }
    }

    pub fn put_namespace(&mut self, name: &str, labels: Option<Labels>) {
        self.neighbours_version += u64::from(replace(&mut self.namespaces, name.into(), labels));
    }

    /// Returns whether the class has changed.
    pub fn put_class(&mut self, name: &str, class: Option<NamedClass>) -> bool {
        let (class, extended) = class.map(|it| (it.class, it.extended)).unzip();
        let is_renamed = self.classes.extended_names.put(name, extended.flatten());
        replace(&mut self.classes.by_name, name.into(), class) || is_renamed
    }

    pub fn put_volume(&mut self, key: Key, volume: Option<Volume>, work: &mut Work) {
        if replace(&mut self.volumes.volumes, key, volume) {
            work.requeue(&self.with_volumes);
        }
    }

    pub fn put_volume_claim(&mut self, key: Key, claim: Option<VolumeClaim>, work: &mut Work) {
        if replace(&mut self.volumes.claims, key.clone(), claim) {
            work.requeue((self.with_volumes.iter()).filter(|pod| pod.namespace == key.namespace));
        }
    }
}

/// Returns whether that changed anything.
fn replace<K: Eq + Hash, V: PartialEq>(map: &mut HashMap<K, V>, key: K, value: Option<V>) -> bool {
    let has_changed = map.remove(&key) != value;
    map.extend(value.map(|value| (key, value)));
    has_changed
}
