//! The shim in other people's programs, on other people's C libraries, and with NVIDIA's own files.

use std::fs;

use elf::ElfBytes;
use elf::abi::DT_NEEDED;
use elf::endian::AnyEndian;

use crate::container::Container;
use crate::gpu::{Gpu, memory};
use crate::programs::{Glibc, old_sysroot, tool};

/// The library's exports, and the libraries that it needs.
fn interface(container: &Container) -> (Vec<String>, Vec<String>) {
    let bytes = fs::read(container.file("libaliquot_shim.so")).unwrap();
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap();
    let (symbols, strings) = elf.dynamic_symbol_table().unwrap().unwrap();
    let string = |offset: u64| strings.get(offset.try_into().unwrap()).unwrap().to_owned();
    let exports = symbols.iter().filter(|symbol| !symbol.is_undefined());
    let entries = elf.dynamic().unwrap().unwrap().into_iter();
    let needed = entries.filter(|entry| entry.d_tag == DT_NEEDED);
    (
        exports
            .map(|symbol| string(symbol.st_name.into()))
            .collect(),
        needed.map(|entry| string(entry.d_val())).collect(),
    )
}

/// NVIDIA's own libraries, which load without a GPU.
pub fn with_nvidias_driver(gpu: &Gpu) -> Container {
    let dir = |package| {
        tool(&format!(
            "debian/{package}/usr/lib/x86_64-linux-gnu/nvidia/current"
        ))
    };
    let path = format!("{}:{}", dir("libcuda1"), dir("libnvidia-ml1"));
    (gpu.share(memory(1024)).env("LD_LIBRARY_PATH", &path)).env("CUDA_VISIBLE_DEVICES", "")
}

/// BusyBox's glibc image has no `libdl` or `libgcc_s`.
#[test]
fn it_needs_only_libc_and_exports_only_hooks() {
    let (mut exports, needed) = interface(&Gpu::null(Glibc::Host).share(memory(1024)));
    assert_eq!(needed, ["libc.so.6"]);
    exports.retain(|name| !name.starts_with("cu") && !name.starts_with("nvml"));
    exports.sort();
    assert_eq!(
        exports,
        ["__gmon_start__", "dlmopen", "dlopen", "dlsym", "dlvsym"]
    );
}

#[test]
fn dlsym_is_unchanged_for_a_program_that_does_not_use_cuda() {
    for glibc in [Glibc::Host, Glibc::Old] {
        let line = format!(
            "{} bystander {}",
            glibc.program("lookup"),
            glibc.library("wrapper")
        );
        let gpu = Gpu::null(glibc);
        gpu.bare().run(&line);
        gpu.share(memory(1024)).run(&line);
    }
}

#[test]
fn a_hook_is_found_only_where_the_rest_of_the_driver_is() {
    let line = format!(
        "lookup scopes {}",
        Glibc::Host.library_linked_to_cuda("linked")
    );
    assert_eq!(
        Gpu::null(Glibc::Host).share(memory(1024)).numbers(&line),
        [0, 0, 1, 1]
    );
}

#[test]
fn a_library_that_loads_the_driver_through_its_own_stubs_still_gets_it() {
    let line = format!("lookup stub {}", Glibc::Host.library("stub"));
    assert_eq!(Gpu::null(Glibc::Host).share(memory(1024)).run(&line), "0");
}

#[test]
fn it_holds_the_cap_on_glibc_2_17() {
    let line = format!("{} fill dlsym libcuda.so.1", Glibc::Old.program("lookup"));
    assert_eq!(
        Gpu::null(Glibc::Old).share(memory(1024)).numbers(&line),
        [1024, 768]
    );
}

#[test]
fn busybox_musl_and_old_programs_without_libdl_run_as_usual() {
    let gpu = Gpu::null(Glibc::Host);
    let container = gpu.share(memory(1024));
    let busybox = tool("debian/busybox-static/usr/bin/busybox");
    assert_eq!(container.run(&format!("{busybox} echo hello")), "hello");

    let root = old_sysroot();
    let old = format!("{root}/lib64/ld-linux-x86-64.so.2 --library-path {root}/lib64");
    let getconf = format!("{old} {root}/usr/bin/getconf GNU_LIBC_VERSION");
    assert_eq!(container.run(&getconf), "glibc 2.17");

    let musl = tool("debian/musl/usr/lib/x86_64-linux-musl/libc.so");
    let loaded = container.run(&format!(
        "{musl} --list {}",
        Glibc::Host.null_driver() + "/libcuda.so.1"
    ));
    assert!(!loaded.contains("aliquot_shim"), "{loaded}");
}

#[test]
fn the_cap_holds_with_the_images_own_libcuda() {
    let gpu = Gpu::simulated("T4:1");
    let compat = gpu.path("root/compat");
    fs::create_dir(&compat).unwrap();
    fs::copy(
        format!("{}/libcuda.so.1", gpu.libraries),
        compat.join("libcuda.so.1"),
    )
    .unwrap();
    let (compat, container) = (compat.display(), gpu.share(memory(1024)));

    let first_on_path = format!("{compat}:{}", gpu.libraries);
    let linked = container.clone().env("LD_LIBRARY_PATH", &first_on_path);
    assert_eq!(linked.hold(0).1, [1024, 768]);
    // The image's copy is opened by its path, while the node's copy is loaded already.
    let beside = container.env("LD_PRELOAD", "libcuda.so.1");
    assert_eq!(
        beside.numbers(&format!("lookup fill address-v2 {compat}/libcuda.so.1")),
        [1024, 768]
    );
}

#[test]
fn the_cap_holds_under_a_profiler_that_wraps_dlsym_too() {
    let gpu = Gpu::simulated("T4:1");
    let container = (gpu.share(memory(1024))).env("LD_PRELOAD", &Glibc::Host.library("profiler"));
    assert_eq!(
        container.numbers("lookup fill address-v2 libcuda.so.1"),
        [1024, 768]
    );
}

#[test]
fn every_hook_stands_in_for_an_export_of_nvidias_libraries() {
    let gpu = Gpu::null(Glibc::Host);
    let container = with_nvidias_driver(&gpu);
    let (mut hooks, _) = interface(&container);
    hooks.retain(|name| name.starts_with("cu") || name.starts_with("nvml"));
    hooks.sort();
    // These functions came after r550.
    let newer = "cuCtxCreate_v4\ncuCtxSynchronize_v2\ncuGraphAddNode_v3\n\
        cuMemGetDefaultMemPool\ncuMemGetMemPool";
    assert_eq!(
        container.run(&format!("lookup unhooked {}", hooks.join(" "))),
        newer
    );
}

#[test]
fn nvidias_driver_chooses_the_hook_by_version_and_flags() {
    let gpu = Gpu::null(Glibc::Host);
    let container = with_nvidias_driver(&gpu);
    for (query, hook) in [
        ("cuMemAlloc 2000 0", "cuMemAlloc"),
        ("cuMemAlloc 12040 0", "cuMemAlloc_v2"),
        ("cuCtxCreate 11030 0", "cuCtxCreate_v2"),
        ("cuCtxCreate 12040 0", "cuCtxCreate_v3"),
        ("cuGetProcAddress 11030 0", "cuGetProcAddress"),
        ("cuGetProcAddress 12000 0", "cuGetProcAddress_v2"),
        ("cuGraphAddNode 12020 0", "cuGraphAddNode"),
        ("cuGraphAddNode 12030 0", "cuGraphAddNode_v2"),
        ("cuLaunchKernel 12040 1", "cuLaunchKernel"),
        ("cuLaunchKernel 12040 2", "cuLaunchKernel_ptsz"),
        ("cuMemcpyHtoD 12040 2", "cuMemcpyHtoD_v2_ptds"),
    ] {
        let container = container.clone().env("EXPECTED", hook);
        assert_eq!(
            container.run(&format!("lookup resolve {query}")),
            "hook",
            "{query}"
        );
    }
    let others = "lookup resolve cuMemGetInfo 2000 0 cuGetExportTable 3000 0 cuNothing 12040 0";
    assert_eq!(container.run(others), "driver\ndriver\nnone");
}

#[test]
fn nvidias_runtime_gets_the_hooks_from_nvidias_driver() {
    let gpu = Gpu::null(Glibc::Host);
    let line = format!(
        "lookup runtime {}",
        tool("pypi/nvidia/cuda_runtime/lib/libcudart.so.12")
    );
    let container = with_nvidias_driver(&gpu);
    // The program gets as far as it does without the shim: there is no device.
    assert_eq!(container.run(&line), "100");

    let profiler = Glibc::Host.library("profiler");
    let traced = container
        .clone()
        .env("LD_PRELOAD", &profiler)
        .env("TRACE", "1");
    let trace = traced.run(&line);
    let has = |name, whose| trace.lines().any(|line| line == format!("{name} {whose}"));
    let wanted = "cuInit cuDevicePrimaryCtxRetain cuMemAlloc cuMemAllocAsync cuMemAllocManaged \
                  cuMemAllocPitch cuArray3DCreate cuMemGetInfo cuLaunchKernel cuGraphLaunch";
    for name in wanted.split_whitespace() {
        assert!(has(name, "hook"), "{name}");
        assert!(!has(name, "driver"), "{name}");
    }

    // The limits are made invalid, so the error shows that the program's first call reaches the shim.
    fs::write(container.file("limits"), "").unwrap();
    assert_eq!(container.command(&line).output().unwrap().stdout, b"800\n");
}
