//! Finds room for a pod that needs GPUs: at once, by preemption, or by waiting.

use std::time::Instant;

use super::State;
use super::allow::Cap;
use super::displace::WRONG_NODE;
use super::outages::PLUGIN_UNAVAILABLE;
use super::queue::{Hold, Waiting};
use super::search::Wait;
use crate::objects::Key;
use crate::wants::Needs;

impl State {
    pub(super) fn place(&mut self, key: &Key, mut needs: Needs, now: Instant) {
        if let Some(entry) = self.pods.get_mut(key).filter(|entry| !entry.learned) {
            entry.learned = true;
            self.fleet.cluster.learn(&needs.ask);
            // They hold their GPUs before this pod, the first that they outrank, can take one.
            for outranking in self.queue.note_priority(needs.ask.priority) {
                self.serve(&outranking, now);
            }
        }
        let mut caps = match self.caps(key, &needs.ask) {
            Ok(caps) => caps,
            Err(barred) => {
                let Some((reason, message)) = barred.explain() else {
                    self.keep_nominated(key);
                    return self.deferred.extend([key.clone()]);
                };
                self.report_waiting(key, reason, message);
                return self.take_back_own_claims(key);
            }
        };
        self.charge_promises(&mut caps, needs.ask.priority);
        needs.ask.allowance = caps.iter().map(Cap::left).collect();
        // Nobody is evicted or kept waiting for a pod that may have no scheduler.
        let has_scheduler = !self.schedulers.is_in_doubt(key);
        let may_hold = has_scheduler && self.queue.outranks_some(needs.ask.priority);
        // The scheduler tells the pod's owner of a missing volume.
        let Some(mut search) = self.search(key, &needs) else {
            return;
        };
        let wait = match search.place(now) {
            Ok(placement) => return self.allocate(key, needs.ask, placement),
            Err(wait) => wait,
        };
        // Asked now, when only nodes with room have been looked at. An explanation looks at all.
        let on_neighbours = search.depends_on_neighbours();
        let ((mut reason, mut message), until) = match wait {
            Wait::NoRoom => (search.explain(&caps), None),
            Wait::Outage { node, cause, until } => {
                let message = format!(
                    "node {node} has room for the pod, but takes no new claims, because {cause}"
                );
                ((PLUGIN_UNAVAILABLE, message), until)
            }
            Wait::Refused { until } => (("NodeRejected", search.explain_refusal()), Some(until)),
        };
        let short_of = search.short_of.take();
        let may_hold = may_hold && until.is_none();
        let hold = may_hold.then(|| search.nearest()).flatten();
        let next_to_hold = may_hold && hold.is_none() && search.would_fit_but_for_holds();

        let mut hold = hold.filter(|hold| self.is_occupied(hold));
        let mut held_at = needs.ask.priority;
        let may_preempt = has_scheduler && until.is_none();
        match may_preempt.then(|| self.plan(key, &needs, now)).flatten() {
            Some(plan) if plan.is_ready => return self.allocate(key, needs.ask, plan.placement),
            Some(plan) => {
                let Hold { node, .. } = hold.insert(self.promise(key, plan));
                reason = "Preempting";
                message = format!("room on node {node} is held for the pod until others have left");
                // Room that was made for one pod is not for its equals either.
                held_at = held_at.saturating_add(1);
            }
            None if !self.pods[key].refusals.may_evict(now) => {
                message +=
                    ". It evicts nobody for a while, because its last evictions did not start it";
            }
            None => message += self.pods[key].prospects.miss.explain(),
        }
        if reason == "NoRoom" && self.displaced.contains(&self.pods[key].pod) {
            reason = WRONG_NODE;
            message = format!(
                "the pod is bound to a node that has no GPUs for it, and only a replacement can \
                 go to another: {message}"
            );
        }
        if let Some(hold) = &hold {
            (self.fleet).hold(&hold.node, key.clone(), &hold.gpus, held_at);
        }
        let waiting = Waiting {
            remaining: self.remaining(key, &needs.ask),
            needs,
            short_of,
            on_neighbours,
            until,
            explained_at: self.fleet.version,
            hold,
            next_to_hold,
        };
        self.queue.waiting.insert(key.clone(), waiting);
        self.report_waiting(key, reason, message);
        self.take_back_own_claims(key);
    }

    /// If the GPUs are idle, the pod waits for something else, and holding them would not help it.
    fn is_occupied(&self, hold: &Hold) -> bool {
        let requests = self.fleet.sites[&hold.node]
            .book
            .grants()
            .flat_map(|grant| &grant.requests);
        let mut used = requests
            .filter(|request| !request.admin)
            .flat_map(|request| request.gpus.keys());
        used.any(|gpu| hold.gpus.contains(gpu))
    }
}
