//! Makes room for a waiting pod by evicting pods of lower priority.
//!
//! A [`hunt`] tries the pod on one node's [`scene`] after another, and finds each one's fewest
//! [`victims`] among the pods that have no [`protection`]. The best plan becomes a promise: its GPUs
//! are held, the pod counts as living on the node, and other plans take its share as booked.
//!
//! A promise is made afresh whenever its pod is served. Pods that are leaving cost a plan nothing,
//! so that evicts nobody more, and a new leader needs only the pod's `nominatedNodeName`. Once such
//! [`departures`] are past their deadlines, the plan does without them.

mod departures;
mod hunt;
mod protection;
mod scene;
mod victims;

use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::time::Instant;

use aliquot_allocator::{NodeId, Placement};
use aliquot_api::{Charge, GrantedRequest};
use tracing::info;

use self::departures::Departures;
use self::protection::Protection;
use self::victims::Miss;
use super::allow::Cap;
use super::queue::Hold;
use super::{State, claim_keys};
use crate::objects::{Claim, DisruptionBudget, Key, PodRef};
use crate::wants::Needs;
use crate::writes::{DAEMON_BUDGET, Evicted, Eviction, Failure, Write};

/// The reason of a victim's event, as under Kubernetes' own preemption.
pub const PREEMPTED: &str = "Preempted";

/// The work that each tick allows to hunts. The unit is one question to the allocator about one node.
const WORK_PER_TICK: usize = 1000;

/// How far ahead of the ticks pods' first hunts may get, so that a job's pods preempt together.
const CREDIT: usize = 16 * WORK_PER_TICK;

#[derive(Default)]
pub struct Preemption {
    promises: BTreeMap<Key, Promise>,
    /// The nodes that are [kept](State::keep_nominated) for pods.
    kept: BTreeMap<Key, String>,
    protection: Protection,
    /// For whom each eviction that is under way was asked, by the victim's UID.
    preemptors: HashMap<String, PodRef>,
    pub departures: Departures,
    /// When the first of the refusals lapses that a hunt has had to heed.
    alarm: Option<Instant>,
    /// The work that ticks have yet to pay for.
    debt: usize,
    /// Counts the changes that have been observed, any of which might let a hunt succeed.
    pub changes: u64,
    is_due: bool,
}

/// What a pod is to get on the node where it holds GPUs.
struct Promise {
    priority: i32,
    requests: Vec<GrantedRequest>,
}

/// How preemption has gone for one pod.
#[derive(Default)]
pub struct Prospects {
    /// Where it last had a plan.
    node: Option<String>,
    /// The [`State::epoch`] of its last hunt, if that found nothing.
    failed_at: Option<u64>,
    /// Why it did not.
    pub miss: Miss,
}

pub struct Plan {
    pub placement: Placement,
    victims: Vec<PodRef>,
    /// The room is there already, beside what other pods have been promised.
    pub is_ready: bool,
    /// A victim has a long grace period.
    has_slow_victim: bool,
    /// It waits for a slow pod, or has victims on a node that has failed to end another. Any other
    /// plan is better.
    is_doubtful: bool,
    /// The least is best: the victims' highest priority, their number, and their priorities' sum.
    harm: (Option<i32>, usize, i64),
}

impl Preemption {
    pub fn has_promised(&self, pod: &Key) -> bool {
        self.promises.contains_key(pod)
    }

    #[cfg(test)]
    pub fn debt(&self) -> usize {
        self.debt
    }

    pub fn budgets(&self) -> Vec<Key> {
        self.protection.budgets.keys().cloned().collect()
    }
}

impl State {
    /// How to make room for a pod that has none. A pod stays with its node for as long as it can.
    pub(super) fn plan(&mut self, key: &Key, needs: &Needs, now: Instant) -> Option<Plan> {
        if !self.may_preempt(key) {
            return None;
        }
        let entry = self.pods.get_mut(key)?;
        let (last, nominated) = (entry.prospects.node.take(), entry.pod.nominated.clone());
        let outranks = self.around.residents.has_any_below(needs.ask.priority);
        if !outranks {
            entry.prospects.miss = Miss::NoRoom;
        }
        let is_first = outranks && entry.prospects.failed_at.is_none();

        let mut plan = (last.or(nominated)).and_then(|node| self.hunt_on(key, needs, &node, now));
        let looks_further = plan.as_ref().is_none_or(|plan| plan.is_doubtful);
        if looks_further && is_first && self.preemption.debt < CREDIT {
            plan = self.hunt(key, needs, now).or(plan);
        }
        plan
    }

    /// Evicts the plan's victims, and keeps their room for the pod. The caller holds the GPUs.
    pub(super) fn promise(&mut self, key: &Key, plan: Plan) -> Hold {
        let node = self.fleet.names[plan.placement.node.index()].clone();
        let pod = &self.pods[key].pod;
        let (priority, resident, preemptor) = (pod.priority, pod.resident(), pod.reference(key));
        let frees_gpus = (plan.victims.iter()).any(|victim| self.pods.contains_key(&victim.key));
        if let Some(entry) = self.pods.get_mut(key) {
            if !plan.victims.is_empty() {
                entry.refusals.begin_round(frees_gpus);
            }
            entry.prospects = Prospects {
                node: Some(node.clone()),
                ..Prospects::default()
            };
        }
        // So that the scheduler keeps the victims' replacements off their CPU.
        self.nominate(key, &node);
        for victim in plan.victims {
            info!(pod = %victim.key, node, by = %key, "preempting");
            self.preemption.protection.asked(&victim);
            (self.preemption.preemptors).insert(victim.uid.clone(), preemptor.clone());
            self.writes.push(Write::Evict(Eviction {
                pod: victim,
                reason: PREEMPTED,
                // A name could tell one tenant of another's work.
                message: format!(
                    "preempted on node {node} by a pod of higher priority, with the UID {}",
                    resident.uid
                ),
            }));
        }
        self.set_home(key, Some((&node, resident)));

        let outranked = self.promises_on(&node);
        let outranked = outranked.filter(|(_, promise)| promise.priority < priority);
        let outranked: Vec<_> = outranked.map(|(pod, _)| pod.clone()).collect();
        self.stale_pods.extend(outranked);

        let requests = plan.placement.claims.concat();
        let booked = requests.iter().filter(|request| !request.admin);
        let mut gpus = Vec::from_iter(booked.flat_map(|request| request.gpus.keys().cloned()));
        gpus.sort();
        gpus.dedup();
        (self.preemption.promises).insert(key.clone(), Promise { priority, requests });
        Hold { node, gpus }
    }

    /// Keeps the nominated node's GPUs for a pod that cannot be placed just now, as under a new
    /// leader, or its victims' replacements would take them.
    pub(super) fn keep_nominated(&mut self, key: &Key) {
        let pod = &self.pods[key].pod;
        let Some(node) = pod.nominated.clone() else {
            return;
        };
        let ledger = (self.fleet.sites.get(&node)).and_then(|site| site.book.stored());
        let Some(ledger) = ledger else { return };
        let gpus = Vec::from_iter(
            ledger
                .status
                .inventory
                .gpus
                .iter()
                .map(|gpu| gpu.uuid.clone()),
        );
        self.fleet.hold(&node, key.clone(), &gpus, pod.priority);
        self.preemption.kept.insert(key.clone(), node);
    }

    /// Takes back what was promised to the pod, or kept for it.
    pub(super) fn withdraw_promise(&mut self, key: &Key) {
        self.preemption.promises.remove(key);
        if let Some(node) = self.preemption.kept.remove(key) {
            self.fleet.let_go(&node, key);
            self.fleet.open(&node);
        }
    }

    /// Counts what has been promised at `priority` or above as taken from the budgets in `caps`.
    pub(super) fn charge_promises(&self, caps: &mut [Cap], priority: i32) {
        for cap in caps {
            let is_quota = matches!(cap, Cap::Quota { .. });
            let (Cap::Budget(limit) | Cap::Quota { limit, .. }) = cap else {
                continue;
            };
            for (pod, promise) in &self.preemption.promises {
                let payers = match is_quota {
                    true => vec![&*pod.namespace],
                    false => self.accounts.tenants.payers(&pod.namespace),
                };
                if promise.priority >= priority && payers.contains(&&*limit.budget.namespace) {
                    limit.used += Charge::of(&promise.requests).get(&limit.measure);
                }
            }
        }
    }

    /// Wakes the pods that have a promise on one of `nodes`.
    pub(super) fn wake_promised(&mut self, nodes: &[NodeId]) {
        let names = nodes.iter().map(|id| &self.fleet.names[id.index()]);
        let promised = names.flat_map(|node| self.promises_on(node));
        let promised: Vec<_> = promised.map(|(pod, _)| pod.clone()).collect();
        self.stale_pods.extend(promised);
    }

    pub(super) fn tick_preemption(&mut self, now: Instant) {
        let preemption = &mut self.preemption;
        preemption.debt = preemption.debt.saturating_sub(WORK_PER_TICK);
        preemption.changes += u64::from(preemption.protection.expire(now));
        preemption.changes += u64::from(preemption.alarm.take_if(|at| *at <= now).is_some());
        preemption.is_due = true;

        // A node that has gone wakes nobody.
        let is_lost = |pod: &&Key| {
            let home = self.around.residents.home(pod);
            home.is_none_or(|(node, _)| self.fleet.id(node).is_none())
        };
        let lost = preemption.promises.keys().filter(is_lost);
        self.stale_pods.extend(lost.cloned());
    }

    /// Hunts again for the pods that have gone longest without, as far as this tick's work goes.
    pub(super) fn hunt_again(&mut self, now: Instant) {
        if !take(&mut self.preemption.is_due) {
            return;
        }
        let waiting = self.queue.waiting.iter().filter(|(key, waiting)| {
            self.around
                .residents
                .has_any_below(waiting.needs.ask.priority)
                && waiting.until.is_none()
                && !self.preemption.has_promised(key)
        });
        let mut due: Vec<_> = waiting
            .map(|(key, _)| (&self.pods[key], key))
            .filter(|(entry, _)| entry.pod.preempts)
            .map(|(entry, key)| (entry.prospects.failed_at, entry.turn(), key))
            .filter(|(failed_at, ..)| *failed_at != Some(self.epoch()))
            .collect();
        due.sort_unstable();
        let most = WORK_PER_TICK / hunt::LEAST_WORK;
        let due = Vec::from_iter(due.into_iter().take(most).map(|(.., key)| key.clone()));

        for key in due {
            let is_first = self.pods[&key].prospects.failed_at.is_none();
            if self.preemption.debt >= if is_first { CREDIT } else { WORK_PER_TICK } {
                break;
            }
            let Some(waiting) = self.queue.waiting.remove(&key) else {
                continue;
            };
            let miss = self.pods[&key].prospects.miss;
            let has_plan = self.hunt(&key, &waiting.needs, now).is_some();
            self.queue.waiting.insert(key.clone(), waiting);
            // Serving a pod rewrites its condition, which is too dear for one that is no better off.
            if has_plan || miss != self.pods[&key].prospects.miss {
                self.serve(&key, now);
            }
        }
    }

    pub(super) fn preempted(
        &mut self,
        eviction: Eviction,
        end: Result<Evicted, Failure>,
        now: Instant,
    ) {
        let pod = &eviction.pod;
        // Giving up on one victim would make the others' eviction vain.
        if matches!(end, Err(Failure::Error(_))) && self.preemption.protection.asks_again(pod) {
            return self.writes.push(Write::Evict(eviction));
        }
        let is_leaving = matches!(end, Ok(Evicted::Yes) | Err(Failure::Conflict));
        self.preemption.protection.answered(pod, is_leaving, now);
        let preemptor = self.preemption.preemptors.remove(&pod.uid);
        if let Some(entry) = preemptor
            .filter(|_| is_leaving)
            .and_then(|it| self.pod_mut(&it))
        {
            entry.refusals.note_eviction(now);
        }
        if let Some((node, _)) = self.around.residents.home(&pod.key).filter(|_| !is_leaving) {
            self.fleet.open(node);
        }
    }

    pub(super) fn put_disruption(&mut self, key: Key, new: Option<DisruptionBudget>, _: Instant) {
        if key.namespace == self.namespace && key.name == DAEMON_BUDGET {
            self.daemon_budget.observe(new.is_some());
        }
        let budgets = &mut self.preemption.protection.budgets;
        budgets.remove(&key);
        budgets.extend(new.map(|budget| (key, budget)));
    }

    fn may_preempt(&self, key: &Key) -> bool {
        let pod = &self.pods[key].pod;
        // A pod that is about to give claims back is not yet asking for all that it needs.
        let asks_for_all = pod.node.is_some() || self.own_claims(key).is_empty();
        // Room is made for a shared claim once, not for each of its pods.
        let mut pending = claim_keys(key, pod);
        pending.retain(|claim| self.claims.get(claim).and_then(Claim::allocation).is_none());
        let sharers = pending.iter().filter_map(|claim| self.consumers.get(claim));
        let is_provided_for = (sharers.flatten()).any(|other| self.preemption.has_promised(other));
        pod.preempts && asks_for_all && !is_provided_for
    }

    /// It differs whenever a hunt might end differently.
    fn epoch(&self) -> u64 {
        self.fleet.version + self.preemption.changes
    }

    fn promises_on<'a>(
        &'a self,
        node: &str,
    ) -> impl Iterator<Item = (&'a Key, &'a Promise)> + use<'a> {
        let site = self.fleet.sites.get(node);
        let holders = site.into_iter().flat_map(|site| site.holds.keys());
        holders.filter_map(|pod| self.preemption.promises.get_key_value(pod))
    }
}
