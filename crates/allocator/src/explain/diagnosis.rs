//! Diagnoses one request: what rules out each GPU, and which nodes come closest to fitting it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use aliquot_api::{Bytes, InvalidRestriction, MAX_DEVICES, Taint};
use aliquot_selector::EvalError;

use super::largest::most_memory;
use crate::filter::GpuFilter;
use crate::filter_reason::{FilterReason, ensure};
use crate::gpu_set::GpuSet;
use crate::gpu_state::GpuState;
use crate::mig::Geometry;
use crate::node_info::NodeInfo;
use crate::query::{Query, RequestData};
use crate::selection::Selections;
use crate::{Count, Largest, NodeId};

/// How many of the closest nodes are kept, for each kind of remedy to be tried on.
const MAX_CLOSEST: usize = 4;

/// How many taints a message names.
const MAX_TAINTS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnosis {
    reasons: BTreeMap<FilterReason, usize>,
    pub(super) closest: Closest,
    pub(super) largest: Option<Largest>,
    pub(super) fits_uncordoned: bool,
    /// Some nodes were left out that may take the pod later.
    pub(super) is_partial: bool,
    /// The MIG profiles of the GPUs that lack the requested one.
    other_profiles: BTreeSet<String>,
    /// The taints that rule GPUs out.
    taints: BTreeSet<Taint>,
    misannotation: Option<Arc<InvalidRestriction>>,
    selector_error: Option<EvalError>,
    /// The fewest GPUs that the request would take on any node where it fits.
    fewest_taken: Option<usize>,
}

/// The nodes that come closest to fitting the request, best last. One node is kept for each key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Closest {
    /// Nodes where the request fits on some GPUs, by the number of those.
    pub fewer: BTreeMap<usize, NodeId>,
    /// Nodes with room for a smaller request, by the number of such GPUs and then by their free
    /// memory. Each comes with all those GPUs.
    pub smaller: BTreeMap<(usize, Bytes), (NodeId, GpuSet)>,
    /// Nodes that would have enough GPUs if none were cordoned, by the number of those.
    pub cordoned: BTreeMap<usize, NodeId>,
}

fn keep<K: Ord, V>(closest: &mut BTreeMap<K, V>, rank: K, node: V) {
    closest.entry(rank).or_insert(node);
    if closest.len() > MAX_CLOSEST {
        closest.pop_first();
    }
}

impl Diagnosis {
    pub(crate) fn new<'a>(
        query: &Query<'_>,
        request: &RequestData<'_>,
        infos: impl Iterator<Item = (NodeId, &'a NodeInfo)>,
        selections: &mut Selections,
    ) -> Self {
        let least = request.spec.least();
        let least = (least.as_ref()).map(|least| GpuFilter::new(request.filter.claim, least));
        let mut diagnosis = Self::default();
        let mut lacking: Vec<&Arc<Geometry>> = Vec::new();
        for (id, info) in infos {
            let node = &info.node;
            let verdict = selections.verdict(request.selection, id, info);
            if let Some(at) = verdict
                .failed
                .first()
                .filter(|_| diagnosis.selector_error.is_none())
            {
                let answer = selections.meter.matches(&request.spec.selectors, node, at);
                diagnosis.selector_error = answer.and_then(Result::err);
            }
            let count = match request.spec.count {
                Count::Exactly(count) => count,
                Count::All => (verdict.matched | verdict.failed).len().max(1),
            };
            let (held, excluded) = (query.held(request, info), request.excluded(info));
            let bare = request.without_attribute(node.all(), info);
            let tainted: GpuSet = request.untolerated(info).map(|(_, gpus)| *gpus).collect();
            let (free, wanted) = (info.free, query.pod.resources);
            let fits = |filter: &GpuFilter<'_>, at, state: &GpuState| {
                ensure(!verdict.failed.contains(at), FilterReason::SelectorFailed)?;
                ensure(verdict.matched.contains(at), FilterReason::Unselected)?;
                ensure(!bare.contains(at), FilterReason::NoAttribute)?;
                ensure(!excluded.contains(at), FilterReason::Excluded)?;
                // If a taint and another reason both apply, the one that is likely to last longer is
                // reported.
                let tolerated = ensure(!tainted.contains(at), FilterReason::Tainted);
                let reasons = [filter.fits(state, count).err(), tolerated.err()];
                reasons.into_iter().flatten().min().map_or(Ok(()), Err)?;
                ensure(!held.contains(at), FilterReason::Held)?;
                ensure(wanted.cpu_millis <= free.cpu_millis, FilterReason::NodeCpu)?;
                ensure(
                    wanted.memory_bytes <= free.memory_bytes,
                    FilterReason::NodeMemory,
                )?;
                ensure(wanted.pods <= free.pods, FilterReason::NodePods)?;
                let starts_daemon = filter.starts_daemon(state);
                ensure(
                    !starts_daemon || wanted.pods < free.pods,
                    FilterReason::NoDaemonSlot,
                )
            };

            let (mut fitting_here, mut is_cordoned) = (0, false);
            for (at, state) in node.states.iter().enumerate() {
                let Err(reason) = fits(&request.filter, at, state) else {
                    fitting_here += 1;
                    continue;
                };
                *diagnosis.reasons.entry(reason).or_default() += 1;
                match (reason, &state.geometry) {
                    (FilterReason::Cordoned, _) => is_cordoned = true,
                    (FilterReason::Tainted, _) => {
                        let own = request
                            .untolerated(info)
                            .filter(|(_, gpus)| gpus.contains(at));
                        diagnosis.taints.extend(own.map(|(taint, _)| taint.clone()));
                    }
                    (FilterReason::Misannotated, _) => {
                        diagnosis.misannotation.clone_from(&node.misannotation)
                    }
                    (FilterReason::NoProfile, Some(new)) if !lacking.contains(&new) => {
                        lacking.push(new)
                    }
                    _ => {}
                }
            }
            let taking = |filter: &GpuFilter<'_>, states: &[GpuState]| {
                node.all()
                    .filter(|at| fits(filter, at, &states[at]).is_ok())
            };
            if fitting_here > 0 {
                keep(&mut diagnosis.closest.fewer, fitting_here.min(count), id);
            }
            if let Some(least) = &least {
                let gpus = taking(least, &node.states);
                let states = Vec::from_iter(gpus.iter().map(|at| &node.states[at]));
                let count = count.min(states.len());
                if let Some(memory) = most_memory(least.spec, &states, count) {
                    keep(&mut diagnosis.closest.smaller, (count, memory), (id, gpus));
                }
            }
            if is_cordoned {
                let gpus = taking(&request.filter, &node.uncordoned().states);
                if gpus.has(count) {
                    keep(&mut diagnosis.closest.cordoned, gpus.len(), id);
                }
            }
            if fitting_here >= count {
                diagnosis.fewest_taken = Some(count.min(diagnosis.fewest_taken.unwrap_or(count)));
            }
        }
        let profiles = lacking.iter().flat_map(|geometry| &geometry.profiles);
        diagnosis.other_profiles = profiles.map(|p| p.about.name.clone()).collect();
        diagnosis
    }

    pub(crate) fn fits(&self) -> bool {
        self.fewest_taken.is_some_and(|count| count <= MAX_DEVICES)
    }

    /// Whether only the limit on a claim's devices keeps the request from fitting.
    pub(crate) fn is_too_many(&self) -> bool {
        self.fewest_taken.is_some() && !self.fits()
    }

    /// The words after "which" in the message. They must not suggest waiting for a size that no GPU
    /// has.
    pub(crate) fn shortage(&self) -> &'static str {
        if !self.fits_some() && self.reasons.keys().eq([&FilterReason::TooSmall]) {
            "no GPU is large enough for"
        } else {
            "no node has free"
        }
    }

    /// Whether the request fits on some GPUs, even if on too few.
    fn fits_some(&self) -> bool {
        !self.closest.fewer.is_empty()
    }

    pub(crate) fn has_selector_error(&self) -> bool {
        self.selector_error.is_some()
    }
}

/// The text continues a message, so each of its sentences starts with ". ".
impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self
            .reasons
            .iter()
            .map(|(reason, n)| format!("{n} {reason}"));
        let counts = counts.collect::<Vec<_>>().join(", ");
        if !counts.is_empty() {
            write!(f, ". GPUs ruled out: {counts}")?;
        }
        if let Some(error) = &self.selector_error {
            return write!(f, ". The selector fails with: {error}");
        }
        if let Some(error) = &self.misannotation {
            write!(f, ". An admin has to correct {error}")?;
        }
        if !self.taints.is_empty() {
            let mut names =
                Vec::from_iter(self.taints.iter().take(MAX_TAINTS).map(Taint::to_string));
            names.extend((self.taints.len() > MAX_TAINTS).then(|| "and more".into()));
            write!(
                f,
                ". Device taints that the request does not tolerate: {}",
                names.join(", ")
            )?;
        }
        if !self.other_profiles.is_empty() {
            let names: Vec<_> = self.other_profiles.iter().map(String::as_str).collect();
            write!(f, ". The profiles that they have are {}", names.join(", "))?;
        }
        if self.fits_uncordoned {
            f.write_str(". Uncordoning GPUs would make room for the pod")?;
        }
        let mut ends = Vec::from_iter(self.reasons.keys().filter_map(|reason| reason.end()));
        ends.dedup();
        match &self.largest {
            Some(largest) => write!(f, ". {largest}"),
            None if self.fits_uncordoned || self.is_partial => Ok(()),
            None if !ends.is_empty() => {
                write!(f, ". Nothing would fit until {}", ends.join(" or "))
            }
            None if self.fits_some() => f.write_str(". No node has enough GPUs that suit it"),
            None => f.write_str(". No GPU would suit it even if idle"),
        }
    }
}
