use aliquot_api::{
    API_VERSION, Allocated, ClaimUid, DRIVER, Grant, GrantId, ResizeRequest, Toleration,
};
use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceClaim, ResourceClaim};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{GENERATED, NodeTerms, Origin, OtherGpus, Resizing};

/// While this is on a claim, Kubernetes deallocates it when its last pod is done.
const FINALIZER: &str = "resource.kubernetes.io/delete-protection";

/// Names a grant that was given up on. Writing it fails any write of that grant that is on its way.
pub const VOID_GRANT: &str = "aliquot.dev/void-grant";

#[derive(Clone, Debug)]
pub struct Claim {
    pub uid: ClaimUid,
    pub version: u64,
    pub deleting: bool,
    /// It was made for one pod, from a template or from its limits.
    pub generated: bool,
    /// This is `Some` if it was made from its pod's limits.
    pub origin: Option<Box<Origin>>,
    /// What the finalizers must become before the claim is allocated, unless they are so already.
    pub missing_finalizers: Option<Vec<String>>,
    /// The UIDs of the pods that may use it.
    pub reserved_for: Box<[String]>,
    /// A grant that can no longer become its allocation.
    pub past_grant: Option<GrantId>,
    pub state: ClaimState,
    pub resizing: Option<Box<Resizing>>,
    /// The GPUs that it has from another DRA driver.
    pub other_gpus: Option<Box<OtherGpus>>,
}

#[derive(Clone, Debug)]
pub enum ClaimState {
    Pending(Box<DeviceClaim>),
    Allocated(Allocation),
    /// Someone else allocated it, for these nodes or for all.
    Foreign(Option<NodeTerms>),
}

/// One of our allocations. It carries its whole grant, from which a lost ledger is rebuilt.
#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    pub node: String,
    pub id: GrantId,
    /// The grant is seldom read, so it is kept as JSON, which takes a quarter of the memory.
    grant: Box<str>,
}

/// One GPU of one request, as Kubernetes names it.
#[derive(Clone, Debug)]
pub struct Device {
    pub request: String,
    pub name: String,
    pub admin: bool,
    /// These are copied from the request, since Kubernetes reads only the allocation when it evicts.
    pub tolerations: Vec<Toleration>,
}

impl Claim {
    /// What its ledger is to have: the grant in its allocation, at the size in its status.
    pub fn grant(&self) -> Option<Grant> {
        let allocated = self.allocation()?.grant();
        let status = self.resizing.as_ref().and_then(|it| it.status.as_ref());
        Some(status.map(|it| it.apply(&allocated)).unwrap_or(allocated))
    }

    pub fn allocation(&self) -> Option<&Allocation> {
        match &self.state {
            ClaimState::Allocated(allocation) => Some(allocation),
            ClaimState::Pending(_) | ClaimState::Foreign(_) => None,
        }
    }
}

impl From<ResourceClaim> for Claim {
    fn from(claim: ResourceClaim) -> Self {
        let generated = claim.annotations().contains_key(GENERATED);
        let origin = Origin::of(claim.annotations()).map(Box::new);
        let past_grant = claim.annotations().get(VOID_GRANT).map(GrantId::new);
        let request = ResizeRequest::of(claim.annotations());
        let status = claim.status.unwrap_or_default();
        let version = super::key::version(&claim.metadata);
        let mut finalizers = claim.metadata.finalizers.unwrap_or_default();
        let asked = claim.spec.and_then(|spec| spec.devices);
        let reservations = status.reserved_for.into_iter().flatten();
        let protected = finalizers.iter().any(|finalizer| finalizer == FINALIZER);
        finalizers.push(FINALIZER.into());
        let devices = (status.allocation.as_ref()).and_then(|result| result.devices.as_ref());
        let other_gpus = devices.and_then(OtherGpus::of_claim);
        let device = devices.and_then(|it| Some(it.results.as_ref()?.first()?.device.clone()));
        let mut claim = Self {
            uid: ClaimUid::new(claim.metadata.uid.unwrap_or_default()),
            version,
            deleting: claim.metadata.deletion_timestamp.is_some(),
            generated,
            origin,
            past_grant,
            missing_finalizers: (!protected).then_some(finalizers),
            reserved_for: reservations.map(|pod| pod.uid).collect(),
            other_gpus,
            resizing: None,
            state: match status.allocation {
                None => ClaimState::Pending(Box::new(asked.unwrap_or_default())),
                Some(result) => match result.devices.and_then(Allocation::read) {
                    Some(allocation) => ClaimState::Allocated(allocation),
                    None => ClaimState::Foreign(result.node_selector.map(NodeTerms::from)),
                },
            },
        };
        if let Some((allocation, device)) = claim.allocation().zip(device) {
            let devices = status.devices.unwrap_or_default();
            claim.resizing = Resizing::read(request, &devices, &allocation.id, device);
        }
        claim
    }
}

impl Allocation {
    pub fn new(node: String, id: GrantId, grant: &Grant) -> Self {
        let grant = json!(grant).to_string().as_str().into();
        Self { node, id, grant }
    }

    /// The grant as it was allocated, whatever its size is now.
    pub fn grant(&self) -> Grant {
        serde_json::from_str(&self.grant).expect("it was written from a grant")
    }

    /// As a claim's `status.allocation`.
    pub fn to_json(&self, devices: &[Device], timestamp: Value) -> Value {
        let results = devices.iter().map(|device| {
            json!({
                "request": device.request, "driver": DRIVER, "pool": self.node, "device": device.name,
                "adminAccess": device.admin.then_some(true),
                "tolerations": Some(&device.tolerations).filter(|all| !all.is_empty()),
            })
        });
        let parameters = json!({"apiVersion": API_VERSION, "kind": "Grant", "id": self.id, "grant": self.grant()});
        json!({
            "devices": {
                "results": results.collect::<Value>(),
                "config": [{"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": parameters}}],
            },
            "nodeSelector": {"nodeSelectorTerms": [
                {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self.node]}]},
            ]},
            // Where binding conditions are on, the scheduler cannot bind a pod without this.
            "allocationTimestamp": timestamp,
        })
    }

    fn read(devices: DeviceAllocationResult) -> Option<Self> {
        let Allocated { node, id, grant } = Allocated::read(devices)?;
        Some(Self::new(node, id, &grant))
    }
}
