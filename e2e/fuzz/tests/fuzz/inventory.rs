//! A node writes its own inventory, so the controller has to bear any.

use aliquot_allocator::{Cluster, Node, NodeId, Subrequest};
use aliquot_api::Inventory;
use aliquot_fuzz::{fuzz, json};
use serde_json::Value;

use crate::config::CONFIGS;
use crate::{builders, yaml};

pub fn cluster<const N: usize>(inventories: [&Inventory; N]) -> Cluster {
    builders::cluster(inventories.map(|inventory| Node::new(inventory, [])))
}

/// Asks all that the controller would, and books the answer.
pub fn place(cluster: &mut Cluster, subrequest: Subrequest) -> Option<NodeId> {
    cluster.free_units("a", &subrequest, |_| true);
    let pod = builders::pod(&[subrequest]);
    cluster.learn(&pod);
    let Some(placement) = cluster.place(&pod, |_| true) else {
        assert!(!cluster.explain(&pod, |_| true).to_string().is_empty());
        cluster.nearest(&pod, |_| true);
        return None;
    };
    let mut node = cluster.gpus(placement.node).clone();
    node.book(&placement.claims.concat()).ok()?;
    cluster.set_gpus(placement.node, node);
    Some(placement.node)
}

#[test]
fn fuzzed_inventories_take_nothing_from_another_node_with_the_same_uuids() {
    let seeds = [crate::inventory()];
    let honest: Inventory = serde_json::from_value(seeds[0].clone()).unwrap();
    let subrequests = CONFIGS.map(|config| builders::one_gpu(yaml(config)));
    let check = |(status, first): &(Value, usize)| {
        let Ok(odd) = serde_json::from_value::<Inventory>(status.clone()) else {
            return false;
        };
        let mut alone = cluster([&odd]);
        for subrequest in subrequests
            .iter()
            .cycle()
            .skip(*first)
            .take(subrequests.len())
        {
            place(&mut alone, subrequest.clone());
        }

        let mut both = cluster([&honest, &odd]);
        let subrequest = &subrequests[*first];
        let expected = cluster([&honest]).free_units("a", subrequest, |_| true);
        assert_eq!(
            both.free_units("a", subrequest, |id| id.index() == 0),
            expected
        );
        place(&mut both, subrequest.clone());
        true
    };
    fuzz(
        300,
        |rng| (json(rng, &seeds), rng.usize(..subrequests.len())),
        check,
    );
}
