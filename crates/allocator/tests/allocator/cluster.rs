//! Small builders for nodes and requests. The benchmark and the fuzz tests use them too.

use aliquot_allocator::{
    Claim, Cluster, ConfigSources, Constraint, Count, NoFit, Node, Placement, Pod, Relation,
    Resources, Subrequest,
};
use aliquot_api::{
    Attribute, Bytes, ClaimRef, ClaimUid, DRIVER, Driver, Gpu, GpuConfig, GpuUuid, InvalidConfig,
    Inventory, Mig, MigMode, MigPlacement, MigProfile, Percent, Policy, ResolvedConfig, Version,
};
use aliquot_selector::Selector;
use serde_json::{Value, json};

/// GPUs named `GPU-0`, `GPU-1` and so on, with this much bookable memory each.
pub fn inventory(gib: &[u64]) -> Inventory {
    let gpus = gib.iter().zip(0..).map(|(gib, index)| Gpu {
        uuid: GpuUuid::new(format!("GPU-{index}")),
        index,
        product_name: format!("Card {gib}GB"),
        brand: "Nvidia".into(),
        architecture: "Hopper".into(),
        cuda_compute_capability: Version::new("9.0"),
        pci_bus_id: format!("0000:{index:02x}:00.0"),
        pcie_root: None,
        numa_node: None,
        nvlink_peers: Vec::new(),
        memory: Bytes::gib(gib + 1),
        bookable_memory: Bytes::gib(*gib),
        mig: None,
        unhealthy: None,
        used_from_outside: false,
        mps_failure: None,
        reserved_memory: None,
        no_mps: None,
        no_interval: None,
    });
    let driver = Driver {
        version: Version::new("580.82.07"),
        cuda_version: Version::new("13.0"),
        mps: true,
    };
    Inventory {
        driver: Some(driver),
        gpus: gpus.collect(),
        ..Inventory::default()
    }
}

/// GPUs of 80 GiB, in pairs under each PCIe root and in fours in each NUMA node.
pub fn server(gpus: usize) -> Inventory {
    let mut inventory = inventory(&vec![80; gpus]);
    for gpu in &mut inventory.gpus {
        gpu.pcie_root = Some(format!("pci0000:{:02x}", gpu.index / 2));
        gpu.numa_node = Some(gpu.index / 4);
    }
    inventory
}

/// An H100's MIG profiles.
pub fn profiles() -> Vec<MigProfile> {
    let table: [(_, _, _, _, &[u8], _); 7] = [
        ("1g.10gb+me", 9984, 14, 1, &[0, 1, 2, 3, 4, 5, 6], 1),
        ("1g.10gb", 9984, 14, 1, &[0, 1, 2, 3, 4, 5, 6], 7),
        ("2g.20gb", 20096, 28, 2, &[0, 2, 4], 3),
        ("3g.40gb", 40448, 42, 4, &[0, 4], 2),
        ("4g.40gb", 40448, 57, 4, &[0], 1),
        ("7g.80gb", 81152, 100, 8, &[0], 1),
        ("1g.20gb", 20096, 14, 2, &[0, 2, 4, 6], 4),
    ];
    let profiles = table.map(|(name, mib, compute, size, starts, most)| MigProfile {
        name: name.into(),
        memory: Bytes::mib(mib),
        compute: Percent::new(compute).expect("it is a percentage"),
        size,
        starts: starts.into(),
        most,
    });
    profiles.into()
}

pub fn placement(profile: &str, start: u8) -> MigPlacement {
    let found = profiles().into_iter().find(|other| other.name == profile);
    MigPlacement {
        profile: profile.into(),
        start,
        size: found.expect("an H100 has the profile").size,
    }
}

/// Gives every GPU those profiles, on demand.
pub fn with_mig(mut inventory: Inventory) -> Inventory {
    for gpu in &mut inventory.gpus {
        gpu.mig = Some(Mig::default());
        (inventory.mig_profiles).insert(gpu.product_name.clone(), profiles());
    }
    inventory
}

pub fn set_mig(gpu: &mut Gpu, mode: MigMode, instances: Vec<MigPlacement>) {
    gpu.mig = Some(Mig {
        mode,
        instances,
        ..Mig::default()
    });
}

pub fn node(gib: &[u64]) -> Node {
    Node::new(&inventory(gib), [])
}

pub fn cluster(nodes: impl IntoIterator<Item = Node>) -> Cluster {
    let mut cluster = Cluster::default();
    for node in nodes {
        let id = cluster.add_node();
        cluster.set_gpus(id, node);
    }
    cluster
}

/// A request named `gpu`, for `count` GPUs.
pub fn n_gpus(count: usize, config: Value) -> Subrequest {
    let sources = ConfigSources {
        config: parse(config),
        ..ConfigSources::default()
    };
    resolved(count, sources).expect("tests write valid configs")
}

pub fn parse(config: Value) -> GpuConfig {
    let fields = serde_json::from_value(config).expect("a config is a map");
    GpuConfig::parse(&GpuConfig::parameters(fields)).expect("tests write valid fields")
}

pub fn resolved(count: usize, sources: ConfigSources) -> Result<Subrequest, InvalidConfig> {
    let subrequest = with_config(count, sources.resolve(count)?);
    let sources = Some(sources.into());
    Ok(Subrequest {
        sources,
        ..subrequest
    })
}

pub fn with_config(count: usize, config: ResolvedConfig) -> Subrequest {
    Subrequest {
        class: "any".into(),
        name: "gpu".into(),
        most_claims: None,
        count: Count::Exactly(count),
        admin: false,
        selectors: Vec::new(),
        policy: Policy::default(),
        config,
        sources: None,
        user: None,
        own_shm: None,
        containers: [].into(),
        excluded: [].into(),
        tolerations: Vec::new(),
    }
}

pub fn one_gpu(config: Value) -> Subrequest {
    n_gpus(1, config)
}

pub fn mig(profile: &str) -> Subrequest {
    one_gpu(json!({"mig": {"profile": profile}}))
}

pub fn named(name: &str, subrequest: Subrequest) -> Subrequest {
    Subrequest {
        name: name.into(),
        ..subrequest
    }
}

/// `test` starts with an attribute's name, as in `index > 1`.
pub fn selecting(test: &str, mut subrequest: Subrequest) -> Subrequest {
    let selector = Selector::compile(&format!("device.attributes['{DRIVER}'].{test}"));
    subrequest
        .selectors
        .push(selector.expect("tests write valid selectors"));
    subrequest
}

pub fn constraint(relation: Relation, attribute: Attribute, requests: &[&str]) -> Constraint {
    Constraint {
        requests: requests.iter().map(|name| (*name).to_owned()).collect(),
        attribute: Some(attribute),
        name: attribute.name().1.into(),
        relation,
    }
}

/// A pod with one claim, in namespace `a`, whose requests have no alternatives.
pub fn pod(subrequests: &[Subrequest]) -> Pod {
    let claim = Claim {
        claim: ClaimRef {
            namespace: "a".into(),
            name: "claim".into(),
            uid: ClaimUid::new("uid"),
        },
        requests: subrequests
            .iter()
            .map(|subrequest| vec![subrequest.clone()])
            .collect(),
        constraints: Vec::new(),
    };
    Pod {
        claims: vec![claim],
        resources: Resources {
            pods: 1,
            ..Resources::default()
        },
        ..Pod::default()
    }
}

/// Places a pod and books its GPUs.
pub fn run_pod(cluster: &mut Cluster, pod: &Pod) -> Result<Placement, NoFit> {
    cluster.learn(pod);
    let Some(placement) = cluster.place(pod, |_| true) else {
        return Err(cluster.explain(pod, |_| true));
    };
    book(cluster, &placement);
    Ok(placement)
}

pub fn book(cluster: &mut Cluster, placement: &Placement) {
    let mut node = cluster.gpus(placement.node).clone();
    node.book(&placement.claims.concat())
        .expect("a placement can be booked");
    cluster.set_gpus(placement.node, node);
}

pub fn run(cluster: &mut Cluster, subrequests: &[Subrequest]) -> Result<Placement, NoFit> {
    run_pod(cluster, &pod(subrequests))
}

/// Each request's GPUs, such as `0 1,2`.
pub fn gpus(placement: &Placement) -> String {
    let of_request = placement.claims.iter().flatten().map(|request| {
        let names = request
            .gpus
            .keys()
            .map(|uuid| uuid.as_str().trim_start_matches("GPU-"));
        names.collect::<Vec<_>>().join(",")
    });
    of_request.collect::<Vec<_>>().join(" ")
}
