//! Giving a node a driver that is installed on the node itself, in place of the simulator's pod.

use crate::wait::PATIENCE;
use crate::{Local, Node, Undo, until, within};

/// The pod's `nvidia-sim`, run on the node with these options.
const START: &str = r#"
    cp -a "$(ls -d /proc/[0-9]*/root/opt/nvidia-sim | head -n 1)" /opt
    setsid /opt/nvidia-sim/nvidia-sim run --node "$(hostname)" $OPTIONS </dev/null &>/var/log/host-driver.log &
"#;

const STOP: &str = r#"
    pid=$(for process in /proc/[0-9]*; do
        if [[ $process/exe -ef /opt/nvidia-sim/nvidia-sim ]]; then echo "${process#/proc/}"; fi
    done)
    kill $pid
    while [[ -e /proc/$pid/exe ]]; do sleep 0.05; done
    rm -r /opt/nvidia-sim
"#;

impl Node {
    /// Unloads the driver of the simulator's pod, and waits until the plugin has noticed.
    pub fn without_driver(&self) -> Undo<'_> {
        let unloaded = self.change("nvidia-sim unload --force", "nvidia-sim load");
        until("the GPUs to go", || self.inventory().gpus.is_empty());
        unloaded
    }
}

impl Local {
    /// Installs a simulated driver with options of `nvidia-sim run`, on a node that has none, and
    /// waits until its GPUs are offered.
    pub fn install_driver<'a>(&'a self, node: &'a Node, options: &str) -> Undo<'a> {
        self.sh(node, &format!("OPTIONS='{options}'{START}"));
        let installed = Undo::new(|| {
            until("the MPS daemons to go", || node.daemons().is_empty());
            self.sh(node, STOP);
            until("the GPUs to go", || node.inventory().gpus.is_empty());
        });
        within(*PATIENCE, || match node.inventory() {
            inventory if inventory.gpus.is_empty() => Err(format!("{:?}", inventory.problem)),
            _ => Ok(()),
        });
        installed
    }
}
