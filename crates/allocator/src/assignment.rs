//! What the search gives one request, and the grant that it becomes.

use aliquot_api::{Booking, GrantedRequest, IdleTimeout};

use crate::Node;
use crate::filter::GpuFilter;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{Amount, GpuState};
use crate::mig::{Geometry, SpotSet};

/// The GPUs that the search has chosen for a request. `request` is an index into
/// [`crate::query::Query::all`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Assignment {
    pub request: usize,
    pub gpus: GpuSet,
    /// Under MIG, for each of `gpus`, the spots of one profile at which the instance may lie. They
    /// are narrowed to one when the search ends, so that a pod's instances are arranged together.
    pub spots: Vec<SpotSet>,
}

impl Assignment {
    pub fn spots_on(&self, at: usize) -> Option<SpotSet> {
        let mut all = self.gpus.iter().zip(&self.spots);
        all.find(|(gpu, _)| *gpu == at).map(|(_, spots)| *spots)
    }

    /// [`GpuFilter::booking`] on the GPU at `at`.
    pub fn booking(&self, filter: &GpuFilter<'_>, at: usize, state: &GpuState) -> Booking {
        let instance = self.instance(at, state);
        filter.booking(
            state.kind,
            instance.map(|(geometry, spot)| geometry.profile(spot)),
        )
    }

    /// Books the assignment in `states`, where it must fit each GPU. Returns whether the GPUs also
    /// work as a set: under MPS they must be exactly one daemon's GPUs, or all idle.
    pub fn occupy(&self, filter: &GpuFilter<'_>, states: &mut [GpuState]) -> bool {
        filter.spec.admin
            || self.gpus.iter().all(|at| {
                let state = &mut states[at];
                let mode = filter.mode(self.gpus, state);
                state.add(&mode, Amount::from(&self.booking(filter, at, state)));
                state.mode.as_ref() == Some(&mode)
            })
    }

    /// The assignment as a grant. `None` if it lacks a GPU that the request names by UUID, or if an
    /// MPS memory limit exceeds what is booked.
    pub fn grant(
        &self,
        filter: &GpuFilter<'_>,
        node: &Node,
        owner: Option<&str>,
    ) -> Option<GrantedRequest> {
        let GpuFilter {
            spec: subrequest,
            claim,
            ..
        } = filter;
        let mps = subrequest.mps().into_iter();
        let mut named = mps.flat_map(|mps| mps.memory_limit_by_uuid.keys());
        if !named.all(|uuid| self.gpus.iter().any(|at| node.gpus[at].uuid == *uuid)) {
            return None;
        }
        let mut gpus: Vec<_> = self.gpus.iter().collect();
        gpus.sort_by_key(|at| &node.gpus[*at].uuid);
        let bookings = gpus.into_iter().enumerate().map(|(index, at)| {
            let (gpu, state) = (&node.gpus[at], &node.states[at]);
            let booked = self.booking(filter, at, state);
            let most = booked.max_memory.unwrap_or(booked.memory);
            let size = subrequest.config.share.map(|_| most);
            let booking = Booking {
                mig: (self.instance(at, state)).map(|(geometry, spot)| geometry.placement(spot)),
                process_memory_limit: (subrequest.mps())
                    .and_then(|mps| mps.memory_limit_on(index, &gpu.uuid).or(size)),
                ..booked
            };
            let is_within = booking.process_memory_limit <= Some(most);
            is_within.then(|| (gpu.uuid.clone(), booking))
        });
        Some(GrantedRequest {
            name: subrequest.name.clone(),
            class: subrequest.class.clone(),
            admin: subrequest.admin,
            owner: owner.map(str::to_owned),
            whole: filter.is_whole(),
            sets_managed_memory: subrequest.config.sets_managed_memory,
            idle_timeout_seconds: subrequest.config.idle_timeout.map(IdleTimeout::as_secs),
            sharing: subrequest.sharing(claim),
            gpus: bookings.collect::<Option<_>>()?,
        })
    }

    fn instance<'s>(&self, at: usize, state: &'s GpuState) -> Option<(&'s Geometry, usize)> {
        let spot = self.spots_on(at)?.first()?;
        Some((state.geometry.as_deref()?, spot))
    }
}
