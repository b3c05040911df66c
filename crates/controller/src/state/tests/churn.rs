//! Seeded random histories, with the controller's writes cut off at any point.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::world::World;

const NODES: [&str; 2] = ["n0", "n1"];

#[derive(Clone, Debug)]
enum Event {
    Submit {
        request: Value,
        config: Value,
        priority: i32,
    },
    Bind,
    Reject,
    Remove,
    Acknowledge,
    Restart,
    Wait,
}

fn any_event() -> impl Strategy<Value = Event> {
    let request = select(vec![
        json!({}),
        json!({}),
        json!({"count": 2}),
        json!({"allocationMode": "All"}),
        json!({"adminAccess": true}),
    ]);
    let memory = proptest::option::of(select(vec!["1Mi", "25%", "60Gi", "100Gi"]));
    let mps = |config: Value| json!({"sharing": {"strategy": "MPS", "mpsConfig": config}});
    let config = select(vec![
        json!({}),
        json!({"compute": 60}),
        json!({"managedMemory": true}),
        mps(json!({})),
        mps(json!({"defaultPinnedDeviceMemoryLimit": "90Gi"})),
        mps(json!({"defaultPerDevicePinnedMemoryLimit": {"0": "30Gi"}})),
    ]);
    let submit =
        (request, memory, config, 0..3).prop_map(|(request, memory, mut config, priority)| {
            config["memory"] = json!(memory);
            Event::Submit {
                request,
                config,
                priority,
            }
        });
    let others = {
        use Event::{Acknowledge, Bind, Reject, Remove, Restart, Wait};
        select(vec![
            Bind,
            Bind,
            Reject,
            Remove,
            Remove,
            Acknowledge,
            Restart,
            Wait,
        ])
    };
    prop_oneof![submit, others]
}

fn happen(world: &mut World, pods: &mut BTreeSet<String>, pod: String, event: Event) {
    let is_bindable = |world: &World| {
        pods.contains(&pod)
            && world.node_of(&pod).is_some()
            && world.get("pod", &pod)["spec"]["nodeName"].is_null()
    };
    match event {
        Event::Submit {
            request,
            config,
            priority,
        } if !pods.contains(&pod) => {
            world.claim(&pod, request, config);
            world.pod(&pod, &[&pod], json!({"priority": priority}));
            pods.insert(pod);
        }
        Event::Bind if is_bindable(world) => world.bind(&pod),
        Event::Reject if is_bindable(world) => {
            world.edit("claim", &pod, |claim| claim["status"] = json!({}))
        }
        Event::Remove if pods.remove(&pod) => world.remove(&pod),
        Event::Acknowledge => NODES.iter().for_each(|node| world.acknowledge(node)),
        Event::Restart => world.restart(),
        Event::Wait => world.wait(3),
        _ => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_history_overbooks_a_gpu_loses_a_grant_or_leaves_one_behind(
        history in prop::collection::vec((any_event(), 0..6_u8, 0..4_u8), 1..50),
    ) {
        let (mut world, mut pods) = (World::new(&[2, 1]), BTreeSet::new());
        for (event, pod, writes) in history {
            happen(&mut world, &mut pods, format!("p{pod}"), event);
            for _ in 0..writes {
                world.step();
            }
            for node in NODES {
                prop_assert_eq!(world.rebook(node), Ok(()));
            }
            for pod in &pods {
                let grants = world.node_of(pod).map(|node| world.grants(node));
                let is_granted = |grants: Vec<aliquot_api::Grant>| grants.iter().any(|g| g.claim.name == *pod && !g.releasing);
                prop_assert!(grants.is_none_or(is_granted), "{pod} is allocated without a grant");
            }
        }

        pods.iter().for_each(|pod| world.remove(pod));
        world.settle();
        for node in NODES {
            world.acknowledge(node);
            world.settle();
            prop_assert_eq!(world.grants(node), []);
        }
    }
}
