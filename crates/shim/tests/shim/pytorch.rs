//! PyTorch computes, so it needs a real GPU. `PYTHON` names an interpreter that has it.

use std::env;

use aliquot_shim::Limits;

use crate::bench::compare;
use crate::gpu::{Gpu, memory};
use crate::programs::SOURCES;

fn torch(command: &str) -> String {
    let python = env::var("PYTHON").expect("make test-gpu sets PYTHON");
    format!("{python} -W ignore {SOURCES}/torch_check.py {command}")
}

#[test]
#[ignore = "needs a GPU"]
fn each_of_its_allocators_sees_and_gets_the_share() {
    let gpu = Gpu::any();
    for allocator in [
        "backend:native",
        "backend:cudaMallocAsync",
        "expandable_segments:True",
    ] {
        let container = (gpu.share(memory(4096))).env("PYTORCH_CUDA_ALLOC_CONF", allocator);
        let [property, total, got] = container.numbers(&torch("fill"));
        assert_eq!([property, total], [4096; 2], "{allocator}");
        assert!((3072..4096).contains(&got), "{allocator}: {got}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn training_is_less_than_one_percent_slower() {
    let gpu = Gpu::any();
    let container = gpu.share(Limits {
        compute: Some(50),
        ..memory(8192)
    });
    let [(bare, shimmed)] = compare(&gpu, &container, &torch("train"));
    println!("\na training step: {bare} µs without the shim, {shimmed} µs with it");
    assert!(shimmed * 100 < bare * 101);
}
