//! What the kernel and udev provide for the driver: device nodes, and tables in `/proc` and `/sys`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nvidia_sim_protocol::Gpu;
use nvidia_sim_protocol::access::{self, DeviceNode};

use super::{Files, Root};

const DRM_MAJOR: u64 = 226;

impl Root {
    pub(super) fn install_kernel(&self, files: &mut Files, gpus: &[Gpu]) -> Result<()> {
        let mut nodes = DeviceNode::all(gpus);
        nodes.retain(|node| !(self.fresh && node.name.starts_with("nvidia-uvm")));
        for DeviceNode { name, number } in nodes {
            self.create_node(files, &name, number)?;
        }
        self.install_procfs(files, gpus)?;
        // A host's own sysfs has no place for devices that it lacks.
        if !self.path.join("sys/bus").exists() {
            gpus.iter()
                .try_for_each(|gpu| self.install_drm(files, gpu))?;
        }
        Ok(())
    }

    /// Nothing can add to a real procfs. A host's is covered, and any other root gets plain files.
    fn install_procfs(&self, files: &mut Files, gpus: &[Gpu]) -> Result<()> {
        let proc = self.path.join("proc");
        let majors = access::majors();
        let loaded = |line: &&str| !(self.fresh && line.contains("nvidia-uvm"));
        let now: String = majors.split_inclusive('\n').filter(loaded).collect();
        if proc.join("self").exists() {
            let stand_in = proc.join("driver/devices");
            files.cover(&proc.join("driver"), None)?;
            files.write(&stand_in, now.as_bytes(), 0o444)?;
            files.cover(&proc.join("devices"), Some(&stand_in))?;
        } else {
            files.write(&proc.join("devices"), now.as_bytes(), 0o444)?;
        }
        if self.fresh {
            let script =
                format!("#!/bin/sh\n[ \"$*\" = nvidia-uvm ] && printf '{majors}' >/proc/devices\n");
            files.write(&self.path.join("sbin/modprobe"), script.as_bytes(), 0o755)?;
        }

        let minors = proc.join("driver/nvidia-caps/mig-minors");
        files.write(&minors, access::mig_minors().as_bytes(), 0o444)?;
        for gpu in gpus {
            let (name, bus_id, minor) = (gpu.model.spec().name, bus_id(gpu), gpu.minor);
            let text = format!(
                "Model: \t\t {name}\nBus Location: \t {bus_id}\nDevice Minor: \t {minor}\n"
            );
            let path = proc.join(format!("driver/nvidia/gpus/{bus_id}/information"));
            files.write(&path, text.as_bytes(), 0o444)?;
        }
        Ok(())
    }

    /// The numbers are above any that the machine's own graphics have, and are not the GPU's minor.
    fn install_drm(&self, files: &mut Files, gpu: &Gpu) -> Result<()> {
        let (bus_id, card) = (bus_id(gpu), u64::from(gpu.minor) + 32);
        for (kind, prefix, minor) in [("card", "card", card), ("render", "renderD", card + 128)] {
            let name = format!("{prefix}{minor}");
            self.create_node(files, &format!("dri/{name}"), makedev(DRM_MAJOR, minor))?;
            let link = self.dev.join(format!("dri/by-path/pci-{bus_id}-{kind}"));
            files.symlink(&link, &format!("../{name}"))?;
            let number = self
                .path
                .join(format!("sys/bus/pci/devices/{bus_id}/drm/{name}/dev"));
            files.write(&number, format!("{DRM_MAJOR}:{minor}\n").as_bytes(), 0o444)?;
        }
        Ok(())
    }

    fn create_node(&self, files: &mut Files, name: &str, number: u64) -> Result<()> {
        files.create(&self.dev.join(name), |path| {
            mknod(path, SFlag::S_IFCHR, Mode::empty(), number)?;
            fs::set_permissions(path, Permissions::from_mode(0o666))
        })
    }
}

/// As the kernel spells it, which is shorter than NVML's spelling.
fn bus_id(gpu: &Gpu) -> String {
    format!("0000:{:02x}:00.0", gpu.pci_bus())
}
