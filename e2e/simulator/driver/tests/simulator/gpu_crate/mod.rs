//! Aliquot's driver layer against the simulator. The tests are here because its binaries are.

mod container;
mod failures;
mod mps;
mod nvml;
mod time_slice;
mod topology;
mod work;

use std::fs;
use std::path::Path;
use std::process::Command;

use aliquot_api::{GpuUuid, Inventory};
use aliquot_gpu::{Error, Installation, Nvml, Programs, Root};

use crate::fixture::{Node, run};

/// Where the tests say the host has the driver. This process has it elsewhere, as the plugin does.
const DRIVER_ROOT: &str = "/run/nvidia/driver";

impl Node {
    fn find_driver(&self) -> Result<Installation, Error> {
        Installation::find(&Root::new(self.path("root"), DRIVER_ROOT))
    }

    fn open_nvml(&self) -> Nvml {
        Nvml::open(&self.find_driver().unwrap()).unwrap()
    }

    fn inventory(&self) -> Inventory {
        let driver = self.find_driver().unwrap();
        self.open_nvml().inventory(&driver).unwrap()
    }

    fn programs(&self) -> Programs {
        Programs::new(self.find_driver().unwrap()).unwrap()
    }

    fn gpu(&self, index: usize) -> GpuUuid {
        GpuUuid::new(self.uuid(index))
    }

    /// Another process writes the file: one that this process wrote could be busy when it is run.
    fn replace_program(&self, name: &str, with: &Path) {
        let program = self.path("root/usr/bin").join(name);
        assert_eq!(run(Command::new("install").arg(with).arg(program)).0, 0);
    }

    /// Puts a shell script in the program's place. It finds the original at `$original`.
    fn wrap_program(&self, name: &str, script: &str) {
        let original = self.path("root/original").join(name);
        fs::create_dir_all(self.path("root/original")).unwrap();
        fs::rename(self.path("root/usr/bin").join(name), &original).unwrap();
        let script = format!("#!/bin/sh\noriginal={}\n{script}\n", original.display());
        fs::write(self.path("script"), script).unwrap();
        self.replace_program(name, &self.path("script"));
    }
}

#[track_caller]
fn assert_fails_with<T>(result: Result<T, Error>, words: &str) {
    let error = result.err().expect("it succeeded").to_string();
    assert!(error.contains(words), "{words:?} is not in {error:?}");
}
