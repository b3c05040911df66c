//! Whether one GPU can take one request, and what the request would then book of it.

use std::sync::Arc;

use aliquot_api::{
    Audience, Booking, ClaimRef, Interval, ManagedBooking, MigDemand, Percent, Strategies, Strategy,
};

use crate::Want;
use crate::fingerprint::fingerprint;
use crate::gpu_set::GpuSet;
use crate::mig::{Profile, SpotSet};
use crate::misfit::{Misfit, ensure};
use crate::slot::{Card, Mode, Room, Slot};

/// An MPS server takes no more clients than this. It is the default without MPS too.
const MOST_REQUESTS: u32 = 48;

/// Equal for requests that could share a GPU. Only policies use it, so a collision does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Company {
    Alone,
    TimeSliced(Interval),
    Managed(Interval),
    Mps(u64),
    Mig,
}

/// A request, ready to be tried on many GPUs.
pub(crate) struct Fitting<'a> {
    pub claim: &'a ClaimRef,
    pub want: &'a Want,
    pub company: Company,
    pub mig: Option<&'a MigDemand>,
    /// Those that its node must allow.
    strategies: Strategies,
    most_requests: u32,
    /// `Some` for a share under MPS.
    audience: Option<Arc<Audience>>,
}

impl<'a> Fitting<'a> {
    pub fn new(claim: &'a ClaimRef, want: &'a Want) -> Self {
        let mps = want.mps().filter(|_| want.demand.share.is_some());
        let audience = mps.map(|settings| Arc::new(want.audience(claim, settings)));
        let mig = want.demand.mig.as_ref().filter(|_| !want.admin);
        let company = match (&audience, &want.demand.strategy) {
            _ if mig.is_some() => Company::Mig,
            (Some(audience), _) => Company::Mps(fingerprint((audience, want.count))),
            (None, Strategy::TimeSlicing(interval)) if want.demand.share.is_some() => {
                match want.demand.paging {
                    Some(_) => Company::Managed(*interval),
                    None => Company::TimeSliced(*interval),
                }
            }
            (None, _) => Company::Alone,
        };
        let strategy = match company {
            Company::Alone => Strategies::WHOLE,
            Company::TimeSliced(_) | Company::Managed(_) => Strategies::TIME_SLICING,
            Company::Mps(_) => Strategies::MPS,
            Company::Mig => Strategies::MIG,
        };
        let most = want.most_claims.unwrap_or(MOST_REQUESTS);
        Self {
            claim,
            want,
            company,
            mig,
            strategies: want
                .mps()
                .map_or(strategy, |_| strategy.and(Strategies::MPS)),
            most_requests: want.mps().map_or(most, |_| most.min(MOST_REQUESTS)),
            audience,
        }
    }

    /// Whether no other request may use its GPUs.
    pub fn is_whole(&self) -> bool {
        !self.want.admin && self.want.demand.is_whole()
    }

    /// Whether `slot` could be one of the request's GPUs once it was idle, and the least that it
    /// would then book. This and [`Self::fits`] are the innermost loop of every decision.
    #[inline(always)]
    pub fn suits(&self, slot: &Slot) -> Result<Room, Misfit> {
        let (card, mps) = (&slot.card, self.want.mps());
        ensure(card.strategies.include(self.strategies), Misfit::Forbidden)?;
        if let Some(mps) = mps {
            ensure(card.mps, Misfit::NoMps)?;
            ensure(
                card.multi_user || mps.multi_user != Some(true),
                Misfit::NoMultiUser,
            )?;
        }
        if let Strategy::TimeSlicing(interval) = self.want.demand.strategy {
            ensure(
                card.can_set_interval || interval == Interval::Default,
                Misfit::NoInterval,
            )?;
        }
        let room = if let Some(demand) = self.mig {
            let geometry = slot.geometry.as_ref().ok_or(Misfit::NoMig)?;
            geometry.smallest(demand)?.room()
        } else {
            let room = self.books(*card);
            ensure(!card.mig_only, Misfit::MigOn)?;
            ensure(room.memory <= card.bookable, Misfit::TooSmall)?;
            room
        };
        let limit = mps.and_then(|mps| mps.memory_limit);
        ensure(
            limit.is_none_or(|limit| limit <= room.memory) || self.has_own_limits(),
            Misfit::LimitAboveShare,
        )?;
        card.closed.map_or(Ok(room), Err)
    }

    /// Whether `slot` could be one of the request's `count` GPUs.
    #[inline(always)]
    pub fn fits(&self, slot: &Slot, count: usize) -> Result<(), Misfit> {
        if self.want.admin {
            return Ok(());
        }
        let Room { memory, compute } = self.suits(slot)?;
        let Some(mode) = &slot.mode else {
            return Ok(());
        };
        ensure(!self.is_whole(), Misfit::InUse)?;
        self.joins(mode, count)?;
        let Some(share) = self.want.demand.share else {
            ensure(self.instances(slot).next().is_some(), Misfit::NoPlace)?;
            return ensure(slot.requests < self.most_requests, Misfit::Crowded);
        };
        ensure(share.compute != Some(Percent::ALL), Misfit::InUse)?;
        ensure(slot.requests < self.most_requests, Misfit::Crowded)?;
        ensure(memory <= slot.free.memory, Misfit::Memory)?;
        // A share that books no compute still needs some to be left.
        ensure(compute.max(1) <= slot.free.compute, Misfit::Compute)
    }

    /// What it would book of such a card, unless it is for MIG.
    pub fn books(&self, card: Card) -> Room {
        card.books(self.want.demand.share)
    }

    /// What it would hold of such a card, less an instance's place and a process's limit.
    #[inline]
    pub fn booking(&self, card: Card, instance: Option<&Profile>) -> Booking {
        let Want { demand, admin, .. } = self.want;
        let share = demand.share.filter(|_| !admin);
        let Room { memory, compute } = instance.map_or_else(|| card.books(share), Profile::room);
        let managed = demand.paging.filter(|_| !admin).map(|paging| {
            let most = paging.ratio.times(memory);
            ManagedBooking {
                memory: share.map_or(most, |share| share.memory.on(card.bookable).min(most)),
                quantum_seconds: paging.quantum_seconds,
            }
        });
        Booking {
            memory,
            compute: u8::try_from(compute)
                .ok()
                .and_then(Percent::new)
                .filter(|_| !admin),
            bookable: Some(card.bookable),
            managed,
            mig: None,
            process_memory_limit: None,
        }
    }

    /// The least that it could hold of a GPU that suits it.
    #[inline]
    pub fn least(&self, slot: &Slot) -> Booking {
        self.booking(slot.card, self.smallest_profile(slot))
    }

    /// `None` unless it asks for MIG.
    #[inline]
    pub fn smallest_profile<'s>(&self, slot: &'s Slot) -> Option<&'s Profile> {
        let demand = self.mig?;
        slot.geometry.as_ref()?.smallest(demand).ok()
    }

    /// The MIG profiles that it could get of `slot`, best first, each with its free spots.
    #[inline]
    pub fn instances<'s>(&'s self, slot: &'s Slot) -> impl Iterator<Item = (&'s Profile, SpotSet)> {
        let open = slot.layout().unwrap_or_default().open;
        let both = slot.geometry.as_deref().zip(self.mig);
        (both.into_iter())
            .flat_map(|(geometry, demand)| geometry.candidates(demand))
            .map(move |(profile, spots)| (profile, spots & open))
            // The pod's own instances are not in the layout yet, but their compute is booked.
            .filter(|(profile, spots)| {
                !spots.is_empty() && profile.room().compute <= slot.free.compute
            })
    }

    /// The mode that it needs `slot` in, which is one of its `gpus`.
    pub fn mode(&self, gpus: GpuSet, slot: &Slot) -> Mode {
        match (&self.audience, self.company) {
            (_, Company::Mig) => Mode::Mig(slot.layout().unwrap_or_default()),
            (Some(audience), _) => Mode::Mps {
                audience: audience.clone(),
                gpus,
                count: gpus.len(),
            },
            (None, Company::TimeSliced(interval)) => Mode::TimeSliced(interval),
            (None, Company::Managed(interval)) => Mode::Managed(interval),
            (None, _) => Mode::Whole,
        }
    }

    /// Whether it would need a new MPS daemon on `slot`.
    pub fn starts_daemon(&self, slot: &Slot) -> bool {
        self.want.mps().is_some() && (self.mig.is_some() || slot.is_idle())
    }

    /// Whether the request sets a memory limit for some GPU in particular.
    pub fn has_own_limits(&self) -> bool {
        self.want.mps().is_some_and(|mps| {
            !mps.memory_limit_by_index.is_empty() || !mps.memory_limit_by_uuid.is_empty()
        })
    }

    fn joins(&self, mode: &Mode, wanted: usize) -> Result<(), Misfit> {
        match (mode, &self.want.demand.strategy) {
            (Mode::Whole, _) => Err(Misfit::InUse),
            (Mode::Mig(_), _) if self.mig.is_some() => Ok(()),
            _ if self.mig.is_some() => Err(Misfit::OtherMode),
            (Mode::TimeSliced(held) | Mode::Managed(held), Strategy::TimeSlicing(interval))
                if held == interval =>
            {
                let is_managed = matches!(mode, Mode::Managed(_));
                ensure(
                    is_managed == self.want.demand.paging.is_some(),
                    Misfit::OtherMemory,
                )
            }
            (
                Mode::Mps {
                    audience, count, ..
                },
                Strategy::Mps(_),
            ) => ensure(
                *count == wanted && Some(audience) == self.audience.as_ref(),
                Misfit::OtherDaemon,
            ),
            _ => Err(Misfit::OtherMode),
        }
    }
}
