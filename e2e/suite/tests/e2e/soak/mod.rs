//! Seeded churn of real pods under random faults. `make soak` runs it for longer.
//!
//! Each round replaces about half of the pods, strikes with one fault while that is under way, and
//! waits until every pod runs with its limits or fits nowhere, and every node passes an audit. In the
//! second half of the run no fault restarts Aliquot, so that a leak of memory can show.

mod churn;
mod faults;
mod memory;
mod room;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{env, thread};

use aliquot_e2e::{Local, Node};
use fastrand::Rng;

use self::churn::Churn;
use self::faults::{Deck, Scene};
use self::memory::Memory;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| match text.parse() {
        Ok(number) => number,
        Err(_) => panic!("{name} is {text:?}, which is not a whole number"),
    })
}

#[test]
#[ignore = "needs a cluster"]
fn churn_under_faults_leaves_nothing_overbooked_leaked_or_stuck() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let (seed, seconds) = (setting("SOAK_SEED", 1), setting("SOAK_SECONDS", 60));
    let (duration, mut rng) = (Duration::from_secs(seconds), Rng::with_seed(seed));
    let nodes = Node::lease_all();
    let mut churn = Churn::new(&nodes, rng.fork());
    let mut deck = Deck::new(duration, rng.fork());
    let (mut memory, mut struck) = (Memory::default(), BTreeMap::<_, usize>::new());

    // A slow machine takes longer to get to these.
    let (least_claims, least_faults) = (setting("SOAK_CLAIMS", 1), setting("SOAK_FAULTS", 1));
    let start = Instant::now();
    while start.elapsed() < duration
        || (churn.served().0 as u64) < least_claims
        || (struck.values().sum::<usize>() as u64) < least_faults
    {
        let is_calm = start.elapsed() > duration / 2;
        let fault = deck.draw(is_calm);
        let node = &nodes[rng.usize(..nodes.len())];
        println!(
            "{:>5}s {fault:?} ({})",
            start.elapsed().as_secs(),
            node.name()
        );
        let delay = Duration::from_millis(rng.u64(..1500));
        let stir = |churn: &mut Churn<'_>| {
            churn.replace_some();
            thread::sleep(delay);
        };
        let scene = Scene {
            local: &local,
            nodes: &nodes,
            node,
        };
        if scene.strike(fault, &mut churn, stir) {
            *struck.entry(fault).or_default() += 1;
        }
        churn.settle();
        if is_calm {
            memory.sample(&local, &nodes);
        }
    }
    churn.drain();

    let faults: usize = struck.values().sum();
    let (claims, pods) = churn.served();
    println!("seed {seed}: {claims} claims in {pods} pods, and {faults} faults: {struck:#?}");
    memory.assert_flat(duration);
}
