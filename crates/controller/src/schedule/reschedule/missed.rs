//! Pods that ask for one of Aliquot's classes as an extended resource, and that the webhook missed.
//!
//! The API server admits such a pod while the webhook is down, since the name could be another
//! driver's. The pod may also be older than its class. Its limits can no longer become a claim, so it
//! is told that, and is evicted if it has a controller to replace it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_dialect::CLASS_PREFIX;

use crate::cluster::Cluster;
use crate::model::{Condition, EvictionCause, Key, Labels, Pod, PodInfo, PodRef, Rules, Write};

/// How often the pods are looked at. One that was missed is told at one look and evicted at the
/// next, by when a controller that has just started is serving its webhook.
const PERIOD: Duration = Duration::from_secs(5);

/// The API server may be unable to reach the webhook at all, so the pause between evictions of one
/// controller's pods doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);

#[derive(Default)]
pub struct Missed {
    /// Without a webhook, a replacement would do no better.
    has_webhook: bool,
    /// Every pod that waits for a node and has an extended resource.
    pods: HashMap<Key, Waiting>,
    /// By the UID of a pod's controller: when its pods were last evicted, and the pause since then.
    evicted: HashMap<String, (Instant, Duration)>,
    looked: Option<Instant>,
}

struct Waiting {
    uid: String,
    owner: Option<String>,
    info: Arc<PodInfo>,
    rules: Box<Rules>,
    is_told: bool,
}

impl Missed {
    pub fn expect_webhook(&mut self) {
        self.has_webhook = true;
    }

    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.pods.keys()
    }

    pub fn observe(&mut self, key: &Key, pod: Option<&Pod>) {
        let old = self.pods.remove(key);
        let is_extended = |(name, _): &(Box<str>, u64)| name.contains('/');
        if let Some(pod) = pod.filter(|pod| !pod.is_inactive)
            && pod.info.other_resources.iter().any(is_extended)
            && let Some(rules) = pod.rules.clone()
        {
            let waiting = Waiting {
                uid: pod.uid.clone(),
                owner: pod.owner.clone(),
                info: pod.info.clone(),
                rules,
                is_told: old.is_some_and(|old| old.uid == pod.uid && old.is_told),
            };
            self.pods.insert(key.clone(), waiting);
        }
    }

    pub fn tick(&mut self, cluster: &mut Cluster) {
        let (now, cache, work) = (cluster.now, &cluster.cache, &mut cluster.work);
        if !cache.has_synced || self.looked.is_some_and(|then| now < then + PERIOD) {
            return;
        }
        self.looked = Some(now);
        (self.evicted).retain(|_, (then, pause)| now < *then + *pause + LONGEST_PAUSE);
        // The nodes that offer each resource, found once for all the pods.
        let mut offering = HashMap::new();
        for (key, waiting) in &mut self.pods {
            let mut resources = waiting.info.other_resources.iter();
            let missed = resources.find_map(|(resource, _)| {
                let class = cache.classes.extended_names.class_for(resource);
                let class = class.filter(|class| cache.classes.is_ours(class))?;
                let nodes = offering.entry(resource.clone()).or_insert_with(|| {
                    Vec::from_iter(cache.nodes.values().filter(|node| node.offers(resource)))
                });
                let labels = [
                    Some(&waiting.info.labels),
                    cache.namespaces.get(&*key.namespace),
                ];
                let is_left_alone = !resource.starts_with(CLASS_PREFIX)
                    && (labels.into_iter().flatten().any(opts_out)
                        || nodes.iter().any(|node| waiting.rules.selects(node)));
                (!is_left_alone).then(|| {
                    format!(
                        "its limit {resource} is for DeviceClass {class}, but was not turned into \
                         a claim when the pod was created"
                    )
                })
            });
            let Some(missed) = missed else { continue };
            let pod = PodRef {
                key: key.clone(),
                uid: waiting.uid.clone(),
            };
            if !std::mem::replace(&mut waiting.is_told, true) {
                work.writes.push(report(pod, &missed, self.has_webhook));
            } else if let Some(owner) = waiting.owner.as_ref().filter(|_| self.has_webhook) {
                let (then, pause) =
                    *(self.evicted.entry(owner.clone())).or_insert((now, FIRST_PAUSE));
                if now >= then + pause {
                    (self.evicted).insert(owner.clone(), (now, LONGEST_PAUSE.min(pause * 2)));
                } else if now != then {
                    continue;
                }
                cluster
                    .evictions
                    .evict(pod, EvictionCause::MissedByWebhook(missed), now, work);
            }
        }
    }
}

fn opts_out(labels: &Labels) -> bool {
    (labels.get("aliquot.dev/dialect")).is_some_and(|dialect| dialect == "none")
}

fn report(pod: PodRef, missed: &str, has_webhook: bool) -> Write {
    let advice = match has_webhook {
        true => {
            "Aliquot's webhook did not answer then, or the name was not that class's yet. \
             Create the pod again"
        }
        false => "That takes Aliquot's webhook, which is switched off; write a claim instead",
    };
    Write::SetCondition {
        pod,
        condition: Condition {
            allocated: false,
            reason: "NoClaim".into(),
            message: format!("{missed}. {advice}"),
        },
        new_reason: true,
    }
}
