use std::sync::Arc;

use aliquot_api::CONDITION;
use k8s_openapi::api::core::v1::{self as core, PodSpec, PodStatus};

use super::container::{Container, containers, host_ports, reads_gpu, uid};
use super::pod_info::DEFAULT_GRACE;
use super::resources::{other_requests, pod_request};
use super::{
    Attempt, Condition, Key, OtherGpus, PodInfo, PodOnNode, PodRef, PodTerm, Reason, Rules,
};

/// The lower of Kubernetes' two critical priorities. Aliquot's own pods have one or the other.
const CRITICAL: i32 = 2_000_000_000;

/// The annotation of a static pod's stand-in.
const MIRROR: &str = "kubernetes.io/config.mirror";

/// The annotation of a pod that its controller made to replace one that was evicted for being idle.
pub const REPLACES_IDLE: &str = "aliquot.dev/replaces-idle-pod";

/// The label by which the chart selects the kubelet plugin's pods.
const PLUGIN: (&str, &str) = ("app.kubernetes.io/component", "kubelet-plugin");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub key: Key,
    pub uid: String,
    /// The priority with which it competes for room. `info` has the one with which it keeps room.
    pub priority: i32,
    /// Its `preemptionPolicy` lets it evict pods that are at work.
    pub preempts: bool,
    /// It replaces a pod that was evicted for being idle, so it takes only room that nobody wants.
    pub replaces_idle: bool,
    /// The node that the scheduler tries first, and on which it keeps room for the pod.
    pub nominated: Option<String>,
    /// In seconds since the epoch.
    pub created: i64,
    /// The node that it is bound to.
    pub node: Option<String>,
    /// It is finished, going away, or still gated by some controller.
    pub is_inactive: bool,
    /// Its `schedulerName`, unless that is the default.
    pub scheduler: Option<Box<str>>,
    pub attempt: Attempt,
    /// Its kubelet has got past preparing its claims.
    pub has_started: bool,
    /// It has run to its end, and takes nothing of its node any more.
    pub finished: bool,
    /// The UID of its controller.
    pub owner: Option<String>,
    pub info: Arc<PodInfo>,
    /// What it requires of a node. This is kept only until it is bound, and only if it has claims or
    /// extended resources.
    pub rules: Option<Box<Rules>>,
    /// The rules of a bound pod that has yet to start, in case it has to be moved.
    pub rules_if_replaced: Option<Box<Rules>>,
    pub claims: Box<[PodClaim]>,
    /// The UID of a container that sets none.
    pub user: Option<u32>,
    /// The containers that name a claim.
    pub containers: Box<[Container]>,
    /// A container reads the annotations that describe the pod's GPU.
    pub reads_gpu: bool,
    /// What our condition on it says.
    pub condition: Option<Condition>,
    /// The GPUs that it has from a device plugin.
    pub other_gpus: Option<Box<OtherGpus>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodClaim {
    /// What the containers call it.
    pub alias: String,
    /// `None` until the claim has been made from its template.
    pub key: Option<Key>,
}

impl Pod {
    pub fn reference(&self) -> PodRef {
        PodRef::new(&self.key, &self.uid)
    }

    /// The claims that the pod names, and those that have been made from its templates so far.
    pub fn claim_keys(&self) -> impl Iterator<Item = &Key> + Clone {
        self.claims.iter().filter_map(|claim| claim.key.as_ref())
    }

    /// Whether the pod's condition gives this reason, which an earlier leader may have written.
    pub fn was_told(&self, reason: Reason) -> bool {
        (self.condition.as_ref()).is_some_and(|it| it.reason == reason.to_string())
    }

    pub fn mark_as_replacing_idle(&mut self) {
        (self.replaces_idle, self.priority) = (true, i32::MIN);
    }

    pub fn on_node(&self) -> PodOnNode {
        PodOnNode {
            uid: self.uid.as_str().into(),
            created: self.created,
            info: self.info.clone(),
        }
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (key, metadata) = (Key::of(&pod.metadata), pod.metadata);
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let condition = |name: &str| status.conditions.iter().flatten().find(|c| c.type_ == name);
        let user = uid(spec.security_context.as_ref().and_then(|it| it.run_as_user));
        let finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let gated = spec.scheduling_gates.iter().any(|gates| !gates.is_empty());
        let mut owners = metadata.owner_references.into_iter().flatten();
        let owner = owners.find(|owner| owner.controller == Some(true));
        let outlasts_drain = owner.as_ref().is_some_and(|it| it.kind == "DaemonSet")
            || (metadata.annotations.as_ref()).is_some_and(|all| all.contains_key(MIRROR));
        let priority = spec.priority.unwrap_or(0);
        let nominated = (status.nominated_node_name.clone()).filter(|name| !name.is_empty());
        let node = spec.node_name.clone().filter(|name| !name.is_empty());
        let claims = claims(&key, &spec, &status);

        let namespace = metadata.namespace.unwrap_or_default();
        let [cpu_millis, memory_bytes] =
            ["cpu", "memory"].map(|name| pod_request(&spec, &status, name));
        // A deletion by force cuts the grace period to 0, but the kubelet may go on with the pod's own.
        let granted = metadata.deletion_grace_period_seconds.filter(|it| *it > 0);
        let own_grace = spec.termination_grace_period_seconds;
        let holds = |name| condition(name).is_some_and(|c| c.status == "True");
        let labels = metadata.labels.unwrap_or_default();
        let is_plugin = labels.get(PLUGIN.0).is_some_and(|it| it == PLUGIN.1);
        let info = Arc::new(PodInfo {
            plugin_is_ready: is_plugin
                .then(|| holds("Ready") && metadata.deletion_timestamp.is_none()),
            anti_affinity: anti_affinity(&namespace, &spec),
            namespace,
            labels,
            cpu_millis,
            memory_bytes,
            other_resources: other_requests(&spec, &status),
            host_ports: host_ports(&spec),
            has_claims: !claims.is_empty(),
            priority,
            is_immovable: priority >= CRITICAL || outlasts_drain,
            outlasts_drain,
            is_victim: condition("DisruptionTarget")
                .is_some_and(|c| c.reason.as_deref() == Some("PreemptionByScheduler")),
            terminating_since: (metadata.deletion_timestamp.as_ref())
                .map(|end| end.0.as_second().saturating_sub(granted.unwrap_or(0))),
            grace_seconds: granted.or(own_grace).unwrap_or(DEFAULT_GRACE),
        });
        let scheduler = (spec.scheduler_name.as_deref()).filter(|it| *it != "default-scheduler");
        let mut pod = Self {
            uid: metadata.uid.unwrap_or_default(),
            priority,
            preempts: spec.preemption_policy.as_deref() != Some("Never"),
            replaces_idle: false,
            created: metadata.creation_timestamp.map_or(0, |it| it.0.as_second()),
            is_inactive: info.is_terminating() || finished || gated,
            scheduler: scheduler.map(Into::into),
            attempt: match node {
                Some(_) => Attempt::Bound,
                None => Attempt::of(condition("PodScheduled")),
            },
            nominated,
            has_started: status.phase.as_deref() == Some("Running")
                || holds("PodReadyToStartContainers"),
            finished,
            other_gpus: OtherGpus::of_pod(&spec, &status).filter(|_| !finished),
            owner: owner.map(|owner| owner.uid),
            user,
            containers: containers(&spec, user),
            reads_gpu: !claims.is_empty() && reads_gpu(&spec),
            condition: condition(CONDITION).cloned().map(|condition| Condition {
                allocated: condition.status == "True",
                reason: condition.reason.unwrap_or_default(),
                message: condition.message.unwrap_or_default(),
            }),
            rules: None,
            rules_if_replaced: None,
            key,
            node,
            claims,
            info,
        };
        if (metadata.annotations.as_ref()).is_some_and(|all| all.contains_key(REPLACES_IDLE)) {
            pod.mark_as_replacing_idle();
        }
        let is_starting = status.start_time.is_some() && status.phase.as_deref() == Some("Pending");
        let mut resources = pod.info.other_resources.iter();
        let may_name_class = pod.node.is_none() && resources.any(|(name, _)| name.contains('/'));
        if may_name_class || (!pod.claims.is_empty() && (pod.node.is_none() || is_starting)) {
            let (name, info) = (&pod.key.name, &pod.info);
            let rules = Box::new(Rules::new(&info.namespace, name, &info.labels, spec));
            match pod.node {
                None => pod.rules = Some(rules),
                Some(_) => pod.rules_if_replaced = Some(rules),
            }
        }
        pod
    }
}

fn anti_affinity(namespace: &str, spec: &PodSpec) -> Vec<PodTerm> {
    let apart = spec.affinity.iter().flat_map(|it| &it.pod_anti_affinity);
    let terms = apart.flat_map(|it| &it.required_during_scheduling_ignored_during_execution);
    let terms = terms.flatten().cloned();
    terms.map(|term| PodTerm::new(namespace, term)).collect()
}

fn claims(pod: &Key, spec: &PodSpec, status: &PodStatus) -> Box<[PodClaim]> {
    let claims = spec.resource_claims.iter().flatten().filter_map(|claim| {
        let mut made = status.resource_claim_statuses.iter().flatten();
        let name = match made.find(|made| made.name == claim.name) {
            // A status with no name says that the pod needs no claim here after all.
            Some(made) => Some(made.resource_claim_name.clone()?),
            None => claim.resource_claim_name.clone(),
        };
        Some(PodClaim {
            alias: claim.name.clone(),
            key: name.map(|name| pod.sibling(&name)),
        })
    });
    claims.collect()
}
