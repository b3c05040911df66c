//! What a test can see of a node's simulated GPUs, and do to them: an admin's settings, faults, and
//! processes that Kubernetes does not know of. A change that would outlast the test returns its
//! [`Undo`].

use nvidia_sim_protocol::{Gpu, GpuInstance, MpsServer, State};

use crate::{Node, Undo, eventually};

/// Joins the cgroups of the node's PID 1, which are no pod's, and holds `$MIB` of device `$UUID`.
const OUTSIDER: &str = r#"
    for procs in $(find /proc/1/root/sys/fs/cgroup/ -name kubepods -prune -o -name cgroup.procs -print); do
        if grep -qx 1 "$procs"; then echo $$ >"$procs"; fi
    done
    export CUDA_VISIBLE_DEVICES=$UUID LD_LIBRARY_PATH=/run/nvidia/driver/usr/lib/$(uname -m)-linux-gnu
    cuda-probe --allocate "$MIB" --hold </dev/null >/dev/null 2>&1 &
    echo $!
"#;

impl Node {
    /// Gives a GPU one of the simulator's faults.
    pub fn fault(&self, uuid: &str, fault: &str) -> Undo<'_> {
        let clear = format!("nvidia-sim fault {uuid}");
        self.change(&format!("{clear} {fault}"), &clear)
    }

    /// Sets a GPU up as an admin might have, with options of `nvidia-sim set`.
    pub fn preset(&self, uuid: &str, options: &str) -> Undo<'_> {
        let set = format!("nvidia-sim set {uuid}");
        let defaults = format!("{set} --compute-mode Default --timeslice Default");
        self.change(&format!("{set} {options}"), &defaults)
    }

    /// The truth about the node's GPUs.
    pub fn driver(&self) -> State {
        serde_json::from_str(&self.sh("nvidia-sim state")).expect("the simulator prints its state")
    }

    #[track_caller]
    pub fn driver_gpu(&self, uuid: &str) -> Gpu {
        let gpu = self.driver().gpus.into_iter().find(|gpu| gpu.uuid == uuid);
        gpu.expect("the GPU is one of this node's")
    }

    /// Runs `nvidia-sim gpu UUID COMMAND`.
    #[track_caller]
    pub fn control(&self, uuid: &str, command: &str) {
        self.sh(&format!("nvidia-sim gpu {uuid} {command}"));
    }

    fn control_until_dropped(&self, uuid: &str, command: &str, undo: &str) -> Undo<'_> {
        let gpu = format!("nvidia-sim gpu {uuid}");
        self.change(&format!("{gpu} {command}"), &format!("{gpu} {undo}"))
    }

    /// Turns MIG mode on as an admin would, and makes instances such as `3g.40gb 4`, a profile and
    /// its first slice, or `1g.10gb 0 --bare` for one with no compute instance. Undoing it destroys
    /// all of the GPU's instances, so their processes must have exited.
    pub fn admin_mig(&self, uuid: &str, instances: &[&str]) -> Undo<'_> {
        let undo = self.control_until_dropped(uuid, "enable-mig", "disable-mig");
        for instance in instances {
            self.control(uuid, &format!("create-instance {instance}"));
        }
        undo
    }

    /// Makes each NVML call that changes the GPU's MIG take this long.
    pub fn delay_mig(&self, uuid: &str, milliseconds: u64) -> Undo<'_> {
        self.control_until_dropped(uuid, &format!("delay-mig {milliseconds}"), "delay-mig 0")
    }

    /// In the order of their placements.
    pub fn instances(&self, uuid: &str) -> Vec<GpuInstance> {
        let mut instances = self.driver_gpu(uuid).mig.instances;
        instances.sort_by_key(|instance| instance.start);
        instances
    }

    /// Runs a command such as `xid 79`, `ecc-error --double`, `recovery reset` or `lose`. Undoing it
    /// heals the GPU.
    pub fn harm(&self, uuid: &str, command: &str) -> Undo<'_> {
        self.control_until_dropped(uuid, command, "heal")
    }

    /// Starts a process outside Kubernetes that holds a context and `mib` on a GPU or MIG device.
    pub fn outside_process(&self, uuid: &str, mib: u64) -> Undo<'_> {
        let pid = self.sh(&format!("UUID={uuid} MIB={mib}{OUTSIDER}"));
        let pid: u32 = pid.trim().parse().expect("the script prints a PID");
        let undo = self.undo(format!("kill {pid}"));
        eventually("the outside process to allocate", || {
            let mut processes = self.driver().gpus.into_iter().flat_map(|gpu| gpu.processes);
            processes.find(|process| process.pid == pid && process.memory_mib > mib)
        });
        undo
    }

    /// Waits for a GPU or MIG device to have an MPS server.
    #[track_caller]
    pub fn mps_server(&self, uuid: &str) -> MpsServer {
        eventually(&format!("an MPS server on {uuid}"), || {
            let mut servers = self.driver().mps_servers.into_iter();
            servers.find(|server| server.gpus.iter().any(|served| served == uuid))
        })
    }

    /// Sends SIGKILL to a process of the node, such as an [`MpsServer`]'s `pid` or its `daemon`.
    #[track_caller]
    pub fn kill(&self, pid: u32) {
        self.sh(&format!("kill -KILL {pid}"));
    }
}
