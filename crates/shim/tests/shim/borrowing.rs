//! Borrowing, and the guarantee that it must not break. No plugin runs in any of these.

use std::process::Command;
use std::{fs, thread};

use aliquot_shim::{Limits, Mps};

use crate::container::Container;
use crate::gpu::{CONTEXT_MIB, Gpu, MIB, eventually};
use crate::orders::{OUT_OF_MEMORY, Process, bookable_mib, elastic, fixed, h100};
use crate::programs::Glibc;

/// What borrowers leave free.
const KEPT_MIB: u64 = 1024;

fn borrower(gpu: &Gpu) -> Container {
    gpu.share(elastic(4096, bookable_mib()))
}

fn take_all(process: &mut Process) {
    let free = process.free_mib();
    process.must("linear", free / 2 * 2);
}

fn greedy(container: &Container) -> Process {
    let mut process = Process::with(container, "linear", 2);
    take_all(&mut process);
    process
}

#[track_caller]
fn assert_ended(process: &mut Process) {
    eventually("the borrower has ended", || process.0.has_exited());
    let said = process.0.errors();
    assert!(said.starts_with("aliquot: ending process"), "{said}");
}

#[test]
fn a_share_borrows_up_to_its_cap_what_is_free_and_reports_that() {
    let gpu = h100();
    let container = gpu.share(elastic(4096, 40_960));
    let mut process = Process::with(&container, "linear", 10_240);
    let used = 10_240 + CONTEXT_MIB;
    assert_eq!(container.hold(0).1, [40_960, 40_960 - used - CONTEXT_MIB]);
    assert_eq!(process.order("linear", 30_720), Some(OUT_OF_MEMORY));

    let _owner = Process::with(&gpu.share(fixed(61_440)), "linear", 51_200);
    let free = bookable_mib() - KEPT_MIB - used - 51_200 - CONTEXT_MIB;
    assert_eq!(process.free_mib(), free);
    let nvml = container.numbers(&format!("memory nvml {}", gpu.uuid));
    assert_eq!(nvml, [40_960, free, 40_960 - free, 40_960, free, used]);
    assert_eq!(process.order("linear", free + 2), Some(OUT_OF_MEMORY));
    take_all(&mut process);
    process.must("drop", 0);

    let seen = gpu.shim.share_use("claim-0", 0, &gpu.uuid).unwrap();
    let seen = [seen.used, seen.borrowed, seen.peak].map(|bytes| bytes / MIB);
    assert_eq!(seen, [used, used - 4096, used + free / 2 * 2]);
}

#[test]
fn a_containers_own_limit_caps_what_it_borrows() {
    let gpu = h100();
    let container = borrower(&gpu).env("ALIQUOT_CONTAINER_LIMITS", "container=1,memory-mib=6144");
    assert_eq!(container.hold(5120).1, [6144, 1024 - CONTEXT_MIB]);
}

#[test]
fn two_borrowers_cannot_both_have_the_last_of_the_memory() {
    let gpu = h100();
    let mut racers = [(); 2].map(|()| Process::with(&borrower(&gpu), "linear", 2));
    // Each would fit alone, and the driver has room for both.
    let mib = bookable_mib() / 4 * 2 - CONTEXT_MIB - 128;
    for _ in 0..100 {
        let results = thread::scope(|scope| {
            let start = racers
                .each_mut()
                .map(|it| scope.spawn(|| it.order("linear", mib)));
            start.map(|racer| racer.join().unwrap())
        });
        assert_ne!(results, [Some(0); 2]);
        for (racer, _) in racers
            .iter_mut()
            .zip(results)
            .filter(|(_, got)| *got == Some(0))
        {
            racer.must("drop", 0);
        }
    }
}

#[test]
fn every_kind_of_allocation_gets_its_memory_back() {
    let kinds = [
        "linear", "pitched", "pooled", "virtual", "array", "graph", "heap", "launch",
    ];
    let check = |kind| {
        let gpu = h100();
        let mut borrower = greedy(&borrower(&gpu));
        Process::with(&gpu.share(fixed(8192)), kind, 6144);
        assert_ended(&mut borrower);
        let reclaims = || gpu.shim.take_reclaims("claim-0", 0, &gpu.uuid);
        assert_eq!([reclaims(), reclaims()], [1, 0], "{kind}");
    };
    thread::scope(|scope| kinds.map(|kind| scope.spawn(move || check(kind))).map(drop));
}

#[test]
fn a_new_claim_gets_its_first_context_on_a_full_gpu() {
    let gpu = h100();
    let mut borrower = greedy(&borrower(&gpu));
    // No ledger shows this one, which leaves less than a context needs.
    let _outsider = Process::with(&gpu.bare(), "linear", KEPT_MIB - CONTEXT_MIB - 100);
    Process::with(&gpu.share(fixed(1024)), "linear", 2);
    assert_ended(&mut borrower);
}

#[test]
fn only_the_process_that_has_borrowed_most_is_ended() {
    let gpu = h100();
    let (large, small) = (borrower(&gpu), gpu.share(elastic(32_768, 65_536)));
    let mut sibling = Process::with(&large, "linear", 5120);
    let mut largest = Process::with(&small, "linear", 40_960);
    let mut victim = greedy(&large);
    Process::with(&gpu.share(fixed(20_480)), "linear", 16_384);
    assert_ended(&mut victim);
    sibling.must("drop", 0);
    largest.must("drop", 0);
}

#[test]
fn nobody_is_ended_if_trimming_a_pool_will_do() {
    let gpu = h100();
    let mut cacher = Process::with(&borrower(&gpu), "cache", 16_384);
    let mut largest = greedy(&borrower(&gpu));
    Process::with(&gpu.share(fixed(16_384)), "linear", 12_288);
    largest.must("drop", 0);
    cacher.must("linear", 2);
}

#[test]
fn a_stopped_borrower_is_ended_even_as_the_first_process_of_its_container() {
    let gpu = h100();
    let line = "unshare --pid --fork --kill-child --mount-proc";
    let line = format!("{line} {}", Glibc::Host.program("orders"));
    let (mut borrower, _) = Process::try_start(&borrower(&gpu), &line);
    take_all(&mut borrower);
    let pid = gpu.state()[0].processes[0].pid.to_string();
    let stop = Command::new("sh")
        .args(["-c", "kill -STOP $0", &pid])
        .status();
    assert!(stop.unwrap().success());
    Process::with(&gpu.share(fixed(8192)), "linear", 4096);
    assert_ended(&mut borrower);
}

#[test]
fn a_hung_borrower_is_ended_with_the_children_that_keep_its_memory() {
    let gpu = h100();
    let mut borrower = greedy(&borrower(&gpu));
    borrower.must("fork", 0);
    borrower.must("hang", 0);
    Process::with(&gpu.share(fixed(8192)), "linear", 4096);
    eventually("the borrower has ended", || borrower.0.has_exited());
}

#[test]
fn another_borrower_ends_in_place_of_one_whose_child_has_outlived_it() {
    let gpu = h100();
    let mut other = Process::with(&borrower(&gpu), "linear", 16_384);
    let mut crashed = greedy(&borrower(&gpu));
    crashed.must("fork", 0);
    crashed.0.signal("KILL");
    Process::with(&gpu.share(fixed(8192)), "linear", 4096);
    assert_ended(&mut other);
}

#[test]
fn a_graph_that_needs_the_memory_of_many_small_borrowers_gets_it_in_time() {
    let gpu = h100();
    let small = || Process::with(&gpu.share(elastic(512, 8192)), "linear", 6144);
    let mut borrowers = [(); 12].map(|()| small());
    Process::with(&gpu.share(fixed(40_960)), "graph", 36_864);
    assert!(borrowers.iter_mut().any(|it| !it.0.has_exited()));
}

#[test]
fn the_headroom_is_won_back_before_anyone_is_refused() {
    let gpu = h100();
    let mut borrower = greedy(&borrower(&gpu));
    borrower.0.signal("STOP");
    let _owner = Process::with(&gpu.share(fixed(8192)), "linear", 512);
    assert_ended(&mut borrower);
}

#[test]
fn a_share_within_its_memory_outlives_any_demand() {
    let gpu = h100();
    let mut modest = Process::with(&borrower(&gpu), "linear", 4096 - CONTEXT_MIB);
    let mut borrower = Process::with(&borrower(&gpu), "linear", 8192);
    let _outsider = Process::with(&gpu.bare(), "linear", 61_440);
    let mut owner = Process::with(&gpu.share(fixed(40_960)), "linear", 2);
    assert_eq!(owner.order("linear", 30_720), Some(OUT_OF_MEMORY));
    assert_ended(&mut borrower);
    modest.must("drop", 0);
}

#[test]
fn a_graph_that_borrowers_are_not_in_the_way_of_ends_nobody() {
    let gpu = h100();
    let mut borrower = Process::with(&borrower(&gpu), "linear", 40_960);
    let mut owner = Process::with(&gpu.share(fixed(8192)), "linear", 2);
    assert_eq!(owner.order("graph", 51_200), Some(OUT_OF_MEMORY));
    borrower.must("drop", 0);
}

#[test]
fn nobody_borrows_beside_a_share_that_an_earlier_release_prepared() {
    let gpu = h100();
    let limits = gpu.share(fixed(1024)).file("limits");
    let text = fs::read_to_string(&limits).unwrap();
    fs::write(&limits, text.replace("elastic=1\n", "")).unwrap();
    let mut process = Process::with(&borrower(&gpu), "linear", 2048);
    assert_eq!(process.free_mib(), 2048 - CONTEXT_MIB);
    assert_eq!(process.order("linear", 2048), Some(OUT_OF_MEMORY));
    gpu.shim.remove_claim("claim-0").unwrap();
    process.must("linear", 2048);
}

#[test]
fn nobody_borrows_under_an_mps_supervisor_that_could_not_terminate_it() {
    let gpu = h100();
    let container = gpu.share(Limits {
        mps: Some(Mps::default()),
        ..elastic(4096, 40_960)
    });
    let [total, free, ..] = container.numbers::<6>(&format!("memory nvml {}", gpu.uuid));
    assert_eq!([total, free], [40_960, 4096]);
}
