//! Reads all that knows of one node's claims. The parts are read in turn, not at one moment.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{
    Allocated, ClaimUid, GpuUuid, Grant, GrantId, Guarded, MPS_DAEMON_LABEL, NodeAllocationState,
};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, ResourceExt};
use nvidia_sim_protocol::State;
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::list;
use crate::node::pods_on;
use crate::pod::is_running;
use crate::{Node, SYSTEM_NAMESPACE, client};

/// The simulator's pod shares the node's PIDs, so PID 1's root is the node's.
const SURVEY: &str = r"
    nvidia-sim state
    set +e
    exec 2>/dev/null
    cd /proc/1/root/run
    echo ---
    cat ../var/lib/kubelet/plugins/gpu.aliquot.dev/checkpoint.json
    echo ---
    awk 'sub(/^\/run\/aliquot\//, x, $5) && $5 !~ /^shim$/ { print $5 }' /proc/1/mountinfo
    echo ---
    find cdi aliquot/mps aliquot/shares -mindepth 1 -maxdepth 1
    find aliquot/shares -mindepth 2
    echo ---
    grep -H ^memory= aliquot/shares/*/*.limits
    true
";

pub(crate) struct Snapshot {
    /// What the claims' allocations say.
    pub allocated: BTreeMap<GrantId, Grant>,
    /// The claims of running pods.
    pub in_use: BTreeSet<ClaimUid>,
    pub ledger: NodeAllocationState,
    pub checkpoint: Checkpoint,
    /// This and the next are daemons' IDs.
    pub deployments: BTreeSet<String>,
    pub daemon_pods: BTreeSet<String>,
    /// Below `/run/aliquot`. One that is mounted twice is listed twice. The shim's is no claim's.
    pub mounts: Vec<String>,
    /// Below `/run`.
    pub files: BTreeSet<String>,
    /// Lines of `<file>:memory=<bytes>`.
    pub limits: BTreeSet<String>,
    pub driver: State,
}

#[derive(Default, Deserialize)]
pub(crate) struct Checkpoint {
    pub claims: BTreeMap<ClaimUid, Held>,
    pub setups: BTreeMap<String, Setup>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Held {
    pub grant_id: GrantId,
    pub grant: Grant,
    phase: String,
}

#[derive(Deserialize)]
pub(crate) struct Setup {
    pub need: Value,
    pub found: BTreeMap<GpuUuid, Value>,
}

impl Snapshot {
    pub fn of(node: &Node) -> Result<Self, String> {
        let pods = pods_on(node.name(), &Api::all(client()), "");
        let running = pods.iter().filter(|pod| is_running(pod));
        let running = running.filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let running: BTreeSet<_> = running.filter_map(ResourceExt::uid).collect();

        let (mut allocated, mut in_use) = (BTreeMap::new(), BTreeSet::new());
        let claims = list::<Guarded<ResourceClaim>>(&Api::all(client()), "");
        for status in claims.into_iter().filter_map(|claim| claim.0.ok()?.status) {
            let held = Allocated::current(&status).map(|(held, _)| held);
            if let Some(held) = held.filter(|held| held.node == node.name()) {
                if (status.reserved_for.iter().flatten()).any(|pod| running.contains(&pod.uid)) {
                    in_use.insert(held.grant.claim.uid.clone());
                }
                allocated.insert(held.id, held.grant);
            }
        }

        let survey = node.simulator.try_sh(SURVEY)?;
        let [driver, checkpoint, mounts, files, limits] = Vec::from_iter(survey.split("---\n"))[..]
        else {
            return Err(format!("the survey was cut off: {survey}"));
        };
        let id = |name: String| name.trim_start_matches("aliquot-mps-").to_owned();
        Ok(Self {
            allocated,
            in_use,
            ledger: node.check_ledger()?,
            checkpoint: match checkpoint {
                "" => Checkpoint::default(),
                _ => serde_json::from_str(checkpoint).map_err(|e| format!("checkpoint: {e}"))?,
            },
            deployments: node.daemons().into_iter().map(|d| id(d.name)).collect(),
            daemon_pods: (pods.iter())
                .filter(|pod| pod.namespace().as_deref() == Some(SYSTEM_NAMESPACE))
                .filter_map(|pod| pod.labels().get(MPS_DAEMON_LABEL).cloned())
                .collect(),
            mounts: mounts.lines().map(Into::into).collect(),
            files: files.lines().map(Into::into).collect(),
            limits: limits.lines().map(Into::into).collect(),
            driver: serde_json::from_str(driver).expect("the simulator prints its state"),
        })
    }

    pub fn prepared(&self) -> impl Iterator<Item = &Held> {
        (self.checkpoint.claims.values()).filter(|held| held.phase == "Prepared")
    }

    /// The IDs of the setups that have a daemon.
    pub fn daemons(&self) -> BTreeSet<String> {
        let setups = self.checkpoint.setups.iter();
        let has_daemon =
            |need: &Value| need["mps"].is_object() || need["instance"]["daemon"].is_object();
        let daemons = setups.filter(|(_, setup)| has_daemon(&setup.need));
        daemons.map(|(id, _)| id.clone()).collect()
    }

    /// What follows `prefix` in the files that have it.
    pub fn files_after(&self, prefix: &str) -> BTreeSet<String> {
        let rest = self.files.iter().filter_map(|f| f.strip_prefix(prefix));
        rest.map(Into::into).collect()
    }
}
