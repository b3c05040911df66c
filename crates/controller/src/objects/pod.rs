use std::collections::BTreeMap;

use aliquot_api::Bytes;
use k8s_openapi::api::core::v1::{self as core, PodSpec, PodStatus, Toleration};

/// The type of the pod condition that says why a pod has no GPUs.
pub const CONDITION: &str = "aliquot.dev/GPUsAllocated";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub priority: i32,
    /// In seconds since the epoch.
    pub created: i64,
    /// The node that it is bound to.
    pub node: Option<String>,
    /// It is finished, going away, or still gated by some controller.
    pub dormant: bool,
    /// The scheduler has found no node for it, and is not making room on one.
    pub unschedulable: bool,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    pub claims: Vec<PodClaim>,
    /// The UID of a container that sets none.
    pub user: u32,
    /// Only those that name a claim.
    pub containers: Vec<Container>,
    /// What our condition on it says.
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodClaim {
    /// What the containers call it.
    pub alias: String,
    /// `None` until the claim has been made from its template.
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: String,
    pub user: u32,
    /// The size limit of the volume that it mounts at `/dev/shm`.
    pub shm: Option<Bytes>,
    claims: Vec<core::ResourceClaim>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub allocated: bool,
    pub reason: String,
    pub message: String,
}

impl Container {
    /// Whether it gets the devices of `request`, in the claim that it knows as `alias`.
    pub fn names(&self, alias: &str, request: &str) -> bool {
        self.claims.iter().any(|claim| {
            claim.name == alias
                && claim
                    .request
                    .as_deref()
                    .is_none_or(|r| r.is_empty() || r == request)
        })
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let condition = |name: &str| status.conditions.iter().flatten().find(|c| c.type_ == name);
        let user = uid(spec
            .security_context
            .as_ref()
            .and_then(|context| context.run_as_user))
        .unwrap_or(0);
        Self {
            uid: pod.metadata.uid.unwrap_or_default(),
            priority: spec.priority.unwrap_or(0),
            created: pod
                .metadata
                .creation_timestamp
                .map_or(0, |time| time.0.as_second()),
            dormant: pod.metadata.deletion_timestamp.is_some()
                || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
                || spec
                    .scheduling_gates
                    .as_ref()
                    .is_some_and(|gates| !gates.is_empty()),
            unschedulable: condition("PodScheduled").is_some_and(|c| c.status == "False")
                && status.nominated_node_name.is_none(),
            claims: claims(&spec, &status),
            user,
            containers: containers(&spec, user),
            verdict: condition(CONDITION).cloned().map(|condition| Verdict {
                allocated: condition.status == "True",
                reason: condition.reason.unwrap_or_default(),
                message: condition.message.unwrap_or_default(),
            }),
            node: spec.node_name.filter(|name| !name.is_empty()),
            node_selector: spec.node_selector.unwrap_or_default(),
            tolerations: spec.tolerations.unwrap_or_default(),
        }
    }
}

fn claims(spec: &PodSpec, status: &PodStatus) -> Vec<PodClaim> {
    let claims = spec.resource_claims.iter().flatten().filter_map(|claim| {
        let mut made = status.resource_claim_statuses.iter().flatten();
        let name = match made.find(|made| made.name == claim.name) {
            // A status with no name says that the pod needs no claim here after all.
            Some(made) => Some(made.resource_claim_name.clone()?),
            None => claim.resource_claim_name.clone(),
        };
        Some(PodClaim {
            alias: claim.name.clone(),
            name,
        })
    });
    claims.collect()
}

fn containers(spec: &PodSpec, pod_user: u32) -> Vec<Container> {
    let all = spec
        .init_containers
        .iter()
        .flatten()
        .chain(&spec.containers);
    let containers = all.filter_map(|container| {
        let claims = container.resources.as_ref()?.claims.clone()?;
        let user = container
            .security_context
            .as_ref()
            .and_then(|context| context.run_as_user);
        Some(Container {
            name: container.name.clone(),
            user: uid(user).unwrap_or(pod_user),
            shm: shm_limit(spec, container),
            claims,
        })
    });
    containers.collect()
}

fn shm_limit(spec: &PodSpec, container: &core::Container) -> Option<Bytes> {
    let mut mounts = container.volume_mounts.iter().flatten();
    let mount = mounts.find(|mount| mount.mount_path.trim_end_matches('/') == "/dev/shm")?;
    let volume = spec
        .volumes
        .iter()
        .flatten()
        .find(|volume| volume.name == mount.name)?;
    volume
        .empty_dir
        .as_ref()?
        .size_limit
        .as_ref()?
        .0
        .parse()
        .ok()
}

fn uid(run_as_user: Option<i64>) -> Option<u32> {
    run_as_user?.try_into().ok()
}
