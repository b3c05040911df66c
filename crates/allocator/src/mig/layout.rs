//! Which of a GPU's spots are still free, and where to add instances so that the most room is left.

use aliquot_api::MigPlacement;

use super::{Geometry, SpotSet};

/// The free and the taken spots of one GPU. The default has no free spot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub open: SpotSet,
    taken: SpotSet,
}

impl Geometry {
    pub fn idle(&self) -> Layout {
        Layout {
            open: SpotSet::below(self.spots.len()),
            taken: SpotSet::EMPTY,
        }
    }

    #[inline]
    pub fn take(&self, layout: Layout, spot: usize) -> Layout {
        let (profile, taken) = (self.profile(spot), layout.taken | SpotSet::of(spot));
        let mut open = layout.open - self.spots[spot].clashes;
        if (taken & profile.uncut).len() >= profile.most_cut {
            open = open - profile.uncut;
        }
        Layout { open, taken }
    }

    /// [`Self::take`] for an instance that is already granted, which counts even if it breaks the
    /// rules.
    pub fn take_granted(&self, layout: Layout, placement: &MigPlacement) -> Layout {
        match self.spot(placement) {
            Some(spot) => self.take(layout, spot),
            None => Layout {
                open: layout.open - self.around(placement),
                ..layout
            },
        }
    }

    /// The slices that could still become instances, counted once for each size of instance.
    ///
    /// Keeping this high fills gaps before it breaks large runs, and puts a `3g` at the end, where
    /// it takes the slice that smaller profiles cannot use.
    #[inline]
    pub fn worth(&self, layout: Layout) -> i64 {
        let runs = self.runs.iter();
        let open = runs.filter(|(_, spots)| !(*spots & layout.open).is_empty());
        open.map(|(size, _)| size).sum()
    }

    /// Whether there is room for an instance in each of `wanted`, all at once.
    pub fn can_add(&self, layout: Layout, wanted: &[SpotSet]) -> bool {
        self.arrange(layout, wanted, &mut Vec::new(), &mut |_, _| true)
    }

    /// Chooses a spot from each of `wanted`, so that the most room is left. A tie goes to the lowest
    /// slices, which keeps the end free for a `3g`.
    pub fn best(&self, layout: Layout, wanted: &[SpotSet]) -> Option<Vec<usize>> {
        let mut best: Option<(i64, Vec<usize>)> = None;
        self.arrange(layout, wanted, &mut Vec::new(), &mut |after, spots| {
            let worth = self.worth(after);
            if best.as_ref().is_none_or(|(most, _)| worth > *most) {
                best = Some((worth, spots.to_vec()));
            }
            false
        });
        best.map(|(_, spots)| spots)
    }

    /// Calls `accept` with each way of adding the rest of `wanted` to `chosen`, until it returns
    /// true.
    fn arrange(
        &self,
        layout: Layout,
        wanted: &[SpotSet],
        chosen: &mut Vec<usize>,
        accept: &mut impl FnMut(Layout, &[usize]) -> bool,
    ) -> bool {
        let rest = &wanted[chosen.len()..];
        let Some(next) = rest.first() else {
            return accept(layout, chosen);
        };
        if rest.iter().any(|spots| (*spots & layout.open).is_empty()) {
            return false;
        }
        // Equal instances are tried in one order only.
        let twin = wanted[..chosen.len()]
            .iter()
            .rposition(|spots| spots == next);
        let after = twin.map(|twin| chosen[twin]);
        let spots = (*next & layout.open).filter(|spot| Some(spot) > after);
        spots.iter().any(|spot| {
            chosen.push(spot);
            let is_accepted = self.arrange(self.take(layout, spot), wanted, chosen, accept);
            chosen.pop();
            is_accepted
        })
    }
}
