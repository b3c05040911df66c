//! Takes in the watches' changes, and marks what each makes stale.

use std::collections::HashMap;
use std::hash::Hash;
use std::mem::{discriminant, take};
use std::time::Instant;

use aliquot_api::{AliquotConfig, GpuCatalog};
use tracing::info;

use super::State;
use super::closures::Rival;
use crate::objects::{Budget, Foothold, Key, Ledger, NamedClass, Node, Slice, Volume, VolumeClaim};
use crate::watch::{Change, Delta, KINDS};
use crate::writes::Notice;

impl State {
    pub fn observe(&mut self, change: Change, now: Instant) {
        let kind = discriminant(&change);
        self.preemption.changes += 1;
        let listed = match change {
            Change::Pod(delta) => {
                match &delta {
                    Delta::Gone(key, Some(last)) => self.note_binding(key, last, now),
                    // A pod may have been bound, and gone, while the watch was down.
                    Delta::Listed(_) => self.never_bound.clear(),
                    _ => {}
                }
                self.apply(delta, now, Self::put_pod, |s| {
                    s.pods
                        .keys()
                        .chain(s.around.residents.pods())
                        .chain(s.missed.pods())
                        .cloned()
                        .collect()
                })
            }
            Change::Claim(delta) => self.apply(delta, now, Self::put_claim, |s| {
                s.claims.keys().cloned().collect()
            }),
            Change::Class(delta) => {
                self.apply(delta, now, Self::put_class, |s| names(&s.offer.classes))
            }
            Change::Node(delta) => {
                self.apply(delta, now, Self::put_node, |s| names(&s.around.nodes))
            }
            Change::Ledger(delta) => {
                self.apply(delta, now, Self::put_ledger, |s| names(&s.fleet.sites))
            }
            Change::Config(delta) => self.apply(delta, now, Self::put_config, |_| {
                vec![Key::new("", AliquotConfig::NAME)]
            }),
            Change::Namespace(delta) => self.apply(delta, now, Self::put_namespace, |s| {
                names(&s.around.namespaces)
            }),
            Change::Volume(delta) => {
                self.apply(delta, now, Self::put_volume, |s| names(&s.storage.volumes))
            }
            Change::VolumeClaim(delta) => self.apply(delta, now, Self::put_volume_claim, |s| {
                s.storage.claims.keys().cloned().collect()
            }),
            Change::Budget(delta) => {
                let delta = match delta {
                    Delta::Unreadable(key, why) => {
                        Delta::Put(key, Box::new(Budget::unreadable(why)))
                    }
                    delta => delta,
                };
                self.apply(delta, now, Self::put_budget, |s| {
                    s.board.budgets().collect()
                })
            }
            Change::Quota(delta) => {
                self.apply(delta, now, Self::put_quota, |s| s.accounts.quotas.keys())
            }
            Change::Allowance(delta) => self.apply(delta, now, Self::put_allowance, |s| {
                s.board.allowances().collect()
            }),
            Change::Slice(delta) => self.apply(delta, now, Self::put_slice, |s| {
                s.autoscalers.slices().chain(s.rivals.slices()).collect()
            }),
            Change::TaintRule(delta) => self.apply(delta, now, Self::put_taint_rule, |s| {
                s.fleet.taint_rules.keys()
            }),
            Change::Disruption(delta) => {
                self.apply(delta, now, Self::put_disruption, |s| s.preemption.budgets())
            }
            Change::Catalog(delta) => self.apply(delta, now, Self::put_catalog, |_| {
                vec![Key::new("", GpuCatalog::NAME)]
            }),
        };
        if listed && self.listed.insert(kind) && self.listed.len() == KINDS {
            let (nodes, claims) = (self.around.nodes.len(), self.claims.len());
            info!(nodes, claims, "read the cluster");
        }
    }

    /// Returns whether `delta` ends a list. An object that cannot be read counts as gone.
    fn apply<T>(
        &mut self,
        delta: Delta<T>,
        now: Instant,
        put: fn(&mut Self, Key, Option<T>, Instant),
        known: impl FnOnce(&Self) -> Vec<Key>,
    ) -> bool {
        match delta {
            Delta::Put(key, object) => put(self, key, Some(*object), now),
            Delta::Gone(key, _) | Delta::Unreadable(key, _) => put(self, key, None, now),
            Delta::Listed(keys) => {
                for gone in known(self).into_iter().filter(|key| !keys.contains(key)) {
                    put(self, gone, None, now);
                }
                return true;
            }
        }
        false
    }

    fn put_node(&mut self, Key { name, .. }: Key, mut node: Option<Node>, _: Instant) {
        let annotations = node.as_mut().map(|node| take(&mut node.scale_down));
        self.autoscalers.put_node(&name, annotations);
        if replace(&mut self.around.nodes, name.clone(), node) {
            self.fleet.sync_resources(&name, &self.around);
            self.drains.stale.insert(name.clone());
            self.fleet.open(&name);
            self.queue.neighbours_changed();
            self.stale_nodes.insert(name);
        }
    }

    fn put_ledger(&mut self, Key { name, .. }: Key, ledger: Option<Ledger>, _: Instant) {
        let ledger = ledger.map(|ledger| self.fleet.deduplicated(ledger));
        let book = &mut self.fleet.site(&name).book;
        self.fence.observe(book.stored(), ledger.as_ref());
        if book.store(ledger) {
            self.fleet.open(&name);
        }
        self.stale_nodes.insert(name);
    }

    fn put_slice(&mut self, key: Key, slice: Option<Slice>, _: Instant) {
        let is_ours = slice.as_ref().is_some_and(Slice::is_ours);
        self.autoscalers.put_slice(&key.name, is_ours);
        self.put_rival(Rival::Slice(key), slice.and_then(Foothold::of_slice));
    }

    fn put_class(&mut self, key: Key, class: Option<NamedClass>, now: Instant) {
        let (class, name) = class.map(|it| (it.class, it.extended)).unzip();
        let is_renamed = self.offer.extended_names.put(&key.name, name.flatten());
        if replace(&mut self.offer.classes, key.name.clone(), class) || is_renamed {
            self.accounts.follow_classes(&self.offer);
            self.recompile_taint_rules(&key.name, now);
            // A budget may name it.
            self.accounts.version += 1;
            self.board.outdate(&Notice::Catalog);
            self.stale_pods.extend(self.pods.keys().cloned());
        }
    }

    fn put_config(&mut self, _: Key, config: Option<AliquotConfig>, _: Instant) {
        let defaults = config.map(|config| config.spec).unwrap_or_default();
        if self.offer.defaults != defaults {
            self.offer.defaults = defaults;
            self.board.outdate(&Notice::Catalog);
            self.stale_pods.extend(self.queue.waiting.keys().cloned());
        }
    }

    fn put_volume(&mut self, key: Key, volume: Option<Volume>, _: Instant) {
        if replace(&mut self.storage.volumes, key.name, volume) {
            self.stale_pods.extend(self.with_volumes.iter().cloned());
        }
    }

    fn put_volume_claim(&mut self, key: Key, claim: Option<VolumeClaim>, _: Instant) {
        if replace(&mut self.storage.claims, key.clone(), claim) {
            let nearby = self
                .with_volumes
                .iter()
                .filter(|pod| pod.namespace == key.namespace);
            self.stale_pods.extend(nearby.cloned());
        }
    }
}

fn names<T>(cluster_scoped: &HashMap<String, T>) -> Vec<Key> {
    cluster_scoped
        .keys()
        .map(|name| Key::new("", name))
        .collect()
}

/// Returns whether that changed anything.
pub(super) fn replace<K: Eq + Hash, V: PartialEq>(
    map: &mut HashMap<K, V>,
    key: K,
    value: Option<V>,
) -> bool {
    let changed = map.remove(&key) != value;
    map.extend(value.map(|value| (key, value)));
    changed
}
