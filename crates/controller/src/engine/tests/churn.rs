//! Seeded random histories, with the controller's writes cut off at any point.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{Charge, Measure};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::binding::give_owner;
use super::budgets::{limit, tree};
use super::world::{Binding, World};
use crate::model::Write;
use crate::schedule::Phase;

const NODES: [&str; 2] = ["n0", "n1"];

/// Those with a namespace are under budgets.
const PODS: [&str; 7] = ["a/p0", "a/p1", "a/p2", "b/p0", "b/p1", "p0", "p1"];

#[derive(Clone, Debug)]
enum Event {
    Submit {
        request: Value,
        config: Value,
        priority: i32,
    },
    /// The first step of a binding, or the second.
    Bind,
    FailBinding,
    Reject,
    Remove,
    Acknowledge,
    Resize(Value),
    /// The nodes make the resizes that they have been told of, or refuse them.
    Answer(Option<&'static str>),
    Restart,
    TimeOut,
    /// The writes that were lost or given up on reach the API server after all.
    LateWrites,
    Wait,
    /// Long enough for an outage to be given up on, or a binding to time out.
    WaitLong,
    StopPlugin,
    StartPlugins,
    FindUnschedulable,
    /// The scheduler binds a pod that has a controller, wherever its GPUs are.
    BindBlindly,
    FailEviction,
    Protect,
    /// An admission policy refuses the next few writes to one node's ledger.
    RefuseWrites,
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
        use Event::{
            Acknowledge, Bind, FailBinding, LateWrites, Reject, Remove, Restart, TimeOut, Wait,
        };
        select(vec![
            Bind,
            Bind,
            Bind,
            FailBinding,
            Reject,
            Remove,
            Remove,
            Acknowledge,
            Restart,
            TimeOut,
            LateWrites,
            Wait,
        ])
    };
    prop_oneof![submit, others]
}

/// Events among which most pods are shares, and most of those change their size.
fn any_event_or_resize() -> impl Strategy<Value = Event> {
    let share = select(vec!["10Gi", "30Gi"]).prop_map(|memory| Event::Submit {
        request: json!({}),
        config: json!({"memory": memory}),
        priority: 0,
    });
    let memory = proptest::option::of(select(vec!["1Gi", "25%", "45Gi", "70Gi"]));
    let compute = proptest::option::of(select(vec!["10", "60"]));
    let resize = (memory, compute)
        .prop_map(|(memory, compute)| Event::Resize(json!({"memory": memory, "compute": compute})));
    let answer = select(vec![None, None, Some("it is in use")]).prop_map(Event::Answer);
    let fault = select(vec![Event::Restart, Event::TimeOut, Event::LateWrites]);
    prop_oneof![2 => any_event(), 2 => share, 4 => resize, 2 => answer, 1 => fault]
}

fn any_event_or_fault() -> impl Strategy<Value = Event> {
    use Event::{
        BindBlindly, FailEviction, FindUnschedulable, Protect, RefuseWrites, StartPlugins,
        StopPlugin, WaitLong,
    };
    let faults = vec![
        WaitLong,
        StopPlugin,
        StartPlugins,
        FindUnschedulable,
        BindBlindly,
        FailEviction,
        Protect,
        RefuseWrites,
    ];
    prop_oneof![4 => any_event(), 1 => select(faults)]
}

fn happen(
    world: &mut World,
    pods: &mut BTreeSet<String>,
    bindings: &mut BTreeMap<String, Binding>,
    late: &mut Vec<Write>,
    pod: String,
    event: Event,
) {
    let exists = pods.contains(&pod);
    let is_unbound = |world: &World| exists && world.get("pod", &pod)["spec"]["nodeName"].is_null();
    let is_bindable = |world: &World| is_unbound(world) && world.node_of(&pod).is_some();
    let node = NODES[usize::from(pod.ends_with('1'))];
    match event {
        Event::Submit {
            request,
            config,
            priority,
        } if !exists => {
            world.claim(&pod, request, config);
            let spec = json!({"priority": priority, "terminationGracePeriodSeconds": 30});
            world.pod(&pod, &[pod.rsplit('/').next().unwrap()], spec);
            pods.insert(pod);
        }
        Event::Bind => match bindings.remove(&pod) {
            Some(binding) => world.finish_binding(binding),
            None if is_bindable(world) => {
                drop(bindings.insert(pod.clone(), world.begin_binding(&pod)))
            }
            None => {}
        },
        Event::FailBinding => {
            if let Some(binding) = bindings.remove(&pod) {
                world.fail_binding(binding);
            }
        }
        Event::Reject if is_bindable(world) => {
            world.edit("claim", &pod, |claim| claim["status"] = json!({}))
        }
        Event::Remove if pods.remove(&pod) => {
            bindings.remove(&pod);
            world.remove(&pod);
        }
        Event::Acknowledge => NODES.iter().for_each(|node| world.acknowledge(node)),
        Event::Resize(size) if exists => world.resize(&pod, size),
        Event::Answer(refusal) => NODES
            .iter()
            .for_each(|it| world.answer_resizes(it, refusal)),
        Event::Restart => late.extend(world.restart()),
        Event::TimeOut => late.extend(world.time_out()),
        Event::LateWrites => {
            late.retain(|write| {
                matches!(
                    write,
                    Write::EditLedger(..) | Write::Allocate(_) | Write::RecordResize(_)
                )
            });
            for write in late.drain(..) {
                world.carry_out(write);
            }
        }
        Event::Wait => world.wait(3),
        Event::WaitLong => world.wait(50),
        Event::StopPlugin => world.delete("pod", &format!("aliquot-system/plugin-{node}")),
        Event::StartPlugins => NODES.iter().for_each(|node| world.start_plugin(node)),
        Event::FindUnschedulable if is_bindable(world) && !bindings.contains_key(&pod) => {
            world.find_unschedulable(&pod)
        }
        Event::BindBlindly if is_unbound(world) && !bindings.contains_key(&pod) => {
            give_owner(world, &pod);
            world.bind_blindly(&pod, node);
        }
        Event::FailEviction => world.fails_next_eviction = true,
        Event::Protect => _ = world.protected.insert(pod),
        Event::RefuseWrites => {
            world.refused_ledgers.insert(node.into());
            (0..3).for_each(|_| _ = world.step());
            world.refused_ledgers.clear();
        }
        _ => {}
    }
}

/// What the ledgers grant to `namespaces`.
fn used(world: &World, namespaces: &[&str]) -> Charge {
    let grants = NODES.iter().flat_map(|node| world.grants(node));
    let theirs = grants.filter(|grant| namespaces.contains(&grant.claim.namespace.as_str()));
    Charge::of(&Vec::from_iter(theirs.flat_map(|grant| grant.requests)))
}

/// Whether the controller, which has no write under way, has the pod in the phase that its objects show.
fn is_accounted_for(world: &World, pod: &str) -> bool {
    let object = world.get("pod", pod);
    let (is_bound, is_allocated) = (
        !object["spec"]["nodeName"].is_null(),
        world.node_of(pod).is_some(),
    );
    match world.phase(pod) {
        _ if !object["metadata"]["deletionTimestamp"].is_null() => true,
        None | Some(Phase::Bound) => is_bound && is_allocated,
        Some(Phase::Binding(_)) => !is_bound && is_allocated,
        Some(Phase::AwaitingBudgets { is_told: false } | Phase::AwaitingNode) => true,
        Some(phase) => {
            let told = world.conditions.get(pod).map(|it| it.reason.clone());
            phase
                .reason()
                .is_some_and(|reason| Some(reason.to_string()) == told)
        }
    }
}

/// Lets every pod that has GPUs finish, until none has had any for over a minute.
fn run_all(world: &mut World, pods: &mut BTreeSet<String>) {
    let mut idle = 0;
    while idle < 70 {
        world.wait(1);
        idle += 1;
        for pod in pods.clone() {
            let is_ending = !world.get("pod", &pod)["metadata"]["deletionTimestamp"].is_null();
            if world.node_of(&pod).is_some() || is_ending {
                world.remove(&pod);
                pods.remove(&pod);
                idle = 0;
            }
        }
        NODES.iter().for_each(|node| world.acknowledge(node));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_history_overbooks_a_gpu_or_a_budget_loses_a_grant_or_leaves_one_behind(
        history in prop_oneof![
            prop::collection::vec((any_event(), select(&PODS[..]), 0..4_u8), 1..50),
            prop::collection::vec((any_event_or_resize(), select(&PODS[..]), 0..8_u8), 20..80),
        ],
    ) {
        let mut world = tree(&[2, 1], json!({"memory": "100Gi", "compute": 150}));
        for namespace in ["ns", "org", "a", "b"] {
            world.entitle_to_admin_access(namespace);
        }
        limit(&mut world, "a/own", json!({"classes": {"gpu.aliquot.dev": 2}}));
        let (mut pods, mut bindings, mut late) = (BTreeSet::new(), BTreeMap::new(), Vec::new());
        for (event, pod, writes) in history {
            happen(&mut world, &mut pods, &mut bindings, &mut late, pod.into(), event);
            for _ in 0..writes {
                world.step();
            }
            world.decide();
            let (org, a) = (used(&world, &["a", "b"]), used(&world, &["a"]));
            prop_assert!(org.get(&Measure::Memory) <= 100 << 10 && org.get(&Measure::Compute) <= 150);
            prop_assert!(a.get(&Measure::Class("gpu.aliquot.dev".into())) <= 2);
            for node in NODES {
                prop_assert_eq!(world.rebook(node), Ok(()));
                world.assert_covers_use(node);
            }
            for pod in &pods {
                let grants = world.node_of(pod).map(|node| world.grants(node));
                let is_granted = |grants: Vec<aliquot_api::Grant>| grants.iter().any(|g| g.claim.to_string().trim_start_matches("ns/") == pod && !g.releasing);
                prop_assert!(grants.is_none_or(is_granted), "{pod} is allocated without a grant");
            }
        }

        bindings.into_values().for_each(|binding| world.finish_binding(binding));
        world.wait(3);
        for pod in &pods {
            let bound = world.get("pod", pod)["spec"]["nodeName"].as_str();
            let nodes = bound.zip(world.node_of(pod));
            prop_assert!(nodes.is_none_or(|(bound, allocated)| bound == allocated), "{pod} is bound away from its GPUs");
        }

        // One resize may be under way, and another asked for.
        for _ in 0..2 {
            NODES.iter().for_each(|node| world.answer_resizes(node, None));
            world.wait(1);
        }
        for (held, _) in pods.iter().filter_map(|pod| world.held(pod)) {
            prop_assert!(held.grant.resize.is_none() && world.grants(&held.node).contains(&held.grant));
            prop_assert!(world.resized_on_nodes.get(&held.id).is_none_or(|used| *used == held.grant));
        }

        pods.iter().for_each(|pod| world.remove(pod));
        world.settle();
        for node in NODES {
            world.acknowledge(node);
            world.settle();
            prop_assert_eq!(world.grants(node), []);
        }
        world.wait(3);
        prop_assert_eq!(&world.get("budget", "org/total")["status"]["summary"]["memory"], "0/100Gi");
    }

    #[test]
    fn no_history_loses_a_pod_or_leaves_one_waiting_that_could_run(
        history in prop::collection::vec((any_event_or_fault(), select(&PODS[..]), 0..6_u8), 1..50),
    ) {
        let mut world = tree(&[2, 1], json!({"memory": "100Gi", "compute": 150}));
        let (mut pods, mut bindings, mut late) = (BTreeSet::new(), BTreeMap::new(), Vec::new());
        for (event, pod, writes) in history {
            happen(&mut world, &mut pods, &mut bindings, &mut late, pod.into(), event);
            if (0..writes).any(|_| !world.step()) {
                world.settle();
                for pod in &pods {
                    prop_assert!(is_accounted_for(&world, pod), "{pod} is lost");
                }
            }
        }

        NODES.iter().for_each(|node| world.start_plugin(node));
        bindings.into_values().for_each(|binding| world.finish_binding(binding));
        run_all(&mut world, &mut pods);
        // The cluster is empty now, and a new leader has no history that could hold a pod back.
        prop_assert!(NODES.iter().all(|node| world.grants(node).is_empty()));
        world.restart();
        world.wait(1);
        for pod in &pods {
            prop_assert_eq!(world.node_of(pod), None, "{} waited although it could run", pod);
            prop_assert!(world.phase(pod).and_then(Phase::reason).is_some(), "{pod} was not told why");
        }
    }
}
