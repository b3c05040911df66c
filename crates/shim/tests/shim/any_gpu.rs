//! What has to hold on a real GPU as much as on a simulated one.

use std::fs;

use aliquot_shim::{Limits, MPS_PIPE_DIR, Managed, Mount, Mps};

use crate::container::{Container, Running};
use crate::gpu::{Gpu, MIB, eventually, memory};
use crate::orders::Process;

const SHARE: u64 = 4096;

/// Runs a program that checks for itself.
fn check(line: &str) {
    Gpu::any().share(memory(SHARE)).run(line);
}

/// The MiB that the family gets, which is the same after it has freed them.
#[track_caller]
fn fill(container: &Container, family: &str) -> u64 {
    let [_, first, second] = container.numbers(&format!("memory fill {family}"));
    assert!(
        first.abs_diff(second) <= 64,
        "{family}: {first}, then {second}"
    );
    first
}

#[test]
fn every_family_of_allocation_gets_the_share_and_then_runs_out_of_memory() {
    let gpu = Gpu::any();
    let container = gpu.share(memory(SHARE));
    let (_, [_, free]) = container.hold(0);
    let families =
        "linear managed pitched async per-thread pooled virtual array array-3d mipmapped";
    for family in families.split(' ') {
        let got = fill(&container, family);
        assert!(
            (free - 192..=free).contains(&got),
            "{family}: {got} of {free}"
        );
    }
}

#[test]
fn cuda_and_nvml_report_the_share_less_its_own_use() {
    let gpu = Gpu::any();
    let (container, neighbour) = (gpu.share(memory(SHARE)), gpu.share(memory(SHARE)));
    let _neighbour = neighbour.hold(2048);
    let nvml = || container.numbers(&format!("memory nvml {}", gpu.uuid));
    assert_eq!(nvml(), [SHARE, SHARE, 0, SHARE, SHARE, 0]);

    let (holder, [total, free]) = container.hold(1024);
    assert_eq!(total, SHARE);
    assert!((SHARE - 2048..SHARE - 1024 - 64).contains(&free), "{free}");
    let [total, nvml_free, used, ..] = nvml();
    assert!(total == SHARE && nvml_free.abs_diff(free) < 40 && total - used - nvml_free <= 1);
    assert!(container.run("nvidia-smi").contains("4096MiB"));

    drop(holder);
    assert_eq!(nvml()[2], 0);
}

#[test]
fn every_way_of_finding_a_function_leads_to_the_cap() {
    let gpu = Gpu::any();
    let container = gpu.share(memory(SHARE));
    for route in ["dlsym", "default", "address", "address-v2", "itself"] {
        let [total, got] = container.numbers(&format!("lookup fill {route} libcuda.so.1"));
        assert!(
            total == SHARE && (2048..SHARE).contains(&got),
            "{route}: {got} of {total}"
        );
    }
}

#[test]
fn a_pool_is_charged_for_what_it_keeps_without_drifting() {
    check("memory pools_keep_memory");
}

#[test]
fn virtual_memory_is_charged_until_it_is_both_released_and_unmapped() {
    check("memory mappings_keep_memory");
}

#[test]
fn virtual_memory_is_charged_without_a_current_context() {
    check("memory no_context_is_needed");
}

#[test]
fn host_memory_is_not_charged() {
    check("memory host_memory_is_free");
}

#[test]
fn a_graphs_allocations_are_charged_when_it_is_launched() {
    check("memory graphs built");
    check("memory graphs captured");
}

#[test]
fn a_context_is_charged_and_takes_its_allocations_with_it() {
    check("memory contexts");
}

#[test]
fn calls_that_fail_keep_their_errors_and_cost_nothing() {
    check("memory bad_calls");
}

#[test]
fn a_forked_child_cannot_change_its_parents_figures() {
    check("memory forks");
}

#[test]
fn threads_leave_the_figures_as_they_found_them() {
    check("memory threads");
}

#[test]
fn with_managed_memory_only_what_cannot_page_is_held_to_the_real_part() {
    let gpu = Gpu::any();
    let container = gpu.share(Limits {
        managed: Some(Managed {
            resident_memory: 2048 * MIB,
            quantum_ms: 1000,
        }),
        ..memory(SHARE)
    });
    for family in ["linear", "pitched", "managed"] {
        assert!(
            (3072..SHARE).contains(&fill(&container, family)),
            "{family}"
        );
    }
    for family in ["virtual", "async", "array"] {
        assert!((1024..2048).contains(&fill(&container, family)), "{family}");
    }
}

/// A daemon of the test's own, which needs no change to the GPU's compute mode.
struct Daemon {
    control: Container,
    pipe: Mount,
    _process: Running,
}

impl Daemon {
    fn start(gpu: &Gpu) -> Self {
        let pipe = Mount {
            path: MPS_PIPE_DIR.into(),
            host_path: gpu.path("pipe"),
            writable: true,
        };
        fs::create_dir(&pipe.host_path).unwrap();
        let control = (gpu.bare().mount([pipe.clone()]))
            .env("CUDA_MPS_PIPE_DIRECTORY", MPS_PIPE_DIR)
            .env("CUDA_MPS_LOG_DIRECTORY", "/run");
        let process = control.start("nvidia-cuda-mps-control -f");
        eventually("the daemon listens", || {
            let output = control.command("nvidia-cuda-mps-control").output();
            output.unwrap().status.success()
        });
        Self {
            control,
            pipe,
            _process: process,
        }
    }
}

impl Drop for Daemon {
    /// The daemon is told to quit, because killing it would leave its server on the GPU.
    fn drop(&mut self) {
        let mut front_end = self.control.start("nvidia-cuda-mps-control");
        front_end.finish("quit");
    }
}

#[test]
fn an_mps_client_shows_when_it_launches_and_whether_it_has_waited_since() {
    let gpu = Gpu::any();
    let daemon = Daemon::start(&gpu);
    let limits = Limits {
        mps: Some(Mps::default()),
        ..memory(SHARE)
    };
    let container = gpu.share(limits).mount([daemon.pipe.clone()]);
    let seen = || gpu.shim.share_use("claim-0", 0, &gpu.uuid).unwrap();
    let mut process = Process::with(&container, "linear", 2);
    assert_eq!(seen().last_launch, None);

    process.must("kernel", 0);
    eventually("a kernel may be running", || seen().is_unsynchronized);
    process.must("wait", 0);
    eventually("no kernel can be running", || !seen().is_unsynchronized);
    let first = seen().last_launch;
    process.must("kernel", 0);
    assert!(first.is_some() && seen().last_launch > first);
}

#[test]
fn an_mps_client_has_its_limits_whatever_its_environment_says() {
    let gpu = Gpu::any();
    let [_, all] = gpu.bare().numbers("memory mps");
    let daemon = Daemon::start(&gpu);
    let client = |process_memory| {
        let mps = Some(Mps {
            user: Some(0),
            threads: Some(25),
            process_memory,
        });
        gpu.share(Limits {
            mps,
            ..memory(SHARE)
        })
        .mount([daemon.pipe.clone()])
    };

    let container = client(None);
    for (asked, percent) in [("100", 25), ("10", 10)] {
        let container = container
            .clone()
            .env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", asked);
        let [is_client, multiprocessors] = container.numbers("memory mps");
        assert!(is_client == 1 && multiprocessors.abs_diff(all * percent / 100) <= 2);
    }
    let _first = container.hold(2048);
    assert!((512..2048).contains(&fill(&container, "linear")));
    assert!((256..1024).contains(&fill(&client(Some(1024 * MIB)), "linear")));
}
