//! Tracks the other systems that hand out a node's GPUs.

use std::collections::{BTreeMap, HashMap};

use aliquot_api::{ClosedFor, Closure, DEVICE_PLUGIN_LABEL, ENABLED_LABEL, SKIP_PLUGIN_VALIDATION};

use super::groups::edit_group;
use crate::model::{Key, Node, OtherGpus};
use crate::work::Work;

/// mig-manager writes the first of these labels, and the GPU Operator runs it by the second. The
/// second alone means nothing: it is set even where mig-manager is switched off.
const MIG_STATE: &str = "nvidia.com/mig.config.state";
const MIG_MANAGER: &str = "nvidia.com/gpu.deploy.mig-manager";

/// An object that shows another system at work. Slices sort first, because an admin must stop a
/// driver before it helps to delete its claims and pods.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Sign {
    Slice(Key),
    Claim(Key),
    Pod(Key),
}

/// This covers all nodes, since any may be handed to Aliquot at any time.
#[derive(Default)]
pub struct OtherSystems {
    nodes: HashMap<Sign, String>,
    on: HashMap<String, BTreeMap<Sign, Box<[String]>>>,
}

impl OtherSystems {
    pub fn slices(&self) -> impl Iterator<Item = Key> {
        self.nodes.keys().filter_map(|sign| match sign {
            Sign::Slice(key) => Some(key.clone()),
            _ => None,
        })
    }

    pub fn put(&mut self, sign: Sign, gpus: Option<Box<OtherGpus>>, work: &mut Work) {
        if let Some(node) = self.nodes.remove(&sign) {
            edit_group(&mut self.on, node.clone(), |signs| signs.remove(&sign));
            work.reconcile(&node);
        }
        if let Some(OtherGpus { node, names }) = gpus.map(|gpus| *gpus) {
            work.reconcile(&node);
            self.nodes.insert(sign.clone(), node.clone());
            self.on.entry(node).or_default().insert(sign, names);
        }
    }

    /// Why another system closes the node to new claims, if one does.
    pub fn closure(&self, node: &Node) -> Option<Closure> {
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
        if let Some((name, _)) = node.device_plugin_gpus.iter().find(|(_, has_any)| *has_any) {
            let cause = format!("a device plugin offers its GPUs as {name}");
            if !node.has_label(DEVICE_PLUGIN_LABEL, "true") {
                return Some(advertised(cause, "plugin"));
            }
            let fix = format!(
                "{SKIP_PLUGIN_VALIDATION}, and label the node {DEVICE_PLUGIN_LABEL}=false; \
                 or remove the node's label {ENABLED_LABEL}"
            );
            return Some(closure(ClosedFor::GpusAdvertised, cause, &fix));
        }
        if node.labels.contains_key(MIG_STATE) && !node.has_label(MIG_MANAGER, "false") {
            let cause = "NVIDIA's mig-manager manages its GPUs";
            let fix = format!("stop mig-manager there, and label the node {MIG_MANAGER}=false");
            return Some(closure(ClosedFor::MigManager, cause.into(), &fix));
        }
        let held = |holder: String, name: &str| {
            let cause = format!("{holder} holds its GPUs through {name}");
            let fix = "delete that, or wait for it to end";
            closure(ClosedFor::GpusHeld, cause, fix)
        };
        // A kubelet admits a pod that asks for a resource which the node has never had, and gives
        // it nothing. Any tenant could close a node that way.
        let was_offered =
            |name: &&String| node.device_plugin_gpus.iter().any(|(had, _)| had == *name);
        let mut signs = self.on.get(&node.name)?.iter();
        signs.find_map(|(sign, names)| match sign {
            Sign::Slice(_) => {
                let cause = format!("the DRA driver {} offers its GPUs", names.first()?);
                Some(advertised(cause, "driver"))
            }
            Sign::Claim(key) => Some(held(format!("claim {key}"), names.first()?)),
            Sign::Pod(key) => Some(held(format!("pod {key}"), names.iter().find(was_offered)?)),
        })
    }
}
