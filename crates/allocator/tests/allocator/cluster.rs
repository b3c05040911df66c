//! Small builders for nodes and requests.

use aliquot_allocator::{NoFit, Node, Placement, Pod, Want, place};
use aliquot_api::{
    API_VERSION, Bytes, ClaimRef, ClaimUid, Driver, Gpu, GpuConfig, GpuUuid, Inventory, Version,
};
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
        mig_enabled: false,
    });
    let driver = Driver {
        version: Version::new("580.82.07"),
        cuda_version: Version::new("13.0"),
        mps: true,
    };
    Inventory {
        driver: Some(driver),
        gpus: gpus.collect(),
        problem: None,
    }
}

pub fn node(gib: &[u64]) -> Node {
    Node::new(&inventory(gib), [])
}

/// A request for `count` GPUs by a claim of its own in namespace `a`.
pub fn wants(count: usize, mut config: Value) -> Want {
    config["apiVersion"] = json!(API_VERSION);
    config["kind"] = json!("GpuConfig");
    let demand = GpuConfig::parse(&config).and_then(|config| config.resolve(count));
    Want {
        claim: ClaimRef {
            namespace: "a".into(),
            name: "claim".into(),
            uid: ClaimUid::new("uid"),
        },
        name: "gpu".into(),
        count,
        demand: demand.expect("tests write valid configs"),
        user: 0,
        own_shm: None,
        containers: [].into(),
        excluded: [].into(),
    }
}

pub fn want(config: Value) -> Want {
    wants(1, config)
}

/// Places a pod and books it.
pub fn run(nodes: &mut [Node], wants: &[Want]) -> Result<Placement<usize>, NoFit> {
    let pod = Pod {
        wants: wants.to_vec(),
    };
    let placement = place(nodes.iter().enumerate(), &pod)?;
    nodes[placement.node]
        .book(&placement.requests)
        .expect("a placement can be booked");
    Ok(placement)
}

/// Each request's GPUs, such as `0 1,2`.
pub fn gpus(placement: &Placement<usize>) -> String {
    let of_request = placement.requests.iter().map(|request| {
        let names = request
            .gpus
            .keys()
            .map(|uuid| uuid.as_str().trim_start_matches("GPU-"));
        names.collect::<Vec<_>>().join(",")
    });
    of_request.collect::<Vec<_>>().join(" ")
}
