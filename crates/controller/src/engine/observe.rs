//! Passes each change from the watches to the parts that it concerns.

use std::collections::HashMap;
use std::mem::{discriminant, take};
use std::time::Instant;

use aliquot_api::{AliquotConfig, GpuAllowance, GpuCatalog, TaintRule, Tenant};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde_json::Value;
use tracing::info;

use super::Engine;
use crate::cache::Sign;
use crate::cluster::Cluster;
use crate::model::{Change, Claim, Delta, KINDS, Key, NamedClass, OtherGpus, Pod, Slice, Status};

impl Engine {
    pub fn observe(&mut self, change: Change, now: Instant) {
        self.cluster.now = now;
        self.scheduler.observe_change();
        let kind = discriminant(&change);
        let (cluster, publisher) = (&mut self.cluster, &mut self.publisher);
        let (cache, quotas, work) = (&mut cluster.cache, &mut cluster.quotas, &mut cluster.work);
        let is_list = match change {
            Change::Pod(delta) => {
                match &delta {
                    Delta::Gone(_, Some(last)) => {
                        cluster.ledgers.observe_binding(last);
                        self.scheduler.observe_binding(last, cluster);
                    }
                    Delta::Listed(_) => cluster.ledgers.observe_pod_list(),
                    _ => {}
                }
                let cache = &self.cluster.cache;
                let (placed, missed) = (cache.pods_by_node.pods(), self.scheduler.missed.pods());
                let known = || cache.pod_keys().chain(placed).chain(missed).cloned();
                delta.objects(known).each(|key, pod| self.put_pod(key, pod))
            }
            Change::Claim(delta) => (delta.objects(|| cache.claim_keys().cloned()))
                .each(|key, claim| self.put_claim(key, claim)),
            Change::Class(delta) => (delta.objects(|| keys(&cache.classes.by_name)))
                .each(|key, class| self.put_class(&key, class)),
            Change::Config(delta) => (delta.objects(|| [Key::new("", AliquotConfig::NAME)]))
                .each(|_, config| self.put_config(config)),
            Change::Namespace(delta) => (delta.objects(|| keys(&cache.namespaces)))
                .each(|key, namespace| self.put_namespace(&key, namespace)),
            // A budget that cannot be decoded must not pass for no budget.
            Change::Budget(Delta::Unreadable(key, why)) => {
                quotas.put_budget(&key, Some(Err(why)));
                publisher.observe(Status::Budget(key), Some(Value::Null));
                false
            }
            Change::Budget(delta) => delta.objects(|| publisher.budgets()).each(|key, budget| {
                let (limits, status) = budget.map(|it| (it.limits, it.status)).unzip();
                quotas.put_budget(&key, limits);
                publisher.observe(Status::Budget(key), status);
            }),
            Change::Node(delta) => (delta.objects(|| keys(&cache.nodes))).each(|key, mut node| {
                let annotations = node.as_mut().map(|node| take(&mut node.scale_down));
                self.autoscalers.put_node(&key.name, annotations);
                cache.put_node(&key.name, node, work);
            }),
            Change::Ledger(delta) => {
                let known = || cluster.ledgers.iter().map(|(node, _)| Key::new("", node));
                (delta.objects(known)).each(|key, it| cluster.ledgers.put(&key.name, it, work))
            }
            Change::Volume(delta) => (delta.objects(|| cache.volumes.volumes.keys().cloned()))
                .each(|key, volume| cache.put_volume(key, volume, work)),
            Change::VolumeClaim(delta) => (delta.objects(|| cache.volumes.claims.keys().cloned()))
                .each(|key, claim| cache.put_volume_claim(key, claim, work)),
            Change::ResourceQuota(delta) => (delta.objects(|| quotas.resource_quota_keys()))
                .each(|key, quota| quotas.put_resource_quota(key, quota)),
            Change::Slice(delta) => {
                let others = &cache.other_systems;
                let known = || self.autoscalers.slices().chain(others.slices());
                delta.objects(known).each(|key, slice| {
                    let is_ours = slice.as_ref().is_some_and(Slice::is_ours);
                    self.autoscalers.put_slice(&key.name, is_ours);
                    let gpus = slice.and_then(OtherGpus::of_slice);
                    cache.other_systems.put(Sign::Slice(key), gpus, work);
                })
            }
            Change::TaintRule(delta) => delta
                .objects(|| cache.taint_rules.keys())
                .each(|key, rule| self.put_taint_rule(key, rule)),
            Change::Disruption(delta) => {
                let budgets = &mut cache.disruption_budgets;
                let objects = delta.objects(|| budgets.keys().cloned());
                objects.each(|key, budget| {
                    self.daemon_budget.observe_budget(&key, budget.as_ref());
                    budgets.remove(&key);
                    budgets.extend(budget.map(|budget| (key, budget)));
                })
            }
            Change::Allowance(delta) => delta.objects(|| publisher.allowances()).each(|key, it| {
                if *key.name == *GpuAllowance::NAME {
                    let object = Status::Allowance(key.namespace.to_string());
                    publisher.observe(object, it.map(|allowance| allowance.spec));
                }
            }),
            Change::Catalog(delta) => {
                let only = Key::new("", GpuCatalog::NAME);
                delta.objects(|| [only.clone()]).each(|key, catalog| {
                    if key.name == only.name {
                        publisher.observe(Status::Catalog, catalog.map(|it| it.spec));
                    }
                })
            }
        };
        if is_list && self.listed.insert(kind) && self.listed.len() == KINDS {
            let cache = &mut self.cluster.cache;
            cache.has_synced = true;
            let (nodes, claims) = (cache.nodes.len(), cache.claim_keys().count());
            info!(nodes, claims, "read the cluster");
        }
    }

    fn put_pod(&mut self, key: Key, mut pod: Option<Pod>) {
        let cluster = &mut self.cluster;
        let (cache, work) = (&cluster.cache, &mut cluster.work);
        if let Some(pod) = &mut pod {
            cache.restore_claim_names(pod, work);
        }
        (self.scheduler.idle).observe_pod(&key, pod.as_mut(), cache, work);
        cluster.ledgers.observe_pod(&key, pod.as_ref(), cache);
        cluster.nodes.observe_pod(&key, pod.as_ref(), cache, work);
        self.daemon_budget.observe_pod(&key, pod.as_ref());
        self.scheduler.observe_pod(&key, pod.as_ref(), cluster);
        let (cache, work) = (&mut cluster.cache, &mut cluster.work);
        cache.put_pod(key, pod, cluster.now, work);
    }

    /// A write's reply and the watch's event may come in either order, so the later version wins.
    pub(super) fn put_claim(&mut self, key: Key, claim: Option<Claim>) {
        let cluster = &mut self.cluster;
        let versions = cluster.cache.claim(&key).zip(claim.as_ref());
        if versions.is_none_or(|(old, new)| old.uid != new.uid || old.version < new.version) {
            self.scheduler.observe_claim(&key, claim.as_ref(), cluster);
            (cluster.quotas).put_claim(&key, cluster.cache.claim(&key), claim.as_ref());
            cluster.cache.put_claim(key, claim, &mut cluster.work);
        }
    }

    fn put_class(&mut self, key: &Key, class: Option<NamedClass>) {
        let cluster = &mut self.cluster;
        if cluster.cache.put_class(&key.name, class) {
            cluster.quotas.put_classes(&cluster.cache.classes);
            cluster.work.requeue(cluster.cache.pod_keys());
            self.publisher.outdate(&Status::Catalog);
            // A budget may name the class.
            self.publisher.outdate(&Status::Budget(key.clone()));
            // A rule that names a class selects the GPUs that the class has now.
            for (key, rule) in cluster.cache.taint_rules.naming_class(&key.name) {
                self.put_taint_rule(key, Some(rule));
            }
        }
    }

    fn put_taint_rule(&mut self, key: Key, rule: Option<TaintRule>) {
        let Cluster { cache, work, .. } = &mut self.cluster;
        for rule in cache.taint_rules.put(key, rule, &cache.classes) {
            let all = rule.node.is_none().then(|| cache.nodes.keys());
            for node in rule.node.iter().chain(all.into_iter().flatten()) {
                // These pods may be waiting for GPUs that they can no longer have.
                work.requeue(self.scheduler.snapshot.holds.on(node).map(|(pod, _)| pod));
                work.open(node);
                work.reconcile(node);
            }
        }
    }

    fn put_config(&mut self, config: Option<AliquotConfig>) {
        let defaults = config.map(|config| config.spec).unwrap_or_default();
        if self.cluster.cache.classes.defaults != defaults {
            self.cluster.cache.classes.defaults = defaults;
            self.publisher.outdate(&Status::Catalog);
            self.scheduler.requeue_waiting(&mut self.cluster);
        }
    }

    fn put_namespace(&mut self, key: &Key, namespace: Option<Namespace>) {
        let tenant = (namespace.as_ref())
            .map(|it| Tenant::new(it.labels(), it.metadata.deletion_timestamp.is_some()));
        self.cluster.quotas.put_namespace(&key.name, tenant);
        let labels = namespace.map(|it| it.metadata.labels.unwrap_or_default());
        self.cluster.cache.put_namespace(&key.name, labels);
    }
}

fn keys<T>(cluster_scoped: &HashMap<String, T>) -> impl Iterator<Item = Key> {
    cluster_scoped.keys().map(|name| Key::new("", name))
}
