//! Which nodes are feasible for a pod, by kube-scheduler's hard rules.
//!
//! The scheduler keeps the last word, so a rule that is missing here costs a retry and no more.

#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use aliquot_api::ClosedFor;

use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::model::{Node, NodeTerms, OtherResources, PodInfo, PodTerm, Rules, Spread, amount_of};

/// Why a node is not feasible for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Infeasible {
    #[error("not matching the pod's node selector or affinity")]
    Selector,
    #[error("tainted, cordoned or not ready")]
    Taint,
    #[error("out of reach of the pod's volumes or other claims")]
    Volumes,
    #[error("against pod affinity")]
    Affinity,
    #[error("against pod anti-affinity")]
    AntiAffinity,
    #[error("against the pod's topology spread")]
    Spread,
    #[error("with one of the pod's host ports in use")]
    HostPort,
    #[error("short of an extended resource, huge pages or ephemeral storage")]
    OtherResource,
    #[error("having the NVIDIA driver replaced (kubectl aliquot doctor says which)")]
    DriverUpgrade,
    #[error("in use by another GPU system (kubectl aliquot doctor gives the fix)")]
    OtherSystem,
    #[error("with a ledger that cannot be written (the controller's log says why)")]
    Unwritable,
    #[error("without a working kubelet plugin (kubectl aliquot doctor says why)")]
    Plugin,
    #[error("being removed by an autoscaler")]
    ScaleDown,
}

impl Infeasible {
    /// Whether another pod could change this, by coming or by going.
    pub fn is_about_neighbours(self) -> bool {
        use Infeasible::*;
        [Affinity, AntiAffinity, Spread, HostPort, OtherResource].contains(&self)
    }
}

/// The pod must not be counted on any node itself.
#[derive(derive_new::new)]
pub struct Filter<'a> {
    rules: &'a Rules,
    info: &'a PodInfo,
    /// Where the pod's volumes and other drivers' devices can be used.
    terms: Vec<&'a NodeTerms>,
    cache: &'a Cache,
    #[new(default)]
    neighbours: OnceCell<Neighbours<'a>>,
    /// Those of the pod's other resources that some node has.
    #[new(default)]
    advertised: OnceCell<OtherResources>,
}

/// Values of a topology key.
type Domains<'a> = HashSet<&'a str>;

/// A node's name, and how many pods of some kind it has.
type NodeCount<'a> = (&'a String, &'a u64);

struct Neighbours<'a> {
    /// The domains that meet each affinity term. With `None`, the pod is the first of a group that
    /// wants to be together, and may go anywhere.
    near: Option<Vec<Domains<'a>>>,
    /// The domains that anti-affinity rules out, by topology key.
    banned: BTreeMap<&'a str, Domains<'a>>,
    /// For each spread constraint, the domains that can take one pod more.
    open: Vec<Domains<'a>>,
}

impl<'a> Filter<'a> {
    pub fn check(&self, node: &Node) -> Result<(), Infeasible> {
        let ensure = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let rules = self.rules;
        ensure(rules.selects(node), Infeasible::Selector)?;
        ensure(rules.tolerates(node), Infeasible::Taint)?;
        let matches = |terms: &&NodeTerms| terms.matches(&node.name, &node.labels);
        ensure(self.terms.iter().all(matches), Infeasible::Volumes)?;

        let Neighbours { near, banned, open } = self.neighbours.get_or_init(|| Neighbours {
            near: self.near(),
            banned: self.banned(),
            open: rules.spreads.iter().map(|it| self.open(it)).collect(),
        });
        let is_in = |key: &str, all: &Domains| domain(node, key).is_some_and(|it| all.contains(it));
        let mut terms = rules.affinity.iter().enumerate();
        let is_near = terms.all(|(at, term)| match near {
            Some(near) => is_in(&term.topology_key, &near[at]),
            None => node.labels.contains_key(&term.topology_key),
        });
        ensure(is_near, Infeasible::Affinity)?;
        let is_banned = banned.iter().any(|(key, domains)| is_in(key, domains));
        ensure(!is_banned, Infeasible::AntiAffinity)?;
        let mut spreads = rules.spreads.iter().zip(open);
        let is_spread = spreads.all(|(spread, open)| is_in(&spread.term.topology_key, open));
        ensure(is_spread, Infeasible::Spread)
    }

    /// Checks what preemption could change: host ports and other resources. A resource that no node
    /// has is left to the scheduler, which may get it from DRA or an extender.
    pub fn check_resources(&self, node: &Node) -> Result<(), Infeasible> {
        let wanted = self.advertised.get_or_init(|| {
            let nodes = &self.cache.nodes;
            let is_advertised =
                |(name, _): &&(Box<str>, _)| nodes.values().any(|it| it.offers(name));
            let all = self.info.other_resources.iter();
            all.filter(is_advertised).cloned().collect()
        });
        if wanted.is_empty() && self.info.host_ports.is_empty() {
            return Ok(());
        }
        let others = self.cache.pods_by_node.on(&node.name);
        fits_beside(self.info, wanted, node, others.map(|(_, pod)| &*pod.info))
    }

    pub fn has_affinity_for(&self, other: &PodInfo) -> bool {
        let terms = &self.rules.affinity;
        !terms.is_empty() && terms.iter().all(|term| self.matches(term, other))
    }

    fn near(&self) -> Option<Vec<Domains<'a>>> {
        let terms = &self.rules.affinity;
        // As in the scheduler, one pod has to match every term.
        let wanted = |info: &PodInfo| terms.is_empty() || self.has_affinity_for(info);
        let domains = |term| self.domains(term, self.nodes_with(wanted));
        let near: Vec<Domains<'a>> = terms.iter().map(domains).collect();
        (!near.iter().all(HashSet::is_empty) || !wanted(self.info)).then_some(near)
    }

    fn banned(&self) -> BTreeMap<&'a str, Domains<'a>> {
        let mut banned = BTreeMap::<_, Domains<'a>>::new();
        let mut ban = |term: &'a PodTerm, domains| {
            let key = &*term.topology_key;
            banned.entry(key).or_default().extend(domains);
        };
        for term in &self.info.anti_affinity {
            let nodes = self.nodes_with(|info| self.matches(term, info));
            ban(term, self.domains(term, nodes));
        }
        for (info, nodes) in self.cache.pods_by_node.with_anti_affinity() {
            let terms = info.anti_affinity.iter();
            for term in terms.filter(|term| self.matches(term, self.info)) {
                ban(term, self.domains(term, nodes.iter()));
            }
        }
        banned
    }

    fn open(&self, spread: &'a Spread) -> Domains<'a> {
        let (rules, nodes) = (self.rules, &self.cache.nodes);
        let counts_for = |node: &'a Node| {
            let has_key = |any: &Spread| node.labels.contains_key(&any.term.topology_key);
            let counts = (!spread.honours_affinity || rules.selects(node))
                && (!spread.honours_taints || rules.tolerates(node))
                && rules.spreads.iter().all(has_key);
            domain(node, &spread.term.topology_key).filter(|_| counts)
        };
        let domains = nodes.values().filter_map(counts_for);
        let mut counts: HashMap<_, _> = domains.map(|domain| (domain, 0)).collect();
        let is_counted = |pod: &PodInfo| !pod.is_terminating() && self.matches(&spread.term, pod);
        for (node, pods) in self.nodes_with(is_counted) {
            if let Some(domain) = nodes.get(node).and_then(counts_for) {
                *counts.entry(domain).or_default() += pods;
            }
        }

        let has_enough = counts.len() >= spread.min_domains;
        let least = counts.values().copied().min().filter(|_| has_enough);
        let most = least.unwrap_or(0) + spread.max_skew as u64;
        let itself = u64::from(self.matches(&spread.term, self.info));
        counts.retain(|_, pods| *pods + itself <= most);
        counts.into_keys().collect()
    }

    fn matches(&self, term: &PodTerm, pod: &PodInfo) -> bool {
        let namespace_labels = self.cache.namespaces.get(&pod.namespace);
        term.matches(&pod.labels, &pod.namespace, namespace_labels)
    }

    /// The nodes that have such pods, with how many each has.
    fn nodes_with(&self, such: impl Fn(&PodInfo) -> bool) -> impl Iterator<Item = NodeCount<'a>> {
        let groups = self.cache.pods_by_node.all();
        let groups = groups.filter(move |(info, _)| such(info));
        groups.flat_map(|(_, nodes)| nodes)
    }

    fn domains(&self, term: &PodTerm, nodes: impl Iterator<Item = NodeCount<'a>>) -> Domains<'a> {
        let nodes = nodes.filter_map(|(node, _)| self.cache.nodes.get(node));
        Domains::from_iter(nodes.filter_map(|node| domain(node, &term.topology_key)))
    }
}

/// Checks that the node takes new claims at all.
pub fn check_open(node: &str, cluster: &Cluster) -> Result<(), Infeasible> {
    match cluster.nodes.closed_for(node) {
        None if cluster.ledgers.fence.is_unwritable(node) => Err(Infeasible::Unwritable),
        None => Ok(()),
        Some(ClosedFor::DriverUpgrade) => Err(Infeasible::DriverUpgrade),
        Some(ClosedFor::PluginUnavailable) => Err(Infeasible::Plugin),
        Some(ClosedFor::ScaleDown) => Err(Infeasible::ScaleDown),
        Some(_) => Err(Infeasible::OtherSystem),
    }
}

/// Checks that `others` leave `pod` its host ports on `node`, and enough of the `wanted` resources.
pub fn fits_beside<'a>(
    pod: &PodInfo,
    wanted: &OtherResources,
    node: &Node,
    others: impl Iterator<Item = &'a PodInfo> + Clone,
) -> Result<(), Infeasible> {
    let taken = others.clone().flat_map(|other| &other.host_ports);
    if (pod.host_ports.iter()).any(|port| taken.clone().any(|other| port.clashes_with(other))) {
        return Err(Infeasible::HostPort);
    }
    for (name, needed) in wanted {
        let used = (others.clone()).map(|other| amount_of(&other.other_resources, name));
        if used.fold(*needed, u64::saturating_add) > amount_of(&node.other_allocatable, name) {
            return Err(Infeasible::OtherResource);
        }
    }
    Ok(())
}

fn domain<'a>(node: &'a Node, topology_key: &str) -> Option<&'a str> {
    node.labels.get(topology_key).map(String::as_str)
}
