//! How every GPU stands towards one request: what rules each out, and what would fit instead.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use aliquot_api::{
    Bytes, InvalidRestriction, MAX_DEVICES, Memory, MigDemand, Ratio, Share, Strategy,
};
use aliquot_selector::EvalError;

use crate::ask::{Ask, Asks};
use crate::fit::Fitting;
use crate::mig::Geometry;
use crate::misfit::{Misfit, ensure};
use crate::selection::Selections;
use crate::site::Site;
use crate::{Count, Largest, NodeId, Want};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    misfits: BTreeMap<Misfit, usize>,
    pub(crate) largest: Option<Largest>,
    /// The MIG profiles of the GPUs that lack the one it names.
    other_profiles: BTreeSet<String>,
    misannotation: Option<Arc<InvalidRestriction>>,
    selector_error: Option<EvalError>,
    /// The fewest GPUs that the request would take of a node that has all it needs.
    fewest_taken: Option<usize>,
}

impl Survey {
    pub(crate) fn new<'a>(
        asks: &Asks<'_>,
        ask: &Ask<'_>,
        sites: impl Iterator<Item = (NodeId, &'a Site)>,
        selections: &mut Selections,
    ) -> Self {
        let smallest = smallest_like(ask.want);
        let smallest = Fitting::new(ask.fitting.claim, &smallest);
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
            let (free, wanted) = (site.free, asks.pod.resources);
            let fits = |fitting: &Fitting<'_>, at| {
                ensure(!verdict.failed.contains(at), Misfit::SelectorFailed)?;
                ensure(verdict.matched.contains(at), Misfit::Unselected)?;
                ensure(!bare.contains(at), Misfit::NoAttribute)?;
                ensure(!excluded.contains(at), Misfit::Excluded)?;
                fitting.fits(&node.slots[at], count)?;
                ensure(!held.contains(at), Misfit::Held)?;
                ensure(wanted.cpu_millis <= free.cpu_millis, Misfit::NodeCpu)?;
                ensure(wanted.memory_bytes <= free.memory_bytes, Misfit::NodeMemory)?;
                ensure(wanted.pods <= free.pods, Misfit::NodePods)?;
                let starts_daemon = fitting.starts_daemon(&node.slots[at]);
                ensure(
                    !starts_daemon || wanted.pods < free.pods,
                    Misfit::NoDaemonSlot,
                )
            };

            let (mut fitting_here, mut with_room) = (0, Vec::new());
            for (at, slot) in node.slots.iter().enumerate() {
                let Err(misfit) = fits(&ask.fitting, at) else {
                    fitting_here += 1;
                    continue;
                };
                *survey.misfits.entry(misfit).or_default() += 1;
                match (misfit, &slot.geometry) {
                    (Misfit::Misannotated, _) => {
                        survey.misannotation.clone_from(&node.misannotation)
                    }
                    (Misfit::NoProfile, Some(new)) if !lacking.contains(&new) => lacking.push(new),
                    _ => {}
                }
                if fits(&smallest, at).is_ok() {
                    with_room.push(slot);
                }
            }
            let largest = match ask.fitting.mig {
                _ if fitting_here > 0 => Some(Largest::Count(fitting_here)),
                Some(_) => Largest::instance(&with_room, count),
                None => Largest::share(&with_room, count),
            };
            survey.largest = survey.largest.take().max(largest);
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
        let some_fit = matches!(self.largest, Some(Largest::Count(_)));
        if !some_fit && self.misfits.keys().eq([&Misfit::TooSmall]) {
            "no GPU is large enough for"
        } else {
            "no node has free"
        }
    }

    pub(crate) fn has_selector_error(&self) -> bool {
        self.selector_error.is_some()
    }
}

/// The least that a request could be cut down to, while it shares in the same way.
fn smallest_like(want: &Want) -> Want {
    let mut want = want.clone();
    if let Some(mig) = &mut want.demand.mig {
        *mig = MigDemand::default();
    } else {
        want.demand.share = Some(Share {
            memory: Memory::Size(Bytes::mib(1)),
            compute: None,
            ratio: Ratio::ONE,
        });
    }
    if let Strategy::Mps(settings) = &mut want.demand.strategy {
        settings.memory_limit = None;
    }
    want
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self
            .misfits
            .iter()
            .map(|(misfit, n)| format!("{n} {misfit}"));
        let counts = counts.collect::<Vec<_>>().join(", ");
        if !counts.is_empty() {
            write!(f, "GPUs ruled out: {counts}. ")?;
        }
        if let Some(error) = &self.selector_error {
            return write!(f, "The selector fails with: {error}");
        }
        if let Some(error) = &self.misannotation {
            write!(f, "An admin has to correct {error}. ")?;
        }
        if !self.other_profiles.is_empty() {
            let names: Vec<_> = self.other_profiles.iter().map(String::as_str).collect();
            write!(f, "The profiles that they have are {}. ", names.join(", "))?;
        }
        let misfits = || self.misfits.keys();
        match &self.largest {
            Some(largest) => largest.fmt(f),
            None if !misfits().all(|misfit| misfit.is_lasting()) => {
                f.write_str("Nothing would fit until another claim lets go")
            }
            None if misfits().any(|misfit| misfit.is_closure()) => {
                f.write_str("Nothing would fit until a GPU is back in service")
            }
            None => f.write_str("No GPU would suit it even if idle"),
        }
    }
}
