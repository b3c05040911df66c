//! Frameworks compute, so they need a real GPU. `PYTHON` names an interpreter that has them.

use aliquot_shim::{Limits, Managed};

use crate::container::{Container, numbers};
use crate::gpu::{Gpu, MIB, memory};
use crate::programs::python;

const SHARE: u64 = 4096;

/// The MiB that the framework got, and those that NVML showed for its process.
#[track_caller]
fn fill(container: &Container, framework: &str) -> (u64, u64) {
    let line = python(&format!("fill.py {framework}"));
    // Some frameworks complain of running out of memory, even when the error is caught.
    let output = container.command(&line).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    let [total, got, shown] = numbers(&String::from_utf8_lossy(&output.stdout));
    println!("\n{framework} got {got} of {total} MiB, and NVML showed {shown}");
    assert_eq!(total, SHARE);
    assert!(got >= SHARE * 2 / 3 && shown <= SHARE);
    (got, shown)
}

fn check(framework: &str) {
    fill(&Gpu::any().share(memory(SHARE)), framework);
}

#[test]
#[ignore = "needs a GPU"]
fn torch_is_held_to_the_share_with_each_of_its_allocators() {
    let gpu = Gpu::any();
    for allocator in [
        "backend:native",
        "backend:cudaMallocAsync",
        "expandable_segments:True",
    ] {
        let container = (gpu.share(memory(SHARE))).env("PYTORCH_CUDA_ALLOC_CONF", allocator);
        fill(&container, "pytorch");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn torch_with_managed_memory_is_charged_for_its_code_too() {
    let gpu = Gpu::any();
    let container = gpu.share(Limits {
        managed: Some(Managed {
            resident_memory: SHARE / 2 * MIB,
            quantum_ms: 1000,
        }),
        ..memory(SHARE)
    });
    let (pageable, resident) = fill(&container, "pytorch");
    assert!(resident < SHARE / 2 && pageable + resident <= SHARE);
}

#[test]
#[ignore = "needs a GPU"]
fn triton_is_held_to_the_share() {
    check("triton");
}

#[test]
#[ignore = "needs a GPU"]
fn jax_is_held_to_the_share() {
    check("jax");
}

#[test]
#[ignore = "needs a GPU"]
fn cupy_is_held_to_the_share() {
    check("cupy");
}
