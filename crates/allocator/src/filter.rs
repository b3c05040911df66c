//! Whether one GPU can take one request, and what the request would then book of it.

use std::sync::Arc;

use aliquot_api::{
    Audience, Booking, ClaimRef, Interval, ManagedBooking, MigSettings, Percent, Sharing,
    Strategies, Strategy,
};

use crate::Subrequest;
use crate::filter_reason::{FilterReason, ensure};
use crate::fingerprint::fingerprint;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{Amount, Daemon, GpuKind, GpuState, Mode};
use crate::mig::{Profile, SpotSet};

/// An MPS server takes no more clients than this. It is also the default limit without MPS.
const MOST_REQUESTS: u32 = 48;

/// A request's mode before it has GPUs, with a hash in place of its MPS daemon. Requests that could
/// share a GPU have equal keys. Only policies compare them, so a collision does no harm.
pub(crate) type ModeKey = aliquot_api::Mode<u64>;

/// A request, ready to be tried on many GPUs.
pub(crate) struct GpuFilter<'a> {
    pub claim: &'a ClaimRef,
    pub spec: &'a Subrequest,
    pub mode_key: ModeKey,
    pub mig: Option<&'a MigSettings>,
    /// The strategies that the node must allow.
    strategies: Strategies,
    most_requests: u32,
    /// `Some` for a share under MPS.
    audience: Option<Arc<Audience>>,
}

impl<'a> GpuFilter<'a> {
    pub fn new(claim: &'a ClaimRef, subrequest: &'a Subrequest) -> Self {
        let mps = subrequest
            .mps()
            .filter(|_| subrequest.config.share.is_some());
        let audience = mps.map(|settings| Arc::new(subrequest.audience(claim, settings)));
        let mig = subrequest.config.mig.as_ref().filter(|_| !subrequest.admin);
        let mode_key = match (&audience, &subrequest.config.sharing) {
            _ if mig.is_some() => ModeKey::Mig(()),
            (Some(audience), _) => ModeKey::Mps(fingerprint((audience, subrequest.count))),
            (None, Sharing::TimeSlicing { interval }) if subrequest.config.share.is_some() => {
                match subrequest.config.paging {
                    Some(_) => ModeKey::Managed(*interval),
                    None => ModeKey::TimeSliced(*interval),
                }
            }
            (None, _) => ModeKey::Whole,
        };
        let strategies = Strategies::from(mode_key.strategy());
        let most = subrequest.most_claims.unwrap_or(MOST_REQUESTS);
        Self {
            claim,
            spec: subrequest,
            mode_key,
            mig,
            strategies: (subrequest.mps()).map_or(strategies, |_| strategies.with(Strategy::Mps)),
            most_requests: subrequest.mps().map_or(most, |_| most.min(MOST_REQUESTS)),
            audience,
        }
    }

    /// Whether no other request may use its GPUs.
    pub fn is_whole(&self) -> bool {
        !self.spec.admin && self.spec.config.is_whole()
    }

    /// Whether the GPU could serve the request once it was idle, and the least that the request
    /// would then book. This and [`Self::fits`] are the innermost loop of every decision.
    #[inline(always)]
    pub fn fits_when_idle(&self, state: &GpuState) -> Result<Amount, FilterReason> {
        let (kind, mps) = (&state.kind, self.spec.mps());
        ensure(
            kind.strategies.include(self.strategies),
            FilterReason::Forbidden,
        )?;
        if let Some(mps) = mps {
            ensure(kind.mps, FilterReason::NoMps)?;
            ensure(
                kind.multi_user || mps.multi_user != Some(true),
                FilterReason::NoMultiUser,
            )?;
        }
        if let Sharing::TimeSlicing { interval } = self.spec.config.sharing {
            ensure(
                kind.can_set_interval || interval == Interval::Default,
                FilterReason::NoInterval,
            )?;
        }
        let room = if let Some(mig) = self.mig {
            let geometry = state.geometry.as_ref().ok_or(FilterReason::NoMig)?;
            geometry.smallest(mig)?.room()
        } else {
            let room = self.books(*kind);
            ensure(!kind.mig_only, FilterReason::MigOn)?;
            ensure(room.memory <= kind.bookable, FilterReason::TooSmall)?;
            let most = self.spec.config.max_memory;
            ensure(
                most.is_none_or(|most| room.memory <= most.on(kind.bookable)),
                FilterReason::MaxBelowShare,
            )?;
            room
        };
        let limit = mps.and_then(|mps| mps.memory_limit);
        let most = || (self.spec.config).max_memory_above(room.memory, kind.bookable);
        ensure(
            limit.is_none_or(|limit| limit <= most().unwrap_or(room.memory))
                || self.has_own_limits(),
            FilterReason::LimitAboveShare,
        )?;
        kind.closed.map_or(Ok(room), Err)
    }

    /// Whether the GPU could now be one of the request's `count` GPUs.
    #[inline(always)]
    pub fn fits(&self, state: &GpuState, count: usize) -> Result<(), FilterReason> {
        if self.spec.admin {
            return Ok(());
        }
        let Amount { memory, compute } = self.fits_when_idle(state)?;
        let Some(mode) = &state.mode else {
            return Ok(());
        };
        ensure(!self.is_whole(), FilterReason::InUse)?;
        self.joins(mode, count)?;
        let Some(share) = self.spec.config.share else {
            ensure(
                self.instances(state).next().is_some(),
                FilterReason::NoPlace,
            )?;
            return ensure(state.requests < self.most_requests, FilterReason::Crowded);
        };
        ensure(share.compute != Some(Percent::ALL), FilterReason::InUse)?;
        ensure(state.requests < self.most_requests, FilterReason::Crowded)?;
        ensure(memory <= state.free.memory, FilterReason::Memory)?;
        // A share that books no compute still needs some to be left.
        ensure(compute.max(1) <= state.free.compute, FilterReason::Compute)
    }

    /// What the request would book of a GPU of this kind. It does not apply to MIG.
    pub fn books(&self, kind: GpuKind) -> Amount {
        kind.books(self.spec.config.share)
    }

    /// The request's booking on a GPU of this kind, without the MIG placement and the MPS memory
    /// limit.
    #[inline]
    pub fn booking(&self, kind: GpuKind, instance: Option<&Profile>) -> Booking {
        let Subrequest { config, admin, .. } = self.spec;
        let share = config.share.filter(|_| !admin);
        let Amount { memory, compute } = instance.map_or_else(|| kind.books(share), Profile::room);
        let managed = config.paging.filter(|_| !admin).map(|paging| {
            let most = paging.ratio.times(memory);
            ManagedBooking {
                memory: share.map_or(most, |share| share.memory.on(kind.bookable).min(most)),
                quantum_seconds: paging.quantum_seconds,
            }
        });
        Booking {
            memory,
            max_memory: share.and_then(|_| config.max_memory_above(memory, kind.bookable)),
            compute: u8::try_from(compute)
                .ok()
                .and_then(Percent::new)
                .filter(|_| !admin),
            bookable: Some(kind.bookable),
            managed,
            mig: None,
            process_memory_limit: None,
        }
    }

    /// The smallest booking that the request could get on a GPU that can serve it.
    #[inline]
    pub fn least(&self, state: &GpuState) -> Booking {
        self.booking(state.kind, self.smallest_profile(state))
    }

    /// The smallest MIG profile that the request could get. `None` unless it asks for MIG.
    #[inline]
    pub fn smallest_profile<'s>(&self, state: &'s GpuState) -> Option<&'s Profile> {
        let mig = self.mig?;
        state.geometry.as_ref()?.smallest(mig).ok()
    }

    /// The MIG profiles that the request could get on the GPU, best first, each with its free spots.
    #[inline]
    pub fn instances<'s>(
        &'s self,
        state: &'s GpuState,
    ) -> impl Iterator<Item = (&'s Profile, SpotSet)> {
        let open = state.layout().unwrap_or_default().open;
        let both = state.geometry.as_deref().zip(self.mig);
        (both.into_iter())
            .flat_map(|(geometry, mig)| geometry.candidates(mig))
            .map(move |(profile, spots)| (profile, spots & open))
            // The pod's own instances are not in the layout yet, but their compute is booked.
            .filter(|(profile, spots)| {
                !spots.is_empty() && profile.room().compute <= state.free.compute
            })
    }

    /// The mode that the request needs a GPU in. `gpus` are all the GPUs that it gets.
    pub fn mode(&self, gpus: GpuSet, state: &GpuState) -> Mode {
        match (&self.audience, self.mode_key) {
            (_, ModeKey::Mig(())) => Mode::Mig(state.layout().unwrap_or_default()),
            (Some(audience), _) => Mode::Mps(Daemon {
                audience: audience.clone(),
                gpus,
                count: gpus.len(),
            }),
            (None, ModeKey::TimeSliced(interval)) => Mode::TimeSliced(interval),
            (None, ModeKey::Managed(interval)) => Mode::Managed(interval),
            (None, _) => Mode::Whole,
        }
    }

    /// Whether the request would need a new MPS daemon on the GPU.
    pub fn starts_daemon(&self, state: &GpuState) -> bool {
        self.spec.mps().is_some() && (self.mig.is_some() || state.is_idle())
    }

    /// Whether the request sets a memory limit for some GPU in particular.
    pub fn has_own_limits(&self) -> bool {
        self.spec.mps().is_some_and(|mps| {
            !mps.memory_limit_by_index.is_empty() || !mps.memory_limit_by_uuid.is_empty()
        })
    }

    fn joins(&self, mode: &Mode, wanted: usize) -> Result<(), FilterReason> {
        match (mode, &self.spec.config.sharing) {
            (Mode::Whole, _) => Err(FilterReason::InUse),
            (Mode::Mig(_), _) if self.mig.is_some() => Ok(()),
            _ if self.mig.is_some() => Err(FilterReason::OtherMode),
            (
                Mode::TimeSliced(current) | Mode::Managed(current),
                Sharing::TimeSlicing { interval },
            ) if current == interval => {
                let is_managed = matches!(mode, Mode::Managed(_));
                ensure(
                    is_managed == self.spec.config.paging.is_some(),
                    FilterReason::OtherMemory,
                )
            }
            (Mode::Mps(daemon), Sharing::Mps(_)) => ensure(
                daemon.count == wanted && Some(&daemon.audience) == self.audience.as_ref(),
                FilterReason::OtherDaemon,
            ),
            _ => Err(FilterReason::OtherMode),
        }
    }
}
