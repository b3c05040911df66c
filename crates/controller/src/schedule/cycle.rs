//! One pod's scheduling cycle. Every move of a pod from one [`Phase`] to the next is decided here.
//!
//! A cycle takes the pod out of the queue, gives up what was held for it, and works out its phase
//! afresh from the cluster. So it can run at any time, and a new leader needs no history.
//!
//! Each cycle is for one pod. To place several all or not at all, a cycle would take them out of the
//! queue together, try them in one [`Trial`], and assume each placement of its plan.

use std::mem::replace;

use aliquot_allocator::Placement;

use super::nomination::NOMINATE_FROM_NODES;
use super::phase::{Binding, Phase, Waiting};
use super::preempt::{Candidate, LastSearch};
use super::queue::QueuedPod;
use super::search::{Diagnosis, Pending, Search};
use super::trial::Trial;
use super::{Scheduler, grant, hints};
use crate::cache::CachedPod;
use crate::cluster::Cluster;
use crate::model::{EvictionCause, Key, PodRef, Reason};
use crate::quota::Limit;
use crate::request::{NamedClaim, Requests};
use crate::snapshot::Hold;

struct Cycle<'a> {
    pod: &'a CachedPod,
    queued: &'a mut QueuedPod,
    scheduler: &'a mut Scheduler,
    cluster: &'a mut Cluster,
}

impl Scheduler {
    pub(super) fn schedule(&mut self, key: &Key, cluster: &mut Cluster) {
        let Some(pod) = &cluster.cache.pod(key).cloned() else {
            return;
        };
        // A pod keeps its hold while its namespace waits its turn. A preemptor also keeps it while
        // its node may be back soon, since a new plan would waste the evictions.
        let awaits_node = |it: &Hold| it.planned.is_some() && cluster.nodes.is_awaited(&it.node);
        let hold = self.snapshot.holds.of(key);
        if hold.is_some_and(|hold| self.throttle.delays(pod) || awaits_node(hold)) {
            return;
        }
        let node = hold.and_then(|hold| self.snapshot.nodes.id(&hold.node));
        let unopened = node.filter(|id| !self.snapshot.opened.contains(id));
        let released = self.snapshot.release(key);
        let (previous, mut queued) = self.queue.pop(key);
        // The pod must not be charged for the allocator's earlier work, such as on the catalog.
        self.snapshot.allocator.take_effort();

        let mut cycle = Cycle {
            pod,
            queued: &mut queued,
            scheduler: self,
            cluster,
        };
        let mut phase = cycle.next_phase(previous);

        let effort = self.snapshot.allocator.take_effort();
        let compiling = cluster.cache.classes.take_compiling_steps();
        self.throttle.charge(key, effort.steps + compiling);
        if let Phase::Unschedulable(waiting) | Phase::Preempting(waiting) = &mut phase
            && effort.unfinished
        {
            waiting.diagnosis.until = Some(cluster.now);
        }
        if let Phase::Unschedulable(_) | Phase::Invalid(_) | Phase::NoScheduler = phase {
            queued.nomination.clear(pod, &mut cluster.work);
        }
        self.queue.push(pod, phase, queued);
        let Some(old) = released else { return };
        if !(self.snapshot.holds.of(key)).is_some_and(|new| new.keeps_the_same(&old)) {
            hints::pass_on(&old, &self.queue, cluster, &mut self.snapshot);
        } else if let Some(id) = unopened {
            // The cycle freed a preemptor's CPU and took it again, so the node has no new room.
            self.snapshot.opened.remove(&id);
        }
    }
}

impl Cycle<'_> {
    fn next_phase(&mut self, previous: Phase) -> Phase {
        let (pod, scheduler, cluster) = (self.pod, &mut *self.scheduler, &mut *self.cluster);
        let nominated = pod.nominated.as_ref().filter(|_| pod.node.is_none());
        let is_awaited = nominated.is_some_and(|node| cluster.nodes.is_awaited(node));
        if is_awaited && pod.was_told(Reason::Preempting) {
            self.hold_nominated_node();
            return Phase::AwaitingNode;
        }
        let writes = &cluster.ledgers.claims;
        if pod.claim_keys().any(|it| writes.allocating(it).is_some()) {
            return Phase::Assumed;
        }
        let is_writing = pod.claim_keys().any(|it| writes.is_writing(it));
        if is_writing || scheduler.displaced.review_pod(pod, cluster) {
            return Phase::Deallocating;
        }

        let cache = &cluster.cache;
        let claims = NamedClaim::all(pod, |key| cache.claim(key), &cache.classes);
        let Some(claims) = claims.filter(|claims| !claims.is_empty() && !pod.is_inactive) else {
            self.count_on(None);
            return Phase::Inactive;
        };
        if scheduler.schedulers.has_given_up_on(&pod.key) {
            let name = pod.scheduler.as_deref().unwrap_or_default();
            let message = format!(
                "no scheduler named {name} has tried the pod, so it holds no GPUs; \
                 start that scheduler, or create the pod without spec.schedulerName"
            );
            self.tell_to_wait(Reason::NoScheduler, message);
            self.count_on(None);
            return Phase::NoScheduler;
        }
        let is_pending = claims.iter().any(|it| it.claim.allocation().is_none());
        if is_pending && !scheduler.throttle.admits(pod) {
            return Phase::Throttled;
        }
        let is_reserved = (claims.iter()).any(|it| it.claim.reserved_for.contains(&pod.uid));
        match Requests::new(pod, &claims, &cache.classes) {
            Ok(requests) if is_pending => self.place(requests),
            Ok(requests) => self.allocated(requests.node.filter(|_| is_reserved), previous),
            Err(invalid) => self.invalid(Reason::InvalidClaim, invalid.to_string()),
        }
    }

    /// `node` is where the pod's claims are, if they are reserved for it.
    fn allocated(&mut self, node: Option<String>, previous: Phase) -> Phase {
        // Its share may grow into room that a waiting pod needs.
        self.note_priority(self.pod.info.priority);
        let (pod, work) = (self.pod, &mut self.cluster.work);
        self.queued.nomination.adopt(pod, &node);
        self.scheduler.conditions.set_allocated(pod, work);
        self.count_on(node.as_deref());
        match previous {
            _ if pod.node.is_some() => Phase::Bound,
            Phase::Binding(_) => previous,
            _ => Phase::Binding(Binding::new(self.cluster.now)),
        }
    }

    /// Waiting pods hold GPUs only against lower priorities. If this pod is the first of a lower one,
    /// they must take their holds before it gets any room.
    fn note_priority(&mut self, priority: i32) {
        for outranking in self.scheduler.queue.note_priority(priority) {
            self.scheduler.schedule(&outranking, self.cluster);
        }
    }

    /// Finds room for a pod that needs GPUs: at once, by preemption, or by waiting.
    fn place(&mut self, mut requests: Requests) -> Phase {
        self.count_on(None);
        if !replace(&mut self.queued.is_learned, true) {
            self.scheduler.snapshot.allocator.learn(&requests.pod);
            self.note_priority(self.pod.priority);
        }
        let (pod, scheduler, cluster) = (self.pod, &mut *self.scheduler, &mut *self.cluster);
        let snapshot = &mut scheduler.snapshot;
        let limits = Trial::new(pod.priority, cluster, snapshot).limits(pod, &requests);
        let limits = match limits {
            Ok(limits) => limits,
            Err(barred) => match barred.explain() {
                Some((reason, message)) => return self.invalid(reason, message),
                None => return self.await_budgets(),
            },
        };
        requests.pod.allowance = limits.iter().map(Limit::left).collect();
        let pending = Pending::new(pod, &requests, &self.queued.backoff, cluster);
        // The scheduler tells the pod's owner of a missing volume.
        let Some(mut search) = Search::new(pending, snapshot) else {
            return Phase::Inactive;
        };
        let mut diagnosis = match search.place(&limits) {
            Ok(placement) => return self.assume(requests, placement),
            Err(diagnosis) => diagnosis,
        };

        // Nobody is evicted or kept waiting for a pod that may have no scheduler, or will soon have room.
        let may_displace = !scheduler.schedulers.is_in_doubt(&pod.key) && diagnosis.until.is_none();
        let may_hold = may_displace && scheduler.queue.has_seen_below(pod.priority);
        let hold = may_hold.then(|| search.nearest()).flatten();
        diagnosis.is_next_to_hold = may_hold && hold.is_none() && search.would_fit_but_for_holds();
        let last = &mut self.queued.last_search;
        let found = may_displace.then(|| scheduler.preemption.find(pending, last, snapshot));
        if let Some(mut candidate) = found.flatten() {
            return match candidate.ready.take() {
                Some(placement) => self.assume(requests, placement),
                None => self.preempt(candidate, requests, diagnosis),
            };
        }
        diagnosis.message += last.explain(pod, self.queued.backoff.may_evict(cluster.now));
        // If the GPUs are idle, the pod waits for something else, and holding them would not help it.
        if let Some(hold) = hold.filter(|it| cluster.ledgers.of(&it.node).books_any(&it.gpus)) {
            snapshot.hold(&pod.key, hold);
        }
        if diagnosis.reason == Reason::NoRoom && scheduler.displaced.contains(pod) {
            let prefix = "the pod is bound to a node that has no GPUs for it, and only a \
                          replacement can go to another: ";
            diagnosis.reason = Reason::WrongNode;
            diagnosis.message.insert_str(0, prefix);
        }
        Phase::Unschedulable(self.wait(requests, diagnosis))
    }

    fn assume(&mut self, requests: Requests, placement: Placement) -> Phase {
        let (pod, scheduler, cluster) = (self.pod, &mut *self.scheduler, &mut *self.cluster);
        // A nomination would pass for the answer of a scheduler that may not exist.
        let nominates = cluster.cache.nodes.len() >= NOMINATE_FROM_NODES
            && !scheduler.schedulers.is_in_doubt(&pod.key)
            && !self.queued.backoff.was_rejected()
            && self.queued.nomination.claim(pod);
        scheduler.stuck.note_assumed(pod);
        let snapshot = &mut scheduler.snapshot;
        grant::assume(pod, requests, placement, nominates, cluster, snapshot);
        Phase::Assumed
    }

    fn preempt(&mut self, candidate: Candidate, requests: Requests, mut why: Diagnosis) -> Phase {
        let (pod, queued, cluster) = (self.pod, &mut *self.queued, &mut *self.cluster);
        let (plan, snapshot) = (candidate.plan, &mut self.scheduler.snapshot);
        let node = snapshot.nodes.name(candidate.node).to_owned();
        if !plan.victims.is_empty() {
            let frees_gpus = (plan.victims.iter()).any(|it| cluster.cache.pod(&it.key).is_some());
            queued.backoff.begin_round(frees_gpus);
        }
        queued.last_search = LastSearch::succeeded_on(&node);
        // This makes the scheduler keep the victims' replacements off the pod's CPU.
        queued.nomination.set(pod, &node, &mut cluster.work);
        why.reason = Reason::Preempting;
        why.message = format!("room on node {node} is held for the pod until others have left");
        let cause = |victim: &PodRef, cluster: &Cluster| {
            if !cluster.is_idle(&victim.key) {
                return EvictionCause::Preempted(pod.reference(), node.clone());
            }
            self.scheduler.idle.add(victim, &cluster.cache);
            EvictionCause::IdleReclaimed(pod.reference(), node.clone())
        };
        plan.commit(cause, cluster, snapshot);
        Phase::Preempting(self.wait(requests, why))
    }

    fn wait(&mut self, requests: Requests, mut diagnosis: Diagnosis) -> Box<Waiting> {
        self.tell_to_wait(diagnosis.reason, std::mem::take(&mut diagnosis.message));
        Box::new(Waiting {
            remaining: self.cluster.remaining(&self.pod.key, &requests),
            requests,
            diagnosis,
            tried_at: self.scheduler.snapshot.version(),
        })
    }

    fn await_budgets(&mut self) -> Phase {
        self.hold_nominated_node();
        let (pod, cluster) = (self.pod, &mut *self.cluster);
        let is_told = cluster.ledgers.fence.is_slow(cluster.now)
            && cluster.quotas.tenants().is_active(&pod.key.namespace);
        if is_told {
            let message = "the controller must write to every node's ledger before it counts \
                           budgets; if this lasts, its log says which write fails";
            let (conditions, work) = (&mut self.scheduler.conditions, &mut cluster.work);
            conditions.set_waiting(pod, Reason::CountingBudgets, message.into(), work);
        }
        Phase::AwaitingBudgets { is_told }
    }

    fn invalid(&mut self, reason: Reason, message: String) -> Phase {
        self.count_on(None);
        self.tell_to_wait(reason, message);
        Phase::Invalid(reason)
    }

    /// A pod that waits gives its own claims back, since they would tie it to a node for nothing.
    fn tell_to_wait(&mut self, reason: Reason, message: String) {
        let (pod, cluster) = (self.pod, &mut *self.cluster);
        (self.scheduler.conditions).set_waiting(pod, reason, message, &mut cluster.work);
        for claim in cluster.cache.own_claims(pod) {
            cluster.deallocate(&claim);
        }
    }

    /// Counts an unbound pod's CPU and memory on `node`, or on none.
    fn count_on(&mut self, node: Option<&str>) {
        let Cluster { cache, work, .. } = self.cluster;
        match node {
            _ if self.pod.node.is_some() => return,
            Some(node) => cache.assume(self.pod, node, work),
            None => cache.leave_node(&self.pod.key, work),
        }
        self.scheduler.snapshot.sync_pods(self.cluster);
    }

    /// Holds all GPUs of the node that an earlier leader may have preempted on, while the pod cannot
    /// be placed. Otherwise its victims' replacements would take them.
    fn hold_nominated_node(&mut self) {
        if let Some(node) = &self.pod.nominated {
            let gpus = self.cluster.ledgers.of(node).inventory();
            let hold = Hold::new(node, gpus.map(|gpu| gpu.uuid.clone()), self.pod.priority);
            self.scheduler.snapshot.hold(&self.pod.key, hold);
        }
    }
}
