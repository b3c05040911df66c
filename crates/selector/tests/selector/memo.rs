use std::collections::HashSet;

use aliquot_api::{Bytes, Driver, Gpu, Version};
use aliquot_selector::Selector;

use crate::fixture::{driver, h100, selector};

/// GPUs whose attributes each vary with a different period.
fn fleet() -> Vec<(Driver, Gpu)> {
    let vary = |n: u32| {
        let (mut driver, mut gpu) = (driver(), h100(n));
        driver.version = Version::new(format!("{}.1", 570 + n % 7));
        gpu.memory = Bytes::gib((10 + n % 5).into());
        gpu.bookable_memory = Bytes::gib((8 + n % 2).into());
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
        "device.capacity['gpu.aliquot.dev'].bookableMemory.isLessThan(quantity('9Gi'))",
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
