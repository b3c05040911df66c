use std::collections::HashSet;
use std::hint::black_box;
use std::time::Instant;

use aliquot_api::{Bytes, Driver, Gpu, Version};
use aliquot_selector::Selector;

use crate::fixture::{driver, h100, selector};

/// GPUs that differ in each attribute, out of step with each other.
fn fleet() -> Vec<(Driver, Gpu)> {
    let vary = |n: u32| {
        let (mut driver, mut gpu) = (driver(), h100(n));
        driver.version = Version::new(format!("{}.1", 570 + n % 7));
        gpu.memory = Bytes::gib((10 + n % 5).into());
        gpu.numa_node = (n % 3).checked_sub(1);
        gpu.pcie_root = [None, Some("pci0000:00".into())][n as usize / 11 % 2].clone();
        (driver, gpu)
    };
    (0..60).map(vary).collect()
}

#[test]
fn a_remembered_answer_is_the_one_a_fresh_selector_gives() {
    for expression in [
        "GPU.index < 4 || GPU.driverVersion.major() > 573",
        "GPU.index == 7 ? STANDARD.numaNode == 1 : MEMORY.isLessThan(quantity('12Gi'))",
        "has(STANDARD.pcieRoot)",
        "'numaNode' in STANDARD",
        "size(STANDARD) == 3",
        "STANDARD.exists(name, name == 'numaNode')",
        "STANDARD == {'pciBusID': '0000:18:00.0'}",
        "cel.bind(g, GPU, g['ind' + 'ex'] == 2)",
        "GPU.uuid == 'GPU-9' || 'GPU-11' == GPU.uuid",
        "GPU.uuid in ['GPU-9', 'GPU-12'] && GPU.uuid != 'GPU-12'",
        "GPU.uuid in ['GPU-9', 'GPU-' + '12']",
        "GPU.uuid == 'GPU-9' || GPU.uuid.endsWith('5')",
        "{'uuid': GPU.uuid + '0'}.uuid == 'GPU-10'",
    ] {
        let shared = selector(expression);
        let mut answers = Vec::new();
        for (driver, gpu) in fleet().iter().chain(fleet().iter().rev()) {
            let fresh = selector(expression).matches(driver, gpu);
            assert_eq!(shared.matches(driver, gpu), fresh, "{expression}: {gpu:?}");
            answers.push(fresh);
        }
        assert!(answers.iter().any(|a| *a != answers[0]), "{expression}");
    }
}

#[test]
fn selectors_are_equal_by_their_text() {
    let texts = ["true", "true", "true "].map(selector);
    #[expect(clippy::mutable_key_type, reason = "the memo is not hashed")]
    let distinct = HashSet::from(texts);
    assert_eq!(distinct.len(), 2);
    fn shareable<T: Send + Sync>() {}
    shareable::<Selector>();
}

#[test]
#[ignore = "a measurement: run it with --release --nocapture"]
fn time_per_gpu() {
    let driver = driver();
    let mut gpus: Vec<_> = (0..40_000).map(h100).collect();
    for (n, gpu) in gpus.iter_mut().enumerate() {
        gpu.uuid = aliquot_api::GpuUuid::new(format!("GPU-{n:036}"));
    }
    for expression in [
        "device.driver == 'gpu.aliquot.dev'",
        "GPU.productName.lowerAscii().matches('h100')",
        "MEMORY.isGreaterThan(quantity('40Gi'))",
        "GPU.cudaComputeCapability.major() >= 8 && GPU.index < 4 && GPU.brand == 'Nvidia'",
        "GPU.driverVersion.isGreaterThan(semver('550.0.0'))",
        "GPU.uuid == 'GPU-000000000000000000000000000000000007'",
        "GPU.uuid.endsWith('7')",
        "lists.range(999).all(i, lists.range(999).all(j, i + j >= 0))",
    ] {
        let start = Instant::now();
        let selector = selector(expression);
        let compile = start.elapsed();
        black_box(selector.matches(&driver, &gpus[0])).ok();
        let first = start.elapsed() - compile;
        let pass = |_| {
            let start = Instant::now();
            for gpu in &gpus {
                black_box(selector.matches(&driver, gpu)).ok();
            }
            start.elapsed() / 40_000
        };
        let each = (0..5).map(pass).min().unwrap();
        println!("compile {compile:>8.0?}, first {first:>8.0?}, then {each:>8.0?}: {expression}");
    }
}
