//! Kubernetes events on the node and its pods. Nothing waits for one to be written.

use aliquot_api::{ClaimRef, Gpu, GpuUuid, RESERVED_ANNOTATION, Version};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event as KubeEvent, EventType, Recorder, Reporter};
use tokio::sync::mpsc;
use tracing::{info, warn};

use crate::cluster::pods::{Pod, Pods};
use crate::counters::Counters;
use crate::error::chain;
use crate::system::calls::call_api;

/// The queue holds two events for every pod of a node. More are dropped, but the log has them all.
const QUEUE: usize = 512;

/// The longest note that an event may have, in bytes.
const MAX_NOTE: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    GpuUnhealthy(Box<Gpu>),
    GpuHealthy(Box<Gpu>),
    GpuUsedFromOutside(Box<Gpu>),
    /// The GPU has begun to refuse MIG changes, or has stopped.
    MigOffer(Box<Gpu>),
    MpsFailed(String),
    MpsRestarted,
    MpsHidesVolume {
        container: String,
    },
    MemoryReclaimed {
        gpu: GpuUuid,
        processes: u64,
    },
    CheckpointRebuilt {
        cause: String,
        claims: usize,
    },
}

#[derive(Clone)]
pub struct Events {
    node: String,
    pods: Pods,
    counters: Counters,
    queue: mpsc::Sender<(ObjectReference, KubeEvent)>,
}

impl Events {
    /// The returned future writes the events, and ends when the last `Events` is dropped.
    pub fn new(
        client: Client,
        node: &str,
        pods: &Pods,
        counters: &Counters,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let reporter = Reporter {
            controller: "aliquot.dev/kubelet-plugin".into(),
            instance: Some(node.into()),
        };
        let (queue, mut queued) = mpsc::channel::<(ObjectReference, KubeEvent)>(QUEUE);
        let write = async move {
            while let Some((regarding, event)) = queued.recv().await {
                // A shared recorder would fold this into an earlier event with the same reason, and
                // so lose which GPU it is about.
                let recorder = Recorder::new(client.clone(), reporter.clone());
                let publish = call_api("record an event", recorder.publish(&event, &regarding));
                if let Err(error) = publish.await.map_err(|error| chain(&error)) {
                    warn!(reason = event.reason, error, "dropped an event");
                }
            }
        };
        let events = Self {
            node: node.into(),
            pods: pods.clone(),
            counters: counters.clone(),
            queue,
        };
        (events, write)
    }

    pub fn record_on_node(&self, event: &Event) {
        // `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
        self.send("Node", None, &self.node, &self.node, event);
    }

    pub fn record_on_pods(&self, claims: &[ClaimRef], event: &Event) {
        if let Event::MpsFailed(_) = event {
            self.counters.mps_restarts.inc();
        }
        if let Event::MemoryReclaimed { processes, .. } = event {
            self.counters.memory_reclaims.inc_by(*processes);
        }
        self.pods.read(|pods| {
            let pods = pods.iter().flat_map(|pods| pods.values());
            for pod in pods.filter(|pod| claims.iter().any(|claim| pod.uses(claim))) {
                self.record_on_pod(pod, event);
            }
        });
    }

    pub fn record_on_pod(&self, pod: &Pod, event: &Event) {
        self.send("Pod", Some(&pod.namespace), &pod.name, &pod.uid, event);
    }

    fn send(&self, kind: &str, namespace: Option<&str>, name: &str, uid: &str, event: &Event) {
        let (type_, reason, mut note) = event.describe();
        info!(kind, namespace, name, reason, note, "recording an event");
        note.truncate(note.floor_char_boundary(MAX_NOTE));
        let regarding = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(kind.into()),
            namespace: namespace.map(str::to_owned),
            name: Some(name.into()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        };
        let event = KubeEvent {
            type_,
            reason: reason.into(),
            note: Some(note),
            action: "Monitor".into(),
            secondary: None,
        };
        let _ = self.queue.try_send((regarding, event));
    }
}

impl Event {
    fn describe(&self) -> (EventType, &'static str, String) {
        use EventType::{Normal, Warning};
        let name = |gpu: &Gpu| format!("GPU {} ({})", gpu.index, gpu.uuid);
        match self {
            Self::GpuUnhealthy(gpu) => {
                let why = gpu.unhealthy.as_deref().unwrap_or_default();
                let note = format!("{} takes no new claims: {why}", name(gpu));
                (Warning, "GPUUnhealthy", note)
            }
            Self::GpuHealthy(gpu) => {
                let note = format!("{} is healthy again", name(gpu));
                (Normal, "GPUHealthy", note)
            }
            Self::GpuUsedFromOutside(gpu) => (
                Warning,
                "GPUUsedFromOutside",
                format!(
                    "{} takes no new claims while a process that belongs to no claim runs on it. \
                     To let a desktop stay, reserve enough memory for it: \
                     kubectl annotate node NODE --overwrite {RESERVED_ANNOTATION}={}=2Gi",
                    name(gpu),
                    gpu.index
                ),
            ),
            Self::MigOffer(gpu) => match gpu.mig.as_ref().and_then(|mig| mig.refusal.as_ref()) {
                Some(why) => (
                    Warning,
                    "MIGUnavailable",
                    format!("{} is no longer offered for MIG: {why}", name(gpu)),
                ),
                None => (
                    Normal,
                    "MIGAvailable",
                    format!("{} is offered for MIG again", name(gpu)),
                ),
            },
            Self::MpsFailed(why) => (
                Warning,
                "MPSFailed",
                format!("processes that were using the GPU must be restarted, because {why}"),
            ),
            Self::MemoryReclaimed { gpu, processes } => (
                Warning,
                "MemoryReclaimed",
                format!(
                    "{} ended, because another claim needed the memory that this one had borrowed \
                     on {gpu}; raise memory to be safe from this",
                    match processes {
                        1 => "a process was".into(),
                        _ => format!("{processes} processes were"),
                    }
                ),
            ),
            Self::CheckpointRebuilt { cause, claims } => (
                Warning,
                "CheckpointRebuilt",
                format!("the checkpoint {cause}; the new one has {claims} claims"),
            ),
            Self::MpsHidesVolume { container } => (
                Warning,
                "MPSHidesVolume",
                format!(
                    "container {container} has the MPS daemon's /dev/shm in place of its volume, \
                     and shares it with the daemon's other pods; driver {} and later keep the volume",
                    Version::FIRST_WITH_OWN_SHM
                ),
            ),
            Self::MpsRestarted => (
                Normal,
                "MPSRestarted",
                "the MPS daemon is back, with its limits".into(),
            ),
        }
    }
}
