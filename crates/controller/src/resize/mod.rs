//! Takes a claim from its size to the one that its annotations ask for.
//!
//! | Step | Written to | What |
//! |---|---|---|
//! | 1 | The ledger | Whatever grows is booked. |
//! | 2 | The claim's status | The request is in progress. A lost ledger is now rebuilt with both sizes. |
//! | 3 | The ledger | The node is told to make the change. |
//! | 4 | The claim's status | The node's answer. |
//! | 5 | The ledger | The grant books only the size that it has. |
//!
//! Each step is worked out from the claim and the ledger alone, so a new leader takes the next one.

mod check;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;

use aliquot_api::{Grant, RESIZE_REFUSED, ResizeRequest, ResizeState, ResizeStatus};
use kube::runtime::events::EventType;
use tracing::info;

use self::check::{Obstacle, check};
use crate::cluster::Cluster;
use crate::model::{Allocation, Claim, Event, Key, RecordResize, Subject, Write};
use crate::snapshot::Snapshot;

const NO_DEVICE_STATUS: &str = "the API server keeps no status.devices in a claim, where the size is \
    recorded; resizing needs its feature gate DRAResourceClaimDeviceStatus";

#[derive(Default)]
pub struct Resizer {
    /// The claims whose status is being written. The scheduler does not wait for these writes, or a
    /// pod could put off its preemption by resizing without end.
    writing: HashSet<Key>,
    /// The nodes on which a resize waits until budgets can be counted.
    waiting: BTreeSet<String>,
    /// The requests whose record the API server has dropped.
    unrecordable: HashMap<Key, ResizeRequest>,
}

enum Step {
    Ledger(Grant),
    Claim(RecordResize),
}

impl Resizer {
    /// Takes the next step of each resize on the nodes whose ledgers or claims have changed.
    pub fn run(&mut self, cluster: &mut Cluster, snapshot: &mut Snapshot) {
        let mut nodes = take(&mut self.waiting);
        nodes.extend(cluster.work.ledgers.iter().cloned());
        for node in nodes {
            for (key, allocation) in unsettled(&node, cluster) {
                match self.next_step(&key, &allocation, cluster, snapshot) {
                    Some(Step::Ledger(grant)) => {
                        let (ledgers, work) = (&mut cluster.ledgers, &mut cluster.work);
                        ledgers.resize(&node, allocation.id, grant, work);
                        ledgers.count(&node, &cluster.cache, &mut cluster.quotas);
                        snapshot.sync_gpus(&node, cluster);
                    }
                    Some(Step::Claim(record)) => {
                        self.writing.insert(key);
                        let write = Write::RecordResize(Box::new(record));
                        cluster.work.writes.push(write);
                    }
                    None => {}
                }
            }
        }
    }

    fn next_step(
        &mut self,
        key: &Key,
        allocation: &Allocation,
        cluster: &Cluster,
        snapshot: &Snapshot,
    ) -> Option<Step> {
        let (node, id) = (&allocation.node, &allocation.id);
        let ledger = cluster.ledgers.of(node);
        let is_busy = self.writing.contains(key) || ledger.is_editing(id);
        let ledger = ledger.stored().filter(|_| !is_busy)?;
        let stored = ledger.grants.get(id).filter(|it| !it.releasing)?;
        let claim = cluster.cache.claim(key)?;
        let recorded = claim.grant()?;
        // Only step 1 may add to what the ledger books, since only that has been checked.
        let is_behind = stored.resize != recorded.resize && stored.covers(&recorded);
        let catch_up = is_behind.then(|| Step::Ledger(recorded.clone()));
        let Some(resizing) = &claim.resizing else {
            return catch_up;
        };

        let (status, attempt) = (resizing.status.as_ref(), recorded.resize_attempt());
        let request = match status {
            Some(status) if attempt.is_some() => &status.request,
            Some(status) if status.request == resizing.request => return catch_up,
            _ if self.unrecordable.get(key) == Some(&resizing.request) => return catch_up,
            _ => &resizing.request,
        };
        let old_size = status.map(|it| it.size).unwrap_or_default();
        let record = |state: ResizeState, is_news| {
            let new_size = request.size().ok().filter(|_| state == ResizeState::Done);
            Some(Step::Claim(RecordResize {
                claim: key.clone(),
                version: claim.version,
                node: node.clone(),
                device: resizing.device.clone(),
                status: ResizeStatus {
                    grant: id.clone(),
                    size: new_size.unwrap_or(old_size),
                    request: request.clone(),
                    state,
                },
                is_news,
            }))
        };
        let refuse = |message| record(ResizeState::Refused { message }, true);

        let answer = ledger.status.resized.get(id);
        if let Some(answer) = answer.filter(|it| Some(it.attempt) == attempt) {
            return match &answer.refusal {
                Some(why) => refuse(why[..why.floor_char_boundary(1024)].into()),
                None => record(ResizeState::Done, true),
            };
        }
        // If the room is not booked after all, as when an earlier leader's step 2 has landed late,
        // the request is decided again.
        if attempt.is_some() && stored.covers(&recorded) {
            return catch_up;
        }
        let held = recorded.before_resize();
        match check(request, allocation, &held, stored, cluster, snapshot) {
            Err(Obstacle::Refused(message)) => refuse(message),
            Err(Obstacle::CountingBudgets) => {
                self.waiting.insert(node.clone());
                catch_up
            }
            Ok(target) if target == held => record(ResizeState::Done, false),
            Ok(target) if stored.covers(&held.widened(&target)) => {
                // No two records are written over the same version of a claim.
                let attempt = claim.version;
                record(ResizeState::InProgress { attempt }, false)
            }
            Ok(target) => {
                let booked = held.resizing_to(&held, None);
                Some(Step::Ledger(booked.widened(stored).widened(&target)))
            }
        }
    }

    /// Ends a write of a claim's status. `reply` is the claim, if the write has succeeded.
    pub fn written(&mut self, record: RecordResize, reply: Option<&Claim>, cluster: &mut Cluster) {
        let RecordResize { claim, status, .. } = record;
        self.writing.remove(&claim);
        cluster.work.reconcile(&record.node);
        let Some(reply) = reply else { return };
        let is_kept = (reply.resizing.as_ref()).is_some_and(|it| it.status.is_some());
        let refusal = match &status.state {
            _ if !is_kept => {
                (self.unrecordable).retain(|key, _| cluster.cache.allocation(key).is_some());
                self.unrecordable.insert(claim.clone(), status.request);
                Some(NO_DEVICE_STATUS)
            }
            _ if !record.is_news => return,
            ResizeState::Refused { message } => Some(message.as_str()),
            ResizeState::Done | ResizeState::InProgress { .. } => None,
        };
        let name = &claim.name;
        let (type_, reason, message) = match refusal {
            Some(why) => (
                EventType::Warning,
                RESIZE_REFUSED,
                format!("claim {name} keeps its size: {why}"),
            ),
            None => (
                EventType::Normal,
                "Resized",
                format!("claim {name} now has {}", status.size),
            ),
        };
        info!(%claim, reason, detail = message, "resize ended");
        for pod in cluster.cache.consumers(&claim) {
            let about = Subject::Pod(pod.reference());
            (cluster.work).record(Event::new(about, type_, reason.into(), message.clone()));
        }
    }
}

/// The claims on the node whose resize may have a step left.
fn unsettled(node: &str, cluster: &Cluster) -> Vec<(Key, Allocation)> {
    let grants = cluster.ledgers.of(node).stored().map(|it| &it.grants);
    let unsettled = cluster.cache.allocations_on(node).filter(|(key, it)| {
        let resizing = cluster.cache.claim(key).and_then(|it| it.resizing.as_ref());
        resizing.is_some_and(|it| !it.is_answered())
            || (grants.and_then(|all| all.get(&it.id))).is_some_and(|it| it.resize.is_some())
    });
    Vec::from_iter(unsettled.map(|(key, allocation)| (key.clone(), allocation.clone())))
}
