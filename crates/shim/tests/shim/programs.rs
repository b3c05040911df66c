//! The test programs, each compiled when it is first needed, and the files that they come from.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/shim");
const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// One of the pinned tools.
pub fn tool(relative: &str) -> String {
    let cache = env::var("CACHE_DIR").unwrap_or(format!("{REPOSITORY}/.cache"));
    let path = format!("{cache}/tools/{relative}");
    assert!(Path::new(&path).exists(), "no {path}; run `make tools`");
    path
}

/// One of Cargo's outputs.
pub fn built(name: &str) -> PathBuf {
    let path = env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name(name);
    assert!(path.exists(), "run `cargo build --workspace` first");
    path
}

/// The command for one of the Python programs, given with its arguments.
pub fn python(line: &str) -> String {
    let python = env::var("PYTHON").expect("make test-gpu sets PYTHON");
    format!("{python} -W ignore {SOURCES}/python/{line}")
}

/// The glibc to build for.
#[derive(Clone, Copy, Debug)]
pub enum Glibc {
    Host,
    Old,
}

pub fn old_sysroot() -> String {
    tool("old-glibc/x86_64-conda-linux-gnu/sysroot")
}

impl Glibc {
    /// The directory of a `libcuda.so.1` that does nothing.
    pub fn null_driver(self) -> String {
        let flags = "-shared -Wl,-soname,libcuda.so.1,-Bsymbolic,--no-as-needed -lpthread";
        let path = self.compile("null_driver", "libcuda.so.1", flags);
        path.trim_end_matches("/libcuda.so.1").into()
    }

    pub fn library(self, name: &str) -> String {
        self.compile(name, &format!("{name}.so"), "-shared -ldl")
    }

    pub fn library_linked_to_cuda(self, name: &str) -> String {
        let flags = format!(
            "-shared -ldl -Wl,--no-as-needed -L{} -l:libcuda.so.1",
            self.null_driver()
        );
        self.compile(name, &format!("{name}.so"), &flags)
    }

    /// Every program but `lookup` and `host` is linked to whichever `libcuda.so.1` the loader finds.
    pub fn program(self, name: &str) -> String {
        if matches!(name, "lookup" | "host") {
            return self.compile(name, name, "-ldl");
        }
        let flags = format!(
            "-DKERNEL=\"{REPOSITORY}/e2e/simulator/probe/pause.ptx\" -L{} -l:libcuda.so.1 -ldl \
             -pthread -Wl,-z,lazy,--export-dynamic,--unresolved-symbols=ignore-all",
            self.null_driver()
        );
        self.compile(name, name, &flags)
    }

    /// One of the builds of `client.c`. Unless it is to use `dlsym`, it is linked to the driver.
    pub fn client(self, flags: &str) -> String {
        let name = flags.replace(|c: char| !c.is_ascii_alphanumeric(), "");
        let driver = match flags.contains("-DDLSYM") {
            true => String::new(),
            false => format!("-L{} -l:libcuda.so.1", self.null_driver()),
        };
        self.compile(
            "client",
            &format!("client-{name}"),
            &format!("{flags} {driver} -ldl"),
        )
    }

    pub fn compile(self, source: &str, output: &str, flags: &str) -> String {
        static DONE: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let dir = format!("{}/shim-{self:?}", env!("CARGO_TARGET_TMPDIR"));
        let path = format!("{dir}/{output}");
        let mut done = DONE.lock().unwrap();
        if done.insert(path.clone()) {
            std::fs::create_dir_all(&dir).unwrap();
            let mut cc = Command::new("cc");
            cc.args(["-O1", "-std=gnu11", "-Wall", "-fPIC", "-o", &path])
                .args(["-I", &tool("pypi/nvidia/cuda_runtime/include")])
                .arg(format!("{SOURCES}/c/{source}.c"))
                .args(flags.split_whitespace());
            if let Self::Old = self {
                let root = old_sysroot();
                cc.args([format!("--sysroot={root}"), format!("-B{root}/usr/lib64")]);
                cc.arg(format!(
                    "-Wl,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2"
                ));
                cc.arg(format!("-Wl,--disable-new-dtags,-rpath,{root}/lib64"));
            }
            assert!(cc.status().unwrap().success(), "cannot compile {source}.c");
        }
        path
    }
}
