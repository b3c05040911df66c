//! The driver's files and device nodes that a container gets.

use std::env::consts::ARCH;
use std::fs;
use std::path::Path;

use aliquot_api::GpuUuid;
use aliquot_gpu::{ContainerFiles, Error, Root};

use super::{DRIVER_ROOT, assert_fails_with};
use crate::fixture::Node;

const VERSION: &str = "580.95.05";

fn node(layout: &str) -> Node {
    let mut flags = vec!["--gpus=T4:3", "--layout", layout];
    flags.extend((layout == "gke").then_some("--dev=host/dev"));
    Node::start(&flags)
}

fn files(node: &Node, gpus: &[GpuUuid]) -> Result<ContainerFiles, Error> {
    let host = Root::new(node.path("host"), "/");
    ContainerFiles::for_gpus(&host, &node.find_driver()?, &node.open_nvml(), gpus)
}

/// What is mounted at `path`, relative to the host's driver root.
fn source<'a>(files: &'a ContainerFiles, path: &str) -> &'a str {
    let mount = files.mounts.iter().find(|mount| mount.path == *path);
    let mount = mount.unwrap_or_else(|| panic!("nothing is mounted at {path}"));
    let relative = mount.host_path.strip_prefix(DRIVER_ROOT).unwrap();
    relative.to_str().unwrap()
}

#[test]
fn each_layout_gives_the_real_files_under_the_names_that_programs_use() {
    let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
    let current = format!("{multiarch}/nvidia/current");
    for (layout, libraries, smi, firmware) in [
        ("operator", &*multiarch, "usr/bin", "lib/firmware"),
        ("gke", "lib64", "bin", "firmware"),
        (
            "debian",
            &current,
            "usr/lib/nvidia/current",
            "usr/lib/firmware",
        ),
    ] {
        let node = node(layout);
        let files = files(&node, &[node.gpu(0)]).unwrap();
        for (soname, stem) in [
            ("libcuda.so.1", "libcuda"),
            ("libcuda.so", "libcuda"),
            ("libnvidia-ml.so.1", "libnvidia-ml"),
            ("libnvidia-nvvm.so.4", "libnvidia-nvvm"),
            ("libnvidia-ptxjitcompiler.so.1", "libnvidia-ptxjitcompiler"),
        ] {
            for dir in [&multiarch, "usr/lib64"] {
                let found = source(&files, &format!("/{dir}/{soname}"));
                assert_eq!(found, format!("{libraries}/{stem}.so.{VERSION}"));
            }
        }
        source(
            &files,
            &format!("/usr/lib64/libnvidia-gpucomp.so.{VERSION}"),
        );
        source(&files, "/usr/bin/nvidia-cuda-mps-server");
        assert_eq!(
            source(&files, "/usr/bin/nvidia-smi"),
            format!("{smi}/nvidia-smi")
        );
        let gsp = format!("nvidia/{VERSION}/gsp_tu10x.bin");
        let found = source(&files, &format!("/lib/firmware/{gsp}"));
        assert_eq!(found, format!("{firmware}/{gsp}"));

        let writable = files.mounts.iter().filter(|mount| mount.writable);
        let writable: Vec<_> = writable.map(|mount| &mount.path).collect();
        assert_eq!(writable, [Path::new("/run/nvidia-persistenced/socket")]);
    }
}

#[test]
fn only_the_gpus_asked_for_are_given_by_their_minor_numbers() {
    for (layout, dev_root) in [
        ("operator", DRIVER_ROOT),
        ("gke", "/"),
        ("debian", DRIVER_ROOT),
    ] {
        let node = node(layout);
        let files = files(&node, &[node.gpu(1), node.gpu(2)]).unwrap();
        let devices = files.devices.iter().map(|device| {
            let relative = device.path.strip_prefix("/").unwrap();
            assert_eq!(device.host_path, Path::new(dev_root).join(relative));
            (device.path.to_str().unwrap(), device.major, device.minor)
        });
        let expected = [
            ("/dev/nvidiactl", 195, 255),
            ("/dev/nvidia-uvm", 510, 0),
            ("/dev/nvidia-uvm-tools", 510, 1),
            ("/dev/nvidia-modeset", 195, 254),
            ("/dev/nvidia2", 195, 2),
            ("/dev/nvidia0", 195, 0),
        ];
        assert_eq!(devices.collect::<Vec<_>>(), expected);
        assert!(files.env.contains(&"NVIDIA_VISIBLE_DEVICES=void".into()));
    }
}

#[test]
fn each_missing_piece_is_named() {
    let node = node("operator");
    let library = |stem| format!("usr/lib/{ARCH}-linux-gnu/{stem}.so.{VERSION}");
    for (piece, words) in [
        (
            "dev/nvidia1".into(),
            "/run/nvidia/driver/dev/nvidia1 is missing",
        ),
        (
            "dev/nvidia-uvm".into(),
            "/run/nvidia/driver/dev/nvidia-uvm is missing",
        ),
        (
            "dev/nvidiactl".into(),
            "/run/nvidia/driver/dev/nvidiactl is missing",
        ),
        (library("libcuda"), "lacks libcuda.so.1"),
        (library("libnvidia-nvvm"), "lacks libnvidia-nvvm.so.4"),
        (
            library("libnvidia-ptxjitcompiler"),
            "lacks libnvidia-ptxjitcompiler.so.1",
        ),
        (
            library("libnvidia-ml"),
            "no NVIDIA driver under /run/nvidia/driver",
        ),
        ("usr/bin/nvidia-smi".into(), "lacks nvidia-smi"),
    ] {
        let piece = node.path("root").join(piece);
        fs::rename(&piece, node.path("aside")).unwrap();
        assert_fails_with(files(&node, &[node.gpu(0)]), words);
        fs::rename(node.path("aside"), &piece).unwrap();
    }
    let stranger = GpuUuid::new("GPU-elsewhere");
    assert_fails_with(files(&node, &[stranger]), "cannot find GPU-elsewhere");
}

#[test]
fn a_plain_file_is_no_device_node() {
    let node = node("operator");
    fs::remove_file(node.path("root/dev/nvidia1")).unwrap();
    fs::write(node.path("root/dev/nvidia1"), "").unwrap();
    assert_fails_with(files(&node, &[node.gpu(0)]), "dev/nvidia1 is missing");
}

#[test]
fn the_optional_pieces_may_be_missing() {
    let node = node("operator");
    for piece in ["dev/nvidia-modeset", "usr/bin/nvidia-cuda-mps-server"] {
        fs::remove_file(node.path("root").join(piece)).unwrap();
    }
    files(&node, &[node.gpu(0)]).unwrap();
    assert!(!node.inventory().driver.unwrap().mps);
}

#[test]
fn an_older_drivers_leftovers_are_ignored() {
    let node = node("operator");
    fs::write(node.libraries().join("libcuda.so.535.1.2"), "").unwrap();
    let files = files(&node, &[node.gpu(0)]).unwrap();
    assert!(source(&files, "/usr/lib64/libcuda.so.1").ends_with(VERSION));
}

#[test]
fn a_damaged_library_is_named() {
    let node = node("operator");
    let damaged = format!("libnvidia-nvvm.so.{VERSION}");
    fs::write(node.libraries().join(&damaged), "").unwrap();
    assert_fails_with(
        node.find_driver(),
        &format!("{damaged} is not a shared library"),
    );
}
