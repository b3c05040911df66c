//! One pod's test of nodes. What depends on other pods is counted once, when it is first needed.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use aliquot_api::ClosedFor;

use super::beside::amount_of;
use super::rules::Spread;
use super::{Labels, NodeTerms, OtherResources, PodTerm, Profile, Residents, Rules};
use crate::objects::Node;

/// The rest of the cluster.
#[derive(Debug, Default)]
pub struct Surroundings {
    pub nodes: HashMap<String, Node>,
    pub namespaces: HashMap<String, Labels>,
    pub residents: Residents,
    /// The nodes that take no new claims.
    pub closures: HashMap<String, ClosedFor>,
    /// Those whose ledgers cannot be written, not even to close them.
    pub unwritable: BTreeSet<String>,
}

impl Surroundings {
    pub fn check_open(&self, node: &Node) -> Result<(), Unsuited> {
        match self.closures.get(&node.name) {
            None if self.unwritable.contains(&node.name) => Err(Unsuited::Unwritable),
            None => Ok(()),
            Some(ClosedFor::DriverUpgrade) => Err(Unsuited::DriverUpgrade),
            Some(ClosedFor::PluginUnavailable) => Err(Unsuited::Plugin),
            Some(ClosedFor::ScaleDown) => Err(Unsuited::ScaleDown),
            Some(_) => Err(Unsuited::Rival),
        }
    }
}

/// Why a node does not suit a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unsuited {
    #[error("not matching the pod's node selector or affinity")]
    Selector,
    #[error("tainted, cordoned or not ready")]
    Taint,
    #[error("out of reach of the pod's volumes or other claims")]
    Reach,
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
    Rival,
    #[error("with a ledger that cannot be written (the controller's log says why)")]
    Unwritable,
    #[error("without a working kubelet plugin (kubectl aliquot doctor says why)")]
    Plugin,
    #[error("being removed by an autoscaler")]
    ScaleDown,
}

impl Unsuited {
    /// Whether another pod could change this, by coming or by going.
    pub fn is_about_neighbours(self) -> bool {
        matches!(
            self,
            Self::Affinity
                | Self::AntiAffinity
                | Self::Spread
                | Self::HostPort
                | Self::OtherResource
        )
    }
}

pub struct Filter<'a> {
    rules: &'a Rules,
    profile: &'a Profile,
    /// Where the pod's volumes and other drivers' devices can be used.
    reach: Vec<&'a NodeTerms>,
    around: &'a Surroundings,
    neighbours: OnceCell<Neighbours<'a>>,
    /// Those of the pod's other resources that some node has.
    advertised: OnceCell<OtherResources>,
}

/// Values of a topology key.
type Domains<'a> = HashSet<&'a str>;

struct Neighbours<'a> {
    /// For each affinity term. `None` lets the first of a group that wants to be together go anywhere.
    near: Option<Vec<Domains<'a>>>,
    /// By topology key.
    banned: BTreeMap<&'a str, Domains<'a>>,
    /// For each spread constraint, the domains that can take one pod more.
    open: Vec<Domains<'a>>,
}

impl<'a> Filter<'a> {
    /// The pod must not be among the residents itself.
    pub fn new(
        rules: &'a Rules,
        profile: &'a Profile,
        reach: Vec<&'a NodeTerms>,
        around: &'a Surroundings,
    ) -> Self {
        Self {
            rules,
            profile,
            reach,
            around,
            neighbours: OnceCell::new(),
            advertised: OnceCell::new(),
        }
    }

    pub fn check(&self, node: &Node) -> Result<(), Unsuited> {
        let ensure = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        ensure(self.rules.selects(node), Unsuited::Selector)?;
        ensure(self.rules.tolerates(node), Unsuited::Taint)?;
        let reached = self
            .reach
            .iter()
            .all(|terms| terms.matches(&node.name, &node.labels));
        ensure(reached, Unsuited::Reach)?;

        let Neighbours { near, banned, open } = self.neighbours.get_or_init(|| Neighbours {
            near: self.near(),
            banned: self.banned(),
            open: self
                .rules
                .spreads
                .iter()
                .map(|spread| self.open(spread))
                .collect(),
        });
        let is_in = |key: &str, domains: &Domains<'_>| {
            domain(node, key).is_some_and(|d| domains.contains(d))
        };
        let is_near = self
            .rules
            .affinity
            .iter()
            .enumerate()
            .all(|(at, term)| match near {
                Some(near) => is_in(&term.topology_key, &near[at]),
                None => node.labels.contains_key(&term.topology_key),
            });
        ensure(is_near, Unsuited::Affinity)?;
        ensure(
            !banned.iter().any(|(key, domains)| is_in(key, domains)),
            Unsuited::AntiAffinity,
        )?;
        let mut spreads = self.rules.spreads.iter().zip(open);
        ensure(
            spreads.all(|(spread, open)| is_in(&spread.term.topology_key, open)),
            Unsuited::Spread,
        )
    }

    /// The test that a node may pass once some of its pods have left. A resource that no node has is
    /// left to the scheduler, which may get it from DRA or an extender.
    pub fn check_beside_residents(&self, node: &Node) -> Result<(), Unsuited> {
        let wanted = self.advertised.get_or_init(|| {
            let is_advertised = |(name, _): &&(Box<str>, u64)| {
                let mut nodes = self.around.nodes.values();
                nodes.any(|node| amount_of(&node.other_allocatable, name) > 0)
            };
            let all = self.profile.other_resources.iter();
            all.filter(is_advertised).cloned().collect()
        });
        if wanted.is_empty() && self.profile.host_ports.is_empty() {
            return Ok(());
        }
        let others = self.around.residents.on(&node.name);
        (self.profile).fits_beside(others.map(|(_, pod)| &*pod.profile), node, wanted)
    }

    /// Whether `other` is such a pod as this one has to be near.
    pub fn is_drawn_to(&self, other: &Profile) -> bool {
        let terms = &self.rules.affinity;
        !terms.is_empty() && terms.iter().all(|term| self.matches(term, other))
    }

    fn near(&self) -> Option<Vec<Domains<'a>>> {
        let terms = &self.rules.affinity;
        // As in the scheduler, one pod has to match every term.
        let wanted = |profile: &Profile| terms.is_empty() || self.is_drawn_to(profile);
        let domains = |term: &'a PodTerm| {
            self.domains(&term.topology_key, self.homes_of(wanted))
                .collect()
        };
        let near: Vec<Domains<'a>> = terms.iter().map(domains).collect();
        (!near.iter().all(HashSet::is_empty) || !wanted(self.profile)).then_some(near)
    }

    fn banned(&self) -> BTreeMap<&'a str, Domains<'a>> {
        let mut banned = BTreeMap::<_, Domains<'a>>::new();
        for term in &self.profile.anti_affinity {
            let homes = self.homes_of(|profile| self.matches(term, profile));
            banned
                .entry(&*term.topology_key)
                .or_default()
                .extend(self.domains(&term.topology_key, homes));
        }
        for (profile, homes) in self.around.residents.repelling() {
            for term in profile
                .anti_affinity
                .iter()
                .filter(|term| self.matches(term, self.profile))
            {
                let domains = self.domains(&term.topology_key, homes.iter());
                banned
                    .entry(&*term.topology_key)
                    .or_default()
                    .extend(domains);
            }
        }
        banned
    }

    fn open(&self, spread: &'a Spread) -> Domains<'a> {
        let counts_for = |node: &'a Node| {
            let counts = (!spread.honours_affinity || self.rules.selects(node))
                && (!spread.honours_taints || self.rules.tolerates(node))
                && self
                    .rules
                    .spreads
                    .iter()
                    .all(|any| node.labels.contains_key(&any.term.topology_key));
            domain(node, &spread.term.topology_key).filter(|_| counts)
        };
        let nodes = &self.around.nodes;
        let mut counts: HashMap<_, _> = nodes
            .values()
            .filter_map(counts_for)
            .map(|d| (d, 0))
            .collect();
        for (home, pods) in self.homes_of(|p| !p.terminating && self.matches(&spread.term, p)) {
            if let Some(domain) = nodes.get(home).and_then(counts_for) {
                *counts.entry(domain).or_default() += pods;
            }
        }

        let least = counts
            .values()
            .copied()
            .min()
            .filter(|_| counts.len() >= spread.min_domains);
        let most = least.unwrap_or(0) + spread.max_skew;
        let itself = usize::from(self.matches(&spread.term, self.profile));
        counts
            .into_iter()
            .filter(|(_, pods)| pods + itself <= most)
            .map(|(domain, _)| domain)
            .collect()
    }

    fn matches(&self, term: &PodTerm, pod: &Profile) -> bool {
        term.matches(
            &pod.labels,
            &pod.namespace,
            self.around.namespaces.get(&pod.namespace),
        )
    }

    /// Nodes, each with a count of such pods on it.
    fn homes_of(
        &self,
        such: impl Fn(&Profile) -> bool,
    ) -> impl Iterator<Item = (&'a String, &'a usize)> {
        self.around
            .residents
            .all()
            .filter(move |(profile, _)| such(profile))
            .flat_map(|(_, homes)| homes)
    }

    fn domains(
        &self,
        key: &str,
        homes: impl Iterator<Item = (&'a String, &'a usize)>,
    ) -> impl Iterator<Item = &'a str> {
        homes.filter_map(move |(home, _)| domain(self.around.nodes.get(home)?, key))
    }
}

fn domain<'a>(node: &'a Node, topology_key: &str) -> Option<&'a str> {
    node.labels.get(topology_key).map(String::as_str)
}
