//! An image's root with the driver's libraries in it, as the runtime has it when it runs the hook.

use std::env::{self, consts::ARCH};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::json;
use tempfile::TempDir;

pub const HOOK: &str = env!("CARGO_BIN_EXE_aliquot-cdi-hook");
/// Where the pod has a file of a volume, if the image has that path.
pub const VOLUME: &str = "/opt/ld.so.conf";
pub const CUDA: &str = "libcuda.so.1";
pub const COMPILER: &str = "libnvidia-ptxjitcompiler.so.1";

/// One of the pinned tools.
pub fn tool(relative: &str) -> PathBuf {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.cache");
    let cache = env::var("CACHE_DIR").unwrap_or(default.into());
    let path = Path::new(&cache).join("tools").join(relative);
    assert!(path.exists(), "no {}; run `make tools`", path.display());
    path
}

pub fn library_dir() -> String {
    format!("/usr/lib/{ARCH}-linux-gnu")
}

/// Where the runtime has mounted one of the driver's libraries.
pub fn mounted(name: &str) -> String {
    format!("{}/{name}", library_dir())
}

pub struct Image(TempDir);

impl Image {
    /// An image with glibc, `ldconfig` and a shell.
    pub fn debian() -> Self {
        Self::copy_of(&tool("roots/shell"))
    }

    pub fn copy_of(root: &Path) -> Self {
        let image = Self(TempDir::new().unwrap());
        succeed(
            Command::new("cp").arg("-a").arg(root).arg(image.path("/")),
            "",
        );
        image
    }

    pub fn with_driver(self) -> Self {
        for name in [CUDA, COMPILER] {
            self.add_library(&mounted(name), name, None);
        }
        self
    }

    /// The image's `path`, for this process.
    pub fn path(&self, path: &str) -> PathBuf {
        self.outside("rootfs").join(path.trim_start_matches('/'))
    }

    /// A path on the host, beside the image.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Builds a library, with the note that a forward-compatibility `libcuda` has if one is given.
    pub fn add_library(&self, path: &str, soname: &str, note: Option<&str>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let source = note.map(|json| {
            format!(
                ".section .note.cuda.fwd_compatibility,\"a\",@note\n.balign 4\n.long 19, {}, 1\n\
                 .asciz \"NVIDIA Corporation\"\n.balign 4\n.asciz {json:?}\n.balign 4\n",
                json.len() + 1
            )
        });
        let mut cc = Command::new("cc");
        cc.args([
            "-shared",
            "-nostdlib",
            "-xassembler",
            "-",
            "-Wl,-z,noexecstack",
        ])
        .arg(format!("-Wl,-soname,{soname}"))
        .arg("-o")
        .arg(path);
        succeed(&mut cc, &source.unwrap_or_default());
    }

    pub fn run_hook(&self, driver_version: &str) {
        self.run_hook_for(driver_version, &[&[0]]);
    }

    /// Each request has the GPUs with these minors.
    pub fn run_hook_for(&self, driver_version: &str, requests: &[&[u64]]) {
        let hook = |gpus| {
            let args = json!({
                "driverVersion": driver_version,
                "libraryDir": library_dir(),
                "libraries": [CUDA, COMPILER],
                "gpus": gpus,
                "nodeGpus": [0, 1, 2, 3],
                "capabilities": [],
            });
            json!({"path": HOOK, "args": [HOOK, args.to_string()]})
        };
        let hooks = requests.iter().map(hook);
        let hooks: Vec<_> = hooks.chain([json!({"path": "/another/hook"})]).collect();
        let mounts = [mounted(CUDA), mounted(COMPILER), VOLUME.into()]
            .map(|path| json!({"destination": path}));
        let config = json!({"root": {"path": "rootfs"}, "mounts": mounts, "hooks": {"createRuntime": hooks}});
        fs::write(self.outside("config.json"), config.to_string()).unwrap();
        let state = json!({"pid": 1, "bundle": self.0.path()}).to_string();
        for _ in requests {
            succeed(Command::new("timeout").args(["30", HOOK]), &state);
        }
    }

    pub fn sh(&self, script: &str) -> String {
        self.run(&["/bin/sh", "-ec", script])
    }

    pub fn run(&self, command: &[&str]) -> String {
        let mut chroot = Command::new("chroot");
        chroot.arg(self.path("/")).args(command);
        succeed(chroot.env_remove("LD_LIBRARY_PATH"), "")
    }

    /// The file that the loader takes for `name`, with these `variables`.
    pub fn loaded(&self, name: &str, variables: &str) -> String {
        let trace = self.sh(&format!(
            "{variables} LD_PRELOAD={name} LD_TRACE_LOADED_OBJECTS=1 /bin/busybox"
        ));
        let line = trace.lines().find(|line| line.contains(name)).unwrap();
        self.sh(&format!("realpath {}", line.split(' ').nth(2).unwrap()))
    }

    /// The cache's entries in order, as `ldconfig -p` prints them.
    pub fn cached(&self) -> Vec<String> {
        let listing = self.sh("/sbin/ldconfig -p");
        let entries = listing.lines().filter(|line| line.contains("=>"));
        entries.map(|line| line.trim().to_owned()).collect()
    }
}

#[track_caller]
fn succeed(command: &mut Command, input: &str) -> String {
    let piped = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let Output {
        status,
        stdout,
        stderr,
    } = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(
        status.success() && stderr.is_empty(),
        "{command:?}: {status}: {stderr}"
    );
    String::from_utf8(stdout).unwrap().trim().to_owned()
}
