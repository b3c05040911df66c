//! Links the hook statically. It runs on the host, which may have an older glibc than ours, or none.
//!
//! Cargo can ask for that only for a whole workspace, and the plugin must be able to load NVML. So
//! the linker is shown a directory in which each system library that rustc names is the static one.

use std::process::Command;
use std::{env, fs};

fn main() {
    let dir = env::var("OUT_DIR").expect("Cargo sets this for build scripts");
    let archives = ["libc.a", "libgcc_eh.a", "libgcc.a"].map(locate).join(" ");
    for name in ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"] {
        let script = format!("GROUP({archives})");
        fs::write(format!("{dir}/lib{name}.a"), script).expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-arg-bins=-L{dir}");
    println!("cargo::rustc-link-arg-bins=-static-pie");
    println!("cargo::rerun-if-changed=build.rs");
}

fn locate(archive: &str) -> String {
    let mut linker = Command::new(env::var("RUSTC_LINKER").unwrap_or("cc".into()));
    let output = linker.arg(format!("-print-file-name={archive}")).output();
    let path = String::from_utf8(output.expect("the C compiler runs").stdout);
    let path = path.expect("the path is text").trim().to_owned();
    assert!(
        path.starts_with('/'),
        "the C compiler has no {archive}; install glibc's static library (glibc-static on Fedora)"
    );
    format!("{path:?}")
}
