//! Holds a claim that is resized to the LimitRanges that its pod's limits had to meet.

use std::collections::BTreeSet;

use aliquot_api::ShareSize;

use super::{LimitRanges, MAX, MIN, allows, like};
use crate::gpu_request::GpuRequest;
use crate::pod::text;
use crate::{Counts, Dialects, InvalidPod};

impl LimitRanges {
    /// Checks a new size for the claim that stands for limits on `resources`. The claim has one
    /// request, so that is the size of the pod and of its container.
    pub fn check_resize(
        &self,
        dialects: &Dialects,
        resources: &BTreeSet<String>,
        size: ShareSize,
    ) -> Result<(), InvalidPod> {
        let request = [GpuRequest {
            memory: size.memory.or(size.compute.map(Into::into)),
            compute: size.compute,
            ..GpuRequest::whole(1)
        }];
        let is_own =
            |name| (resources.iter()).any(|own| dialects.have_dialect_in_common(own, name));
        let has_own_max =
            (self.bounds()).any(|(_, _, bound, name, _)| bound == MAX && is_own(name));
        let bounds = self
            .bounds()
            .filter_map(|(range, _, bound, resource, written)| {
                let counts = dialects.counts(resource)?;
                let is_asked = match counts {
                    Counts::Compute => size.compute.is_some(),
                    _ => counts.is_memory() && size.memory.is_some(),
                };
                let applies = is_asked && (is_own(resource) || (bound == MAX && !has_own_max));
                let amount = counts.in_limits(&request);
                applies.then_some((range, bound, resource, written, counts, amount))
            });
        let bounds = Vec::from_iter(bounds);
        for (range, bound, resource, written, _, amount) in &bounds {
            // As for a pod, a size need not be compared with a percentage if its own unit is bounded.
            let mut others = bounds.iter().filter(|(_, other, ..)| other == bound);
            let is_judged =
                others.any(|(.., counts, amount)| counts.is_memory() && amount.is_some());
            let problem = match *amount {
                Some(amount) if allows(bound, written, amount) => continue,
                None if is_judged || allows(bound, written, 0) && *bound == MIN => continue,
                Some(amount) => format!("but the claim would have {}", like(written, amount)),
                None => {
                    "which the new memory cannot be compared with; ask in the same terms".into()
                }
            };
            return Err(InvalidPod::LimitRange {
                range: text(range),
                problem: format!("the {bound} of {resource} is {}, {problem}", text(written)),
            });
        }
        Ok(())
    }
}
