//! Faults that no API can cause, and so need the local cluster's own scripts.
//!
//! A method that takes the cluster's nodes disturbs them all, so the caller must have
//! [leased them all](Node::lease_all).

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::kubectl::{expect, output_of, run};
use crate::{Node, Pod, Undo, kubectl, skip, until, within};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../cluster");

/// Kubernetes' components back off for up to half a minute, and each may wait for another.
const BACK_WITHIN: Duration = Duration::from_secs(120);

pub struct Local {
    dir: PathBuf,
}

impl Local {
    /// `None` if `KUBECONFIG` names another kind of cluster, where the test is to be skipped.
    pub fn cluster() -> Option<Self> {
        let dir = Path::new(&env::var_os("KUBECONFIG")?).parent()?.to_owned();
        if !dir.join("aliquot-cluster.lock").exists() {
            skip("it needs the local cluster");
            return None;
        }
        Some(Self { dir })
    }

    /// Cuts the power, and waits until the node's driver and plugin are back. The controller may have
    /// been on the node, so this needs them all.
    pub fn reboot(&self, _all: &[Node], node: &Node) {
        let plugin = node.plugin();
        let before = plugin.restarts();
        self.script(&["reboot", node.name()]);
        within(BACK_WITHIN, || {
            if plugin.restarts() == before {
                return Err("the plugin has not restarted".into());
            }
            node.simulator.try_sh("nvidia-sim state")
        });
        node.wait_until_registered();
    }

    /// Kills the kubelet, and waits until the next one has registered the plugin.
    pub fn restart_kubelet(&self, node: &Node) {
        let registered = registered_again(node);
        self.signal_kubelet(node, "KILL");
        registered();
    }

    /// Meanwhile no command can be run in the node's pods.
    pub fn pause_kubelet<'a>(&'a self, node: &'a Node) -> Undo<'a> {
        self.signal_kubelet(node, "STOP");
        Undo::new(|| self.signal_kubelet(node, "CONT"))
    }

    /// Kills the API server. Dropping the result waits until the next one is ready.
    pub fn stop_api_server(&self, _all: &[Node]) -> Undo<'_> {
        self.script(&["api-server", "stop"]);
        Undo::new(|| {
            self.script(&["api-server", "start"]);
            within(BACK_WITHIN, || run("kubectl", &["get", "--raw", "/readyz"]));
        })
    }

    pub fn pause_scheduler(&self, _all: &[Node]) -> Undo<'_> {
        self.script(&["scheduler", "pause"]);
        Undo::new(|| drop(self.script(&["scheduler", "resume"])))
    }

    /// Deletes the Node. Dropping the result restarts its kubelet, which registers it with a new UID.
    pub fn delete_node<'a>(&'a self, _all: &[Node], node: &'a Node) -> Undo<'a> {
        let registered = registered_again(node);
        kubectl(&["delete", "node", node.name()]);
        let undo = Undo::new(move || {
            self.signal_kubelet(node, "KILL");
            registered();
            within(BACK_WITHIN, || node.check_ledger());
        });
        until("its ledger to go", || node.check_ledger().is_err());
        undo
    }

    /// Sends SIGKILL to the pod's first container, and waits until the kubelet has restarted it. The
    /// kubelet does that at once only the first time.
    pub fn crash(&self, pod: &Pod) {
        let before = pod.restarts();
        self.signal(pod, "KILL");
        until("the container to restart", || {
            pod.restarts() > before && pod.is_running()
        });
    }

    /// Stops the driver's container, which unmounts the driver's root. The next mounts a new one.
    pub fn replace_driver(&self, node: &Node) {
        let before = node.simulator.restarts();
        self.signal(&node.simulator, "TERM");
        until("the driver to be back", || {
            node.simulator.restarts() > before && node.simulator.try_sh("nvidia-sim state").is_ok()
        });
    }

    pub fn pause<'a>(&'a self, pod: &'a Pod) -> Undo<'a> {
        self.signal(pod, "STOP");
        Undo::new(|| self.signal(pod, "CONT"))
    }

    /// The anonymous memory of the pod's first process, in KiB.
    pub fn memory_kib(&self, pod: &Pod) -> u64 {
        let script = r#"
            pid=$(ctr tasks list | awk -v id="$1" '$1 == id { print $2 }')
            awk '$1 == "RssAnon:" { print $2 }' "/proc/$pid/status"
        "#;
        let size = self.beside(pod, script);
        size.trim().parse().expect("a running process has a size")
    }

    /// Runs a script on the node itself, which has the cluster's tools, and returns what it printed.
    pub fn sh(&self, node: &Node, script: &str) -> String {
        self.script(&["enter", node.name(), "bash", "-ec", script])
    }

    fn signal(&self, pod: &Pod, signal: &str) {
        self.beside(pod, &format!("ctr tasks kill --signal SIG{signal} \"$1\""));
    }

    fn signal_kubelet(&self, node: &Node, signal: &str) {
        self.sh(node, &format!("kill -{signal} $(cat /run/kubelet.pid)"));
    }

    /// Runs `script` on the pod's node, with the ID of its first container as the argument.
    fn beside(&self, pod: &Pod, script: &str) -> String {
        let pod = pod.get();
        let place = || {
            let container = pod.status?.container_statuses?.remove(0).container_id?;
            Some((pod.spec?.node_name?, container))
        };
        let (node, container) = place().expect("the pod runs");
        let id = container.trim_start_matches("containerd://");
        self.script(&["enter", &node, "sh", "-ec", script, "-", id])
    }

    #[track_caller]
    fn script(&self, args: &[&str]) -> String {
        let mut command = Command::new(Path::new(SCRIPTS).join(args[0]));
        expect(output_of(
            command.args(&args[1..]).env("CLUSTER_DIR", &self.dir),
        ))
    }
}

/// The result waits until a new kubelet answers, and knows the plugin.
fn registered_again(node: &Node) -> impl FnOnce() {
    let plugin = node.plugin();
    let registrations = move || plugin.log().matches("registered with the kubelet").count();
    let before = registrations();
    move || {
        within(BACK_WITHIN, || node.simulator.try_sh("true"));
        until("the plugin to register again", || registrations() > before);
    }
}
