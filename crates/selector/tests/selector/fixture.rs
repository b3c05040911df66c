use aliquot_api::{Bytes, Driver, Gpu, GpuUuid, Version};
use aliquot_selector::Selector;

pub fn driver() -> Driver {
    Driver {
        version: Version::new("580.95.05"),
        cuda_version: Version::new("13.0"),
        mps: true,
    }
}

pub fn h100(number: u32) -> Gpu {
    let index = number % 8;
    Gpu {
        uuid: GpuUuid::new(format!("GPU-{number}")),
        index,
        product_name: "NVIDIA H100 80GB HBM3".into(),
        brand: "Nvidia".into(),
        architecture: "Hopper".into(),
        cuda_compute_capability: Version::new("9.0"),
        pci_bus_id: format!("0000:{:02x}:00.0", 0x18 + 4 * index),
        pcie_root: None,
        numa_node: Some(1),
        nvlink_peers: Vec::new(),
        memory: Bytes::mib(81_559),
        bookable_memory: Bytes::mib(81_015),
        mig: None,
        unhealthy: None,
        used_from_outside: false,
        mps_failure: None,
        reserved_memory: None,
        no_mps: None,
        no_interval: None,
    }
}

/// Spells out `GPU`, `STANDARD` and `MEMORY`.
pub fn expand(short: &str) -> String {
    short
        .replace("GPU-", "\0")
        .replace("GPU", r#"device.attributes["gpu.aliquot.dev"]"#)
        .replace('\0', "GPU-")
        .replace("STANDARD", r#"device.attributes["resource.kubernetes.io"]"#)
        .replace("MEMORY", r#"device.capacity["gpu.aliquot.dev"].memory"#)
}

pub fn selector(short: &str) -> Selector {
    Selector::compile(&expand(short)).unwrap()
}

/// `true`, `false`, `error: ...` or `refused: ...`.
pub fn outcome(short: &str) -> String {
    match Selector::compile(&expand(short)).map(|s| s.matches(&driver(), &h100(3))) {
        Ok(Ok(answer)) => answer.to_string(),
        Ok(Err(error)) => format!("error: {error}"),
        Err(error) => format!("refused: {error}"),
    }
}
