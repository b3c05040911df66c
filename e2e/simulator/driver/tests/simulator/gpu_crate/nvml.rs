//! The inventory and the compute mode.

use std::fs;
use std::os::unix::fs::symlink;

use aliquot_api::{Bytes, Driver, Version};
use aliquot_gpu::ComputeMode::{Default, ExclusiveProcess};

use super::assert_fails_with;
use crate::fixture::Node;

#[test]
fn the_inventory_describes_the_driver_and_each_gpu() {
    let node = Node::with_gpus("H100:1,T4:1");
    let inventory = node.inventory();
    let driver = Driver {
        version: Version::new("580.95.05"),
        cuda_version: Version::new("13.0"),
        mps: true,
    };
    assert_eq!((inventory.driver, inventory.problem), (Some(driver), None));

    let [h100, t4] = &inventory.gpus[..] else {
        panic!("{:?}", inventory.gpus);
    };
    assert_eq!(h100.product_name, "NVIDIA H100 80GB HBM3");
    assert_eq!((&*h100.brand, &*h100.architecture), ("Nvidia", "Hopper"));
    assert_eq!((t4.index, &t4.uuid), (1, &node.gpu(1)));
    assert_eq!(t4.cuda_compute_capability, Version::new("7.5"));
    assert_eq!(t4.pci_bus_id, "0000:1c:00.0");
    assert_eq!(t4.mig, None);
}

#[test]
fn bookable_memory_leaves_out_the_reserves_but_not_what_is_in_use() {
    let node = Node::with_gpus("H100:1");
    let _busy = node.container(1000).hold();
    let gpu = node.inventory().gpus.remove(0);
    assert_eq!(gpu.memory, Bytes::mib(81_559));
    assert_eq!(gpu.bookable_memory, Bytes::mib(81_559 - 480 - 128));
}

#[test]
fn files_of_another_version_than_the_loaded_driver_are_refused() {
    let node = Node::with_gpus("T4:1");
    let library = |version| node.libraries().join(format!("libnvidia-ml.so.{version}"));
    fs::rename(library("580.95.05"), library("590.1")).unwrap();
    fs::remove_file(library("1")).unwrap();
    symlink("libnvidia-ml.so.590.1", library("1")).unwrap();

    let inventory = node.open_nvml().inventory(&node.find_driver().unwrap());
    assert_fails_with(inventory, "version 590.1, but version 580.95.05 is loaded");
}

#[test]
fn an_unloaded_driver_is_an_error_not_an_empty_node() {
    let node = Node::with_gpus("T4:1");
    let (driver, nvml) = (node.find_driver().unwrap(), node.open_nvml());
    node.sim("unload --force");
    assert_fails_with(nvml.inventory(&driver), "NVML cannot");
    assert_fails_with(node.find_driver(), "no NVIDIA driver");
}

#[test]
fn the_compute_mode_is_written_only_when_it_differs() {
    let node = Node::with_gpus("T4:2");
    let nvml = node.open_nvml();
    for _ in 0..2 {
        nvml.set_compute_mode(&node.gpu(1), ExclusiveProcess)
            .unwrap();
    }
    assert_eq!(node.state().gpus[1].setting_changes, 1);
    assert_eq!(nvml.compute_mode(&node.gpu(0)).unwrap(), Default);
    assert_eq!(nvml.compute_mode(&node.gpu(1)).unwrap(), ExclusiveProcess);

    node.sim("fault 1 set-compute-mode");
    let words = format!("set the compute mode of {} to Default", node.gpu(1));
    assert_fails_with(nvml.set_compute_mode(&node.gpu(1), Default), &words);
}
