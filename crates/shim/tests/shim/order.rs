//! The cap holds in whatever order, and by whatever means, a program loads the driver.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use elf::ElfBytes;
use elf::endian::AnyEndian;

use crate::container::Container;
use crate::gpu::{Gpu, memory};
use crate::loading::with_nvidias_driver;
use crate::programs::{Glibc, old_sysroot, tool};

const LAZY: &str = "-Wl,-z,lazy";
const NOW: &str = "-Wl,-z,now,-z,relro";
/// Each of these flags makes the loader keep the driver's addresses in a different kind of place.
const PROGRAMS: [&str; 5] = [LAZY, NOW, "-fno-plt", "-DTABLE", "-fno-PIC -no-pie -DTABLE"];
const LIBRARIES: [&str; 6] = [
    "-shared",
    "-shared -Wl,-z,now,-z,relro",
    "-shared -DTABLE",
    "-shared -DDLSYM",
    "-shared -DEARLY -Wl,-z,now",
    "-shared -DEARLY -DDLSYM",
];

#[track_caller]
fn assert_held(container: &Container, line: &str) {
    assert_eq!(container.numbers(line), [1024, 768], "{line}");
}

fn on_each_glibc(test: impl Fn(Glibc, Container)) {
    for glibc in [Glibc::Host, Glibc::Old] {
        let gpu = Gpu::null(glibc);
        test(glibc, gpu.share(memory(1024)));
    }
}

/// Loads each kind of library by these steps of `host.c`.
fn assert_libraries_held(steps: &str) {
    on_each_glibc(|glibc, container| {
        for flags in LIBRARIES {
            let (host, client) = (glibc.program("host"), glibc.client(flags));
            assert_held(&container, &format!("{host} {steps} {client} call main"));
        }
    });
}

#[test]
fn with_the_driver_preloaded() {
    on_each_glibc(|glibc, container| {
        let container = container.env("LD_PRELOAD", "libcuda.so.1");
        for flags in PROGRAMS {
            assert_held(&container, &glibc.client(flags));
        }
        for flags in LIBRARIES {
            let (host, client) = (glibc.program("host"), glibc.client(flags));
            assert_held(&container, &format!("{host} open {client} call main"));
        }
    });
}

#[test]
fn with_any_copy_of_the_driver_preloaded_or_two() {
    let gpu = Gpu::simulated("T4:1");
    let node = format!("{}/libcuda.so.1", gpu.libraries);
    let versioned = fs::canonicalize(&node).unwrap().display().to_string();
    fs::create_dir(gpu.path("root/compat")).unwrap();
    let compat = gpu.path("root/compat/libcuda.so.1").display().to_string();
    fs::copy(&node, &compat).unwrap();
    for list in [
        &versioned,
        &compat,
        &format!("{compat}:{node}"),
        &format!("libnvidia-ml.so.1:{node}:{compat}"),
    ] {
        let container = gpu.share(memory(1024)).env("LD_PRELOAD", list);
        for flags in [LAZY, NOW, "-DDLSYM"] {
            assert_held(&container, &Glibc::Host.client(flags));
        }
        for copy in [&node, &compat] {
            assert_held(&container, &format!("lookup fill dlsym {copy}"));
        }
    }
}

#[test]
fn with_the_copy_in_a_python_wheel() {
    let flags = "-shared -Wl,-soname,libcuda-0123abcd.so.1,-Bsymbolic";
    let copy = Glibc::Host.compile("null_driver", "libcuda-0123abcd.so.1", flags);
    let gpu = Gpu::null(Glibc::Host);
    assert_held(
        &gpu.share(memory(1024)),
        &format!("lookup fill dlsym {copy}"),
    );
}

#[test]
fn with_a_constructor_that_runs_before_the_shims() {
    on_each_glibc(|glibc, container| {
        let early = glibc.client("-shared -DEARLY -Wl,-z,now");
        let host = glibc.program("host");
        let needs_it = format!(
            "-ldl -Wl,--no-as-needed,-rpath-link,{} {early}",
            glibc.null_driver()
        );
        let needs_it = glibc.compile("host", "host-of-early", &needs_it);
        for (list, program) in [
            (early.clone(), &host),
            (format!("libcuda.so.1:{early}"), &host),
            (format!("{early}:libcuda.so.1"), &host),
            ("libcuda.so.1".into(), &needs_it),
        ] {
            assert_held(&container.clone().env("LD_PRELOAD", &list), program);
        }
    });
}

#[test]
fn with_glibcs_own_dlsym_preloaded() {
    on_each_glibc(|glibc, container| {
        let container = container.env("LD_PRELOAD", "libdl.so.2:libc.so.6");
        assert_held(&container, &glibc.client("-DDLSYM"));
    });
}

#[test]
fn with_a_preloaded_dlsym_that_goes_straight_to_glibcs() {
    let bytes = fs::read(format!("{}/lib64/libdl.so.2", old_sysroot())).unwrap();
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap();
    let (symbols, strings) = elf.dynamic_symbol_table().unwrap().unwrap();
    let address = |name| {
        let mut symbols = symbols.iter();
        let symbol = symbols.find(|symbol| strings.get(symbol.st_name as usize).unwrap() == name);
        symbol.unwrap().st_value.cast_signed()
    };
    let distance = (address("dlsym") - address("dlclose")).to_string();
    let gpu = Gpu::null(Glibc::Old);
    let container = (gpu.share(memory(1024)).env("DISTANCE", &distance))
        .env("LD_PRELOAD", &Glibc::Old.library("overlay"));
    assert_held(&container, &Glibc::Old.client("-DDLSYM"));
}

#[test]
fn with_the_dlsym_that_a_program_takes_from_libdl() {
    on_each_glibc(|glibc, container| {
        for before in ["", "open libcuda.so.1"] {
            let line = format!("{} {before} by-libdl cuMemAlloc_v2", glibc.program("host"));
            assert_eq!(container.run(&line), "1");
        }
    });
}

#[test]
fn with_the_dlopen_or_dlmopen_that_a_program_takes_from_libdl() {
    for steps in ["deep-by-libdl", "namespace-by-libdl"] {
        assert_libraries_held(steps);
    }
}

#[test]
fn with_deep_binding() {
    for steps in ["deep", "deep-lazy", "open libcuda.so.1 deep"] {
        assert_libraries_held(steps);
    }
}

#[test]
fn with_deep_binding_of_a_library_that_has_no_start_up_code() {
    on_each_glibc(|glibc, container| {
        let (host, client) = (glibc.program("host"), glibc.client("-shared -nostartfiles"));
        for before in ["", "open libcuda.so.1"] {
            assert_held(
                &container,
                &format!("{host} {before} deep {client} call main"),
            );
        }
    });
}

#[test]
fn in_a_namespace_of_its_own() {
    for steps in [
        "namespace",
        "namespace libcuda.so.1 beside",
        "namespace libm.so.6 beside",
    ] {
        assert_libraries_held(steps);
    }
}

#[test]
fn in_a_namespace_that_is_not_the_latest() {
    on_each_glibc(|glibc, container| {
        let (host, client) = (glibc.program("host"), glibc.client("-shared -DDLSYM"));
        let line = format!("{host} namespace {client} another libm.so.6 call main");
        assert_held(&container, &line);
    });
}

#[test]
fn namespaces_are_not_used_up() {
    let gpu = Gpu::null(Glibc::Host);
    let line = format!("host churn {}", Glibc::Host.library("wrapper"));
    gpu.bare().run(&line);
    gpu.share(memory(1024)).run(&line);
}

#[test]
fn through_the_loader_by_hand() {
    let gpu = Gpu::null(Glibc::Host);
    for options in ["", "--inhibit-cache", "--preload libcuda.so.1"] {
        let client = Glibc::Host.client(NOW);
        let line = format!("/lib64/ld-linux-x86-64.so.2 {options} {client}");
        assert_held(&gpu.share(memory(1024)), &line);
    }
}

#[test]
fn under_an_auditor() {
    on_each_glibc(|glibc, container| {
        let container = container.env("LD_AUDIT", &glibc.library("auditor"));
        for preload in ["", "libcuda.so.1"] {
            for flags in [LAZY, NOW, "-DDLSYM"] {
                let container = container.clone().env("LD_PRELOAD", preload);
                assert_held(&container, &glibc.client(flags));
            }
        }
    });
}

#[test]
fn in_a_setuid_program_with_no_environment() {
    let gpu = Gpu::null(Glibc::Host);
    let dir = gpu.path("");
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
    fs::copy(
        format!("{}/libcuda.so.1", gpu.libraries),
        dir.join("libcuda.so.1"),
    )
    .unwrap();
    let flags = format!("-L{0} -l:libcuda.so.1 -Wl,-rpath,{0}", dir.display());
    let program = Glibc::Host.compile("client", "client-setuid", &flags);
    std::os::unix::fs::chown(&program, Some(65534), None).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
    let container = gpu.share(memory(1024));
    assert_held(&container, &format!("env -i {program}"));
    fs::remove_file(program).unwrap();
}

#[test]
fn a_process_that_cannot_be_put_right_is_ended() {
    let gpu = Gpu::null(Glibc::Host);
    let list = format!("{}:libcuda.so.1", Glibc::Host.library("sealer"));
    let container = gpu.share(memory(1024)).env("LD_PRELOAD", &list);
    let error = container.error(&Glibc::Host.client(NOW));
    assert!(
        error.contains("take the driver out of LD_PRELOAD"),
        "{error}"
    );
}

#[test]
fn an_empty_library_of_the_drivers_name_is_left_alone() {
    let flags = "-shared -fvisibility=hidden -Wl,-soname,libcuda.so.1";
    let empty = Glibc::Host.compile("sealer", "empty.so", flags);
    let gpu = Gpu::null(Glibc::Host);
    gpu.share(memory(1024)).run(&format!("host deep {empty}"));
}

#[test]
fn dlopen_still_reaches_other_wrappers_and_knows_its_caller() {
    on_each_glibc(|glibc, container| {
        let flags = format!("-Wl,--no-as-needed {} -ldl", glibc.library("tracer"));
        let traced = glibc.compile("host", "host-traced", &flags);
        assert_eq!(
            container.run(&format!("{traced} open libm.so.6")),
            "libm.so.6"
        );

        glibc.library("wrapper");
        let container = container.env("LD_LIBRARY_PATH", "");
        for how in ["open", "deep", "namespace"] {
            container.run(&format!(
                "{} {how} $ORIGIN/wrapper.so",
                glibc.program("host")
            ));
        }
    });
}

#[test]
fn nvidias_libraries_lead_to_the_hooks_however_they_are_loaded() {
    let gpu = Gpu::null(Glibc::Host);
    let container = with_nvidias_driver(&gpu);
    let runtime = tool("pypi/nvidia/cuda_runtime/lib/libcudart.so.12");
    let runs = |how| format!("host {how} {runtime} status cudaGetDeviceCount");
    let preloaded =
        (container.clone()).env("LD_PRELOAD", "libcuda.so.1:libnvidia-ml.so.1:libc.so.6");
    let cases = [
        (&preloaded, runs("open")),
        (&container, runs("deep")),
        (&container, runs("namespace")),
    ];
    // Each program gets as far as it does without the shim: there is no device.
    for (container, line) in &cases {
        assert_eq!(container.run(line), "100", "{line}");
    }
    let line = "host open libnvidia-ml.so.1 hooked nvmlDeviceGetMemoryInfo hooked nvmlInit_v2";
    assert_eq!(preloaded.run(line), "1\n0");

    // Only the shim gives this error.
    fs::write(container.file("limits"), "").unwrap();
    for (container, line) in &cases {
        let output = container.command(line).output().unwrap();
        assert_eq!(output.stdout, b"800\n", "{line}");
    }
    let error = preloaded.error(&Glibc::Host.client(NOW));
    assert!(error.ends_with("returned 800\n"), "{error}");
}

#[test]
fn in_an_ordinary_program_nvidias_libraries_are_left_as_they_are() {
    let gpu = Gpu::null(Glibc::Host);
    let runtime = tool("pypi/nvidia/cuda_runtime/lib/libcudart.so.12");
    let line = format!(
        "host open {runtime} status cudaGetDeviceCount untouched libcuda.so.1 \
         untouched libnvidia-ml.so.1 deep libm.so.6 untouched libcuda.so.1"
    );
    let container = with_nvidias_driver(&gpu).env("LD_PRELOAD", "libm.so.6");
    assert_eq!(container.numbers(&line), [100, 1, 1, 0]);
}
