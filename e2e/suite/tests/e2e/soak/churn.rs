//! The pods that come and go.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aliquot_api::{GpuBudget, GrantedRequest, Sharing};
use aliquot_e2e::{
    Claim, Namespace, Node, Pod, SlowStorage, allocation_condition, block_on, client, gpu,
    is_running, kubectl, within,
};
use fastrand::Rng;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::room::has_room;

/// A config, and a count of GPUs.
const CLAIMS: [(&str, usize); 12] = [
    ("{}", 1),
    ("{memory: 10Gi}", 1),
    ("{memory: 2Gi}", 2),
    ("{memory: 30%, compute: 30}", 1),
    ("{memory: 55%}", 1),
    (
        "{memory: 5Gi, sharing: {timeSlicingConfig: {interval: Long}}}",
        1,
    ),
    ("{memory: 20Gi, managedMemory: true}", 1),
    ("{memory: 8Gi, sharing: {strategy: MPS}}", 1),
    ("{compute: 20, sharing: {strategy: MPS}}", 1),
    ("{mig: {profile: 1g.10gb}}", 1),
    ("{mig: {profile: 3g.40gb}}", 1),
    ("{mig: {profile: 2g.20gb}, sharing: {strategy: MPS}}", 1),
];

/// With up to [`CLAIMS_A_POD`] each, they now and then need more than two nodes of eight GPUs have.
const PODS: usize = 6;
const CLAIMS_A_POD: usize = 7;

/// Above the pauses of Kubernetes' own components after a fault, one after another.
const STUCK_AFTER: Duration = Duration::from_secs(180);

/// One pod in this many has a volume, which takes as long to make as a cloud's disk.
const PODS_A_VOLUME: usize = 12;
const PROVISIONING: Duration = Duration::from_secs(9);

const WAKE_EVERY: Duration = Duration::from_secs(2);

pub struct Churn<'a> {
    nodes: &'a [Node],
    tenants: [Tenant<'a>; 2],
    storage: SlowStorage,
    rng: Rng,
    made: usize,
    /// How many claims each pod has that was seen to run with its limits.
    served: BTreeMap<String, usize>,
}

struct Tenant<'a> {
    namespace: Namespace<'a>,
    templates: [Claim; CLAIMS.len()],
}

impl<'a> Tenant<'a> {
    fn new(nodes: &'a [Node]) -> Self {
        let namespace = Namespace::on(nodes);
        // It never binds, but with it each new leader must fence the ledgers first.
        namespace.create::<GpuBudget>(
            json!({"metadata": {"name": "gpus"}, "spec": {"limits": {"gpus": 100}}}),
        );
        let templates =
            CLAIMS.map(|(config, count)| namespace.template(&[gpu(config).count(count)]));
        Self {
            namespace,
            templates,
        }
    }
}

impl<'a> Churn<'a> {
    pub fn new(nodes: &'a [Node], rng: Rng) -> Self {
        Self {
            nodes,
            tenants: [(); 2].map(|()| Tenant::new(nodes)),
            storage: SlowStorage::new(PROVISIONING),
            rng,
            made: 0,
            served: BTreeMap::new(),
        }
    }

    /// How many claims have been served, and in how many pods.
    pub fn served(&self) -> (usize, usize) {
        (self.served.values().sum(), self.served.len())
    }

    /// Waits for nothing. A pod's container uses its first claim, and the kubelet prepares them all.
    pub fn replace_some(&mut self) {
        let pods = self.pods();
        let leaving = self.rng.choose_multiple(&pods, PODS / 2);
        leaving.iter().for_each(|pod| Pod::new(pod).ask_to_end());
        for _ in pods.len() - leaving.len()..PODS {
            self.made += 1;
            let tenant = &self.tenants[self.rng.usize(..self.tenants.len())];
            let mut templates = tenant.templates.each_ref();
            self.rng.shuffle(&mut templates);
            let pod = tenant.namespace.pod(&format!("p{}", self.made));
            let mut pod = pod.claim(templates[0]).holding();
            if self.made % PODS_A_VOLUME == 1 {
                pod = pod.volume(&self.storage);
            }
            let others = &templates[1..self.rng.usize(1..=CLAIMS_A_POD)];
            let pod = others.iter().fold(pod, |pod, claim| pod.declare(claim));
            pod.spec("{restartPolicy: Always, automountServiceAccountToken: false}")
                .create();
        }
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn any_pod(&mut self) -> Pod {
        let pods = self.pods();
        Pod::new(&pods[self.rng.usize(..pods.len())])
    }

    pub fn delete_a_namespace(&mut self) {
        let tenant = &mut self.tenants[self.rng.usize(..2)];
        let timeout = format!("--timeout={}s", STUCK_AFTER.as_secs());
        kubectl(&["delete", "namespace", tenant.namespace.name(), &timeout]);
        *tenant = Tenant::new(self.nodes);
    }

    /// Waits until each pod runs with its limits or fits nowhere, and each node passes an audit.
    pub fn settle(&mut self) {
        let mut woken = Instant::now();
        within(STUCK_AFTER, || {
            self.nodes
                .iter()
                .try_for_each(|node| node.check_ledger().map(drop))?;
            let pods = self.pods();
            let mut late = pods.iter().filter(|pod| !is_settled(pod)).peekable();
            if let Some(first) = late.peek().copied() {
                if woken.elapsed() > WAKE_EVERY {
                    woken = Instant::now();
                    late.for_each(|pod| Pod::new(pod).wake());
                }
                return Err(format!(
                    "pod {} is stuck: {:#?}",
                    first.name_any(),
                    first.status
                ));
            }
            self.nodes.iter().try_for_each(Node::check)?;
            for pod in pods.iter().filter(|pod| !is_running(pod)) {
                self.check_has_no_room(pod)?;
            }
            for pod in pods.iter().filter(|pod| is_running(pod)) {
                let claims = self.check_limits(pod)?;
                self.served.insert(pod.name_any(), claims);
            }
            Ok(())
        });
    }

    /// Ends the pods that run, until all that were waiting have had their turn.
    pub fn drain(&mut self) {
        while let pods = self.pods()
            && !pods.is_empty()
        {
            let running = || Vec::from_iter(self.pods().into_iter().filter(is_running));
            let running = within(STUCK_AFTER, || match running() {
                none if none.is_empty() => Err("pods wait on empty nodes".into()),
                some => Ok(some),
            });
            running.iter().for_each(|pod| Pod::new(pod).ask_to_end());
            self.settle();
        }
    }

    fn check_has_no_room(&self, pod: &core::Pod) -> Result<(), String> {
        let templates = self
            .tenants
            .iter()
            .flat_map(|tenant| tenant.templates.iter().zip(CLAIMS));
        let spec = pod.spec.clone().unwrap_or_default();
        let names = Vec::from_iter(spec.resource_claims.into_iter().flatten().map(|c| c.name));
        let claims = templates.filter(|(template, _)| names.iter().any(|n| n == template.name()));
        let claims = Vec::from_iter(claims.map(|(_, claim)| claim));
        assert_eq!(claims.len(), names.len());

        let volumes = Api::namespaced(client(), &pod.namespace().unwrap_or_default());
        let volume = format!("{}-disk", pod.name_any());
        let volume = block_on(volumes.get_opt(&volume)).map_err(|error| error.to_string())?;
        let tied_to = volume.as_ref().and_then(SlowStorage::node_of);
        let mut nodes =
            (self.nodes.iter()).filter(|node| tied_to.is_none_or(|it| it == node.name()));
        match nodes.find(|node| has_room(node, &claims)) {
            Some(node) => Err(format!(
                "pod {} waits, but {} has room: {:#?}",
                pod.name_any(),
                node.name(),
                pod.status
            )),
            None => Ok(()),
        }
    }

    /// Compares what the pod's process saw with its grant. Returns how many claims the pod has.
    fn check_limits(&self, pod: &core::Pod) -> Result<usize, String> {
        let handle = Pod::new(pod);
        let request = self
            .first_request(pod)
            .ok_or_else(|| format!("pod {} has no grant", handle.name()))?;

        // One that started while its daemon was down has failed, and will be started again.
        if !handle.log().starts_with('{') {
            return Err(format!("pod {} says {:?}", handle.name(), handle.log()));
        }
        let seen = handle.report();
        assert_eq!(seen.len(), request.gpus.len(), "{}", handle.name());
        for (seen, booking) in seen.iter().zip(request.gpus.values()) {
            let memory = booking
                .managed
                .map_or(booking.memory, |managed| managed.memory);
            let is_mps = matches!(request.sharing, Sharing::Mps(_));
            assert!(
                (request.whole || seen.total_mib == memory.as_mib()) && seen.mps == is_mps,
                "pod {} saw {seen:?}, and was granted {request:?}",
                handle.name()
            );
        }
        Ok(pod
            .spec
            .iter()
            .flat_map(|spec| &spec.resource_claims)
            .flatten()
            .count())
    }

    fn first_request(&self, pod: &core::Pod) -> Option<GrantedRequest> {
        let first = &pod.spec.as_ref()?.resource_claims.as_ref()?[0];
        let made = pod.status.as_ref()?.resource_claim_statuses.as_ref()?;
        let name = made
            .iter()
            .find(|claim| claim.name == first.name)?
            .resource_claim_name
            .as_ref()?;
        let mut grants = self.nodes.iter().flat_map(Node::grants);
        grants
            .find(|grant| grant.claim.name == *name)?
            .requests
            .pop()
    }

    /// By tenant and name, so that a seed picks the same ones.
    fn pods(&self) -> Vec<core::Pod> {
        let of = |tenant: &Tenant<'_>| block_on(tenant.namespace.api().list(&Default::default()));
        self.tenants
            .iter()
            .flat_map(|tenant| of(tenant).expect("pods can be listed"))
            .collect()
    }
}

fn is_settled(pod: &core::Pod) -> bool {
    let verdict = allocation_condition(pod).and_then(|condition| condition.reason);
    let has_no_room = verdict.as_deref() == Some("NoRoom");
    let is_bound = pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.node_name.is_some());
    pod.metadata.deletion_timestamp.is_none() && (is_running(pod) || has_no_room && !is_bound)
}
