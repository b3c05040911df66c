//! The order of the node's steps, against a machine that only keeps notes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aliquot_api::{Bytes, ClaimUid, GpuUuid, Grant, GrantId, Inventory};
use aliquot_gpu::ComputeMode;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout};

use super::{Machine, Node};
use crate::checkpoint::{Found, Setup, Store};
use crate::error::{Error, chain};
use crate::need::Need;

const LINGER: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Notes {
    ledger: BTreeMap<GrantId, Grant>,
    no_driver: bool,
    daemons_fail: bool,
    daemons_hang: bool,
    /// The setups in force, each with the size of its `/dev/shm`.
    applied: BTreeMap<String, (Need, Bytes)>,
    published: BTreeSet<ClaimUid>,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<Notes>>);

impl Fake {
    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap()
    }
}

impl Machine for Fake {
    async fn live_grant(&self, claim: &ClaimUid) -> Result<(GrantId, Grant), Error> {
        let mut grants = self.notes().ledger.clone().into_iter();
        grants
            .find(|(_, g)| g.claim.uid == *claim && !g.releasing)
            .ok_or(Error::NoGrant)
    }

    fn inventory(&self) -> Result<Inventory, Error> {
        if self.notes().no_driver {
            return Err(Error::NoDriver("no driver".into()));
        }
        let gpus = [0, 1].map(|index| {
            json!({"uuid": format!("GPU-{index}"), "index": index, "productName": "", "brand": "",
                "architecture": "", "cudaComputeCapability": "9.0", "pciBusId": "",
                "memory": "81Gi", "bookableMemory": "80Gi"})
        });
        Ok(serde_json::from_value(json!({"gpus": gpus})).unwrap())
    }

    async fn observe(&self, need: &Need) -> Result<BTreeMap<GpuUuid, Found>, Error> {
        let found = Found {
            compute_mode: ComputeMode::Default,
            interval: None,
        };
        Ok(need
            .gpus()
            .into_iter()
            .map(|gpu| (gpu.clone(), found))
            .collect())
    }

    async fn apply(&self, id: &str, need: &Need, shm_size: Bytes) -> Result<(), Error> {
        let applied = &mut self.notes().applied;
        for (other, (other_need, _)) in applied.iter() {
            assert!(
                other == id || other_need.gpus().is_disjoint(&need.gpus()),
                "two setups on a GPU"
            );
        }
        applied.insert(id.into(), (need.clone(), shm_size));
        Ok(())
    }

    async fn wait_until_ready(&self, id: &str, _: Instant) -> Result<(), Error> {
        while self.notes().daemons_hang {
            sleep(Duration::from_secs(1)).await;
        }
        let failure = Error::Daemon {
            name: id.into(),
            reason: "it crashed".into(),
        };
        if self.notes().daemons_fail {
            Err(failure)
        } else {
            Ok(())
        }
    }

    async fn shrink(&self, id: &str, shm_size: Bytes) {
        self.notes()
            .applied
            .entry(id.into())
            .and_modify(|(_, size)| *size = shm_size);
    }

    async fn undo(&self, id: &str, _: &Setup) -> Result<(), Error> {
        self.inventory()?;
        self.notes().applied.remove(id);
        Ok(())
    }

    async fn publish(&self, grant: &Grant, _: &[Option<String>]) -> Result<(), Error> {
        self.notes().published.insert(grant.claim.uid.clone());
        Ok(())
    }

    async fn unpublish(&self, claim: &ClaimUid) -> Result<(), Error> {
        self.notes().published.remove(claim);
        Ok(())
    }
}

struct Rig {
    node: Node<Fake>,
    fake: Fake,
    dir: TempDir,
}

fn sliced() -> Value {
    json!({"timeSlicing": {"interval": "Default"}})
}

fn mps() -> Value {
    json!({"mps": {"audience": {"scope": "namespace/a", "user": 0}, "shmSize": "1Gi"}})
}

impl Rig {
    async fn new() -> Self {
        Self::start(Fake::default(), tempfile::tempdir().unwrap()).await
    }

    async fn start(fake: Fake, dir: TempDir) -> Self {
        let store = Store::open(dir.path()).unwrap();
        let node = Node::recover(fake.clone(), store, LINGER).await.unwrap();
        Self { node, fake, dir }
    }

    async fn restart(self) -> Self {
        drop(self.node);
        Self::start(self.fake, self.dir).await
    }

    /// Grants a claim, whose UID and grant ID are both `name`, `memory` on each of `gpus`.
    fn grant(&self, name: &str, gpus: &[u8], memory: &str, sharing: Value) -> ClaimUid {
        let gpus = gpus
            .iter()
            .map(|gpu| (format!("GPU-{gpu}"), json!({"memory": memory})));
        let grant = json!({
            "claim": {"namespace": "a", "name": name, "uid": name},
            "requests": [{"name": "gpu", "sharing": sharing, "gpus": gpus.collect::<Value>()}],
        });
        self.fake
            .notes()
            .ledger
            .insert(GrantId::new(name), serde_json::from_value(grant).unwrap());
        self.node.set_grants(self.fake.notes().ledger.clone());
        ClaimUid::new(name)
    }

    fn release(&self, claim: &ClaimUid) {
        self.fake
            .notes()
            .ledger
            .get_mut(&GrantId::new(claim.as_str()))
            .unwrap()
            .releasing = true;
        self.node.set_grants(self.fake.notes().ledger.clone());
    }

    async fn prepared(&self, name: &str, gpus: &[u8], memory: &str, sharing: Value) -> ClaimUid {
        let claim = self.grant(name, gpus, memory, sharing);
        self.node.prepare(&claim).await.unwrap();
        claim
    }

    async fn finish(&self, claim: &ClaimUid) {
        self.node.unprepare(claim).await.unwrap();
        self.release(claim);
    }

    async fn tend_for(&self, time: Duration) {
        timeout(time, self.node.tend()).await.unwrap_err();
    }

    fn setups(&self) -> Vec<String> {
        self.fake.notes().applied.keys().cloned().collect()
    }

    fn shm_sizes(&self) -> Vec<Bytes> {
        self.fake
            .notes()
            .applied
            .values()
            .map(|(_, size)| *size)
            .collect()
    }

    fn acknowledged(&self) -> usize {
        self.node.status(Inventory::default()).released.len()
    }

    fn holds_nothing(&self) -> bool {
        let notes = self.fake.notes();
        notes.applied.is_empty()
            && notes.published.is_empty()
            && self
                .node
                .store
                .read(|checkpoint| *checkpoint == Default::default())
    }
}

#[tokio::test(start_paused = true)]
async fn preparing_twice_books_once() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "40Gi", sliced()).await;
    rig.node.prepare(&claim).await.unwrap();
    rig.prepared("b", &[0], "40Gi", sliced()).await;
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_overbooks_a_gpu_is_refused_even_after_a_restart() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "60Gi", sliced()).await;
    let rig = rig.restart().await;
    let error = rig
        .node
        .prepare(&rig.grant("b", &[0], "30Gi", sliced()))
        .await
        .unwrap_err();
    assert!(chain(&error).ends_with("GPU-0 has 20Gi free, but the claim was granted 30Gi"));
}

#[tokio::test(start_paused = true)]
async fn a_releasing_grant_is_not_prepared() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", sliced());
    rig.release(&claim);
    assert!(matches!(
        rig.node.prepare(&claim).await,
        Err(Error::NoGrant)
    ));
}

#[tokio::test(start_paused = true)]
async fn a_release_is_acknowledged_only_once_the_claim_is_unprepared() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", sliced()).await;
    rig.release(&claim);
    assert_eq!(rig.acknowledged(), 0);
    rig.node.unprepare(&claim).await.unwrap();
    assert_eq!(rig.acknowledged(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_release_is_not_acknowledged_during_a_prepare() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", sliced());
    rig.fake.notes().no_driver = true;
    let release = async {
        sleep(Duration::from_secs(1)).await;
        rig.release(&claim);
        assert_eq!(rig.acknowledged(), 0);
    };
    assert!(tokio::join!(rig.node.prepare(&claim), release).0.is_err());
    assert_eq!(rig.acknowledged(), 1);
}

#[tokio::test(start_paused = true)]
async fn concurrent_shares_get_one_daemon_whose_shm_follows_them() {
    let rig = Rig::new().await;
    let [a, b] = ["a", "b"].map(|name| rig.grant(name, &[0], "1Gi", mps()));
    tokio::try_join!(rig.node.prepare(&a), rig.node.prepare(&b)).unwrap();
    assert_eq!(rig.shm_sizes(), [Bytes::gib(2)]);
    let leave = async {
        sleep(LINGER).await;
        rig.finish(&a).await;
    };
    tokio::join!(rig.tend_for(LINGER * 3), leave);
    assert_eq!(rig.shm_sizes(), [Bytes::gib(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_daemon_starts_when_it_is_granted_and_lingers_when_it_is_left() {
    let rig = Rig::new().await;
    let claim = rig.grant("a", &[0], "1Gi", mps());
    rig.tend_for(LINGER * 2).await;
    let early = rig.setups();
    assert_eq!(early.len(), 1);

    rig.node.prepare(&claim).await.unwrap();
    rig.finish(&claim).await;
    rig.tend_for(LINGER / 2).await;
    assert_eq!(rig.setups(), early);
    rig.tend_for(LINGER * 2).await;
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn a_lingering_daemon_gives_way_to_a_claim_on_any_of_its_gpus() {
    let rig = Rig::new().await;
    rig.finish(&rig.prepared("a", &[0, 1], "1Gi", mps()).await)
        .await;
    rig.prepared("b", &[1], "1Gi", sliced()).await;
    assert!(rig.setups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_early_start_leaves_a_gpu_that_is_in_use_alone() {
    let rig = Rig::new().await;
    rig.prepared("a", &[0], "1Gi", sliced()).await;
    rig.grant("b", &[0], "1Gi", mps());
    rig.tend_for(LINGER).await;
    assert!(rig.setups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_slow_daemon_does_not_delay_another_gpu() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_hang = true;
    let slow = rig.grant("a", &[0], "1Gi", mps());
    let other = async {
        sleep(Duration::from_secs(1)).await;
        rig.prepared("b", &[1], "1Gi", sliced()).await;
        rig.fake.notes().daemons_hang = false;
    };
    let both = timeout(LINGER, async {
        tokio::join!(rig.node.prepare(&slow), other)
    });
    both.await.unwrap().0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_prepare_leaves_nothing() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_fail = true;
    let error = rig
        .node
        .prepare(&rig.grant("a", &[0], "1Gi", mps()))
        .await
        .unwrap_err();
    assert!(error.to_string().ends_with("it crashed"));
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn a_second_prepare_that_fails_leaves_the_running_claim_alone() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", mps()).await;
    rig.fake.notes().daemons_fail = true;
    rig.node.prepare(&claim).await.unwrap_err();
    assert_eq!(
        (rig.setups().len(), rig.fake.notes().published.len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_prepare_that_was_cut_off_is_undone_after_a_restart() {
    let rig = Rig::new().await;
    rig.fake.notes().daemons_hang = true;
    let claim = rig.grant("a", &[0], "1Gi", mps());
    timeout(LINGER, rig.node.prepare(&claim)).await.unwrap_err();
    assert_eq!(rig.setups().len(), 1);

    let rig = rig.restart().await;
    rig.tend_for(LINGER * 2).await;
    assert!(rig.holds_nothing());
}

#[tokio::test(start_paused = true)]
async fn a_prepare_after_a_reboot_sets_everything_up_again() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", mps()).await;
    *rig.fake.notes() = Notes::default();
    let rig = rig.restart().await;
    rig.node.prepare(&claim).await.unwrap();
    assert_eq!(
        (rig.setups().len(), rig.fake.notes().published.len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_prepare_waits_for_a_driver_that_is_late() {
    let rig = Rig::new().await;
    rig.fake.notes().no_driver = true;
    let arrive = async {
        sleep(Duration::from_secs(20)).await;
        rig.fake.notes().no_driver = false;
    };
    tokio::join!(rig.prepared("a", &[0], "1Gi", sliced()), arrive);
}

#[tokio::test(start_paused = true)]
async fn unprepare_needs_no_driver_and_the_gpu_is_put_back_when_it_returns() {
    let rig = Rig::new().await;
    let claim = rig.prepared("a", &[0], "1Gi", mps()).await;
    rig.fake.notes().no_driver = true;
    rig.finish(&claim).await;
    rig.node.unprepare(&claim).await.unwrap();
    rig.tend_for(LINGER * 2).await;
    assert!(!rig.holds_nothing());

    rig.fake.notes().no_driver = false;
    rig.tend_for(LINGER).await;
    assert!(rig.holds_nothing());
}
