//! How every GPU stands towards one request: what rules each out, and what would fit instead.

use std::collections::BTreeMap;
use std::fmt;

use aliquot_api::{Bytes, Memory, Ratio, Share, Strategy};
use aliquot_selector::EvalError;

use crate::ask::{Ask, Asks, MAX_DEVICES};
use crate::fit::{Fitting, Misfit, ensure};
use crate::selection::{Selections, matches};
use crate::site::Site;
use crate::slot::Room;
use crate::{Count, NodeId, Want};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    misfits: BTreeMap<Misfit, usize>,
    most_on_a_node: usize,
    /// The most memory that the request could get, and the compute that is free beside it.
    largest_share: Option<Room>,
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
        let smallest = smallest_share(ask.want);
        let smallest = Fitting::new(ask.fitting.claim, &smallest);
        let mut survey = Self::default();
        for (id, site) in sites {
            let node = &site.node;
            let verdict = selections.verdict(ask.selection, id, site);
            if let Some(at) = verdict
                .failed
                .first()
                .filter(|_| survey.selector_error.is_none())
            {
                survey.selector_error = matches(&ask.want.selectors, node, at).err();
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
                let starts_daemon = ask.want.mps().is_some() && node.slots[at].is_idle();
                ensure(
                    !starts_daemon || wanted.pods < free.pods,
                    Misfit::NoDaemonSlot,
                )
            };

            let mut fitting_here = 0;
            for (at, slot) in node.slots.iter().enumerate() {
                match fits(&ask.fitting, at) {
                    Ok(()) => fitting_here += 1,
                    Err(misfit) => *survey.misfits.entry(misfit).or_default() += 1,
                }
                if fits(&smallest, at).is_ok() {
                    survey.largest_share = survey.largest_share.max(Some(slot.free));
                }
            }
            survey.most_on_a_node = survey.most_on_a_node.max(fitting_here);
            if fitting_here >= count {
                survey.fewest_taken = Some(count.min(survey.fewest_taken.unwrap_or(count)));
            }
        }
        survey
    }

    pub(crate) fn fits(&self) -> bool {
        self.fewest_taken.is_some_and(|count| count <= MAX_DEVICES)
    }

    /// Whether it would fit, but for the limit on a claim's devices.
    pub(crate) fn is_too_many(&self) -> bool {
        self.fewest_taken.is_some() && !self.fits()
    }

    pub(crate) fn has_selector_error(&self) -> bool {
        self.selector_error.is_some()
    }
}

/// The least that a request could be cut down to, while it shares in the same way.
fn smallest_share(want: &Want) -> Want {
    let mut want = want.clone();
    want.demand.share = Some(Share {
        memory: Memory::Size(Bytes::mib(1)),
        compute: None,
        ratio: Ratio::ONE,
    });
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
        match (self.most_on_a_node, self.largest_share) {
            (0, None) if self.misfits.keys().all(|misfit| misfit.is_lasting()) => {
                f.write_str("No GPU would suit it even if idle")
            }
            (0, None) => f.write_str("Nothing would fit until another claim lets go"),
            (0, Some(Room { memory, compute })) => write!(
                f,
                "The largest share that would fit now is memory {memory}, compute {compute}"
            ),
            (count, _) => write!(f, "A count of {count} would fit now"),
        }
    }
}
