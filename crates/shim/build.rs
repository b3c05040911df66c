//! Builds `preload/` as a shared library.
//!
//! It runs on the image's glibc, which may be far older than this machine's, so it cannot use
//! `std`. That takes `panic=abort`, which Cargo can set only for a whole workspace. Calling rustc
//! here also means that every profile ships, and tests, the same optimised code.

use std::env;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).expect("Cargo sets this for build scripts");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .arg("preload/src/lib.rs")
        .args(["--crate-name=aliquot_shim", "--crate-type=cdylib"])
        .args(["--edition=2024", "--target", &variable("TARGET")])
        .args(["--out-dir", &variable("OUT_DIR")])
        .args(["-Cpanic=abort", "-Copt-level=3", "-Clto"])
        .args(["-Ccodegen-units=1", "-Cstrip=debuginfo"])
        // Nothing left undefined, and no other library can interpose on the shim's own references.
        .arg("-Clink-arg=-Wl,-z,defs,-Bsymbolic,-soname,libaliquot_shim.so");
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(rustc.status().expect("rustc runs").success());
    println!("cargo::rerun-if-changed=preload/src");
    println!("cargo::rerun-if-changed=src/contract.rs");
}
