//! The driver's files and device nodes that a container gets.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use aliquot_api::GpuUuid;
use aliquot_gpu::{ContainerFiles, Error, Installation, Root};

use super::{DRIVER_ROOT, assert_fails_with};
use crate::fixture::{Node, run};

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
    let tesla = "usr/libexec/nvidia/tesla/bin";
    for (layout, libraries, smi) in [
        ("operator", &*multiarch, "usr/bin"),
        ("gke", "lib64", "bin"),
        ("debian", &current, "usr/lib/nvidia/current"),
        ("ubuntu", &multiarch, "usr/bin"),
        ("eks", "usr/lib64", "usr/bin"),
        ("aks", "usr/bin/lib64", "usr/bin"),
        ("talos", "usr/local/lib", "usr/local/bin"),
        ("older-talos", "usr/local/lib", "usr/local/bin"),
        ("bottlerocket", "usr/lib", "usr/bin"),
        ("older-bottlerocket", "usr/lib/nvidia/tesla", tesla),
    ] {
        let node = node(layout);
        let files = files(&node, &[node.gpu(0)]).unwrap();
        for (soname, stem) in [
            ("libcuda.so.1", "libcuda"),
            ("libcuda.so", "libcuda"),
            ("libGLX_indirect.so.0", "libGLX_nvidia"),
            ("gbm/nvidia-drm_gbm.so", "libnvidia-allocator"),
            ("vdpau/libvdpau_nvidia.so.1", "vdpau/libvdpau_nvidia"),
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
        let rpm = format!(".{ARCH}");
        let suffix = if layout == "eks" { &rpm } else { "" };
        for path in [
            "/usr/lib64/libnvidia-ml.so.1",
            "/usr/lib64/libnvidia-egl-gbm.so.1",
            "/usr/bin/nvidia-cuda-mps-server",
            &format!("/etc/vulkan/icd.d/nvidia_icd{suffix}.json"),
            "/etc/OpenCL/vendors/nvidia.icd",
            "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
            "/usr/share/nvidia/nvoptix.bin",
        ] {
            source(&files, path);
        }
        assert_eq!(
            source(&files, "/usr/bin/nvidia-smi"),
            format!("{smi}/nvidia-smi")
        );
        let gsp = format!("nvidia/{VERSION}/gsp_tu10x.bin");
        let found = source(&files, &format!("/lib/firmware/{gsp}"));
        assert!(found.ends_with(&format!("firmware/{gsp}")));

        let writable = files.mounts.iter().filter(|mount| mount.writable);
        let writable: Vec<_> = writable.map(|mount| &mount.path).collect();
        assert_eq!(writable, [Path::new("/run/nvidia-persistenced/socket")]);
    }
}

#[test]
fn the_driver_is_found_in_the_first_root_that_has_one() {
    let node = node("ubuntu");
    let (host, found) = (node.path("root"), |preferred: Option<&str>| {
        let driver =
            Installation::discover(&Root::new(node.path("root"), "/"), preferred.map(Path::new));
        driver.unwrap().root().host().to_str().unwrap().to_owned()
    });
    let install = |root: &str| {
        let libraries = host.join(root).join("lib64");
        fs::create_dir_all(&libraries).unwrap();
        let nvml = format!("libnvidia-ml.so.{VERSION}");
        fs::copy(node.libraries().join(&nvml), libraries.join(&nvml)).unwrap();
        symlink(nvml, libraries.join("libnvidia-ml.so.1")).unwrap();
    };
    // The GPU Operator leaves this empty where the host has the driver.
    fs::create_dir_all(host.join("run/nvidia/driver")).unwrap();
    assert_eq!([found(None), found(Some("/opt/own"))], ["/", "/"]);
    for root in ["home/kubernetes/bin/nvidia", "run/nvidia/driver"] {
        install(root);
        assert_eq!(found(None), format!("/{root}"));
    }
    install("opt/own");
    assert_eq!(found(Some("/opt/own")), "/opt/own");
}

#[test]
fn libraries_in_an_unknown_directory_are_found_through_the_loaders_cache() {
    let node = node("ubuntu");
    fs::create_dir_all(node.path("root/opt")).unwrap();
    fs::rename(node.libraries(), node.path("root/opt/driver")).unwrap();
    assert_fails_with(node.find_driver(), "no NVIDIA driver");
    let mut ldconfig = Command::new("/sbin/ldconfig");
    assert_eq!(
        run(ldconfig.arg("-r").arg(node.path("root")).arg("/opt/driver")).0,
        0
    );

    let files = files(&node, &[node.gpu(0)]).unwrap();
    assert_eq!(
        source(&files, "/usr/lib64/libcuda.so.1"),
        format!("opt/driver/libcuda.so.{VERSION}")
    );
}

fn numbers(files: &ContainerFiles) -> Vec<(&str, u64, u64)> {
    let devices = files.devices.iter();
    devices
        .map(|node| (node.path.to_str().unwrap(), node.major, node.minor))
        .collect()
}

#[test]
fn only_the_gpus_asked_for_are_given_by_their_minor_numbers() {
    for layout in ["operator", "gke"] {
        let node = node(layout);
        let bus_id = &node.inventory().gpus[1].pci_bus_id;
        let by_path =
            ["card", "render"].map(|kind| format!("/dev/dri/by-path/pci-{bus_id}-{kind}"));
        let files = files(&node, &[node.gpu(1)]).unwrap();
        let expected = [
            ("/dev/nvidiactl", 195, 255),
            ("/dev/nvidia-uvm", 510, 0),
            ("/dev/nvidia-uvm-tools", 510, 1),
            ("/dev/nvidia-modeset", 195, 254),
            ("/dev/nvidia2", 195, 2),
            ("/dev/dri/card34", 226, 34),
            ("/dev/dri/renderD162", 226, 162),
            (&by_path[0], 226, 34),
            (&by_path[1], 226, 162),
        ];
        assert_eq!(numbers(&files), expected);
        assert!(files.env.contains(&"NVIDIA_VISIBLE_DEVICES=void".into()));
    }
}

#[test]
fn the_host_needs_no_device_nodes() {
    let node = node("operator");
    fs::rename(node.path("root/dev"), node.path("aside")).unwrap();
    let files = files(&node, &[node.gpu(0)]).unwrap();
    let expected = [
        ("/dev/nvidiactl", 195, 255),
        ("/dev/nvidia-uvm", 510, 0),
        ("/dev/nvidia-uvm-tools", 510, 1),
        ("/dev/nvidia1", 195, 1),
    ];
    assert_eq!(numbers(&files), expected);
}

#[test]
fn a_module_that_cannot_be_loaded_is_named() {
    // This root has no shell for its modprobe.
    let node = Node::start(&["--gpus=T4:1", "--fresh"]);
    // A node that is left from before the module was unloaded proves nothing.
    fs::hard_link(
        node.path("root/dev/nvidiactl"),
        node.path("root/dev/nvidia-uvm"),
    )
    .unwrap();
    assert_fails_with(files(&node, &[node.gpu(0)]), "modprobe nvidia-uvm` failed");
}

#[test]
fn each_missing_piece_is_named() {
    let node = node("operator");
    for (stem, words) in [
        ("libcuda", "lacks libcuda.so.1"),
        ("libnvidia-ml", "no NVIDIA driver under /run/nvidia/driver"),
    ] {
        let piece = node.libraries().join(format!("{stem}.so.{VERSION}"));
        fs::rename(&piece, node.path("aside")).unwrap();
        assert_fails_with(files(&node, &[node.gpu(0)]), words);
        fs::rename(node.path("aside"), &piece).unwrap();
    }
    let stranger = GpuUuid::new("GPU-elsewhere");
    assert_fails_with(files(&node, &[stranger]), "cannot find GPU-elsewhere");
}

#[test]
fn the_optional_pieces_may_be_missing() {
    let node = node("operator");
    for dir in ["usr/bin", "usr/share", "etc", "lib/firmware"] {
        fs::remove_dir_all(node.path("root").join(dir)).unwrap();
    }
    fs::remove_file(
        node.libraries()
            .join(format!("libnvidia-nvvm.so.{VERSION}")),
    )
    .unwrap();
    files(&node, &[node.gpu(0)]).unwrap();
    assert!(!node.inventory().driver.unwrap().mps);
}

#[test]
fn an_older_drivers_leftovers_are_ignored() {
    let node = node("operator");
    fs::write(node.libraries().join("libcuda.so.535.1.2"), "").unwrap();
    fs::write(node.libraries().join("libnvidia-egl-wayland.so.1.1.9"), "").unwrap();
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
