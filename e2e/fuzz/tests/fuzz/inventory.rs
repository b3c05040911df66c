//! A node writes its own inventory, so the controller has to bear any.

use aliquot_allocator::{Cluster, Node, NodeId, Want};
use aliquot_api::Inventory;
use aliquot_fuzz::{fuzz, json};
use serde_json::Value;

use crate::config::CONFIGS;
use crate::{builders, yaml};

pub fn cluster<const N: usize>(inventories: [&Inventory; N]) -> Cluster {
    builders::cluster(inventories.map(|inventory| Node::new(inventory, [])))
}

/// Asks all that the controller would, and books the answer.
pub fn place(cluster: &mut Cluster, want: Want) -> Option<NodeId> {
    cluster.free_units("a", &want, |_| true);
    let pod = builders::pod(&[want]);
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
    let wants = CONFIGS.map(|config| builders::want(yaml(config)));
    let check = |(status, first): &(Value, usize)| {
        let Ok(odd) = serde_json::from_value::<Inventory>(status.clone()) else {
            return false;
        };
        let mut alone = cluster([&odd]);
        for want in wants.iter().cycle().skip(*first).take(wants.len()) {
            place(&mut alone, want.clone());
        }

        let mut both = cluster([&honest, &odd]);
        let want = &wants[*first];
        let expected = cluster([&honest]).free_units("a", want, |_| true);
        assert_eq!(both.free_units("a", want, |id| id.index() == 0), expected);
        place(&mut both, want.clone());
        true
    };
    fuzz(
        300,
        |rng| (json(rng, &seeds), rng.usize(..wants.len())),
        check,
    );
}
