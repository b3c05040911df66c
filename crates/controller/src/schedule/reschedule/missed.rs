//! Pods that ask for one of Aliquot's classes as an extended resource, and that the webhook missed.
//!
//! The API server admits such a pod while the webhook is down, since the name could be another
//! driver's. The pod may also be older than its class. Its limits can no longer become a claim, so it
//! is told that, and is evicted if it waits for a node and has a controller to replace it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_dialect::{CLASS_PREFIX, is_other_systems};

use crate::cluster::Cluster;
use crate::model::{
    Condition, EvictionCause, Interval, Key, Labels, Pod, PodInfo, PodRef, Rules, Write,
};

/// How often the pods are looked at. One that was missed is told at one look and evicted at the
/// next, by when a controller that has just started is serving its webhook.
const PERIOD: Duration = Duration::from_secs(5);

/// The API server may be unable to reach the webhook at all, so the pause between evictions of one
/// controller's pods doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);

/// For how many seconds a bound pod is watched, in case its class is being applied with it. After that
/// it is looked at only when it changes, so that a cluster's running pods take no memory here.
const NEW_FOR: i64 = 60;

const REASON: &str = "NoClaim";

#[derive(Default)]
pub struct Missed {
    /// Without a webhook, a replacement would do no better.
    pub has_webhook: bool,
    /// The pods that have an extended resource, and wait for a node or have lately changed.
    pods: HashMap<Key, Waiting>,
    /// By the UID of a pod's controller: when its pods were last evicted, and the pause since then.
    evicted: HashMap<String, (Instant, Duration)>,
    interval: Interval,
}

struct Waiting {
    uid: String,
    owner: Option<String>,
    info: Arc<PodInfo>,
    place: Place,
    is_told: bool,
}

enum Place {
    Wanted(Box<Rules>),
    /// The pod's node, and when the pod was created. A kubelet starts a pod without the extended
    /// resources that its node does not list.
    Bound(String, i64),
}

impl Missed {
    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.pods.keys()
    }

    pub fn observe(&mut self, key: &Key, pod: Option<&Pod>) {
        let old = self.pods.remove(key);
        let is_extended = |(name, _): &(Box<str>, u64)| name.contains('/');
        if let Some(pod) = pod.filter(|pod| !pod.is_inactive)
            && pod.info.other_resources.iter().any(is_extended)
            && let bound = pod.node.clone().map(|node| Place::Bound(node, pod.created))
            && let Some(place) = bound.or_else(|| pod.rules.clone().map(Place::Wanted))
        {
            let has_reason = (pod.condition.as_ref()).is_some_and(|it| it.reason == REASON);
            let waiting = Waiting {
                uid: pod.uid.clone(),
                owner: pod.owner.clone(),
                info: pod.info.clone(),
                place,
                is_told: old.is_some_and(|old| old.uid == pod.uid && old.is_told)
                    || (pod.node.is_some() && has_reason),
            };
            self.pods.insert(key.clone(), waiting);
        }
    }

    pub fn tick(&mut self, cluster: &mut Cluster) {
        let (now, cache, work) = (cluster.now, &cluster.cache, &mut cluster.work);
        if !cache.has_synced || !self.interval.restart(PERIOD, now) {
            return;
        }
        (self.evicted).retain(|_, (then, pause)| now < *then + *pause + LONGEST_PAUSE);
        // The nodes that offer each resource, found once for all the pods.
        let mut offering = HashMap::new();
        for (key, waiting) in &mut self.pods {
            let mut resources = waiting.info.other_resources.iter();
            let missed = resources.find_map(|(resource, _)| {
                let class = cache.classes.extended_names.class_for(resource);
                let class = class.filter(|class| cache.classes.is_ours(class))?;
                let namespace = cache.namespaces.get(&*key.namespace);
                let mut labels = namespace.into_iter().chain([&waiting.info.labels]);
                let is_direct = resource.starts_with(CLASS_PREFIX);
                let is_left_alone = match &waiting.place {
                    _ if !is_direct && labels.any(opts_out) => true,
                    Place::Bound(node, _) => {
                        (cache.served_node(node)).is_none_or(|node| node.lists(resource))
                    }
                    Place::Wanted(_) if is_direct => false,
                    Place::Wanted(rules) => {
                        let nodes = offering.entry(resource.clone()).or_insert_with(|| {
                            Vec::from_iter(cache.nodes.values().filter(|it| it.offers(resource)))
                        });
                        let mut served = cache.nodes.values().filter(|node| node.is_served());
                        nodes.iter().any(|node| rules.selects(node))
                            || (is_other_systems(resource) && !served.any(|it| rules.selects(it)))
                    }
                };
                (!is_left_alone).then(|| {
                    format!(
                        "its limit {resource} is for DeviceClass {class}, but was not turned into \
                         a claim when the pod was created"
                    )
                })
            });
            let Some(missed) = missed else { continue };
            let pod = PodRef::new(key, &waiting.uid);
            if !std::mem::replace(&mut waiting.is_told, true) {
                work.writes.push(report(pod, &missed, self.has_webhook));
            } else if let Some(owner) = waiting.owner.as_ref().filter(|_| self.has_webhook)
                && matches!(waiting.place, Place::Wanted(_))
            {
                let (then, pause) =
                    *(self.evicted.entry(owner.clone())).or_insert((now, FIRST_PAUSE));
                if now >= then + pause {
                    (self.evicted).insert(owner.clone(), (now, LONGEST_PAUSE.min(pause * 2)));
                } else if now != then {
                    continue;
                }
                let cause = EvictionCause::MissedByWebhook(missed);
                cluster.evictions.evict(pod, cause, now, work);
            }
        }
        self.pods.retain(|_, pod| match pod.place {
            Place::Wanted(_) => true,
            Place::Bound(_, created) => cache.time_of_day < created + NEW_FOR,
        });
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
    let condition = Condition::new(false, REASON.into(), format!("{missed}. {advice}"));
    Write::SetCondition(pod, condition, true)
}
