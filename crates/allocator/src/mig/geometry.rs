//! Every instance that a claim could get on one GPU. Nothing here depends on what is booked.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use aliquot_api::{Mig, MigMode, MigPlacement, MigProfile, MigSettings};

use crate::filter_reason::{FilterReason, ensure};
use crate::gpu_set::Positions;
use crate::gpu_state::Amount;

/// A set of a geometry's spots. An H100 has 25.
pub(crate) type SpotSet = Positions;

/// The instances that a GPU model could have, given those that an admin made. GPUs that are alike
/// share one geometry.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub mode: MigMode,
    /// Whether the GPU refuses MIG changes, which leaves only the instances that an admin made.
    refuses: bool,
    /// Smallest first.
    pub profiles: Vec<Profile>,
    /// How many memory slices the GPU has.
    slices: u8,
    pub(super) spots: Vec<Spot>,
    /// For each run of slices that could become an instance: its size, and the spots that cover
    /// exactly that run.
    pub(super) runs: Vec<(i64, SpotSet)>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Profile {
    pub about: MigProfile,
    /// The instances that an admin made.
    ready: SpotSet,
    /// The spots at which new instances could be made.
    pub(super) uncut: SpotSet,
    /// How many new instances could exist at once.
    pub(super) most_cut: usize,
}

/// One possible instance: a profile at a starting slice.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Spot {
    pub profile: usize,
    start: u8,
    /// The spots that it rules out, itself among them.
    pub clashes: SpotSet,
}

/// Only the fields that are quick to hash are used, since a search hashes every GPU of its node.
impl Hash for Geometry {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.mode, self.spots.len(), self.runs.len()).hash(state);
    }
}

impl Profile {
    pub fn room(&self) -> Amount {
        Amount {
            memory: self.about.memory,
            compute: self.about.compute.get(),
        }
    }

    pub fn spots(&self) -> SpotSet {
        self.ready | self.uncut
    }
}

impl Geometry {
    pub fn new(table: &[MigProfile], mig: &Mig) -> Self {
        let mut table = table.to_vec();
        table.sort_by_key(|profile| (profile.size, profile.compute, profile.memory));
        let ends = table.iter().filter_map(|profile| {
            let last = profile.starts.iter().max()?;
            Some(last.saturating_add(profile.size))
        });
        let slices = ends.max().unwrap_or(0);

        let made: Vec<_> = (mig.instances.iter().chain(&mig.unusable_instances)).collect();
        let can_cut = mig.mode != MigMode::Off && mig.refusal.is_none();
        let mut offered: Vec<(usize, MigPlacement)> = Vec::new();
        for (at, profile) in table.iter().enumerate() {
            let own = made.iter().filter(|made| made.profile == profile.name);
            let has_more = can_cut && own.count() < profile.most.into();
            let placements = (profile.starts.iter()).map(|start| placement(profile, *start));
            let placements = placements.filter(|placement| {
                mig.instances.contains(placement)
                    || has_more && !made.iter().any(|made| clash(made, placement))
            });
            offered.extend(placements.map(|placement| (at, placement)));
        }
        offered.truncate(SpotSet::CAPACITY);

        let all = SpotSet::below(offered.len());
        let ready = all.filter(|spot| mig.instances.contains(&offered[spot].1));
        let spots = offered.iter().map(|(profile, placement)| Spot {
            profile: *profile,
            start: placement.start,
            clashes: all.filter(|other| clash(placement, &offered[other].1)),
        });
        let profiles = table.into_iter().enumerate().map(|(at, about)| {
            let spots = all.filter(|spot| offered[spot].0 == at);
            let own = made.iter().filter(|made| made.profile == about.name);
            Profile {
                ready: spots & ready,
                uncut: spots - ready,
                most_cut: usize::from(about.most).saturating_sub(own.count()),
                about,
            }
        });
        let mut runs = BTreeMap::<_, SpotSet>::new();
        for spot in (all - ready).iter() {
            let MigPlacement { start, size, .. } = offered[spot].1;
            let run = runs.entry((size, start)).or_default();
            *run = *run | SpotSet::of(spot);
        }
        let runs = runs.into_iter();
        Self {
            mode: mig.mode,
            refuses: mig.refusal.is_some(),
            profiles: profiles.collect(),
            slices,
            spots: spots.collect(),
            runs: runs.map(|((size, _), run)| (size.into(), run)).collect(),
        }
    }

    /// The profiles that could serve `settings`, best first: the smallest that is large enough, and
    /// then the larger instances that an admin made. Only the first may have no spots.
    #[inline]
    pub fn candidates(&self, settings: &MigSettings) -> impl Iterator<Item = (&Profile, SpotSet)> {
        let mut is_first = true;
        self.profiles.iter().filter_map(move |profile| {
            let about = &profile.about;
            let spots = if is_first {
                profile.spots()
            } else {
                profile.ready
            };
            let serves = (is_first || !spots.is_empty())
                && settings.is_covered_by(about, self.slices)
                && settings.admits(about);
            is_first &= !serves;
            serves.then_some((profile, spots))
        })
    }

    /// The least that `settings` would get of an idle GPU.
    pub fn smallest(&self, settings: &MigSettings) -> Result<&Profile, FilterReason> {
        let mut candidates = self.candidates(settings);
        if let Some((profile, _)) = candidates.find(|(_, spots)| !spots.is_empty()) {
            return Ok(profile);
        }
        if self.candidates(settings).next().is_none() {
            ensure(settings.profile.is_some(), FilterReason::TooSmall)?;
            let exists = self.profiles.iter().any(|p| settings.admits(&p.about));
            ensure(exists, FilterReason::NoProfile)?;
            return Err(FilterReason::ProfileTooSmall);
        }
        ensure(!self.refuses, FilterReason::MigRefused)?;
        ensure(self.mode != MigMode::Off, FilterReason::MigOff)?;
        Err(FilterReason::AdminsInstances)
    }

    pub fn profile(&self, spot: usize) -> &Profile {
        &self.profiles[self.spots[spot].profile]
    }

    pub fn placement(&self, spot: usize) -> MigPlacement {
        placement(&self.profile(spot).about, self.spots[spot].start)
    }

    /// `None` if the GPU cannot have such an instance.
    pub fn spot(&self, placement: &MigPlacement) -> Option<usize> {
        (0..self.spots.len()).find(|spot| {
            let MigProfile { name, size, .. } = &self.profile(*spot).about;
            (self.spots[*spot].start, *size, name)
                == (placement.start, placement.size, &placement.profile)
        })
    }

    /// The spots that an instance at `placement` rules out, whether or not it is a spot itself.
    pub(super) fn around(&self, placement: &MigPlacement) -> SpotSet {
        let spots = 0..self.spots.len();
        let clashing = spots.filter(|spot| clash(&self.placement(*spot), placement));
        clashing.collect()
    }
}

fn placement(profile: &MigProfile, start: u8) -> MigPlacement {
    MigPlacement {
        profile: profile.name.clone(),
        start,
        size: profile.size,
    }
}

/// Whether two instances cannot exist together. The `+me` profiles all need the same media engines,
/// so different ones clash. Within one profile, `most` limits their number.
fn clash(a: &MigPlacement, b: &MigPlacement) -> bool {
    let has_media =
        |one: &MigPlacement| !one.profile.ends_with("gb") && one.profile.contains("+me");
    a.overlaps(b) || has_media(a) && has_media(b) && a.profile != b.profile
}
