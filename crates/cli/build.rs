//! Links against the glibc in `ALIQUOT_CLI_SYSROOT`, if that is set, so that a release's CLI runs on
//! hosts older than the one that built it. `RUSTFLAGS` could say the same, but would rebuild every
//! dependency.

fn main() {
    println!("cargo::rerun-if-env-changed=ALIQUOT_CLI_SYSROOT");
    if let Ok(root) = std::env::var("ALIQUOT_CLI_SYSROOT") {
        println!("cargo::rustc-link-arg-bins=--sysroot={root}");
        println!("cargo::rustc-link-arg-bins=-B{root}/usr/lib64");
        // The compiler's libgcc_s needs this host's glibc, but each host loads its own.
        println!("cargo::rustc-link-arg-bins=-Wl,--allow-shlib-undefined");
    }
}
