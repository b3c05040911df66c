//! One cap for all of a claim's processes, to the MiB.

use std::fs;

use crate::container::numbers;
use crate::gpu::{CONTEXT_MIB, Gpu, eventually, memory};
use crate::programs::Glibc;

#[test]
fn processes_that_race_for_a_share_get_exactly_that_between_them() {
    let gpu = Gpu::simulated("H100:1");
    let (container, neighbour) = (gpu.share(memory(4096)), gpu.share(memory(1024)));
    let mut racers = [(); 3].map(|()| container.prepare("memory grab"));
    racers.iter_mut().for_each(|racer| racer.go());
    let got = racers
        .iter_mut()
        .map(|racer| numbers::<1>(&racer.line())[0]);
    assert_eq!(got.sum::<u64>(), 4096 - 3 * CONTEXT_MIB);
    assert_eq!(gpu.state()[0].used_mib, 4096);

    assert!(container.error("memory mps").contains("returned 2"));
    assert_eq!(neighbour.hold(0).1, [1024, 1024 - CONTEXT_MIB]);
}

#[test]
fn containers_of_one_share_are_each_held_to_their_own_limit_and_together_to_the_shares() {
    let gpu = Gpu::simulated("H100:1");
    let share = gpu.share(memory(8192));
    let container = |limits| share.clone().env("ALIQUOT_CONTAINER_LIMITS", limits);
    let (_first, report) = container("container=1,memory-mib=3072").hold(1024);
    assert_eq!(report, [3072, 2048 - CONTEXT_MIB]);

    let grab = |limits| {
        let mut grabber = container(limits).prepare("memory grab");
        grabber.go();
        (numbers::<1>(&grabber.line())[0] + CONTEXT_MIB, grabber)
    };
    let (got, _second) = grab("container=2,memory-mib=2048");
    assert_eq!(got, 2048);
    let (got, _third) = grab("container=3,memory-mib=99999");
    assert_eq!(got, 8192 - 2048 - 1024 - CONTEXT_MIB);
    let error = container("memory-mib=2Gi").error("memory hold 0");
    assert!(error.contains("ALIQUOT_CONTAINER_LIMITS"), "{error}");
}

#[test]
fn memory_comes_back_from_a_killed_process_and_not_from_a_stopped_one() {
    let gpu = Gpu::simulated("H100:1");
    let container = gpu.share(memory(4096));
    let (holder, _) = container.hold(3072);
    let mut survivor = container.prepare("memory grab");
    holder.signal("STOP");
    assert_eq!(container.hold(0).1[1], 1024 - 3 * CONTEXT_MIB);
    drop(holder);
    survivor.go();
    assert_eq!(numbers(&survivor.line()), [4096 - CONTEXT_MIB]);
}

#[test]
fn a_process_that_hangs_or_dies_while_starting_holds_nobody_up() {
    let gpu = Gpu::null(Glibc::Host);
    let container = gpu.share(memory(4096));
    let ledger = container.file("ledger");
    let blank = fs::read(&ledger).unwrap();
    let starting = container.start("memory hold 0");
    eventually("it has joined", || fs::read(&ledger).unwrap() != blank);
    starting.signal("STOP");
    container.hold(1024);
    drop(starting);
    container.hold(4000);
}

#[test]
fn a_hundred_processes_start_without_queueing() {
    let gpu = Gpu::null(Glibc::Host);
    let [milliseconds] = gpu.share(memory(65_536)).numbers("work crowd 100");
    // Their contexts would take 30 s, one after another.
    assert!(milliseconds < 15_000, "{milliseconds} ms");
}

#[test]
fn memory_that_no_call_allocated_is_charged_too() {
    let gpu = Gpu::simulated("H100:1");
    let container = gpu.share(memory(4096));
    let _process = container.prepare("memory unseen_memory");
    eventually("an audit finds the last of it", || {
        let [_, _, used, _, _, _] = container.numbers(&format!("memory nvml {}", gpu.uuid));
        used == CONTEXT_MIB + 64 + 1536
    });
}

#[test]
fn a_pool_may_not_grow_past_the_share_by_rounding() {
    let gpu = Gpu::simulated("H100:1");
    gpu.share(memory(4096)).run("memory pools_grow_in_steps");
}

#[test]
fn without_nvml_a_context_is_charged_by_the_size_of_the_gpu() {
    let gpu = Gpu::simulated("H100:1");
    // The file is emptied rather than removed, or the loader would go on to a real one on the machine.
    fs::write(format!("{}/libnvidia-ml.so.1", gpu.libraries), "").unwrap();
    assert_eq!(gpu.share(memory(4096)).hold(0).1[1], 4096 - 528);
}

#[test]
fn each_gpu_has_the_limit_of_its_own_claim_in_any_order() {
    let gpu = Gpu::simulated("H100:3");
    let state = gpu.state();
    let second = gpu.shim.add_share("other", 0, &state[1].uuid, memory(2048));
    let container =
        (gpu.share(memory(1024)).mount(second.unwrap())).mount([gpu.shim.whole(&state[2].uuid)]);
    for (order, total) in [("0,1,2", 1024), ("1,0", 2048), ("2,1", 81_079)] {
        let container = container.clone().env("CUDA_VISIBLE_DEVICES", order);
        assert_eq!(container.hold(0).1[0], total);
    }
}
