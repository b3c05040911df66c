//! The loader's cache, and the other files that the hook writes.

use std::env::consts::ARCH;
use std::fs;

use aliquot_fuzz::{bytes, fuzz};
use aliquot_gpu::LoaderCache;

use crate::image::{COMPILER, CUDA, HOOK, Image, mounted, tool};

/// The cache orders these names differently from the alphabet.
const NEIGHBOURS: [&str; 8] = [
    "libcuda.so.10",
    "libcuda.so.0",
    "libcuda2.so.1",
    "libcudart.so.12",
    "libcuda-x.so.1",
    "libcud.so.9",
    "libnvidia-ptxjitcompiler.so.1.0",
    "libCUDA.so.1",
];

fn image_with_many_libraries(ldconfig_options: &str) -> Image {
    let image = Image::debian();
    for name in NEIGHBOURS {
        image.add_library(&format!("/opt/lib/{name}"), name, None);
    }
    image.sh(&format!("/sbin/ldconfig {ldconfig_options} /opt/lib"));
    image
}

#[test]
fn the_cache_gains_the_driver_and_is_otherwise_as_ldconfig_left_it() {
    for format in ["new", "compat"] {
        let image = image_with_many_libraries(&format!("--format={format}")).with_driver();
        image.run_hook("580.95.05");
        for name in NEIGHBOURS {
            assert_eq!(image.loaded(name, ""), format!("/opt/lib/{name}"));
        }
        let ours = image.cached();
        assert!(ours.iter().any(|line| line.ends_with(&mounted(CUDA))));

        let name = |line: &String| line.split("=>").next().unwrap().to_owned();
        image.sh("touch /empty.conf; /sbin/ldconfig -f /empty.conf /opt/lib");
        let theirs: Vec<_> = image.cached().iter().map(name).collect();
        assert_eq!(Vec::from_iter(ours.iter().map(name)), theirs);
    }
}

#[test]
fn a_librarys_builds_for_newer_processors_stay_listed() {
    let image = image_with_many_libraries("");
    let name = NEIGHBOURS[0];
    image.add_library(
        &format!("/opt/lib/glibc-hwcaps/x86-64-v2/{name}"),
        name,
        None,
    );
    image.sh("/sbin/ldconfig /opt/lib");
    let (before, file) = (image.cached(), image.loaded(name, ""));
    assert!(file.contains("x86-64-v2"), "{file}");

    image.run_hook("580.95.05");
    let mut after = image.cached();
    after.retain(|line| {
        ![CUDA, COMPILER]
            .iter()
            .any(|name| line.ends_with(&mounted(name)))
    });
    assert_eq!((after, image.loaded(name, "")), (before, file));
}

#[test]
fn glibc_2_17_reads_a_cache_made_from_nothing() {
    let image = Image::copy_of(&tool(&format!(
        "old-glibc/{ARCH}-conda-linux-gnu/sysroot/lib64"
    )));
    let image = image.with_driver();
    image.run_hook("580.95.05");
    // This loader does not search Debian's directories by default.
    fs::create_dir(image.path("/lib64")).unwrap();
    fs::copy(image.path("/libc.so.6"), image.path("/lib64/libc.so.6")).unwrap();
    fs::write(image.path("/etc/ld.so.preload"), CUDA).unwrap();
    let listing = image.run(&["/ld-2.17.so", "--list", "/libm.so.6"]);
    assert!(listing.contains(&mounted(CUDA)), "{listing}");
}

#[test]
fn musl_finds_the_driver_and_still_its_own_libraries() {
    let image = Image::debian().with_driver();
    image.add_library("/usr/local/lib/libown.so.1", "libown.so.1", None);
    let musl = format!("/lib/ld-musl-{ARCH}.so.1");
    let original = tool(&format!("debian/musl/usr/lib/{ARCH}-linux-musl/libc.so"));
    fs::copy(original, image.path(&format!("/usr{musl}"))).unwrap();
    image.run_hook_for("580.95.05", &[&[0], &[1]]);
    let preload = format!("--preload={CUDA}:libown.so.1");
    let listing = image.run(&[&musl, "--list", &preload, &mounted(COMPILER)]);
    assert!(
        listing.contains("/usr/local/nvidia/lib64/libcuda.so.1"),
        "{listing}"
    );
    assert!(listing.contains("/usr/local/lib/libown.so.1"), "{listing}");
}

#[test]
fn egl_is_shown_the_gpus_of_all_of_the_containers_requests() {
    let image = Image::debian().with_driver();
    image.run_hook_for("580.95.05", &[&[3], &[0, 3]]);
    let profile = image.sh("cat /etc/nvidia/nvidia-application-profiles-rc.d/*");
    assert!(
        profile.contains(r#"["EGLVisibleDGPUDevices",0x9]"#),
        "{profile}"
    );
    assert_eq!(image.sh("grep -c nvidia /etc/ld.so.conf"), "1");
}

#[test]
fn the_hook_needs_no_library_of_the_hosts() {
    let image = Image::debian();
    image.sh("mkdir /empty");
    // A copy made by this process could be busy when it is run, having been open during a fork.
    std::process::Command::new("cp")
        .arg(HOOK)
        .arg(image.path("/empty/hook"))
        .status()
        .unwrap();
    let said = image.sh("chroot /empty /hook 2>&1 || true");
    assert!(said.contains("cannot read the container's state"), "{said}");
}

#[test]
fn fuzzed_caches_are_refused_or_written_back_whole() {
    let seed = fs::read(image_with_many_libraries("").path("/etc/ld.so.cache")).unwrap();
    let check = |file: &Vec<u8>| {
        let Some(mut cache) = LoaderCache::parse(file) else {
            return false;
        };
        cache.set(CUDA, "/driver");
        let written = cache.to_bytes();
        let again = LoaderCache::parse(&written).unwrap();
        assert_eq!(
            (again.path(CUDA), again.to_bytes()),
            (Some("/driver"), written)
        );
        true
    };
    fuzz(3000, |rng| bytes(rng, &seed), check);
}
