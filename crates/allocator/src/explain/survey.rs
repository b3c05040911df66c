//! How every GPU stands towards one request: what rules each out, and which nodes come closest.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use aliquot_api::{Bytes, InvalidRestriction, MAX_DEVICES, Taint};
use aliquot_selector::EvalError;

use super::largest::most_memory;
use crate::ask::{Ask, Asks};
use crate::fit::Fitting;
use crate::gpu_set::GpuSet;
use crate::mig::Geometry;
use crate::misfit::{Misfit, ensure};
use crate::selection::Selections;
use crate::site::Site;
use crate::slot::Slot;
use crate::{Count, Largest, NodeId};

/// How many nodes are kept for each kind of remedy to be tried on.
const MAX_LEADS: usize = 4;

/// How many taints a message names.
const MAX_TAINTS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    misfits: BTreeMap<Misfit, usize>,
    pub(super) leads: Leads,
    pub(super) largest: Option<Largest>,
    pub(super) fits_uncordoned: bool,
    /// Some nodes were left out that may take the pod later.
    pub(super) is_partial: bool,
    /// The MIG profiles of the GPUs that lack the one it names.
    other_profiles: BTreeSet<String>,
    /// Those that rule GPUs out.
    taints: BTreeSet<Taint>,
    misannotation: Option<Arc<InvalidRestriction>>,
    selector_error: Option<EvalError>,
    /// The fewest GPUs that the request would take of a node that has all it needs.
    fewest_taken: Option<usize>,
}

/// The nodes that come closest, best last. Of those that come equally close, one stands for all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Leads {
    /// By the number of their GPUs that the request fits on.
    pub fewer: BTreeMap<usize, NodeId>,
    /// By how many GPUs have room for less, and how much memory. With all that have such room.
    pub smaller: BTreeMap<(usize, Bytes), (NodeId, GpuSet)>,
    /// By the number of GPUs that it would fit on if none were cordoned, which is enough.
    pub cordoned: BTreeMap<usize, NodeId>,
}

fn keep<K: Ord, V>(leads: &mut BTreeMap<K, V>, rank: K, lead: V) {
    leads.entry(rank).or_insert(lead);
    if leads.len() > MAX_LEADS {
        leads.pop_first();
    }
}

impl Survey {
    pub(crate) fn new<'a>(
        asks: &Asks<'_>,
        ask: &Ask<'_>,
        sites: impl Iterator<Item = (NodeId, &'a Site)>,
        selections: &mut Selections,
    ) -> Self {
        let least = ask.want.least();
        let least = (least.as_ref()).map(|least| Fitting::new(ask.fitting.claim, least));
        let mut survey = Self::default();
        let mut lacking: Vec<&Arc<Geometry>> = Vec::new();
        for (id, site) in sites {
            let node = &site.node;
            let verdict = selections.verdict(ask.selection, id, site);
            if let Some(at) = verdict
                .failed
                .first()
                .filter(|_| survey.selector_error.is_none())
            {
                let answer = selections.meter.matches(&ask.want.selectors, node, at);
                survey.selector_error = answer.and_then(Result::err);
            }
            let count = match ask.want.count {
                Count::Exactly(count) => count,
                Count::All => (verdict.matched | verdict.failed).len().max(1),
            };
            let (held, excluded) = (asks.held(ask, site), ask.excluded(site));
            let bare = ask.without_attribute(node.all(), site);
            let tainted: GpuSet = ask.untolerated(site).map(|(_, gpus)| *gpus).collect();
            let (free, wanted) = (site.free, asks.pod.resources);
            let fits = |fitting: &Fitting<'_>, at, slot: &Slot| {
                ensure(!verdict.failed.contains(at), Misfit::SelectorFailed)?;
                ensure(verdict.matched.contains(at), Misfit::Unselected)?;
                ensure(!bare.contains(at), Misfit::NoAttribute)?;
                ensure(!excluded.contains(at), Misfit::Excluded)?;
                // Of a taint and another misfit, the one that is likely to last longer is told.
                let tolerated = ensure(!tainted.contains(at), Misfit::Tainted);
                let misfits = [fitting.fits(slot, count).err(), tolerated.err()];
                misfits.into_iter().flatten().min().map_or(Ok(()), Err)?;
                ensure(!held.contains(at), Misfit::Held)?;
                ensure(wanted.cpu_millis <= free.cpu_millis, Misfit::NodeCpu)?;
                ensure(wanted.memory_bytes <= free.memory_bytes, Misfit::NodeMemory)?;
                ensure(wanted.pods <= free.pods, Misfit::NodePods)?;
                let starts_daemon = fitting.starts_daemon(slot);
                ensure(
                    !starts_daemon || wanted.pods < free.pods,
                    Misfit::NoDaemonSlot,
                )
            };

            let (mut fitting_here, mut is_cordoned) = (0, false);
            for (at, slot) in node.slots.iter().enumerate() {
                let Err(misfit) = fits(&ask.fitting, at, slot) else {
                    fitting_here += 1;
                    continue;
                };
                *survey.misfits.entry(misfit).or_default() += 1;
                match (misfit, &slot.geometry) {
                    (Misfit::Cordoned, _) => is_cordoned = true,
                    (Misfit::Tainted, _) => {
                        let own = ask.untolerated(site).filter(|(_, gpus)| gpus.contains(at));
                        survey.taints.extend(own.map(|(taint, _)| taint.clone()));
                    }
                    (Misfit::Misannotated, _) => {
                        survey.misannotation.clone_from(&node.misannotation)
                    }
                    (Misfit::NoProfile, Some(new)) if !lacking.contains(&new) => lacking.push(new),
                    _ => {}
                }
            }
            let taking = |fitting: &Fitting<'_>, slots: &[Slot]| {
                node.all()
                    .filter(|at| fits(fitting, at, &slots[at]).is_ok())
            };
            if fitting_here > 0 {
                keep(&mut survey.leads.fewer, fitting_here.min(count), id);
            }
            if let Some(least) = &least {
                let gpus = taking(least, &node.slots);
                let slots = Vec::from_iter(gpus.iter().map(|at| &node.slots[at]));
                let count = count.min(slots.len());
                if let Some(memory) = most_memory(least.want, &slots, count) {
                    keep(&mut survey.leads.smaller, (count, memory), (id, gpus));
                }
            }
            if is_cordoned {
                let gpus = taking(&ask.fitting, &node.uncordoned().slots);
                if gpus.has(count) {
                    keep(&mut survey.leads.cordoned, gpus.len(), id);
                }
            }
            if fitting_here >= count {
                survey.fewest_taken = Some(count.min(survey.fewest_taken.unwrap_or(count)));
            }
        }
        let profiles = lacking.iter().flat_map(|geometry| &geometry.profiles);
        survey.other_profiles = profiles.map(|p| p.about.name.clone()).collect();
        survey
    }

    pub(crate) fn fits(&self) -> bool {
        self.fewest_taken.is_some_and(|count| count <= MAX_DEVICES)
    }

    /// Whether it would fit, but for the limit on a claim's devices.
    pub(crate) fn is_too_many(&self) -> bool {
        self.fewest_taken.is_some() && !self.fits()
    }

    /// Completes "which ...", so as not to suggest waiting for a size that no GPU has.
    pub(crate) fn shortage(&self) -> &'static str {
        if !self.fits_some() && self.misfits.keys().eq([&Misfit::TooSmall]) {
            "no GPU is large enough for"
        } else {
            "no node has free"
        }
    }

    /// Whether it fits on some GPUs, if not on enough.
    fn fits_some(&self) -> bool {
        !self.leads.fewer.is_empty()
    }

    pub(crate) fn has_selector_error(&self) -> bool {
        self.selector_error.is_some()
    }
}

/// Each of its sentences follows a full stop.
impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self
            .misfits
            .iter()
            .map(|(misfit, n)| format!("{n} {misfit}"));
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
        let mut ends = Vec::from_iter(self.misfits.keys().filter_map(|misfit| misfit.end()));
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
