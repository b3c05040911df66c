//! Tries possible remedies on the nodes that come closest, so that only those that work are
//! suggested.

use super::diagnosis::Diagnosis;
use super::explainer::Explainer;
use crate::decision::{Miss, decide};
use crate::query::{Query, When};
use crate::{Largest, NodeId, Pod};

/// Bounds the placements that are tried. Finding a size takes about 30 if a budget limits it, and
/// otherwise two.
const MAX_TRIALS: usize = 96;

/// The cost of resolving a config, in steps of a search.
const STEPS_TO_RESOLVE: usize = 2000;

impl Explainer<'_> {
    /// Adds remedies to the diagnosis of the alternative at index `request` in [`Query::all`].
    pub(super) fn find_remedies(&mut self, pod: &Pod, request: usize, diagnosis: &mut Diagnosis) {
        if diagnosis.has_selector_error() {
            return;
        }
        let mut cordoned = diagnosis.closest.cordoned.values().rev();
        diagnosis.fits_uncordoned = cordoned.any(|id| {
            let real = self.infos[id.index()].node.clone();
            self.infos[id.index()].set_node(real.uncordoned());
            let fits = self.decide_on(*id, pod).is_ok();
            self.infos[id.index()].set_node(real);
            fits
        });
        diagnosis.largest = self.largest(pod, request, diagnosis);
    }

    /// The best smaller request. It prefers the original size on fewer GPUs, then the most GPUs, and
    /// then the most memory.
    fn largest(&mut self, pod: &Pod, request: usize, diagnosis: &Diagnosis) -> Option<Largest> {
        let mut subrequests = (pod.claims.iter()).flat_map(|claim| claim.requests.iter().flatten());
        let subrequest = subrequests.nth(request)?;
        let (mut changed, mut trials) = (pod.clone(), MAX_TRIALS);
        let mut fits = |explainer: &mut Self, id: NodeId, instead: &Largest| {
            if trials == 0 {
                return false;
            }
            trials -= 1;
            explainer.caches.selections.meter.effort.steps += STEPS_TO_RESOLVE;
            let claims = changed.claims.iter_mut();
            let mut subrequests = claims.flat_map(|claim| claim.requests.iter_mut().flatten());
            let resized = subrequest.resized(instead.count, &instead.size);
            let Some((place, resized)) = subrequests.nth(request).zip(resized) else {
                return false;
            };
            *place = resized;
            let outcome = explainer.decide_on(id, &changed);
            if outcome == Err(Miss::GaveUp) {
                trials = 0;
            }
            outcome.is_ok()
        };

        let fewer = diagnosis.closest.fewer.iter().rev().find_map(|(most, id)| {
            Largest::fewer(subrequest, *most, &mut |instead| fits(self, *id, instead))
        });
        fewer.or_else(|| {
            let (least, closest) = (subrequest.least()?, &diagnosis.closest.smaller);
            let (most, _) = *closest.keys().last()?;
            let counts = (1..=most).rev();
            let mut tries = counts.flat_map(|n| closest.values().rev().map(move |node| (n, node)));
            tries.find_map(|(count, (id, gpus))| {
                let node = self.infos[id.index()].node.clone();
                let states = Vec::from_iter(gpus.iter().map(|at| &node.states[at]));
                Largest::smaller(subrequest, &least, (&states, count), &mut |instead| {
                    fits(self, *id, instead)
                })
            })
        })
    }

    fn decide_on(&mut self, id: NodeId, pod: &Pod) -> Result<(), Miss> {
        let query = Query::new(pod, When::Now, &mut self.caches.selections);
        decide(&query, self.infos, [id].into_iter(), self.caches, |_| true).map(drop)
    }
}
