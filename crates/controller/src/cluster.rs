//! All that the scheduler decides from, and the parts that carry out its decisions.
//!
//! A function that takes `&Cluster` can change nothing and write nothing.

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use aliquot_api::Allowance;
use aliquot_dialect::Dialects;

use crate::cache::Cache;
use crate::evict::Evictions;
use crate::ledger::Ledgers;
use crate::model::{EvictionCause, Key, PodRef};
use crate::nodes::{Availability, Drains};
use crate::quota::{Limit, Quotas};
use crate::request::Requests;
use crate::work::Work;

pub struct Cluster {
    /// When the change, the tick or the decision that is being handled began.
    pub now: Instant,
    pub cache: Cache,
    pub quotas: Quotas,
    pub ledgers: Ledgers,
    pub evictions: Evictions,
    pub nodes: Availability,
    pub drains: Drains,
    pub work: Work,
}

impl Cluster {
    pub fn new(namespace: &str, dialects: Arc<Dialects>, now: Instant) -> Self {
        Self {
            now,
            cache: Cache::default(),
            quotas: Quotas::new(dialects),
            ledgers: Ledgers::default(),
            evictions: Evictions::default(),
            nodes: Availability::new(namespace.into()),
            drains: Drains::default(),
            work: Work::default(),
        }
    }

    pub fn reconcile(&mut self, node: &str) {
        let (cache, ledgers, work) = (&self.cache, &mut self.ledgers, &mut self.work);
        self.nodes.review(node, self.now, cache, ledgers, work);
        ledgers.reconcile(node, cache, &mut self.quotas, work);
    }

    /// The nodes that have changed since the last call, or that have gained or lost a pod.
    pub fn take_changed_nodes(&mut self) -> BTreeSet<String> {
        self.drains.observe(&self.work.nodes);
        take(&mut self.work.nodes)
    }

    /// What the pod's budgets and ResourceQuotas leave for its requests.
    pub fn remaining(&self, pod: &Key, requests: &Requests) -> Allowance {
        let limits = self.quotas.shared_limits(pod, requests, &self.cache);
        limits.iter().map(Limit::left).collect()
    }

    /// Whether the pod runs, and every one of its claims with GPUs has been idle for its timeout.
    pub fn is_idle(&self, pod: &Key) -> bool {
        let pod = self.cache.pod(pod);
        pod.is_some_and(|pod| {
            let mut allocations = self.cache.allocations_of(pod).peekable();
            pod.has_started
                && !pod.info.is_immovable
                && allocations.peek().is_some()
                && allocations.all(|it| self.ledgers.of(&it.node).reports_idle(&it.id))
        })
    }

    pub fn deallocate(&mut self, claim: &Key) -> bool {
        let claims = &mut self.ledgers.claims;
        claims.deallocate(claim, &self.cache, &mut self.work)
    }

    pub fn evict(&mut self, pod: PodRef, cause: EvictionCause) -> bool {
        self.evictions.evict(pod, cause, self.now, &mut self.work)
    }
}
