//! The faults, how often each strikes, and how.

use std::thread::sleep;
use std::time::Duration;

use aliquot_e2e::{Local, Node, SYSTEM_NAMESPACE, Undo, controller, create_global, kubectl, until};
use fastrand::Rng;
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use serde_json::json;

use super::churn::Churn;
use crate::survivors::{PLUGIN_DIR, fresh_plugin};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    LedgerDeleted,
    DaemonDeleted,
    MpsServerKilled,
    PodDeletedByForce,
    NamespaceDeleted,
    KubeletKilled,
    NodeDeleted,
    SchedulerPaused,
    WritesRefused,
    LedgersUnwritable,
    PluginKilled,
    PluginMissing,
    CheckpointCorrupted,
    ControllerKilled,
    LeaderPaused,
    Reboot,
    ApiServerAway,
}

/// Each fault, its cards in the deck, about how many seconds it takes, and whether it restarts Aliquot.
const FAULTS: [(Fault, usize, u64, bool); 17] = [
    (Fault::LedgerDeleted, 5, 1, false),
    (Fault::DaemonDeleted, 5, 3, false),
    (Fault::MpsServerKilled, 5, 2, false),
    (Fault::PodDeletedByForce, 5, 1, false),
    (Fault::NamespaceDeleted, 1, 10, false),
    (Fault::KubeletKilled, 2, 10, false),
    (Fault::NodeDeleted, 1, 20, false),
    (Fault::SchedulerPaused, 2, 10, false),
    (Fault::WritesRefused, 4, 6, false),
    (Fault::LedgersUnwritable, 1, 20, false),
    (Fault::PluginKilled, 10, 5, true),
    (Fault::PluginMissing, 2, 20, true),
    (Fault::CheckpointCorrupted, 4, 5, true),
    (Fault::ControllerKilled, 10, 5, true),
    (Fault::LeaderPaused, 1, 30, true),
    (Fault::Reboot, 1, 30, true),
    (Fault::ApiServerAway, 1, 90, true),
];

const LEDGERS: (&str, &str) = ("aliquot.dev", "nodeallocationstates");

/// What the controller writes, by API group.
const WRITES: [(&str, &str); 4] = [
    LEDGERS,
    ("resource.k8s.io", "resourceclaims"),
    ("resource.k8s.io", "resourceclaims/status"),
    ("", "pods/status"),
];

/// Deals every fault before it repeats, but leaves out any that would take over a tenth of the run.
pub struct Deck {
    longest: u64,
    cards: Vec<(Fault, bool)>,
    rng: Rng,
}

impl Deck {
    pub fn new(run: Duration, rng: Rng) -> Self {
        Self {
            longest: (run.as_secs() / 10).max(1),
            cards: Vec::new(),
            rng,
        }
    }

    /// A calm draw passes over the faults that restart Aliquot.
    pub fn draw(&mut self, is_calm: bool) -> Fault {
        loop {
            match self.cards.pop() {
                Some((_, true)) if is_calm => {}
                Some((fault, _)) => return fault,
                None => {
                    for (fault, cards, seconds, restarts) in FAULTS {
                        if seconds <= self.longest {
                            self.cards.extend(vec![(fault, restarts); cards]);
                        }
                    }
                    self.rng.shuffle(&mut self.cards);
                }
            }
        }
    }
}

pub struct Scene<'a> {
    pub local: &'a Local,
    pub nodes: &'a [Node],
    /// The one to strike.
    pub node: &'a Node,
}

impl Scene<'_> {
    /// Strikes just after `stir`. Returns whether there was anything to strike.
    pub fn strike(
        &self,
        fault: Fault,
        churn: &mut Churn<'_>,
        stir: impl FnOnce(&mut Churn<'_>),
    ) -> bool {
        let Self { local, nodes, node } = *self;
        let _standby = match fault {
            Fault::PluginKilled | Fault::CheckpointCorrupted => {
                fresh_plugin(node);
                None
            }
            // Its next crash would be followed by a pause.
            Fault::ControllerKilled | Fault::ApiServerAway
                if controller::leader().restarts() > 0 =>
            {
                drop(controller::scale(nodes, 0));
                None
            }
            Fault::LeaderPaused => Some(controller::scale(nodes, 2)),
            _ => None,
        };
        let controller = format!("{SYSTEM_NAMESPACE}:aliquot-controller");
        // The refusal must be there before the new pods are.
        let _refusal = match fault {
            Fault::WritesRefused => Some(refuse_writes(&controller, churn.choose(&WRITES))),
            Fault::LedgersUnwritable => Some(refuse_writes(&controller, LEDGERS)),
            _ => None,
        };
        stir(churn);

        match fault {
            Fault::LedgerDeleted => {
                kubectl(&["delete", "nodeallocationstate", node.name(), "--wait=false"]);
            }
            Fault::DaemonDeleted => {
                let Some(daemon) = node.daemons().pop() else {
                    return false;
                };
                let delete = ["delete", "deployment", &daemon.name, "--ignore-not-found"];
                kubectl(&[&delete[..], &["--wait=false", "-n", SYSTEM_NAMESPACE]].concat());
            }
            Fault::MpsServerKilled => {
                let Some(server) = node.driver().mps_servers.pop() else {
                    return false;
                };
                // It may have been stopped meanwhile.
                node.sh(&format!("kill -KILL {} || true", server.pid));
            }
            Fault::PodDeletedByForce => churn.any_pod().delete_by_force(),
            Fault::NamespaceDeleted => churn.delete_a_namespace(),
            Fault::KubeletKilled => local.restart_kubelet(node),
            Fault::NodeDeleted => drop(local.delete_node(nodes, node)),
            Fault::SchedulerPaused => {
                let _paused = local.pause_scheduler(nodes);
                churn.replace_some();
                sleep(Duration::from_secs(9));
            }
            Fault::WritesRefused => sleep(Duration::from_secs(4)),
            // After 10 s the controller closes such a node.
            Fault::LedgersUnwritable => sleep(Duration::from_secs(15)),
            Fault::PluginKilled => local.crash(&node.plugin()),
            Fault::PluginMissing => {
                let refusal = refuse_writes("kube-system:daemon-set-controller", ("", "pods"));
                node.plugin().delete();
                until("the node to close", || node.ledger().spec.closed.is_some());
                let grants = node.grants().len();
                churn.replace_some();
                sleep(Duration::from_secs(3));
                assert!(node.grants().len() <= grants, "a closed node got a grant");
                drop(refusal);
                node.wait_until_registered();
            }
            Fault::CheckpointCorrupted => {
                let plugin = node.plugin();
                let _paused = local.pause(&plugin);
                node.sh(&format!("echo '{{\"vers' >{PLUGIN_DIR}/checkpoint.json"));
                local.crash(&plugin);
            }
            Fault::ControllerKilled => local.crash(&controller::leader()),
            Fault::LeaderPaused => {
                let old = controller::leader();
                let _paused = local.pause(&old);
                until("another leader", || {
                    controller::leader().name() != old.name()
                });
            }
            Fault::Reboot => local.reboot(nodes, node),
            Fault::ApiServerAway => {
                let _away = local.stop_api_server(nodes);
                sleep(Duration::from_secs(60));
            }
        }
        true
    }
}

/// Until the result is dropped, a policy refuses a service account's every write to a resource.
fn refuse_writes(account: &str, (group, resource): (&str, &str)) -> [Undo<'static>; 2] {
    let name = "soak-refusal";
    let rule = json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": ["*"]});
    let expression = format!("request.userInfo.username != 'system:serviceaccount:{account}'");
    let undo = [
        create_global::<ValidatingAdmissionPolicy>(json!({
            "metadata": {"name": name},
            "spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": expression}]},
        })),
        create_global::<ValidatingAdmissionPolicyBinding>(json!({
            "metadata": {"name": name},
            "spec": {"policyName": name, "validationActions": ["Deny"]},
        })),
    ];
    // The API server reloads its policies once a second.
    sleep(Duration::from_millis(1100));
    undo
}
