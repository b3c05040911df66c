//! Seeded random histories of Deployments whose pods rest and work, and are replaced when they go.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::preemption::at;
use super::world::World;
use crate::model::{EvictionCause, REPLACES_IDLE};

const NODES: [&str; 2] = ["n0", "n1"];

#[derive(Clone, Copy, Debug)]
enum Event {
    Deploy {
        memory: &'static str,
        priority: i32,
        preempts: bool,
    },
    Rest,
    Work,
    /// Victims exit, nodes release their GPUs, and pods are bound and start.
    Advance,
    FailEviction,
    Restart,
    Wait,
}

struct Deployment {
    config: Value,
    spec: Value,
    pod: String,
}

struct History {
    world: World,
    /// Each has one replica.
    deployments: BTreeMap<u8, Deployment>,
    terminating: Vec<String>,
    idle: BTreeSet<String>,
    created: usize,
}

fn any_event() -> impl Strategy<Value = Event> {
    use Event::{Advance, FailEviction, Rest, Restart, Wait, Work};
    let deploy = (select(&["50%", "100%"][..]), 0..3, any::<bool>());
    let deploy = deploy.prop_map(|(memory, priority, preempts)| Event::Deploy {
        memory,
        priority,
        preempts,
    });
    let others = vec![
        Rest,
        Rest,
        Rest,
        Work,
        Work,
        Advance,
        Advance,
        FailEviction,
        Restart,
        Wait,
    ];
    prop_oneof![1 => deploy, 3 => select(others)]
}

impl History {
    fn create_pod(&mut self, id: u8) {
        self.created += 1;
        let Deployment { config, spec, pod } = self.deployments.get_mut(&id).unwrap();
        *pod = format!("d{id}-{}", self.created);
        (self.world).submit_owned(pod, &format!("d{id}"), config.clone(), spec.clone());
    }

    /// Carries out one write, and checks and replaces its victim, if it has one.
    fn step(&mut self) -> bool {
        let has_written = self.world.step();
        for eviction in std::mem::take(&mut self.world.evictions) {
            let pod = eviction.pod.key.name.to_string();
            let (EvictionCause::IdleReclaimed(by, _) | EvictionCause::Preempted(by, _)) =
                &eviction.cause
            else {
                panic!("{eviction:?}");
            };
            let [victim, by] = [&*pod, &*by.key.name].map(|name| self.world.get("pod", name));
            assert!(by["metadata"]["annotations"][REPLACES_IDLE].is_null());
            if let EvictionCause::IdleReclaimed(..) = eviction.cause {
                assert!(self.idle.contains(&pod), "{pod} was at work");
            } else {
                assert!(victim["spec"]["priority"].as_i64() < by["spec"]["priority"].as_i64());
                assert!(by["spec"]["preemptionPolicy"].is_null());
            }
            if let Some((id, _)) = self.deployments.iter().find(|(_, it)| it.pod == pod) {
                self.create_pod(*id);
                self.terminating.push(pod);
            }
        }
        has_written
    }

    fn settle(&mut self) {
        while (0..2).any(|_| self.step()) {}
    }

    fn is_bound(&self, pod: &str) -> bool {
        !self.world.get("pod", pod)["spec"]["nodeName"].is_null()
    }

    fn advance(&mut self) {
        self.settle();
        self.terminating
            .drain(..)
            .for_each(|pod| self.world.remove(&pod));
        self.settle();
        NODES.iter().for_each(|node| self.world.acknowledge(node));
        self.settle();
        for Deployment { pod, .. } in self.deployments.values() {
            if self.world.node_of(pod).is_some() && !self.is_bound(pod) {
                self.world.bind(pod);
                self.world.start(pod);
            }
        }
    }

    fn happen(&mut self, id: u8, event: Event) {
        let pod = self.deployments.get(&id).map(|it| it.pod.clone());
        match (event, pod) {
            (
                Event::Deploy {
                    memory,
                    priority,
                    preempts,
                },
                None,
            ) => {
                let config = json!({"memory": memory, "idleTimeout": "10s"});
                let (mut spec, pod) = (at(priority), String::new());
                spec["preemptionPolicy"] = json!((!preempts).then_some("Never"));
                self.deployments
                    .insert(id, Deployment { config, spec, pod });
                self.create_pod(id);
            }
            (Event::Rest, Some(pod)) if self.is_bound(&pod) => {
                self.world.set_idle(&pod, true);
                self.idle.insert(pod);
            }
            (Event::Work, Some(pod)) if self.idle.remove(&pod) => self.world.set_idle(&pod, false),
            (Event::Advance, _) => self.advance(),
            (Event::FailEviction, _) => self.world.fails_next_eviction = true,
            (Event::Restart, _) => drop(self.world.restart()),
            (Event::Wait, _) => {
                self.world.begin_tick();
                self.settle();
            }
            _ => {}
        }
    }

    /// Lets time pass with every running pod idle. Returns whether any pod was evicted.
    fn rest_all(&mut self) -> bool {
        let before = self.created;
        self.advance();
        for event in [Event::Rest, Event::Wait] {
            for id in Vec::from_iter(self.deployments.keys().copied()) {
                self.happen(id, event);
            }
        }
        self.created > before
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_history_reclaims_a_pod_at_work_leaves_one_waiting_for_idle_pods_or_evicts_for_ever(
        events in prop::collection::vec((any_event(), 0..6_u8, 0..4_u8), 20..70),
    ) {
        let mut history = History {
            world: World::new(&[1, 1]),
            deployments: BTreeMap::new(),
            terminating: Vec::new(),
            idle: BTreeSet::new(),
            created: 0,
        };
        for (event, id, writes) in events {
            history.happen(id, event);
            (0..writes).for_each(|_| _ = history.step());
            history.world.decide();
            for node in NODES {
                prop_assert_eq!(history.world.rebook(node), Ok(()));
            }
        }

        let rounds = Vec::from_iter((0..12).map(|_| history.rest_all()));
        prop_assert!(!rounds[9..].contains(&true), "pods go on evicting each other");
        for Deployment { pod, .. } in history.deployments.values() {
            let annotations = &history.world.get("pod", pod)["metadata"]["annotations"];
            let is_served = history.is_bound(pod) || !annotations[REPLACES_IDLE].is_null();
            prop_assert!(is_served, "{} waits for idle pods", pod);
        }
    }
}
