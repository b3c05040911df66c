//! A controller's [`Engine`] beside the API objects that it watches and writes.

mod actors;
mod scheduler;
mod server;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use aliquot_api::{
    DRIVER, GpuAllowance, GpuBudget, GpuCatalog, Grant, GrantId, NodeAllocationState,
};
use aliquot_dialect::Dialects;
use k8s_openapi::api::{core::v1 as core, policy::v1 as policy, resource::v1 as resource};
use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

pub use self::scheduler::Binding;
use crate::engine::Engine;
use crate::model::{
    Change, Condition, Delta, Event, Eviction, Failure, Key, Outcome, Slice, Write,
};
use crate::schedule::Phase;

/// That of an object whose name is not `namespace/name`.
const NAMESPACE: &str = "ns";

const OWN_NAMESPACE: &str = "aliquot-system";

pub struct World {
    engine: Engine,
    now: Instant,
    started: Instant,
    version: u64,
    /// By kind and name.
    objects: BTreeMap<(&'static str, String), Value>,
    pending: VecDeque<Write>,
    pub conditions: BTreeMap<String, Condition>,
    /// Those that allocate, release or report.
    pub writes: usize,
    pub published: usize,
    pub node_updates: usize,
    /// Whether the Lease names this controller.
    pub leads: bool,
    pub fails_next_eviction: bool,
    /// The feature gate `DRAResourceClaimDeviceStatus` is on.
    pub keeps_device_status: bool,
    /// The nodes whose ledgers an admission policy lets nobody change.
    pub refused_ledgers: HashSet<String>,
    pub events: Vec<Event>,
    /// The size that each grant really has, since its node last answered a resize.
    pub resized_on_nodes: BTreeMap<GrantId, Grant>,
    /// The pods that a PodDisruptionBudget holds.
    pub protected: HashSet<String>,
    /// The pods that have been evicted, each as often as it was.
    pub evicted: Vec<String>,
    pub evictions: Vec<Eviction>,
}

fn key(kind: &str, name: &str) -> Key {
    match name.split_once('/') {
        Some((namespace, name)) => Key::new(namespace, name),
        None if matches!(kind, "pod" | "claim" | "pvc" | "budget" | "pdb") => {
            Key::new(NAMESPACE, name)
        }
        None => Key::new("", name),
    }
}

/// The reverse of [`key`].
fn name(key: &Key) -> String {
    match &*key.namespace {
        NAMESPACE => key.name.to_string(),
        _ => key.to_string(),
    }
}

fn delta<K: DeserializeOwned, T: From<K>>(key: Key, object: Option<&Value>) -> Delta<T> {
    match object {
        Some(object) => Delta::Put(key, Box::new(convert::<K, T>(object))),
        None => Delta::Gone(key, None),
    }
}

fn convert<K: DeserializeOwned, T: From<K>>(object: &Value) -> T {
    from_value::<K>(object.clone()).unwrap().into()
}

impl World {
    /// Nodes `n0`, `n1` and so on, each with 4 CPUs and that many 80Gi GPUs.
    pub fn new(gpus: &[u32]) -> Self {
        let now = Instant::now();
        let mut world = Self {
            engine: Engine::new("", Dialects::built_in().into(), now, Timestamp::UNIX_EPOCH),
            now,
            started: now,
            version: 0,
            objects: BTreeMap::new(),
            pending: VecDeque::new(),
            conditions: BTreeMap::new(),
            writes: 0,
            published: 0,
            node_updates: 0,
            leads: true,
            fails_next_eviction: false,
            keeps_device_status: true,
            refused_ledgers: HashSet::new(),
            events: Vec::new(),
            resized_on_nodes: BTreeMap::new(),
            protected: HashSet::new(),
            evicted: Vec::new(),
            evictions: Vec::new(),
        };
        world.restart();
        world.put("namespace", NAMESPACE, json!({}));
        for (class, driver) in [(DRIVER, DRIVER), ("nic", "nic.example.com")] {
            let selector = json!({"cel": {"expression": format!("device.driver == '{driver}'")}});
            world.put("class", class, json!({"spec": {"selectors": [selector]}}));
        }
        for (n, gpus) in gpus.iter().enumerate() {
            let name = format!("n{n}");
            let labels = json!({"aliquot.dev/enabled": "true", "host": name});
            let status = json!({"allocatable": {"cpu": "4", "memory": "64Gi", "pods": "110"}});
            let node = json!({"metadata": {"labels": labels}, "status": status});
            world.put("node", &name, node);
            world.start_plugin(&name);
            world.settle();
            world.publish_gpus(&name, *gpus);
        }
        world
    }

    /// Replaces the controller. Returns the writes that it had under way, which may be lost.
    pub fn restart(&mut self) -> Vec<Write> {
        let dialects = Dialects::built_in().into();
        self.engine = Engine::new(OWN_NAMESPACE, dialects, self.now, self.time());
        self.engine.expect_webhook();
        for change in [
            Change::Pod(Delta::Listed(HashSet::new())),
            Change::Claim(Delta::Listed(HashSet::new())),
            Change::Class(Delta::Listed(HashSet::new())),
            Change::Node(Delta::Listed(HashSet::new())),
            Change::Ledger(Delta::Listed(HashSet::new())),
            Change::Config(Delta::Listed(HashSet::new())),
            Change::Namespace(Delta::Listed(HashSet::new())),
            Change::Volume(Delta::Listed(HashSet::new())),
            Change::VolumeClaim(Delta::Listed(HashSet::new())),
            Change::Budget(Delta::Listed(HashSet::new())),
            Change::ResourceQuota(Delta::Listed(HashSet::new())),
            Change::Allowance(Delta::Listed(HashSet::new())),
            Change::Catalog(Delta::Listed(HashSet::new())),
            Change::Disruption(Delta::Listed(HashSet::new())),
            Change::TaintRule(Delta::Listed(HashSet::new())),
            Change::Slice(Delta::Listed(HashSet::new())),
        ] {
            self.engine.observe(change, self.now);
        }
        self.announce_all();
        self.pending.drain(..).collect()
    }

    /// In seconds since the epoch. A world starts as 2026 does.
    fn time_of_day(&self) -> i64 {
        1_767_225_600 + (self.now - self.started).as_secs().cast_signed()
    }

    fn time(&self) -> Timestamp {
        Timestamp::from_second(self.time_of_day()).unwrap()
    }

    pub fn announce_all(&mut self) {
        for (kind, name) in self.objects.keys().cloned().collect::<Vec<_>>() {
            self.announce(kind, &name);
        }
    }

    pub fn get(&self, kind: &'static str, name: &str) -> &Value {
        &self.objects[&(kind, name.to_owned())]
    }

    pub fn has(&self, kind: &'static str, name: &str) -> bool {
        self.objects.contains_key(&(kind, name.to_owned()))
    }

    pub fn put(&mut self, kind: &'static str, name: &str, mut object: Value) {
        self.version += 1;
        let key = key(kind, name);
        object["metadata"]["name"] = json!(*key.name);
        object["metadata"]["namespace"] = json!(*key.namespace);
        object["metadata"]["uid"] = json!(format!("{kind}-{name}-{}", self.version));
        self.objects.insert((kind, name.into()), object);
        self.edit(kind, name, |_| {});
    }

    pub fn edit(&mut self, kind: &'static str, name: &str, edit: impl FnOnce(&mut Value)) {
        self.edit_unseen(kind, name, edit);
        self.announce(kind, name);
    }

    /// A change that the watch has yet to deliver.
    pub fn edit_unseen(&mut self, kind: &'static str, name: &str, edit: impl FnOnce(&mut Value)) {
        self.version += 1;
        let object = self.objects.get_mut(&(kind, name.to_owned())).unwrap();
        let spec = object["spec"].clone();
        edit(object);
        let generation = object["metadata"]["generation"].as_i64().unwrap_or(1);
        object["metadata"]["generation"] = json!(generation + i64::from(object["spec"] != spec));
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
    }

    pub fn delete(&mut self, kind: &'static str, name: &str) {
        self.objects.remove(&(kind, name.to_owned()));
        self.announce(kind, name);
    }

    pub fn announce(&mut self, kind: &'static str, name: &str) {
        let object = self.objects.get(&(kind, name.to_owned()));
        let key = key(kind, name);
        let change = match kind {
            "pod" => Change::Pod(delta::<core::Pod, _>(key, object)),
            "claim" => Change::Claim(delta::<resource::ResourceClaim, _>(key, object)),
            "class" => Change::Class(delta::<resource::DeviceClass, _>(key, object)),
            "node" => Change::Node(delta::<core::Node, _>(key, object)),
            "ledger" => Change::Ledger(delta::<NodeAllocationState, _>(key, object)),
            "config" => Change::Config(delta::<aliquot_api::AliquotConfig, _>(key, object)),
            "pv" => Change::Volume(delta::<core::PersistentVolume, _>(key, object)),
            "pvc" => Change::VolumeClaim(delta::<core::PersistentVolumeClaim, _>(key, object)),
            "namespace" => Change::Namespace(delta::<core::Namespace, _>(key, object)),
            "budget" => match object.map(|budget| from_value::<GpuBudget>(budget.clone())) {
                Some(Err(error)) => Change::Budget(Delta::Unreadable(key, error.to_string())),
                _ => Change::Budget(delta::<GpuBudget, _>(key, object)),
            },
            "quota" => Change::ResourceQuota(delta::<core::ResourceQuota, _>(key, object)),
            "allowance" => Change::Allowance(delta::<GpuAllowance, _>(key, object)),
            "catalog" => Change::Catalog(delta::<GpuCatalog, _>(key, object)),
            "slice" => Change::Slice(delta::<Slice, _>(key, object)),
            "taint" => Change::TaintRule(delta::<kube::api::DynamicObject, _>(key, object)),
            "pdb" => Change::Disruption(delta::<policy::PodDisruptionBudget, _>(key, object)),
            _ => unreachable!("no kind {kind}"),
        };
        self.engine.observe(change, self.now);
    }

    pub fn decide(&mut self) {
        self.pending.extend(self.engine.decide(self.now));
    }

    /// Lets the controller decide, and carries out one write. Returns whether there was one.
    pub fn step(&mut self) -> bool {
        self.decide();
        let Some(write) = self.pending.pop_front() else {
            return false;
        };
        match write {
            Write::Publish(..) => self.published += 1,
            Write::UpdateNode(_) => self.node_updates += 1,
            Write::ConfirmLead => {}
            _ => self.writes += 1,
        }
        let outcome = self.carry_out(write);
        self.engine.complete(outcome, self.now);
        true
    }

    /// Lets the controller decide, and gives up on its next ledger write, which may yet land.
    pub fn time_out(&mut self) -> Option<Write> {
        self.decide();
        let Write::EditLedger(node, ..) = self.pending.front()? else {
            return None;
        };
        let failure = Failure::Error("timed out".into());
        (self.engine).complete(Outcome::Ledger(node.clone(), Err(failure)), self.now);
        self.pending.pop_front()
    }

    /// The work that preemption has done since the last tick.
    pub fn preemption_work(&self) -> usize {
        self.engine.scheduler.preemption_debt()
    }

    pub fn phase(&self, pod: &str) -> Option<&Phase> {
        self.engine.scheduler.phase(&key("pod", pod))
    }

    pub fn stats(&mut self) -> crate::telemetry::Stats {
        self.engine.stats()
    }

    pub fn settle(&mut self) {
        for _ in 0..10_000 {
            // A decision with no write can still leave work for the next one.
            if !self.step() && !self.step() {
                return;
            }
        }
        panic!("the controller does not come to rest");
    }

    pub fn wait(&mut self, seconds: u64) {
        self.settle();
        (0..seconds * 4).for_each(|_| self.tick());
    }

    pub fn tick(&mut self) {
        self.begin_tick();
        self.settle();
    }

    pub fn begin_tick(&mut self) {
        self.now += Duration::from_millis(250);
        self.engine.tick(self.now, self.time());
    }
}
