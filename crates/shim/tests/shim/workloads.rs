//! Benchmarks for a real GPU: what the shim costs, and how two claims divide the time.

use aliquot_shim::Limits;

use crate::bench::compare;
use crate::container::{Container, Running, numbers};
use crate::gpu::{Gpu, memory};
use crate::programs::python;

fn compute(gpu: &Gpu, percent: u64) -> Container {
    gpu.share(Limits {
        compute: Some(percent),
        ..memory(12_288)
    })
}

/// Starts them all at once, each with the arguments of `load.py`.
fn start<const N: usize>(loads: [(&Container, &str); N]) -> [Running; N] {
    let start = |(container, load): (&Container, _)| {
        let line = python(&format!("load.py {load}"));
        container.start(&line)
    };
    let mut all = loads.map(start);
    for running in &mut all {
        assert_eq!(running.line(), "ready");
    }
    all
}

/// Runs them side by side, and returns the microseconds of each one's mean and longest step.
fn run<const N: usize>(mut all: [&mut Running; N]) -> [[u64; 2]; N] {
    all.iter_mut().for_each(|running| running.go());
    all.map(|running| numbers(&running.line()))
}

/// Prints a step's best time without and with the shim, over rounds in which processes take turns.
fn overhead(gpu: &Gpu, kind: &str) -> (u64, u64) {
    let (bare, shimmed) = (gpu.bare(), compute(gpu, 30));
    let load = format!("{kind} 300 0");
    let mut all = start([&bare, &shimmed].map(|container| (container, load.as_str())));
    let mut least = [u64::MAX; 2];
    for _ in 0..15 {
        for (running, least) in all.iter_mut().zip(&mut least) {
            *least = run([running])[0][0].min(*least);
        }
    }
    let [bare, shimmed] = least;
    println!("\n{kind}: {bare} µs without the shim, {shimmed} µs with it");
    (bare, shimmed)
}

#[test]
#[ignore = "a benchmark that needs a GPU"]
fn a_claim_that_is_alone_is_less_than_one_percent_slower() {
    let gpu = Gpu::any();
    for kind in ["training", "inference"] {
        let (bare, shimmed) = overhead(&gpu, kind);
        assert!(shimmed * 100 < bare * 101);
    }
    // This load is only printed: it waits for the CPU, so even two processes without the shim
    // differ by more than 1%.
    overhead(&gpu, "light");
}

#[test]
#[ignore = "a benchmark that needs a GPU"]
fn launches_beside_an_active_neighbour() {
    let gpu = Gpu::any();
    // The neighbour has just allocated, so it counts as active for 10 s.
    let _neighbour = compute(&gpu, 70).hold(64);
    let [(bare, shimmed)] = compare(&gpu, &compute(&gpu, 30), "work launches");
    println!("\nlaunch beside a neighbour: {bare} ns without the shim, {shimmed} ns with it");
}

/// The steps of a claim of 30 and one of 70, after those of the same two without the shim.
fn pair(small: &str, large: &str) -> [[[u64; 2]; 2]; 2] {
    let gpu = Gpu::any();
    let loads = [format!("{small} 4000 0"), format!("{large} 4000 2")];
    let [mut a, mut b, mut c, mut d] = start([
        (&gpu.bare(), &loads[0]),
        (&gpu.bare(), &loads[1]),
        (&compute(&gpu, 30), &loads[0]),
        (&compute(&gpu, 70), &loads[1]),
    ]);
    let steps = [run([&mut a, &mut b]), run([&mut c, &mut d])];
    let [bare, shimmed] = steps;
    println!("\n{small} beside {large}, as [mean, longest] in µs:");
    println!("  {bare:?} without the shim, {shimmed:?} as claims of 30 and 70");
    steps
}

#[test]
#[ignore = "a benchmark that needs a GPU"]
fn claims_that_could_each_fill_the_gpu_get_30_and_70() {
    for kind in ["heavy", "training"] {
        let [_, [[small, _], [large, _]]] = pair(kind, kind);
        assert!((large * 100 / (small + large)).abs_diff(30) <= 5);
    }
}

#[test]
#[ignore = "a benchmark that needs a GPU"]
fn a_claim_that_leaves_the_gpu_idle_is_not_held_back() {
    let [[[bare, _], _], [[shimmed, _], _]] = pair("light", "light");
    assert!(shimmed * 100 < bare * 125);
    let [[[bare, _], _], [[shimmed, _], _]] = pair("requests", "heavy");
    assert!(shimmed * 100 < bare * 125);
}

#[test]
#[ignore = "a benchmark that needs a GPU"]
fn light_work_beside_heavy() {
    pair("light", "heavy");
    pair("heavy", "light");
}
