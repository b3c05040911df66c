//! `make bench-shim`: what the shim adds, beside the same program without it. The driver is one
//! that does nothing, or else the real one.

use aliquot_shim::Limits;

use crate::container::Container;
use crate::gpu::{Gpu, is_real, memory};
use crate::programs::Glibc;

fn gpu() -> Gpu {
    if is_real() {
        Gpu::any()
    } else {
        Gpu::null(Glibc::Host)
    }
}

/// The least of each figure, without and with the shim, over runs that alternate.
pub fn compare<const N: usize>(gpu: &Gpu, shimmed: &Container, line: &str) -> [(u64, u64); N] {
    let mut least = [(u64::MAX, u64::MAX); N];
    for _ in 0..5 {
        let (bare, shimmed) = (gpu.bare().numbers::<N>(line), shimmed.numbers::<N>(line));
        for (index, least) in least.iter_mut().enumerate() {
            *least = (least.0.min(bare[index]), least.1.min(shimmed[index]));
        }
    }
    least
}

fn row(name: &str, (bare, shimmed): (u64, u64)) -> String {
    format!("{name:<66}{bare:>6} without{shimmed:>6} with")
}

/// Prints a figure without and with the shim. Returns whether the second is under `limit`.
fn judge(name: &str, figure: (u64, u64), limit: u64) -> bool {
    let is_met = figure.1 < limit;
    let verdict = if is_met { "met" } else { "MISSED" };
    println!("{} (under {limit}: {verdict})", row(name, figure));
    is_met
}

#[test]
#[ignore = "a benchmark"]
fn launches_and_allocations() {
    println!();
    // A real GPU has no room for many contexts.
    let sizes = if is_real() {
        vec![(1, 10_000)]
    } else {
        vec![(48, 10_000), (480, 10_000), (48, 100_000)]
    };
    let mut has_met_limits = true;
    for (processes, live) in sizes {
        let gpu = gpu();
        let container = gpu.share(Limits {
            compute: Some(30),
            ..memory(if is_real() { 16_384 } else { 1 << 20 })
        });
        // Each sibling has a slot in the ledger, which an allocation has to add up.
        let siblings = (1..processes).map(|_| container.start("memory hold 0"));
        let mut siblings: Vec<_> = siblings.collect();
        siblings.iter_mut().for_each(|sibling| drop(sibling.line()));

        let [launch, allocation] = compare(&gpu, &container, &format!("work overhead {live}"));
        let name = |what| format!("{what}, ns ({processes} processes, {live} live allocations)");
        has_met_limits &= judge(&name("Launch"), launch, launch.0 + 50)
            & judge(
                &name("Allocation and free"),
                allocation,
                allocation.0 + 1000,
            );
    }
    // A real driver's own time differs by 300 ns from one process to the next.
    assert!(is_real() || has_met_limits);
}

#[test]
#[ignore = "a benchmark"]
fn processes_that_start_together() {
    println!();
    let [usual, tenfold] = [100, 1000].map(|processes| {
        let gpu = Gpu::null(Glibc::Host);
        let line = format!("work crowd {processes}");
        let [millis] = compare(&gpu, &gpu.share(memory(1 << 20)), &line);
        millis
    });
    let name = "100 processes start, with 300 ms for each context, ms";
    let is_met = judge(name, usual, 2 * usual.0);
    println!("{}", row("1,000, the most that a share takes", tenfold));
    assert!(is_met);
}
