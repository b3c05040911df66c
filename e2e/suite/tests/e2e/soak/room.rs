//! Asks an allocator of its own whether a pod that waits would fit.
//!
//! It works from the ledgers alone, and so knows nothing of what the controller remembers.

use aliquot_allocator::{Claim, Cluster, Count, Pod, Subrequest};
use aliquot_api::{ClaimRef, ClaimUid, DRIVER, GpuConfig, ManagedMemory};
use aliquot_e2e::{Node, opaque};

/// Whether a node has room for these claims together. Each is a config, and a count of GPUs.
pub fn has_room(node: &Node, claims: &[(&str, usize)]) -> bool {
    let grants = node.grants();
    let held = grants.iter().flat_map(|grant| &grant.requests);
    let mut cluster = Cluster::default();
    let id = cluster.add_node();
    cluster.set_gpus(id, aliquot_allocator::Node::new(&node.inventory(), held));
    let pod = Pod {
        claims: claims.iter().enumerate().map(claim).collect(),
        ..Pod::default()
    };
    cluster.place(&pod, |_| true).is_some()
}

fn claim((number, (config, count)): (usize, &(&str, usize))) -> Claim {
    let config = GpuConfig::parse(&opaque(config)["parameters"]).expect("the config is valid");
    let subrequest = Subrequest {
        name: "gpu".into(),
        class: DRIVER.into(),
        count: Count::Exactly(*count),
        admin: false,
        selectors: Vec::new(),
        policy: Default::default(),
        config: config
            .resolve(*count, ManagedMemory::default())
            .expect("the config is valid"),
        sources: None,
        most_claims: None,
        user: None,
        own_shm: None,
        containers: Default::default(),
        excluded: Default::default(),
        tolerations: Vec::new(),
    };
    Claim {
        claim: ClaimRef {
            namespace: "soak".into(),
            name: number.to_string(),
            uid: ClaimUid::new(number.to_string()),
        },
        requests: vec![vec![subrequest]],
        constraints: Vec::new(),
    }
}
