//! What the kernel says of NVIDIA's modules: their device numbers, and the GPUs that they drive.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::{Error, Root};

const MAJORS: &str = "proc/devices";
const MIG_MINORS: &str = "proc/driver/nvidia-caps/mig-minors";
const GPUS: &str = "proc/driver/nvidia/gpus";

const UVM: &str = "nvidia-uvm";
const MODPROBE: &str = "/sbin/modprobe";

pub(crate) struct Kernel<'a> {
    /// The driver's root, which has a `/proc` and modules of its own if a pod installed it, and the
    /// host's.
    pub roots: [&'a Root; 2],
}

impl Kernel<'_> {
    /// Loads `nvidia-uvm` first if need be, since a plain host loads it only for the first CUDA
    /// program.
    pub fn uvm_major(&self) -> Result<u64, Error> {
        self.major(UVM).or_else(|_| {
            self.load(UVM)?;
            self.major(UVM)
        })
    }

    pub fn major(&self, driver: &str) -> Result<u64, Error> {
        self.look_up(MAJORS, driver)
    }

    /// The minor of a capability such as `gpu0/gi1/access`.
    pub fn mig_minor(&self, capability: &str) -> Result<u64, Error> {
        self.look_up(MIG_MINORS, capability)
    }

    /// The PCI bus ID of each of the node's GPUs, by its device minor.
    pub fn gpus(&self) -> BTreeMap<u64, String> {
        let root = self.root_with(GPUS);
        let gpu = |bus_id: String| {
            let file = root.resolve(format!("{GPUS}/{bus_id}/information"))?;
            let information = fs::read_to_string(file.local()).ok()?;
            Some((look_up(&information, "Minor:")?, bus_id))
        };
        root.list(GPUS).into_iter().filter_map(gpu).collect()
    }

    /// The names of a GPU's nodes in `/dev/dri`. It has none unless `nvidia-drm` is loaded.
    pub fn drm_nodes(&self, bus_id: &str) -> Vec<String> {
        let dir = format!("sys/bus/pci/devices/{bus_id}/drm");
        self.root_with(&dir).list(dir)
    }

    fn root_with(&self, path: &str) -> &Root {
        let [driver, host] = self.roots;
        driver.resolve(path).map_or(host, |_| driver)
    }

    fn look_up(&self, table: &str, name: &str) -> Result<u64, Error> {
        let root = self.root_with(table);
        let path = root.host().join(table);
        let text =
            fs::read_to_string(root.local().join(table)).map_err(Error::io("read", &path))?;
        look_up(&text, name).ok_or_else(|| Error::NotListed {
            table: path,
            name: name.into(),
        })
    }

    /// Runs the root's own `modprobe`, because only that knows its modules' places, names and options.
    #[expect(unsafe_code, reason = "Command has no stable way to change the root")]
    fn load(&self, module: &str) -> Result<(), Error> {
        let root = self.root_with(MODPROBE);
        let mut command = Command::new(MODPROBE);
        command
            .arg(module)
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .current_dir(root.local())
            .stdin(Stdio::null());
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(nix::unistd::chroot(c".")?)) };
        let output = match command.output() {
            Ok(output) if output.status.success() => return Ok(()),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        Err(Error::Command {
            command: format!("chroot {} modprobe {module}", root.host().display()),
            output,
        })
    }
}

/// The number on the first line that has the word `name`.
fn look_up(table: &str, name: &str) -> Option<u64> {
    let mut lines = table.lines().map(str::split_whitespace);
    let mut line = lines.find(|line| line.clone().any(|word| word == name))?;
    line.find_map(|word| word.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::look_up;

    #[test]
    fn only_a_whole_name_matches() {
        let devices = "Character devices:\n241 nvidia-caps-imex-channels\n242 nvidia-caps\n";
        assert_eq!(look_up(devices, "nvidia-caps"), Some(242));
        let minors = "gpu10/gi1/access 1362\ngpu0/gi1/access 12\n";
        assert_eq!(look_up(minors, "gpu0/gi1/access"), Some(12));
        assert_eq!(look_up(minors, "gpu1/gi1/access"), None);
    }
}
