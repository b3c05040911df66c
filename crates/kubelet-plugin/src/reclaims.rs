//! Reports the processes that were ended for the memory that they had borrowed.
//!
//! A borrower ends itself, with or without the plugin, and counts that in its ledger. Only one that no
//! signal can make run, because a debugger holds it or its cgroup is frozen, is killed from here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{ClaimUid, GpuUuid, Grant};
use aliquot_shim::{Shim, Victim};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::cluster::events::{Event, Events};
use crate::cluster::pods::Pods;
use crate::error::chain;
use crate::mps::{Clients, Daemons, daemons_of};
use crate::system::calls::blocking;
use crate::system::process::Process;

const INTERVAL: Duration = Duration::from_millis(250);
/// A borrower that runs ends itself in half of this. The guarantee allows twice as long.
const OVERDUE: Duration = Duration::from_millis(2500);
/// How long a plugin that has just started waits to learn which pods to tell.
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Reclaims {
    pub shim: Arc<Shim>,
    pub store: CheckpointStore,
    pub pods: Pods,
    pub events: Events,
    pub daemons: Arc<Daemons>,
}

impl Reclaims {
    /// Never returns.
    pub async fn watch(&self) {
        let mut checkpoint = self.store.subscribe();
        let mut due_since = BTreeMap::new();
        loop {
            drop(checkpoint.wait_for(|it| !borrowers(it).is_empty()).await);
            sleep(INTERVAL).await;
            let grants = self.store.read(borrowers);
            let mut victims = Vec::new();
            let mut gpus = Vec::from_iter(grants.iter().flat_map(shares).map(|(_, gpu)| gpu));
            gpus.sort();
            gpus.dedup();
            for gpu in gpus {
                let shim = self.shim.clone();
                victims.extend(blocking(move || shim.victims(gpu.as_str())).await);
            }
            let since = |victim: &Victim| {
                let since = due_since.get(&victim.lock).copied();
                (victim.lock, since.unwrap_or_else(Instant::now))
            };
            due_since = victims.iter().map(since).collect();
            victims.retain(|victim| due_since[&victim.lock].elapsed() > OVERDUE);
            due_since.retain(|lock, _| victims.iter().all(|victim| victim.lock != *lock));
            join_all(victims.into_iter().map(|victim| self.kill(victim, &grants))).await;
            for grant in grants {
                self.report(&grant.claim.uid).await;
            }
        }
    }

    /// Records an event on the claim's pods for what has not been reported yet.
    pub async fn report(&self, claim: &ClaimUid) {
        let grant = (self.store).read(|it| Some(it.claims.get(claim)?.grant.clone()));
        let Some(grant) = grant else { return };
        for (request, gpu) in shares(&grant) {
            let (shim, claim, uuid) = (self.shim.clone(), claim.clone(), gpu.clone());
            let take = move || shim.take_reclaims(claim.as_str(), request, uuid.as_str());
            let processes = blocking(take).await;
            if processes > 0 {
                let mut listing = self.pods.subscribe();
                drop(timeout(LISTING_TIMEOUT, listing.wait_for(Option::is_some)).await);
                let event = Event::MemoryReclaimed { gpu, processes };
                (self.events).record_on_pods(std::slice::from_ref(&grant.claim), &event);
            }
        }
    }

    async fn kill(&self, victim: Victim, grants: &[Grant]) {
        let mut grants = grants.iter();
        let Some(grant) = grants.find(|grant| grant.claim.uid.as_str() == victim.claim) else {
            return;
        };
        let pods = self.pods.read(Clone::clone).unwrap_or_default();
        let mut is_counted = false;
        for pod in pods.values().filter(|pod| pod.uses(&grant.claim)) {
            let (uid, lock) = (pod.uid.clone(), victim.lock);
            let find = move || {
                let mut processes = Process::all_in(&uid);
                processes.retain(|it| it.has_lock(lock.device, lock.inode, lock.byte));
                processes
            };
            let processes = blocking(find).await;
            if let Some(first) = processes.first().filter(|_| !is_counted) {
                is_counted = true;
                first.say(&format!("aliquot: ending a process that {}\n", victim.why));
                if let Err(error) = self.shim.count_reclaim(&victim) {
                    warn!(error = chain(&error), "cannot count a reclaim");
                }
            }
            for id in self.store.read(|checkpoint| daemons_of(checkpoint, pod)) {
                for process in &processes {
                    let only = Clients::Process(process.pid);
                    self.daemons.terminate(&id, &pod.uid, only).await;
                }
            }
            for process in processes {
                warn!(
                    pod = pod.name,
                    process.pid, "killing a borrower that did not end itself"
                );
                process.kill();
            }
        }
    }
}

fn borrowers(checkpoint: &Checkpoint) -> Vec<Grant> {
    let may_borrow = |grant: &&Grant| {
        let mut bookings = grant.requests.iter().flat_map(|it| it.gpus.values());
        bookings.any(|booking| booking.max_memory.is_some())
    };
    checkpoint.grants().filter(may_borrow).cloned().collect()
}

/// Each request's index, with each of its GPUs.
fn shares(grant: &Grant) -> Vec<(usize, GpuUuid)> {
    let requests = grant.requests.iter().enumerate();
    (requests.flat_map(|(index, it)| it.gpus.keys().map(move |gpu| (index, gpu.clone())))).collect()
}
