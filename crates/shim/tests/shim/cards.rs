//! The cap holds, and the program runs, on cards and drivers that cannot answer all that the shim asks.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use aliquot_shim::{Limits, Managed, Mount};
use nvidia_sim_protocol::{Request, access};

use crate::gpu::{CONTEXT_MIB, Gpu, MIB, memory};
use crate::programs::Glibc;

/// What a T4's context is charged when NVML cannot measure it.
const ESTIMATE_MIB: u64 = 80;

#[test]
fn whichever_call_to_nvml_fails_a_context_is_charged_by_its_estimate() {
    let gpu = Gpu::simulated("T4:1");
    let container = gpu.share(memory(1024));
    assert_eq!(container.hold(0).1, [1024, 1024 - CONTEXT_MIB]);
    let calls: BTreeSet<String> = gpu.driver().call(&Request::ListNvmlCalls).unwrap();
    assert!(calls.len() >= 3, "{calls:?}");
    for call in calls {
        for failure in [
            "not-supported",
            "no-permission",
            "function-not-found",
            "unknown",
        ] {
            gpu.sim(&format!("nvml {call} {failure}"));
            let seen = container.hold(0).1;
            assert_eq!(seen, [1024, 1024 - ESTIMATE_MIB], "{call}: {failure}");
            assert_eq!(
                container.numbers("lookup fill dlsym libcuda.so.1"),
                [1024, 768]
            );
        }
        gpu.sim(&format!("nvml {call}"));
    }
}

#[test]
fn nvml_gives_the_drivers_figures_for_a_gpu_that_it_cannot_name() {
    let gpu = Gpu::simulated("T4:1");
    gpu.sim("nvml nvmlDeviceGetUUID not-supported");
    let line = format!("memory nvml {}", gpu.uuid);
    assert_eq!(gpu.share(memory(1024)).run(&line), gpu.bare().run(&line));
}

#[test]
fn a_share_of_a_gb10_has_the_figures_that_the_card_lacks() {
    let gpu = Gpu::simulated("GB10:1");
    let line = format!("memory nvml {}", gpu.uuid);
    gpu.bare().error(&line);
    let container = gpu.share(memory(1024));
    assert_eq!(
        container.numbers("lookup fill dlsym libcuda.so.1"),
        [1024, 768]
    );
    let _holder = container.hold(512);
    assert_eq!(container.numbers(&line), [1024, 256, 768, 1024, 256, 768]);
}

#[test]
fn on_a_vgpu_that_cannot_page_a_managed_share_gets_its_real_memory() {
    let gpu = Gpu::simulated("T4:1");
    gpu.sim("gpu 0 virtualize");
    let container = gpu.share(Limits {
        managed: Some(Managed {
            resident_memory: 1024 * MIB,
            quantum_ms: 1000,
        }),
        ..memory(2048)
    });
    for family in ["linear", "pitched"] {
        let [_, first, second] = container.numbers(&format!("memory fill {family}"));
        assert_eq!([first, second], [1024 - CONTEXT_MIB; 2], "{family}");
    }
}

/// A `/dev` for a process that may not make its own nodes.
fn devices_with_instance(gpu: &Gpu) -> Mount {
    let (dev, card) = (gpu.path("root/dev"), gpu.state().remove(0));
    let instance = card.mig_devices().next().unwrap().target.instance.unwrap();
    let (majors, minors) = (access::majors(), access::mig_minors());
    let major = (majors.lines()).find_map(|line| line.strip_suffix(" nvidia-caps"));
    fs::create_dir_all(dev.join("nvidia-caps")).unwrap();
    for level in [String::new(), format!("/ci{}", instance.ci)] {
        let name = format!("gpu{}/gi{}{level}/access ", card.minor, instance.gi);
        let minor = minors.lines().find_map(|line| line.strip_prefix(&name));
        let mut mknod = Command::new("mknod");
        mknod.arg(dev.join(format!("nvidia-caps/nvidia-cap{}", minor.unwrap())));
        let made = mknod.args(["c", major.unwrap(), minor.unwrap()]).status();
        assert!(made.unwrap().success());
    }
    Mount {
        path: "/dev".into(),
        host_path: dev,
        writable: false,
    }
}

#[test]
fn in_a_mig_instance_an_unprivileged_process_is_measured_and_sees_its_share() {
    let gpu = Gpu::simulated("H100:1");
    gpu.sim("gpu 0 enable-mig");
    gpu.sim("gpu 0 create-instance 1g.10gb 0");
    let instance = gpu.state()[0].mig_devices().next().unwrap().uuid;
    let container = (gpu.share(memory(4096))).env("CUDA_VISIBLE_DEVICES", &instance);
    let container = container.mount([devices_with_instance(&gpu)]);
    let program = Glibc::Host.program("memory");
    let unprivileged = format!("setpriv --bounding-set=-sys_admin {program}");
    let _process = container.prepare(&format!("{unprivileged} unseen_memory"));
    let [total, .., total_v2, _, _]: [u64; 6] =
        container.numbers(&format!("{unprivileged} nvml {instance}"));
    assert_eq!([total, total_v2], [4096; 2]);
}
