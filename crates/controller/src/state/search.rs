//! Asks the allocator about one pod, among the nodes that suit it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use aliquot_allocator::{Claim, Cluster, NoFit, NodeId, Placement, Resources};
use aliquot_api::Measure;

use super::State;
use super::allow::Cap;
use super::fleet::Site;
use super::outages::{Cause, Outages};
use super::queue::Hold;
use super::refusals::Refusals;
use crate::objects::{Key, Node};
use crate::suit::{Filter, Surroundings, Unsuited};
use crate::wants::Needs;

/// The taint of a node that is cordoned.
const CORDON: &str = "node.kubernetes.io/unschedulable";

/// The taints of a node whose kubelet is away.
const NOT_READY: [&str; 2] = [
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];

pub struct Search<'a> {
    cluster: &'a mut Cluster,
    ask: &'a aliquot_allocator::Pod,
    refusals: &'a Refusals,
    sites: &'a HashMap<String, Site>,
    outages: &'a Outages,
    nodes: Nodes<'a>,
    /// A node had room, but also an earlier grant of one of the claims.
    blocked_by_itself: bool,
    /// What the last explanation found the allowance to lack.
    pub short_of: Option<(Measure, u64)>,
}

/// Decides which nodes the pod may go to.
struct Nodes<'a> {
    names: &'a [String],
    around: &'a Surroundings,
    /// The only nodes that it can go to, if its place is settled: one, or none.
    pinned: Option<Vec<NodeId>>,
    /// `None` for a pod that is bound.
    filter: Option<Filter<'a>>,
    unsuited: RefCell<BTreeMap<NodeId, Unsuited>>,
}

/// Why a pod has to wait.
pub enum Wait {
    NoRoom,
    /// Only a node that refused it not long ago has room.
    Refused {
        until: Instant,
    },
    /// Only a node whose plugin is unavailable has room. It may be back before `until`.
    Outage {
        node: String,
        cause: Cause,
        until: Option<Instant>,
    },
}

impl State {
    /// `None` if one of the pod's volumes does not exist, so that it cannot run anywhere.
    pub(super) fn search<'a>(&'a mut self, key: &Key, needs: &'a Needs) -> Option<Search<'a>> {
        let entry = self.pods.get(key)?;
        let rules = entry.pod.rules.as_deref();
        let reach = self.storage.reach(key, &entry.pod, rules, &self.claims)?;
        let pinned = needs
            .node
            .as_ref()
            .map(|node| Vec::from_iter(self.fleet.id(node)));
        Some(Search {
            cluster: &mut self.fleet.cluster,
            ask: &needs.ask,
            refusals: &entry.refusals,
            sites: &self.fleet.sites,
            outages: &self.outages,
            blocked_by_itself: false,
            short_of: None,
            nodes: Nodes {
                names: &self.fleet.names,
                around: &self.around,
                pinned,
                filter: rules
                    .map(|rules| Filter::new(rules, &entry.pod.profile, reach, &self.around)),
                unsuited: RefCell::default(),
            },
        })
    }
}

impl Search<'_> {
    /// A node that has refused the pod comes last, or two such could hide a third for ever.
    pub fn place(&mut self, now: Instant) -> Result<Placement, Wait> {
        let (refusals, names) = (self.refusals, self.nodes.names);
        let pause = |node: &str| refusals.paused_until(node, now);
        let untried = self.place_where(|node| !refusals.has_refused(node) && pause(node).is_none());
        if untried.is_some() || refusals.is_empty() {
            return untried.ok_or_else(|| self.wait_for_room(now));
        }
        self.place_where(|node| pause(node).is_none())
            .ok_or_else(|| {
                let paused = self
                    .place_where(|_| true)
                    .and_then(|p| pause(&names[p.node.index()]));
                paused.map_or_else(|| self.wait_for_room(now), |until| Wait::Refused { until })
            })
    }

    /// Whether the pod fits one of `nodes`, or would but for other pods' places.
    pub fn might_fit(&mut self, nodes: &[NodeId]) -> bool {
        let placed = self
            .cluster
            .place_among(self.ask, nodes, |id| self.nodes.suits(id));
        placed.is_some() || self.depends_on_neighbours()
    }

    /// The reason and the message. The pod's allowance is the least of `caps`.
    pub fn explain(&mut self, caps: &[Cap]) -> (&'static str, String) {
        if self.blocked_by_itself {
            let message = "the node is still letting go of the claim's previous allocation";
            return ("NoRoom", message.into());
        }
        let mut no_fit = self.cluster.explain(self.ask, |id| self.nodes.suits(id));
        if let NoFit::OverAllowance { measure, needed } = &no_fit
            && let Some(cap) = caps.iter().find(|cap| cap.stops(measure, *needed))
        {
            self.short_of = Some((measure.clone(), *needed));
            return cap.explain(*needed);
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for unsuited in self.nodes.unsuited.borrow().values() {
            *counts.entry(*unsuited).or_default() += 1;
        }
        let is_lasting = |why: &Unsuited| matches!(why, Unsuited::Selector | Unsuited::Reach);
        if !counts.keys().all(is_lasting) {
            no_fit.leave_the_wait_open();
        }
        let mut message = no_fit.to_string();
        let counts: Vec<_> = counts
            .iter()
            .map(|(why, count)| format!("{count} {why}"))
            .collect();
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
        ("NoRoom", message)
    }

    pub fn explain_refusal(&self) -> String {
        let cause = self.refusals.last_cause();
        format!(
            "the pod had GPUs but could not run, so it gave them back, and will try again: {cause}"
        )
    }

    /// The GPUs on which the pod would fit soonest, if they were left to empty.
    pub fn nearest(&mut self) -> Option<Hold> {
        let (node, gpus) = self
            .cluster
            .nearest(self.ask, |id| self.nodes.could_suit(id))?;
        Some(Hold {
            node: self.nodes.names[node.index()].clone(),
            gpus,
        })
    }

    pub fn would_fit_but_for_holds(&mut self) -> bool {
        self.fits_once_vacated(self.ask.resources)
    }

    /// Whether any node that suits the pod has the GPUs for it, if they were idle.
    pub fn could_ever_fit(&mut self) -> bool {
        self.fits_once_vacated(Resources::default())
    }

    /// Whether the node suits the pod, and has not refused it lately.
    pub fn would_run_on(&self, id: NodeId, now: Instant) -> bool {
        (self.refusals).may_preempt_on(&self.nodes.names[id.index()], now)
            && self.nodes.could_suit(id)
    }

    /// Whether other pods' places have ruled out a node in this search.
    pub fn depends_on_neighbours(&self) -> bool {
        self.nodes
            .unsuited
            .borrow()
            .values()
            .any(|why| why.is_about_neighbours())
    }

    /// It goes by the nodes that this search has ruled out.
    fn would_fit_on_a_cordoned_node(&mut self) -> bool {
        let node = |id: NodeId| &self.nodes.around.nodes[&self.nodes.names[id.index()]];
        let unsuited = self.nodes.unsuited.borrow();
        let tainted = unsuited.iter().filter(|(_, why)| **why == Unsuited::Taint);
        let mut cordoned = Vec::from_iter(tainted.map(|(id, _)| *id));
        cordoned.retain(|id| node(*id).taints.iter().any(|taint| taint.key == CORDON));
        let suits_uncordoned = |id| self.nodes.check_without(id, &[CORDON]).is_ok();
        !cordoned.is_empty()
            && (self.cluster)
                .place_among(self.ask, &cordoned, suits_uncordoned)
                .is_some()
    }

    /// It goes by the nodes that this search has ruled out, and tries first those that may be back soon.
    fn wait_for_room(&mut self, now: Instant) -> Wait {
        let (names, outages) = (self.nodes.names, self.outages);
        let outage = |id: NodeId| outages.get(&names[id.index()]);
        let until = |id| outage(id)?.awaited_until(now);
        let unsuited = self.nodes.unsuited.borrow();
        let closed = unsuited.iter().filter(|&(&id, why)| match why {
            // Those taints come with an outage, and hide it from a pod that does not tolerate them.
            Unsuited::Taint if outage(id).is_some() => {
                self.nodes.check_without(id, &NOT_READY) == Err(Unsuited::Plugin)
            }
            _ => *why == Unsuited::Plugin,
        });
        let (awaited, given_up): (Vec<_>, Vec<_>) = closed
            .map(|(id, _)| *id)
            .partition(|id| until(*id).is_some());
        let mut groups = [awaited, given_up]
            .into_iter()
            .filter(|ids| !ids.is_empty());
        let wait = groups.find_map(|ids| {
            let id = self.cluster.place_among(self.ask, &ids, |_| true)?.node;
            Some(Wait::Outage {
                node: names[id.index()].clone(),
                cause: outage(id)?.cause,
                until: until(id),
            })
        });
        wait.unwrap_or(Wait::NoRoom)
    }

    fn fits_once_vacated(&mut self, resources: Resources) -> bool {
        let outranking = aliquot_allocator::Pod {
            priority: i32::MAX,
            resources,
            ..self.ask.clone()
        };
        self.cluster
            .nearest(&outranking, |id| self.nodes.could_suit(id))
            .is_some()
    }

    fn place_where(&mut self, allowed: impl Fn(&str) -> bool) -> Option<Placement> {
        let suits = |id: NodeId| {
            let name = &self.nodes.names[id.index()];
            // A kubelet that has yet to let go of a claim would give its next pod the old GPUs.
            let still_holds = |wanted: &Claim| self.sites[name].book.has(&wanted.claim.uid);
            let suits = allowed(name) && self.nodes.suits(id);
            let blocked = suits && self.ask.claims.iter().any(still_holds);
            self.blocked_by_itself |= blocked;
            suits && !blocked
        };
        match &self.nodes.pinned {
            Some(pinned) => self.cluster.place_among(self.ask, pinned, suits),
            None => self.cluster.place(self.ask, suits),
        }
    }
}

impl Nodes<'_> {
    fn suits(&self, id: NodeId) -> bool {
        let fits_beside_residents = |filter: &Filter<'_>| {
            let node = &self.around.nodes[&self.names[id.index()]];
            (filter.check_beside_residents(node))
                .map_err(|why| self.unsuited.borrow_mut().insert(id, why))
                .is_ok()
        };
        self.could_suit(id) && self.filter.as_ref().is_none_or(fits_beside_residents)
    }

    /// Whether the node would suit the pod, if its pods gave up their host ports and other resources.
    fn could_suit(&self, id: NodeId) -> bool {
        if self
            .pinned
            .as_ref()
            .is_some_and(|pinned| !pinned.contains(&id))
        {
            return false;
        }
        let Some(node) = self.around.nodes.get(&self.names[id.index()]) else {
            return false;
        };
        self.check(node)
            .map_err(|why| self.unsuited.borrow_mut().insert(id, why))
            .is_ok()
    }

    /// Checks the node as it would be without the taints that have these keys.
    fn check_without(&self, id: NodeId, keys: &[&str]) -> Result<(), Unsuited> {
        let mut node = self.around.nodes[&self.names[id.index()]].clone();
        node.taints.retain(|taint| !keys.contains(&&*taint.key));
        self.check(&node)
    }

    fn check(&self, node: &Node) -> Result<(), Unsuited> {
        let filter = self.filter.as_ref();
        filter.map_or(Ok(()), |filter| filter.check(node))?;
        self.around.check_open(node)
    }
}
