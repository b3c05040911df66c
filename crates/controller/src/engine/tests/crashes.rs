//! The controller replaced at each write of a pod's life, from its arrival to its release.

use serde_json::json;

use super::world::World;

const NODES: [&str; 2] = ["n0", "n1"];

/// What becomes of the writes that the old controller had sent.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Lost,
    /// After this many of the new controller's, as from a leader that was paused.
    LandAfter(usize),
}

/// The world, and how many more writes its first controller lives for.
struct Run {
    world: World,
    writes_left: Option<usize>,
    fate: Fate,
}

impl Run {
    /// Lets the controller and the plugins work until nothing is left to do.
    fn rest(&mut self) {
        for _ in 0..4 {
            while self.step() || self.step() {}
            for node in NODES {
                self.world.acknowledge(node);
                self.world.answer_resizes(node, None);
            }
        }
        if self.writes_left.is_none() {
            // Its retries take time.
            for _ in 0..3 {
                self.world.wait(1);
                NODES.iter().for_each(|node| self.world.acknowledge(node));
            }
            self.world.settle();
        }
    }

    fn step(&mut self) -> bool {
        if self.writes_left.take_if(|left| *left == 0).is_some() {
            self.world.decide();
            let sent = self.world.restart();
            if let Fate::LandAfter(writes) = self.fate {
                (0..writes).for_each(|_| _ = self.step());
                for write in sent {
                    self.world.carry_out(write);
                }
                self.world.announce_all();
            }
        }
        let wrote = self.world.step();
        self.writes_left = self.writes_left.map(|left| left - usize::from(wrote));
        for node in NODES {
            assert_eq!(self.world.rebook(node), Ok(()));
            self.world.assert_covers_use(node);
        }
        wrote
    }

    /// Those claims are on one node, and no other has a grant.
    fn assert_held(&self, claims: &[&str]) {
        let node_of = |claim: &&str| self.world.node_of(claim);
        let first = claims.first().map(|claim| node_of(claim).unwrap());
        assert!(claims.iter().all(|claim| node_of(claim) == first));
        for node in NODES {
            let grants = self.world.grants(node).into_iter();
            let mut held: Vec<_> = grants.map(|g| (g.claim.name, g.releasing)).collect();
            held.sort();
            let own = claims.iter().filter(|_| first == Some(node));
            assert_eq!(
                held,
                Vec::from_iter(own.map(|name| (name.to_string(), false)))
            );
        }
    }
}

/// Returns false if the whole story took no more than `writes`.
fn dies_and_recovers(writes: usize, fate: Fate) -> bool {
    println!("dies after {writes} writes, and what it had sent is {fate:?}");
    let mut run = Run {
        world: World::new(&[3, 1]),
        writes_left: Some(writes),
        fate,
    };
    run.world.claim("a", json!({}), json!({}));
    run.world.claim("b", json!({}), json!({"memory": "60Gi"}));
    run.world.pod("a", &["a", "b"], json!({}));
    run.rest();
    run.assert_held(&["a", "b"]);
    run.world.bind("a");

    for gib in [70, 20] {
        run.world.resize("b", json!({"memory": format!("{gib}Gi")}));
        run.rest();
        assert_eq!(run.world.booked("b"), gib);
    }

    run.world.claim("next", json!({"count": 3}), json!({}));
    run.world.pod("next", &["next"], json!({}));
    run.rest();
    run.assert_held(&["a", "b"]);

    run.world.delete("pod", "a");
    run.world.delete("claim", "a");
    run.world.delete("claim", "b");
    run.rest();
    run.assert_held(&["next"]);
    run.world.bind("next");

    run.world.remove("next");
    run.rest();
    run.assert_held(&[]);
    run.writes_left.is_none()
}

#[test]
fn wherever_the_controller_dies_the_next_one_overbooks_nothing_and_leaves_nothing_behind() {
    let landing = [0, 1, 2, 3, 20].map(Fate::LandAfter);
    for fate in landing.into_iter().chain([Fate::Lost]) {
        let writes = (0..).take_while(|writes| dies_and_recovers(*writes, fate));
        assert!(writes.count() >= 18);
    }
}

#[test]
fn a_new_node_under_an_old_name_owes_nothing_once_the_old_ledger_is_collected() {
    let mut world = World::new(&[1]);
    world.submit("old", json!({}), json!({}));
    world.settle();
    world.bind("old");
    let node = world.get("node", "n0").clone();

    // Its plugin is gone too, so nothing is acknowledged.
    world.delete("node", "n0");
    world.remove("old");
    world.put("node", "n0", node);
    world.submit("new", json!({}), json!({}));
    world.wait(3);
    assert_eq!(world.node_of("new"), None);

    world.delete("ledger", "n0");
    world.settle();
    world.publish_gpus("n0", 1);
    world.settle();
    assert_eq!(
        (world.node_of("new"), world.grants("n0").len()),
        (Some("n0"), 1)
    );
}
