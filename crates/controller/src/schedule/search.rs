//! Asks the allocator where one pod fits among its feasible nodes, or why it fits on none.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Instant;

use aliquot_allocator::{Claim, NoFit, NodeId, Placement, Resources};
use aliquot_api::Measure;

use super::backoff::Backoff;
use super::filter::{Filter, Infeasible, check_open};
use crate::cache::CachedPod;
use crate::cluster::Cluster;
use crate::model::{CORDON, Node, Reason};
use crate::nodes::Outage;
use crate::quota::Limit;
use crate::request::Requests;
use crate::snapshot::{Allocator, Hold, Nodes, Snapshot};

/// The taints of a node whose kubelet is away.
const NOT_READY: [&str; 2] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];

/// A pod that needs GPUs.
#[derive(Clone, Copy, derive_new::new)]
pub struct Pending<'a> {
    pub pod: &'a CachedPod,
    pub requests: &'a Requests,
    pub backoff: &'a Backoff,
    pub cluster: &'a Cluster,
}

/// Why a pod has to wait.
pub struct Diagnosis {
    pub reason: Reason,
    pub message: String,
    /// When a node that has room for the pod may be tried again, or may be back.
    pub until: Option<Instant>,
    /// What the pod needs at least, if a limit stopped it.
    pub short_of: Option<(Measure, u64)>,
    /// A node that has room was ruled out by where other pods are.
    pub depends_on_neighbours: bool,
    /// The pod would hold GPUs, but other pods hold all that it could use.
    pub is_next_to_hold: bool,
}

pub struct Search<'a> {
    allocator: &'a mut Allocator,
    wanted: &'a aliquot_allocator::Pod,
    backoff: &'a Backoff,
    nodes: Feasibility<'a>,
    /// A node had room, but also an earlier grant of one of the claims.
    is_blocked_by_itself: bool,
}

/// Decides which nodes the pod may go to, and remembers why it ruled the others out.
struct Feasibility<'a> {
    index: &'a Nodes,
    cluster: &'a Cluster,
    /// If the pod is tied to a node, this has that node, or nothing if that is not served.
    pinned: Option<Vec<NodeId>>,
    /// `None` for a pod that is bound.
    filter: Option<Filter<'a>>,
    ruled_out: RefCell<BTreeMap<NodeId, Infeasible>>,
}

impl<'a> Search<'a> {
    /// `None` if one of the pod's volumes does not exist, so that it cannot run anywhere.
    pub fn new(pending: Pending<'a>, snapshot: &'a mut Snapshot) -> Option<Self> {
        let (pod, requests, cluster) = (pending.pod, pending.requests, pending.cluster);
        let (rules, index) = (pod.rules.as_deref(), &snapshot.nodes);
        let terms = cluster.cache.node_affinity(pod, rules)?;
        Some(Self {
            allocator: &mut snapshot.allocator,
            wanted: &requests.pod,
            backoff: pending.backoff,
            is_blocked_by_itself: false,
            nodes: Feasibility {
                index,
                cluster,
                pinned: (requests.node.as_ref()).map(|node| Vec::from_iter(index.id(node))),
                filter: rules.map(|rules| Filter::new(rules, &pod.info, terms, &cluster.cache)),
                ruled_out: RefCell::default(),
            },
        })
    }

    /// Nodes that have refused the pod are tried last, or it could go back and forth between two.
    /// The pod's allowance must be the least of `limits`.
    pub fn place(&mut self, limits: &[Limit]) -> Result<Placement, Diagnosis> {
        let (backoff, index, now) = (self.backoff, self.nodes.index, self.nodes.cluster.now);
        let pause = |node: &str| backoff.paused_until(node, now);
        let mut found =
            self.place_where(|node| !backoff.has_rejected(node) && pause(node).is_none());
        let mut paused = None;
        if found.is_none() && backoff.was_rejected() {
            found = self.place_where(|node| pause(node).is_none());
            let anywhere = found.is_none().then(|| self.place_where(|_| true));
            paused = anywhere.flatten().and_then(|it| pause(index.name(it.node)));
        }
        found.ok_or_else(|| self.diagnose(paused, limits))
    }

    fn diagnose(&mut self, paused: Option<Instant>, limits: &[Limit]) -> Diagnosis {
        let mut diagnosis = Diagnosis {
            reason: Reason::NoRoom,
            message: String::new(),
            is_next_to_hold: false,
            until: paused,
            short_of: None,
            // So far only nodes with room have been looked at, whereas an explanation looks at all.
            depends_on_neighbours: self.depends_on_neighbours(),
        };
        diagnosis.message = if paused.is_some() {
            diagnosis.reason = Reason::NodeRejected;
            let cause = self.backoff.last_cause();
            format!(
                "the pod had GPUs but could not run, so it gave them back, and will try again: {cause}"
            )
        } else if let Some((node, outage)) = self.outage_in_the_way() {
            (diagnosis.reason, diagnosis.until) =
                (Reason::PluginUnavailable, outage.awaited_until());
            let cause = outage.cause;
            format!("node {node} has room for the pod, but takes no new claims, because {cause}")
        } else if self.is_blocked_by_itself {
            "the node is still letting go of the claim's previous allocation".into()
        } else {
            let no_fit = (self.allocator).explain(self.wanted, |id| self.nodes.is_feasible(id));
            if let NoFit::OverAllowance { measure, needed } = &no_fit
                && let Some(limit) = limits.iter().find(|it| it.stops(measure, *needed))
            {
                let (reason, message) = limit.explain(*needed);
                (diagnosis.reason, diagnosis.short_of) = (reason, Some((measure.clone(), *needed)));
                message
            } else {
                self.explain(no_fit)
            }
        };
        diagnosis
    }

    fn explain(&mut self, mut no_fit: NoFit) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        for why in self.nodes.ruled_out.borrow().values() {
            *counts.entry(*why).or_default() += 1;
        }
        let is_lasting = |why: &_| matches!(why, Infeasible::Selector | Infeasible::Volumes);
        if !counts.keys().all(is_lasting) {
            no_fit.leave_the_wait_open();
        }
        let mut message = no_fit.to_string();
        let counts = Vec::from_iter(counts.iter().map(|(why, count)| format!("{count} {why}")));
        if !counts.is_empty() {
            message += &format!(". Nodes ruled out: {}", counts.join(", "));
        }
        if self.would_fit_on_a_cordoned_node() {
            message += ". Uncordoning a node would make room for the pod";
        }
        if self.nodes.pinned.is_some() {
            message +=
                ". The pod is tied to one node, by its nodeName or by a claim that is allocated";
        }
        message
    }

    /// Whether the pod fits one of `nodes`, or would but for where other pods are.
    pub fn might_fit(&mut self, nodes: &[NodeId]) -> bool {
        let placed =
            (self.allocator).place_among(self.wanted, nodes, |id| self.nodes.is_feasible(id));
        placed.is_some() || self.depends_on_neighbours()
    }

    /// The GPUs on which the pod would fit soonest, if they were left to empty.
    pub fn nearest(&mut self) -> Option<Hold> {
        let (node, gpus) =
            (self.allocator).nearest(self.wanted, |id| self.nodes.could_be_feasible(id))?;
        let node = self.nodes.index.name(node);
        Some(Hold::new(node, gpus, self.wanted.priority))
    }

    pub fn would_fit_but_for_holds(&mut self) -> bool {
        self.fits_once_vacated(self.wanted.resources)
    }

    /// Whether any feasible node has the GPUs for the pod, if they were idle.
    pub fn could_ever_fit(&mut self) -> bool {
        self.fits_once_vacated(Resources::default())
    }

    /// Whether evictions could make the node feasible, and it has not refused the pod lately.
    pub fn may_preempt_on(&self, id: NodeId) -> bool {
        (self.backoff).may_preempt_on(self.nodes.index.name(id), self.nodes.cluster.now)
            && self.nodes.could_be_feasible(id)
    }

    fn depends_on_neighbours(&self) -> bool {
        (self.nodes.ruled_out.borrow().values()).any(|why| why.is_about_neighbours())
    }

    fn would_fit_on_a_cordoned_node(&mut self) -> bool {
        let cordoned = self.nodes.ruled_out_for(|node, why| {
            why == Infeasible::Taint && node.taints.iter().any(|taint| taint.key == CORDON)
        });
        let nodes = &self.nodes;
        let is_feasible = |id| nodes.check_without(nodes.node(id), &[CORDON]).is_ok();
        let (allocator, wanted) = (&mut *self.allocator, self.wanted);
        !cordoned.is_empty()
            && allocator
                .place_among(wanted, &cordoned, is_feasible)
                .is_some()
    }

    /// A node that has room for the pod, but also an outage. One that may be back soon is preferred.
    fn outage_in_the_way(&mut self) -> Option<(&'a str, &'a Outage)> {
        let Feasibility { index, cluster, .. } = self.nodes;
        let closed = self.nodes.ruled_out_for(|node, why| match why {
            // These taints come with an outage, and hide it from a pod that does not tolerate them.
            Infeasible::Taint if cluster.nodes.outage(&node.name).is_some() => {
                self.nodes.check_without(node, &NOT_READY) == Err(Infeasible::Plugin)
            }
            _ => why == Infeasible::Plugin,
        });
        let is_awaited = |id: &NodeId| cluster.nodes.is_awaited(index.name(*id));
        let (awaited, given_up): (Vec<_>, Vec<_>) = closed.into_iter().partition(is_awaited);
        let groups = [awaited, given_up].into_iter();
        groups.filter(|ids| !ids.is_empty()).find_map(|ids| {
            let placement = self.allocator.place_among(self.wanted, &ids, |_| true)?;
            let node = index.name(placement.node);
            Some((node, cluster.nodes.outage(node)?))
        })
    }

    fn fits_once_vacated(&mut self, resources: Resources) -> bool {
        let outranking = aliquot_allocator::Pod {
            priority: i32::MAX,
            resources,
            ..self.wanted.clone()
        };
        let nearest = (self.allocator).nearest(&outranking, |id| self.nodes.could_be_feasible(id));
        nearest.is_some()
    }

    fn place_where(&mut self, is_allowed: impl Fn(&str) -> bool) -> Option<Placement> {
        let is_feasible = |id: NodeId| {
            let name = self.nodes.index.name(id);
            // A kubelet that has yet to let go of a claim would give its next pod the old GPUs.
            let still_has = |it: &Claim| self.nodes.cluster.ledgers.of(name).has(&it.claim.uid);
            let is_feasible = is_allowed(name) && self.nodes.is_feasible(id);
            let is_blocked = is_feasible && self.wanted.claims.iter().any(still_has);
            self.is_blocked_by_itself |= is_blocked;
            is_feasible && !is_blocked
        };
        match &self.nodes.pinned {
            Some(pinned) => self.allocator.place_among(self.wanted, pinned, is_feasible),
            None => self.allocator.place(self.wanted, is_feasible),
        }
    }
}

impl<'a> Feasibility<'a> {
    /// The snapshot is brought in line with the cache before any search.
    fn node(&self, id: NodeId) -> &'a Node {
        &self.cluster.cache.nodes[self.index.name(id)]
    }

    fn is_feasible(&self, id: NodeId) -> bool {
        let has_resources = |it: &Filter<'_>| self.note(id, it.check_resources(self.node(id)));
        self.could_be_feasible(id) && self.filter.as_ref().is_none_or(has_resources)
    }

    /// Whether the node would be feasible, if its pods gave up their host ports and other resources.
    fn could_be_feasible(&self, id: NodeId) -> bool {
        self.pinned.as_ref().is_none_or(|it| it.contains(&id))
            && self.note(id, self.check(self.node(id)))
    }

    fn note(&self, id: NodeId, result: Result<(), Infeasible>) -> bool {
        (result.map_err(|why| self.ruled_out.borrow_mut().insert(id, why))).is_ok()
    }

    /// The nodes that this search has ruled out for a taint or an outage, and which pass `test`.
    fn ruled_out_for(&self, test: impl Fn(&Node, Infeasible) -> bool) -> Vec<NodeId> {
        let all = self.ruled_out.borrow();
        let such = all.iter().filter(|(id, why)| {
            matches!(why, Infeasible::Taint | Infeasible::Plugin) && test(self.node(**id), **why)
        });
        such.map(|(id, _)| *id).collect()
    }

    /// Checks the node as it would be without the taints that have these keys.
    fn check_without(&self, node: &Node, keys: &[&str]) -> Result<(), Infeasible> {
        let mut node = node.clone();
        node.taints.retain(|taint| !keys.contains(&&*taint.key));
        self.check(&node)
    }

    fn check(&self, node: &Node) -> Result<(), Infeasible> {
        (self.filter.as_ref()).map_or(Ok(()), |filter| filter.check(node))?;
        check_open(&node.name, self.cluster)
    }
}
