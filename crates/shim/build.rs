//! Builds `preload/` as a shared library, and `check/` as a static program.
//!
//! They run in the image, whose glibc may be far older than this machine's, so they cannot use `std`.
//! That takes `panic=abort`, which Cargo can set only for a whole workspace. Calling rustc here also
//! means that every profile ships, and tests, the same optimised code.

use std::env;
use std::process::Command;

fn main() {
    let library = [
        "--crate-name=aliquot_shim",
        "--crate-type=cdylib",
        // No symbol may stay undefined, and no other library can interpose on the shim's own
        // references.
        "-Clink-arg=-Wl,-z,defs,-Bsymbolic,-soname,libaliquot_shim.so",
    ];
    let program = [
        "--crate-name=check",
        "--crate-type=bin",
        "-Crelocation-model=static",
        "-Clink-args=-static -nostdlib",
    ];
    build("preload/src", &library);
    build("check/src", &program);
    for shared in ["contract", "lending", "paths", "snapshot"] {
        println!("cargo::rerun-if-changed=src/{shared}.rs");
    }
}

fn build(dir: &str, options: &[&str]) {
    let variable = |name| env::var(name).expect("Cargo sets this for build scripts");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .arg(format!("{dir}/lib.rs"))
        .args(options)
        .args(["--edition=2024", "--target", &variable("TARGET")])
        .args(["--out-dir", &variable("OUT_DIR")])
        .args(["-Cpanic=abort", "-Copt-level=3", "-Clto"])
        .args(["-Ccodegen-units=1", "-Cstrip=debuginfo"]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("rustc runs").success());
    println!("cargo::rerun-if-changed={dir}");
}
