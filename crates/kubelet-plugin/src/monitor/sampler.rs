//! Looks at what runs on each GPU: to measure claims' use, and to find processes that have no claim.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aliquot_api::{Bytes, GpuUuid, GrantId, NodeUsage};
use aliquot_shim::Shim;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::history::{History, IdleGrants};
use super::signals;
use super::usage::{Measurement, Sample};
use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::cluster::pods::{Pod, Pods};
use crate::driver::{Driver, Outsiders};
use crate::error::{Error, chain};
use crate::system::calls::blocking;
use crate::system::process::Process;

const INTERVAL: Duration = Duration::from_secs(2);

/// While a round takes longer than this, no grant is said to be idle, since any may be at work again.
const OVERDUE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Sampler {
    driver: Driver,
    store: CheckpointStore,
    pods: Pods,
    shim: Arc<Shim>,
    run_dir: PathBuf,
    measured: watch::Sender<Measurement>,
    history: watch::Sender<History>,
    idle: watch::Sender<IdleGrants>,
    users: watch::Sender<Users>,
}

/// The UIDs of the pods that use each prepared grant. A pod that is deleted by force stays here while
/// its processes run. If they counted as outsiders, no pod would wait for that GPU to come free.
#[derive(Default)]
struct Users(BTreeMap<GrantId, BTreeSet<String>>);

impl Sampler {
    /// This blocks.
    pub fn new(
        driver: Driver,
        store: CheckpointStore,
        pods: Pods,
        shim: Arc<Shim>,
        run_dir: PathBuf,
    ) -> Self {
        Self {
            driver,
            store,
            pods,
            shim,
            measured: watch::Sender::default(),
            history: watch::Sender::new(History::load(&run_dir)),
            idle: watch::Sender::default(),
            run_dir,
            users: watch::Sender::default(),
        }
    }

    /// What is granted now, with what was last measured of it.
    pub fn usage(&self) -> NodeUsage {
        let (checkpoint, pods) = (self.store.read(Checkpoint::clone), self.pods());
        (self.measured.borrow()).report(&checkpoint, &pods, &self.history.borrow(), Instant::now())
    }

    pub fn idle_grants(&self) -> watch::Receiver<IdleGrants> {
        self.idle.subscribe()
    }

    fn pods(&self) -> BTreeMap<String, Pod> {
        self.pods.read(Clone::clone).unwrap_or_default()
    }

    /// Never returns.
    pub async fn watch(&self) {
        self.driver.cache().until_scanned().await;
        let (mut inventory, mut can_save) = (self.driver.inventory(), true);
        let mut checkpoint = self.store.subscribe();
        loop {
            let mut round = pin!(self.sample_all());
            if timeout(OVERDUE, &mut round).await.is_err() {
                self.set_idle(IdleGrants::new());
                round.await;
            }
            let (history, dir) = (self.history.borrow().clone(), self.run_dir.clone());
            let saved = blocking(move || history.save(&dir)).await;
            if let (true, Err(error)) = (can_save, &saved) {
                warn!(
                    error = chain(error),
                    "idle times and peaks will not outlast this plugin"
                );
            }
            can_save = saved.is_ok();
            // The file goes as soon as the last claim has.
            let has_file = *self.history.borrow() != History::default();
            tokio::select! {
                _ = timeout(INTERVAL, inventory.changed()) => {}
                _ = checkpoint.wait_for(|it| it.claims.is_empty()), if has_file => {}
            }
        }
    }

    fn set_idle(&self, new: IdleGrants) {
        (self.idle).send_if_modified(|idle| std::mem::replace(idle, new) != *idle);
    }

    /// The PID of a process that keeps the GPU from taking claims right now, if there is one.
    pub async fn outsider(&self, uuid: &GpuUuid) -> Result<Option<u32>, Error> {
        let (_, outsiders) = self.sample(uuid).await?;
        let gpus = self.driver.inventory().borrow().gpus.clone();
        let gpu = gpus.iter().find(|gpu| gpu.uuid == *uuid);
        Ok(gpu.and_then(|gpu| outsiders.blocking_pid(gpu)))
    }

    async fn sample_all(&self) {
        // The checkpoint is read first, because a GPU's sample may predate a claim prepared later.
        let checkpoint = self.store.read(Checkpoint::clone);
        let gpus = self.driver.inventory().borrow().gpus.clone();
        let (mut samples, mut outside) = (BTreeMap::new(), BTreeMap::new());
        for gpu in gpus {
            // An error can be ignored, because the driver's scan reports a GPU that does not answer.
            if let Ok((sample, outsiders)) = self.sample(&gpu.uuid).await {
                outside.insert(gpu.uuid.clone(), outsiders);
                samples.insert(gpu.uuid, sample);
            }
        }
        self.driver.cache().set_outsiders(outside);
        let (now, history) = (SystemTime::now(), self.history.borrow().clone());
        let period = move |gpu: &GpuUuid| history.unseen_for(gpu, now).max(INTERVAL);
        let signals = signals::read(&self.driver, &self.shim, &checkpoint, period).await;
        let pods = self.pods();
        (self.users).send_modify(|users| users.update(&checkpoint, &pods, &samples));
        let measured = Measurement::new(&checkpoint, &pods, &samples, signals, Instant::now());
        self.history.send_modify(|history| {
            history.update(&checkpoint, |share| measured.sight(share, &pods), now);
            self.set_idle(history.idle_grants(&checkpoint));
        });
        self.measured.send_replace(measured);
    }

    async fn sample(&self, gpu: &GpuUuid) -> Result<(Sample, Outsiders), Error> {
        // Claims and pods are read before and after, since they may change while NVML is asked.
        let is_claimed = || self.store.read(|checkpoint| checkpoint.accounts_for(gpu));
        let uids = || {
            let listed =
                (self.pods).read(|pods| Some(Vec::from_iter(pods.as_ref()?.keys().cloned())));
            let users = self
                .store
                .read(|checkpoint| self.users.borrow().all(checkpoint));
            Some([listed?, users].concat())
        };
        let (was_claimed, earlier, own) = (is_claimed(), uids(), gpu.clone());
        let sample = self.driver.call(move |_, nvml| {
            let activity = nvml.activity(&own)?;
            let processes = activity
                .processes
                .keys()
                .copied()
                .filter_map(Process::find)
                .collect();
            Ok(Sample {
                activity,
                processes,
            })
        });
        let sample = sample.await?;
        // If the GPU gives no list of processes, the last outsiders count for as long as they live.
        if !sample.activity.lists_processes {
            let last = self.driver.cache().outsiders(gpu);
            let mut pids = last.computing.into_iter().chain(last.largest);
            if pids.any(|pid| Process::find(pid).is_some()) {
                return Ok((sample, last));
            }
        }

        let pods = if was_claimed || is_claimed() {
            earlier.zip(uids())
        } else {
            Some(Default::default())
        };
        let outsiders = pods.map(|(earlier, later)| sample.outsiders(&[earlier, later].concat()));
        Ok((sample, outsiders.unwrap_or_default()))
    }
}

impl Users {
    fn update(
        &mut self,
        checkpoint: &Checkpoint,
        pods: &BTreeMap<String, Pod>,
        samples: &BTreeMap<GpuUuid, Sample>,
    ) {
        let processes = samples.values().flat_map(|sample| &sample.processes);
        let mut before = std::mem::take(&mut self.0);
        for claim in checkpoint.prepared() {
            let mut uids = before.remove(&claim.grant_id).unwrap_or_default();
            uids.retain(|uid| processes.clone().any(|process| process.is_in(uid)));
            let listed = pods.values().filter(|pod| pod.uses(&claim.grant.claim));
            uids.extend(listed.map(|pod| pod.uid.clone()));
            self.0.insert(claim.grant_id.clone(), uids);
        }
    }

    /// A process that outlives its claim is an outsider from that moment.
    fn all(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let uids = (checkpoint.prepared()).filter_map(|claim| self.0.get(&claim.grant_id));
        uids.flatten().cloned().collect()
    }
}

impl Sample {
    /// The processes that are in none of the pods with these UIDs.
    fn outsiders(&self, pods: &[String]) -> Outsiders {
        let unknown = (self.processes.iter())
            .filter(|process| !pods.iter().any(|uid| process.is_in(uid)))
            .filter_map(|process| self.activity.processes.get_key_value(&process.pid));
        let mut computing = unknown.clone().filter(|(_, it)| !it.only_draws);
        let largest = unknown.clone().max_by_key(|(_, it)| it.memory_bytes);
        Outsiders {
            computing: computing.next().map(|(pid, _)| *pid),
            largest: largest.map(|(pid, _)| *pid),
            memory: Bytes::floor(unknown.map(|(_, it)| it.memory_bytes).sum()),
        }
    }
}
