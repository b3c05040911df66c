//! Closes a node to new claims while its driver is upgraded, while another system has its GPUs, while
//! an autoscaler removes it, or during one of its plugin's [outages](super::outages).

use std::collections::{BTreeMap, HashMap};

use aliquot_api::{
    ClosedFor, Closure, DEVICE_PLUGIN_LABEL, ENABLED_LABEL, SKIP_PLUGIN_VALIDATION, Upgrade,
    removing_autoscaler,
};
use kube::runtime::events::EventType;
use tracing::info;

use super::State;
use super::outages::{Outage, Stage};
use crate::objects::{Foothold, Key, Ledger, Node};
use crate::writes::{Edit, News, Subject, Write};

/// mig-manager writes the first of these labels, and the GPU Operator runs it by the second. The
/// second alone means nothing: it is set even where mig-manager is switched off.
const MIG_STATE: &str = "nvidia.com/mig.config.state";
const MIG_MANAGER: &str = "nvidia.com/gpu.deploy.mig-manager";

/// Those that advertise come before those that hold, since stopping them comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rival {
    Slice(Key),
    Claim(Key),
    Pod(Key),
}

/// On every node, since one may be handed to Aliquot at any time.
#[derive(Default)]
pub struct Rivals {
    nodes: HashMap<Rival, String>,
    on: HashMap<String, BTreeMap<Rival, Box<[String]>>>,
}

impl Rivals {
    pub fn slices(&self) -> Vec<Key> {
        let slices = self.nodes.keys().filter_map(|rival| match rival {
            Rival::Slice(key) => Some(key.clone()),
            _ => None,
        });
        slices.collect()
    }

    fn closure(&self, node: &Node) -> Option<Closure> {
        let closure = |reason, cause: String, fix: &str| Closure {
            reason,
            cause,
            fix: fix.into(),
        };
        let advertised = |cause, system| {
            let fix = format!(
                "keep that {system} off the node, or remove the node's label {ENABLED_LABEL}"
            );
            closure(ClosedFor::GpusAdvertised, cause, &fix)
        };
        if let Some((name, _)) = node.rival_resources.iter().find(|(_, has_any)| *has_any) {
            let cause = format!("a device plugin offers its GPUs as {name}");
            if !has_label(node, DEVICE_PLUGIN_LABEL, "true") {
                return Some(advertised(cause, "plugin"));
            }
            let fix = format!(
                "{SKIP_PLUGIN_VALIDATION}, and label the node {DEVICE_PLUGIN_LABEL}=false; \
                 or remove the node's label {ENABLED_LABEL}"
            );
            return Some(closure(ClosedFor::GpusAdvertised, cause, &fix));
        }
        if node.labels.contains_key(MIG_STATE) && !has_label(node, MIG_MANAGER, "false") {
            let cause = "NVIDIA's mig-manager manages its GPUs";
            let fix = format!("stop mig-manager there, and label the node {MIG_MANAGER}=false");
            return Some(closure(ClosedFor::MigManager, cause.into(), &fix));
        }
        let held = |holder: String, name: &str| {
            let cause = format!("{holder} holds its GPUs through {name}");
            closure(
                ClosedFor::GpusHeld,
                cause,
                "delete that, or wait for it to end",
            )
        };
        // A kubelet admits a pod that asks for a resource which the node has never had, and gives
        // it nothing. Any tenant could close a node that way.
        let was_offered = |name: &&String| node.rival_resources.iter().any(|(had, _)| had == *name);
        let mut rivals = self.on.get(&node.name)?.iter();
        rivals.find_map(|(rival, names)| match rival {
            Rival::Slice(_) => {
                let cause = format!("the DRA driver {} offers its GPUs", names.first()?);
                Some(advertised(cause, "driver"))
            }
            Rival::Claim(key) => Some(held(format!("claim {key}"), names.first()?)),
            Rival::Pod(key) => Some(held(format!("pod {key}"), names.iter().find(was_offered)?)),
        })
    }
}

fn has_label(node: &Node, key: &str, value: &str) -> bool {
    node.labels.get(key).is_some_and(|found| found == value)
}

/// The plugin goes on vacating between the driver pod's tries, when the node has no mark.
fn upgrade_closure(node: &Node, is_vacating: bool) -> Option<Closure> {
    const REPLACING: (&str, &str) = (
        "is replacing the NVIDIA driver",
        "the log of the node's driver pod, and the events of the pods that still have claims there",
    );
    let (cause, evidence) = match node.upgrade {
        _ if is_vacating => REPLACING,
        None => return None,
        Some(Upgrade::Waiting | Upgrade::Unloading) => REPLACING,
        Some(Upgrade::Restarting | Upgrade::Starting) => (
            "is starting the NVIDIA driver's pod",
            "the log of the node's driver pod",
        ),
        Some(Upgrade::Validating) => (
            "is validating the NVIDIA driver",
            "kubectl aliquot doctor, and the log of the node's validator pod",
        ),
    };
    Some(Closure {
        reason: ClosedFor::DriverUpgrade,
        cause: format!("the GPU Operator {cause}"),
        fix: format!("wait; if it lasts, see {evidence}"),
    })
}

/// No annotation stops a removal that has begun, and a pod may tolerate its taint.
fn scale_down_closure(node: &Node) -> Option<Closure> {
    Some(Closure {
        reason: ClosedFor::ScaleDown,
        cause: format!("{} is removing it", removing_autoscaler(&node.taints)?),
        fix: "wait; if it lasts, see the node's events, and the autoscaler's log".into(),
    })
}

impl State {
    pub(super) fn put_rival(&mut self, rival: Rival, foothold: Option<Box<Foothold>>) {
        let Rivals { nodes, on } = &mut self.rivals;
        if let Some(node) = nodes.remove(&rival) {
            let others = on.entry(node.clone()).or_default();
            others.remove(&rival);
            if others.is_empty() {
                on.remove(&node);
            }
            self.stale_nodes.insert(node);
        }
        if let Some(Foothold { node, names }) = foothold.map(|foothold| *foothold) {
            nodes.insert(rival.clone(), node.clone());
            on.entry(node.clone()).or_default().insert(rival, names);
            self.stale_nodes.insert(node);
        }
    }

    /// The search goes by what is in memory. The ledger's copy is for people.
    pub(super) fn review_closure(&mut self, name: &str) {
        self.review_outage(name);
        let node = self.around.nodes.get(name).filter(|node| node.is_served());
        let ledger = self.fleet.site(name).book.stored();
        let is_vacating = ledger.is_some_and(|ledger| ledger.status.vacating);
        let closure = node.and_then(|node| {
            upgrade_closure(node, is_vacating)
                .or_else(|| scale_down_closure(node))
                .or_else(|| self.rivals.closure(node))
        });
        let outage = self.outages.get(name).filter(|_| closure.is_none());
        let may_pass = outage.is_some_and(|outage| outage.stage == Stage::New);
        let closure = closure.or(outage.map(Outage::closure));
        let reason = closure.as_ref().map(|closure| closure.reason);
        if super::observe::replace(&mut self.around.closures, name.into(), reason) {
            self.fleet.open(name);
        }
        let book = &mut self.fleet.site(name).book;
        let is_outdated =
            |ledger: &Ledger| ledger.closed != closure && (ledger.closed.is_some() || !may_pass);
        if book.is_idle() && book.stored().is_some_and(is_outdated) {
            book.queue(Edit::Close(closure));
        }
    }

    /// Follows the ledger's write, so that a new leader does not say it again.
    pub(super) fn announce_closure(&mut self, node: &str, closure: Option<&Closure>) {
        let (type_, reason, message) = match closure {
            Some(Closure { reason, cause, fix }) => (
                EventType::Warning,
                format!("{reason:?}"),
                format!("the node takes no new claims, because {cause}. Fix: {fix}"),
            ),
            None => (
                EventType::Normal,
                "Reopened".into(),
                "the node takes claims again".into(),
            ),
        };
        info!(node, reason, detail = message, "node opened or closed");
        self.writes.push(Write::Tell(Box::new(News {
            about: Subject::Node(node.into()),
            type_,
            reason,
            message,
        })));
    }
}
