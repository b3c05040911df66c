//! A node on a [`Fake`] machine.

use std::time::Duration;

use aliquot_api::{Bytes, ClaimUid, Grant, GrantId, Inventory, Memory, ResizeAnswer, ShareSize};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::timeout;

use super::fake::Fake;
use crate::checkpoint::CheckpointStore;
use crate::error::Error;
use crate::node::Node;

pub const LINGER: Duration = Duration::from_secs(10);

pub struct Rig {
    pub node: Node<Fake>,
    pub fake: Fake,
    pub dir: TempDir,
}

pub fn sliced() -> Value {
    json!({"timeSlicing": {"interval": "Default"}})
}

pub fn mps() -> Value {
    json!({"mps": {"audience": {"scope": "namespace/a", "user": 0}, "shmSize": "1Gi"}})
}

impl Rig {
    pub async fn new() -> Self {
        // The directory is in memory, since the checkpoint is synced thousands of times.
        Self::start(Fake::default(), tempfile::tempdir_in("/dev/shm").unwrap()).await
    }

    pub async fn start(fake: Fake, dir: TempDir) -> Self {
        let (store, _) = CheckpointStore::open(dir.path(), dir.path()).unwrap();
        let node = Node::recover(fake.clone(), store).await.unwrap();
        Self { node, fake, dir }
    }

    pub async fn restart(self) -> Self {
        drop(self.node);
        Self::start(self.fake, self.dir).await
    }

    /// Grants a claim, whose UID and grant ID are both `name`, `memory` on each of `gpus`.
    pub fn grant(&self, name: &str, gpus: &[u8], memory: &str, sharing: Value) -> ClaimUid {
        let gpus = gpus
            .iter()
            .map(|gpu| (format!("GPU-{gpu}"), json!({"memory": memory})));
        self.grant_request(
            name,
            json!({"name": "gpu", "sharing": sharing, "gpus": gpus.collect::<Value>()}),
        )
    }

    /// Grants a MIG instance of GPU 0.
    pub fn grant_instance(&self, name: &str, size: u8, start: u8) -> ClaimUid {
        let at = json!({"profile": format!("{size}g"), "start": start, "size": size});
        let gpus = json!({"GPU-0": {"memory": "1Gi", "compute": 14, "mig": at}});
        self.grant_request(
            name,
            json!({"name": "gpu", "sharing": sliced(), "gpus": gpus}),
        )
    }

    pub fn grant_request(&self, name: &str, request: Value) -> ClaimUid {
        let grant = json!({
            "claim": {"namespace": "a", "name": name, "uid": name},
            "requests": [request],
        });
        let grant = serde_json::from_value(grant).unwrap();
        self.fake.notes().ledger.insert(GrantId::new(name), grant);
        self.node.set_grants(self.fake.notes().ledger.clone());
        ClaimUid::new(name)
    }

    pub fn release(&self, claim: &ClaimUid) {
        self.edit_grant(claim, |grant| grant.releasing = true);
    }

    pub fn edit_grant(&self, claim: &ClaimUid, edit: impl FnOnce(&mut Grant)) {
        let id = GrantId::new(claim.as_str());
        edit(self.fake.notes().ledger.get_mut(&id).unwrap());
        self.node.set_grants(self.fake.notes().ledger.clone());
    }

    /// Tells the node to resize the claim, in an attempt whose number is `gib`.
    pub fn resize(&self, claim: &ClaimUid, gib: u64) {
        self.edit_grant(claim, |grant| {
            let size = ShareSize {
                memory: Some(Memory::Size(Bytes::gib(gib))),
                compute: None,
            };
            let held = grant.before_resize();
            *grant = held.resizing_to(&held.resized(size).unwrap(), Some(gib));
        });
    }

    pub fn answer(&self, claim: &ClaimUid) -> Option<ResizeAnswer> {
        let mut answers = self.node.status(Inventory::default()).resized;
        answers.remove(&GrantId::new(claim.as_str()))
    }

    /// The claim's limit on each GPU, in GiB. It is also what the checkpoint books.
    pub fn limits(&self, claim: &ClaimUid) -> Vec<u64> {
        let grant = self.node.claims().grant(claim).unwrap();
        Vec::from_iter(grant.bookings().map(|(gpu, booking)| {
            let limit = self.fake.notes().limits[&(claim.clone(), gpu.clone())];
            assert_eq!(limit, booking.memory);
            limit.as_mib() >> 10
        }))
    }

    pub async fn prepare(&self, claim: &ClaimUid) -> Result<(), Error> {
        self.node.claims().prepare(claim).await.map(drop)
    }

    pub async fn prepared(
        &self,
        name: &str,
        gpus: &[u8],
        memory: &str,
        sharing: Value,
    ) -> ClaimUid {
        let claim = self.grant(name, gpus, memory, sharing);
        self.prepare(&claim).await.unwrap();
        claim
    }

    pub async fn finish(&self, claim: &ClaimUid) {
        self.node.claims().unprepare(claim).await.unwrap();
        self.release(claim);
    }

    pub async fn run_for(&self, time: Duration) {
        timeout(time, self.node.run(LINGER)).await.unwrap_err();
    }

    pub fn setups(&self) -> Vec<String> {
        self.fake.notes().applied.keys().cloned().collect()
    }

    pub fn shm_sizes(&self) -> Vec<Bytes> {
        Vec::from_iter(self.fake.notes().applied.values().map(|(_, size)| *size))
    }

    pub fn acknowledged(&self) -> usize {
        self.node.status(Inventory::default()).released.len()
    }

    pub fn holds_nothing(&self) -> bool {
        let notes = self.fake.notes();
        let is_blank = self.node.store.read(|it| *it == Default::default());
        is_blank && notes.applied.is_empty() && notes.published.is_empty()
    }
}
