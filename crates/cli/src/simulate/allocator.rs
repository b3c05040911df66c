//! Places the trace's pods with the allocator that the controller uses.

use aliquot_allocator::{Claim, Cluster, Count, Node, NodeId, Pod, Resources, Subrequest};
use aliquot_api::{
    Bytes, ClaimRef, ClaimUid, DRIVER, Driver, Gpu, GpuUuid, Interval, Inventory, Memory, Policies,
    Policy, Ratio, ResolvedConfig, Share, Sharing, Version,
};
use aliquot_selector::Selectors;
use anyhow::Context;

use super::replay::{Placer, Spot};
use super::trace::{GPU, Host, Machine, Task};

/// The trace gives no memory sizes. With this one, every thousandth of a GPU is a whole number of
/// MiB.
const GPU_MEMORY: Bytes = Bytes::mib(80_000);

pub struct Allocator {
    cluster: Cluster,
    /// The allocator's ID for each of the replay's nodes, in the same order.
    ids: Vec<NodeId>,
    policy: Policy,
    selectors: Selectors,
}

impl Allocator {
    pub fn new(nodes: &[Machine], policy: Policy) -> Self {
        let mut allocator = Self {
            cluster: Cluster::default(),
            ids: Vec::new(),
            policy,
            selectors: Selectors::default(),
        };
        for (at, node) in nodes.iter().enumerate() {
            let id = allocator.cluster.add_node();
            allocator.ids.push(id);
            allocator
                .cluster
                .set_gpus(id, Node::new(&inventory(at, node), []));
            allocator.booked(at, node);
        }
        allocator
    }

    fn claim(&mut self, task: &Task) -> anyhow::Result<Claim> {
        let mut selectors = Vec::new();
        if !task.models.is_empty() {
            // A list of strings in JSON is one in CEL, too.
            let models = serde_json::to_string(&task.models)?;
            let expression = format!("device.attributes['{DRIVER}'].productName in {models}");
            let selector = self.selectors.get(&expression);
            selectors.push(selector.context("cannot select a pod's gpu_spec")?);
        }
        let memory = Memory::Part(u16::try_from(task.share * 10)?);
        let subrequest = Subrequest {
            class: String::new(),
            name: "gpu".into(),
            most_claims: None,
            sources: None,
            count: Count::Exactly(task.gpus as usize),
            admin: false,
            selectors,
            policy: self.policy,
            config: ResolvedConfig {
                share: (task.share < GPU).then_some(Share {
                    memory,
                    compute: None,
                    ratio: Ratio::ONE,
                }),
                max_memory: None,
                idle_timeout: None,
                mig: None,
                sharing: Sharing::TimeSlicing {
                    interval: Interval::Default,
                },
                placement: Policies::default(),
                paging: None,
                sets_managed_memory: false,
            },
            user: None,
            own_shm: None,
            containers: [].into(),
            excluded: [].into(),
            tolerations: Vec::new(),
        };
        Ok(Claim {
            claim: ClaimRef {
                namespace: String::new(),
                name: String::new(),
                uid: ClaimUid::new(""),
            },
            requests: vec![vec![subrequest]],
            constraints: Vec::new(),
        })
    }
}

impl Placer for Allocator {
    fn place(&mut self, task: &Task, _: &[Machine]) -> anyhow::Result<Option<Spot>> {
        let claim = (task.gpus > 0).then(|| self.claim(task)).transpose()?;
        let pod = Pod {
            claims: claim.into_iter().collect(),
            resources: resources(task.host),
            policy: self.policy,
            ..Pod::default()
        };
        self.cluster.learn(&pod);
        let Some(placement) = self.cluster.place(&pod, |_| true) else {
            return Ok(None);
        };
        let requests = placement.claims.concat();
        let mut node = self.cluster.gpus(placement.node).clone();
        node.book(&requests)?;
        let uuids = requests.iter().flat_map(|request| request.gpus.keys());
        let gpus = uuids
            .filter_map(|uuid| node.gpu(uuid))
            .map(|gpu| gpu.index as usize)
            .collect();
        self.cluster.set_gpus(placement.node, node);
        // No node is ever removed, so they are numbered in the order in which they were added.
        let node = placement.node.index();
        Ok(Some(Spot { node, gpus }))
    }

    fn booked(&mut self, at: usize, node: &Machine) {
        (self.cluster).set_resources(self.ids[at], resources(node.total), resources(node.free));
    }
}

/// The trace does not count pods.
fn resources(host: Host) -> Resources {
    Resources {
        cpu_millis: host.cpu_milli.into(),
        memory_bytes: u64::from(host.memory_mib) << 20,
        pods: 0,
    }
}

fn inventory(at: usize, node: &Machine) -> Inventory {
    let unknown = || Version::new("0");
    let gpus = (0..).take(node.gpus.len()).map(|index| Gpu {
        uuid: GpuUuid::new(format!("GPU-{at}-{index}")),
        index,
        product_name: node.model.clone(),
        brand: String::new(),
        architecture: String::new(),
        cuda_compute_capability: unknown(),
        pci_bus_id: String::new(),
        pcie_root: None,
        numa_node: None,
        nvlink_peers: Vec::new(),
        memory: GPU_MEMORY,
        bookable_memory: GPU_MEMORY,
        mig: None,
        unhealthy: None,
        used_from_outside: false,
        mps_failure: None,
        reserved_memory: None,
        no_mps: None,
        no_interval: None,
    });
    Inventory {
        driver: Some(Driver {
            version: unknown(),
            cuda_version: unknown(),
            mps: false,
        }),
        gpus: gpus.collect(),
        ..Inventory::default()
    }
}
