//! Compute shares and managed memory's turns. Time is measured in the simulated GPU's own work, so
//! a slow machine changes little.

use std::time::Duration;
use std::{fs, thread};

use aliquot_shim::{Limits, Managed};

use crate::container::{Container, Running};
use crate::gpu::{Gpu, MIB, eventually, memory};

const KERNELS: &str = "work kernels 0 -1";

fn compute(gpu: &Gpu, percent: u64) -> Container {
    gpu.share(Limits {
        compute: Some(percent),
        ..memory(4096)
    })
}

fn managed(gpu: &Gpu, quantum_ms: u64) -> Container {
    gpu.share(Limits {
        managed: Some(Managed {
            resident_memory: 30_000 * MIB,
            quantum_ms,
        }),
        ..memory(61_440)
    })
}

fn work(container: &Container, line: &str) -> Running {
    let mut running = container.prepare(line);
    running.go();
    running
}

/// The GPU's milliseconds of work for these processes, and for all.
fn busy_ms(gpu: &Gpu, some: &[&Running]) -> (u64, u64) {
    let processes = gpu.state().remove(0).processes;
    let is_chosen = |pid| some.iter().any(|running| running.pid() == pid);
    let chosen = processes.iter().filter(|process| is_chosen(process.pid));
    (
        chosen.map(|process| process.busy_ms).sum(),
        processes.iter().map(|process| process.busy_ms).sum(),
    )
}

fn let_work(gpu: &Gpu, some: &[&Running], milliseconds: u64) {
    let (before, _) = busy_ms(gpu, some);
    eventually("they have had the GPU", || {
        busy_ms(gpu, some).0 >= before + milliseconds
    });
}

/// Tries again if need be, since a process that is starved of CPU does not want its whole part.
#[track_caller]
fn assert_settles_at(gpu: &Gpu, some: &[&Running], percent: u64) {
    eventually("the split is right for 2 s of work", || {
        let (own_before, all_before) = busy_ms(gpu, some);
        eventually("the GPU works", || busy_ms(gpu, some).1 > all_before + 2000);
        let (own, all) = busy_ms(gpu, some);
        let got = (own - own_before) * 100 / (all - all_before);
        println!("{got}%");
        got.abs_diff(percent) <= 5
    });
}

/// Starts them together, once they have had time to see each other. Otherwise each would begin by
/// queueing seconds of work, and the tests would take that much longer.
fn race(mut all: Vec<Running>) -> Vec<Running> {
    thread::sleep(Duration::from_millis(500));
    all.iter_mut().for_each(Running::go);
    all
}

#[test]
fn three_processes_with_30_percent_get_that_between_them() {
    let gpu = Gpu::simulated("H100:1");
    let (small, large) = (compute(&gpu, 30), compute(&gpu, 70));
    let all = race(
        [&small, &small, &small, &large]
            .map(|c| c.prepare(KERNELS))
            .into(),
    );
    assert_settles_at(&gpu, &[&all[3]], 70);
}

#[test]
fn a_resize_changes_the_split_between_running_processes() {
    let gpu = Gpu::simulated("H100:1");
    let shares = [compute(&gpu, 10), compute(&gpu, 30)];
    let all = race(shares.each_ref().map(|c| c.prepare(KERNELS)).into());
    let larger = Limits {
        compute: Some(70),
        ..memory(4096)
    };
    (gpu.shim.resize_share("claim-0", 0, &gpu.uuid, larger)).unwrap();
    assert_settles_at(&gpu, &[&all[0]], 70);
    let seen = gpu.shim.share_use("claim-0", 0, &gpu.uuid).unwrap();
    assert!(seen.last_launch.is_some());
}

#[test]
fn graph_launches_count_and_captures_survive() {
    let gpu = Gpu::simulated("H100:1");
    let graphs = compute(&gpu, 30).prepare("work graphs");
    let all = race(vec![graphs, compute(&gpu, 70).prepare(KERNELS)]);
    assert_settles_at(&gpu, &[&all[0]], 30);
}

#[test]
fn a_share_gets_the_whole_gpu_when_its_neighbour_stops_dies_or_ruins_its_ledger() {
    let gpu = Gpu::simulated("H100:1");
    let small = compute(&gpu, 1);
    for accident in ["STOP", "KILL", "garbage", "truncation"] {
        let large = compute(&gpu, 99);
        let all = race(vec![small.prepare(KERNELS), large.prepare(KERNELS)]);
        let_work(&gpu, &[&all[1]], 200);
        all[1].signal(if accident == "KILL" { "KILL" } else { "STOP" });
        match accident {
            "garbage" => fs::write(large.file("ledger"), [0xff; 32 << 10]).unwrap(),
            "truncation" => fs::write(large.file("ledger"), "").unwrap(),
            _ => {}
        }
        // At 1%, this would take longer than the test waits.
        let_work(&gpu, &[&all[0]], 1000);
    }
}

#[test]
fn a_neighbours_garbage_frees_nobody_else_from_their_share() {
    let gpu = Gpu::simulated("H100:1");
    fs::write(compute(&gpu, 50).file("ledger"), [0xff; 32 << 10]).unwrap();
    let all = race(
        [15, 35]
            .map(|percent| compute(&gpu, percent).prepare(KERNELS))
            .into(),
    );
    assert_settles_at(&gpu, &[&all[0]], 30);
}

#[test]
fn a_context_can_end_with_its_launches_still_being_followed() {
    let gpu = Gpu::simulated("H100:1");
    let neighbour = work(&compute(&gpu, 50), KERNELS);
    let_work(&gpu, &[&neighbour], 100);
    compute(&gpu, 50).run("work resets");
}

#[test]
fn claims_that_do_not_fit_together_take_turns_and_do_not_thrash() {
    let gpu = Gpu::simulated("H100:1");
    let all = race(
        [(); 2]
            .map(|()| managed(&gpu, 300).prepare("work kernels 60000 -1"))
            .into(),
    );
    eventually("they take turns", || {
        let thrashed = gpu.state()[0].thrashed_ms;
        for running in [&all[0], &all[1], &all[0]] {
            let_work(&gpu, &[running], 400);
        }
        gpu.state()[0].thrashed_ms == thrashed
    });
}

#[test]
fn claims_that_fit_together_run_together() {
    let gpu = Gpu::simulated("H100:1");
    let all = race(
        [(); 2]
            .map(|()| managed(&gpu, 600_000).prepare("work kernels 30000 -1"))
            .into(),
    );
    assert_settles_at(&gpu, &[&all[0]], 50);
}

#[test]
fn a_turn_ends_when_its_holder_is_killed() {
    let gpu = Gpu::simulated("H100:1");
    let [holder, mut next] =
        [(); 2].map(|()| managed(&gpu, 600_000).prepare("work kernels 60000 -1"));
    let holder = race(vec![holder]);
    let_work(&gpu, &[&holder[0]], 100);
    next.go();
    let_work(&gpu, &[&holder[0]], 300);
    assert_eq!(busy_ms(&gpu, &[&next]).0, 0);
    drop(holder);
    let_work(&gpu, &[&next], 100);
}
