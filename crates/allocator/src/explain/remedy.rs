//! Tries what might help a pod on the nodes that come closest, so that only what works is offered.

use super::inquiry::Inquiry;
use super::survey::Survey;
use crate::ask::{Asks, When};
use crate::decision::{Miss, decide};
use crate::{Largest, NodeId, Pod};

/// A size that a budget cuts short takes about 30 trials to find, and any other two.
const MAX_TRIALS: usize = 96;

/// What resolving a config takes, in the steps of a search.
const STEPS_TO_RESOLVE: usize = 2000;

impl Inquiry<'_> {
    /// Completes the survey of the alternative at `ask` in [`Asks::all`].
    pub(super) fn find_remedies(&mut self, pod: &Pod, ask: usize, survey: &mut Survey) {
        if survey.has_selector_error() {
            return;
        }
        let mut cordoned = survey.leads.cordoned.values().rev();
        survey.fits_uncordoned = cordoned.any(|id| {
            let real = self.sites[id.index()].node.clone();
            self.sites[id.index()].set_node(real.uncordoned());
            let fits = self.decide_on(*id, pod).is_ok();
            self.sites[id.index()].set_node(real);
            fits
        });
        survey.largest = self.largest(pod, ask, survey);
    }

    /// The request's own size comes before more GPUs, and more GPUs before more memory.
    fn largest(&mut self, pod: &Pod, ask: usize, survey: &Survey) -> Option<Largest> {
        let mut wants = (pod.claims.iter()).flat_map(|claim| claim.requests.iter().flatten());
        let want = wants.nth(ask)?;
        let (mut changed, mut trials) = (pod.clone(), MAX_TRIALS);
        let mut fits = |inquiry: &mut Self, id: NodeId, instead: &Largest| {
            if trials == 0 {
                return false;
            }
            trials -= 1;
            inquiry.knowledge.selections.meter.effort.steps += STEPS_TO_RESOLVE;
            let claims = changed.claims.iter_mut();
            let mut wants = claims.flat_map(|claim| claim.requests.iter_mut().flatten());
            let resized = want.resized(instead.count, &instead.size);
            let Some((place, resized)) = wants.nth(ask).zip(resized) else {
                return false;
            };
            *place = resized;
            let outcome = inquiry.decide_on(id, &changed);
            if outcome == Err(Miss::GaveUp) {
                trials = 0;
            }
            outcome.is_ok()
        };

        let fewer = survey.leads.fewer.iter().rev().find_map(|(most, id)| {
            Largest::fewer(want, *most, &mut |instead| fits(self, *id, instead))
        });
        fewer.or_else(|| {
            let (least, leads) = (want.least()?, &survey.leads.smaller);
            let (most, _) = *leads.keys().last()?;
            let counts = (1..=most).rev();
            let mut tries = counts.flat_map(|n| leads.values().rev().map(move |lead| (n, lead)));
            tries.find_map(|(count, (id, gpus))| {
                let node = self.sites[id.index()].node.clone();
                let slots = Vec::from_iter(gpus.iter().map(|at| &node.slots[at]));
                Largest::smaller(want, &least, (&slots, count), &mut |instead| {
                    fits(self, *id, instead)
                })
            })
        })
    }

    fn decide_on(&mut self, id: NodeId, pod: &Pod) -> Result<(), Miss> {
        let asks = Asks::new(pod, When::Now, &mut self.knowledge.selections);
        decide(&asks, self.sites, [id].into_iter(), self.knowledge, |_| {
            true
        })
        .map(drop)
    }
}
