//! A GPU with its driver, and the shim installed beside it in a temporary directory.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use aliquot_shim::{Limits, Shim};
use nvidia_sim_protocol::Driver;
use tempfile::TempDir;

use crate::container::{Container, Running};
use crate::programs::{Glibc, built};

pub const MIB: u64 = 1 << 20;
/// What a simulated context takes.
pub const CONTEXT_MIB: u64 = nvidia_sim_protocol::CONTEXT_BYTES / MIB;

pub fn memory(mib: u64) -> Limits {
    Limits {
        memory: mib * MIB,
        ..Limits::default()
    }
}

pub fn is_real() -> bool {
    env::var_os("ALIQUOT_REAL_GPU").is_some()
}

#[track_caller]
pub fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub struct Gpu {
    pub uuid: String,
    pub shim: Shim,
    /// Where the loader is to find the driver, if it needs telling.
    pub libraries: String,
    claims: Cell<u32>,
    _simulator: Option<Running>,
    dir: TempDir,
}

impl Gpu {
    /// The real GPU if the tests were asked to use it, or else a simulated one.
    pub fn any() -> Self {
        if !is_real() {
            return Self::simulated("H100:1");
        }
        let mut smi = Command::new("nvidia-smi");
        smi.args(["--id=0", "--query-gpu=uuid", "--format=csv,noheader"]);
        let uuid = Running::start(&mut smi).line();
        Self::new(TempDir::new().unwrap(), uuid, String::new(), None)
    }

    /// The first GPU of a simulated node that has `gpus`.
    pub fn simulated(gpus: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let root = dir.path().join("root");
        let mut command = Command::new(built("nvidia-sim"));
        command.args(["run", "--gpus", gpus, "--root"]).arg(&root);
        let simulator = Running::start(&mut command);
        let state = || Driver::connect(&root).ok()?.state().ok();
        eventually("the simulator serves", || state().is_some());
        let uuid = state().unwrap().gpus.remove(0).uuid;
        let libraries = format!("{}/usr/lib/{}-linux-gnu", root.display(), env::consts::ARCH);
        Self::new(dir, uuid, libraries, Some(simulator))
    }

    /// A GPU whose driver does nothing.
    pub fn null(glibc: Glibc) -> Self {
        let uuid = "GPU-00000000-0000-0000-0000-000000000000".into();
        Self::new(TempDir::new().unwrap(), uuid, glibc.null_driver(), None)
    }

    fn new(dir: TempDir, uuid: String, libraries: String, simulator: Option<Running>) -> Self {
        Self {
            uuid,
            shim: crate::files::install(&dir),
            libraries,
            claims: Cell::new(0),
            _simulator: simulator,
            dir,
        }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    /// What the simulator knows of each GPU.
    pub fn state(&self) -> Vec<nvidia_sim_protocol::Gpu> {
        self.driver().state().unwrap().gpus
    }

    pub fn driver(&self) -> Driver {
        Driver::connect(&self.path("root")).unwrap()
    }

    /// Runs `nvidia-sim` with these arguments.
    #[track_caller]
    pub fn sim(&self, line: &str) {
        let mut command = Command::new(built("nvidia-sim"));
        command.arg("--root").arg(self.path("root"));
        let output = command.args(line.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    }

    /// A container without the shim.
    pub fn bare(&self) -> Container {
        let path = format!(
            "{}:{}",
            self.path("root/usr/bin").display(),
            env::var("PATH").unwrap()
        );
        (Container::default().env("PATH", &path))
            .env("LD_LIBRARY_PATH", &self.libraries)
            .env("CUDA_VISIBLE_DEVICES", &self.uuid)
    }

    /// A container with a new claim. Its copies share that claim.
    pub fn share(&self, limits: Limits) -> Container {
        let claim = format!("claim-{}", self.claims.replace(self.claims.get() + 1));
        let files = self.shim.add_share(&claim, 0, &self.uuid, limits).unwrap();
        self.bare().mount(files).mount(self.shim.preload())
    }
}
