//! The search for a node, and for GPUs on it, that take all of a pod's requests at once.

use aliquot_api::{Bytes, GrantedRequest};

use crate::fit::Fitting;
use crate::node::Load;
use crate::{NoFit, Node, Pod};

/// How many sets of GPUs are tried on one node, so that no claim can stall the others.
const MAX_TRIES: u32 = 4096;

/// Where a pod goes.
#[derive(Debug, PartialEq)]
pub struct Placement<K> {
    pub node: K,
    /// In step with the pod's wants.
    pub requests: Vec<GrantedRequest>,
}

/// Places all of `pod`'s requests on one of `nodes`, as tightly as they go. Ties go to the first.
pub fn place<'a, K>(
    nodes: impl Iterator<Item = (K, &'a Node)> + Clone,
    pod: &Pod,
) -> Result<Placement<K>, NoFit> {
    let wants: Vec<_> = pod.wants.iter().map(Fitting::new).collect();
    let placements = nodes.clone().filter_map(|(key, node)| {
        let mut search = Search {
            node,
            wants: &wants,
            loads: node.loads.clone(),
            granted: Vec::new(),
            tries_left: MAX_TRIES,
        };
        search
            .place_rest()
            .then(|| (search.waste(), key, search.granted))
    });
    match placements.min_by_key(|(waste, ..)| *waste) {
        Some((_, node, requests)) => Ok(Placement { node, requests }),
        None => Err(NoFit::new(nodes.map(|(_, node)| node), &wants)),
    }
}

/// A depth-first search on one node.
struct Search<'a> {
    node: &'a Node,
    wants: &'a [Fitting<'a>],
    /// The node's loads, with `granted` added.
    loads: Vec<Load>,
    granted: Vec<GrantedRequest>,
    tries_left: u32,
}

impl Search<'_> {
    fn place_rest(&mut self) -> bool {
        let Some(next) = self.wants.get(self.granted.len()) else {
            return true;
        };
        let candidates = self.candidates(next);
        self.choose(next, &candidates, &mut Vec::new())
    }

    /// The GPUs that could take `next`, fullest first.
    fn candidates(&self, next: &Fitting<'_>) -> Vec<usize> {
        let Node { driver, gpus, .. } = self.node;
        let held_by_its_containers = |at: usize| {
            (self.wants.iter().zip(&self.granted)).any(|(earlier, granted)| {
                granted.gpus.contains_key(&gpus[at].uuid)
                    && !earlier.want.containers.is_disjoint(&next.want.containers)
            })
        };
        let mut candidates: Vec<_> = (0..gpus.len())
            .filter(|&at| {
                next.fits(driver.as_ref(), &gpus[at], &self.loads[at])
                    .is_ok()
            })
            .filter(|&at| !held_by_its_containers(at))
            .collect();
        candidates.sort_by_key(|&at| {
            let load = &self.loads[at];
            (load.mode.is_none(), load.free_memory(&gpus[at]))
        });
        candidates
    }

    /// Tries each way of filling `chosen` up from `candidates`.
    fn choose(
        &mut self,
        next: &Fitting<'_>,
        candidates: &[usize],
        chosen: &mut Vec<usize>,
    ) -> bool {
        let missing = next.want.count - chosen.len();
        if missing == 0 {
            return self.try_gpus(next, chosen);
        }
        for first in 0..(candidates.len() + 1).saturating_sub(missing) {
            chosen.push(candidates[first]);
            if self.tries_left > 0 && self.choose(next, &candidates[first + 1..], chosen) {
                return true;
            }
            chosen.pop();
        }
        false
    }

    fn try_gpus(&mut self, next: &Fitting<'_>, chosen: &[usize]) -> bool {
        self.tries_left -= 1;
        let gpus = &self.node.gpus;
        let Some(request) = next.grant(chosen.iter().map(|&at| &gpus[at]).collect()) else {
            return false;
        };
        // Each GPU may suit alone, yet under MPS they must be one daemon's whole set, or all idle.
        let mode = request.mode();
        if (chosen.iter()).any(|&at| {
            self.loads[at]
                .mode
                .as_ref()
                .is_some_and(|held| *held != mode)
        }) {
            return false;
        }

        let before = self.loads.clone();
        for &at in chosen {
            self.loads[at].add(&request, &request.gpus[&gpus[at].uuid]);
        }
        self.granted.push(request);
        if self.place_rest() {
            return true;
        }
        self.granted.pop();
        self.loads = before;
        false
    }

    /// Idle GPUs taken, memory left on the GPUs used, and idle GPUs left: less of each is better.
    fn waste(&self) -> (usize, Bytes, usize) {
        let idle = |loads: &[Load]| loads.iter().filter(|load| load.mode.is_none()).count();
        let used = (0..self.loads.len()).filter(|&at| self.loads[at] != self.node.loads[at]);
        let left = used.map(|at| self.loads[at].free_memory(&self.node.gpus[at]));
        let still_idle = idle(&self.loads);
        (idle(&self.node.loads) - still_idle, left.sum(), still_idle)
    }
}
