//! What is booked on a node's GPUs, and the rules that no booking may break.

use std::collections::BTreeMap;
use std::sync::Arc;

use aliquot_api::{
    Bytes, Driver, Gpu, GpuUuid, GrantedRequest, InvalidRestriction, Inventory, MigPlacement,
    MigProfile, Restrictions, Taint,
};

use crate::CompiledRule;
use crate::filter_reason::FilterReason;
use crate::fingerprint::fingerprint;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{Amount, Daemon, GpuKind, GpuState, Mode};
use crate::mig::Geometry;

/// A node's GPUs, and what is booked on each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub(crate) driver: Option<Driver>,
    /// The list is shared, so that cloning a node copies only what is booked.
    pub(crate) gpus: Arc<[Gpu]>,
    /// The state of each of `gpus`, in the same order.
    pub(crate) states: Vec<GpuState>,
    /// The error that closes all the GPUs, if the node's annotations are invalid.
    pub(crate) misannotation: Option<Arc<InvalidRestriction>>,
    /// Each taint that some of its GPUs have, with those GPUs.
    pub(crate) taints: Box<[(Taint, GpuSet)]>,
    /// The GPUs of each share whose pod has an owner, sorted.
    replicas: Vec<(Owner, GpuSet)>,
    /// The [`Owner::bit`] of each owner in `replicas`, so that most nodes need no search of that
    /// list.
    owners: u128,
}

/// A hash of an owner's UID. It only breaks ties, so a collision does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner(u64);

impl Owner {
    pub fn new(uid: &str) -> Self {
        Self(fingerprint(uid))
    }

    fn bit(self) -> u128 {
        1 << (self.0 % u64::from(u128::BITS))
    }
}

/// Why a request cannot be added to what a node holds.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("the node has no GPU {0}")]
    NoSuchGpu(GpuUuid),
    #[error("{0} is in use in another mode")]
    Mode(GpuUuid),
    #[error("{0} cannot have the MIG instance {1}")]
    ImpossibleInstance(GpuUuid, MigPlacement),
    #[error("{0} has other MIG instances in the way of {1}")]
    InstanceInTheWay(GpuUuid, MigPlacement),
    #[error("{gpu} has {free} free, but the claim was granted {wanted}")]
    Memory {
        gpu: GpuUuid,
        free: Bytes,
        wanted: Bytes,
    },
    #[error("{gpu} has {free}% of its compute free, but the claim was granted {wanted}%")]
    Compute {
        gpu: GpuUuid,
        free: u32,
        wanted: u32,
    },
}

impl Node {
    /// A node on which `granted` is booked, even if that breaks the rules.
    ///
    /// Only the inventory's first 64 GPUs are used.
    pub fn new<'a>(
        inventory: &Inventory,
        granted: impl IntoIterator<Item = &'a GrantedRequest>,
    ) -> Self {
        Self::with_profiles(inventory, &inventory.mig_profiles, granted)
    }

    /// [`Self::new`], for a caller that keeps the MIG profiles apart from its inventories.
    pub fn with_profiles<'a>(
        inventory: &Inventory,
        profiles: &BTreeMap<String, Vec<MigProfile>>,
        granted: impl IntoIterator<Item = &'a GrantedRequest>,
    ) -> Self {
        let driver = inventory.driver.as_ref();
        let gpus: Arc<[Gpu]> = (inventory.gpus.iter().take(GpuSet::CAPACITY).cloned()).collect();
        let alike = gpus.chunk_by(|a, b| (&a.product_name, &a.mig) == (&b.product_name, &b.mig));
        let states = alike.flat_map(|gpus| {
            let table = profiles.get(&gpus[0].product_name);
            let both = table.zip(gpus[0].mig.as_ref());
            let geometry = both.map(|(table, mig)| Arc::new(Geometry::new(table, mig)));
            (gpus.iter())
                .map(move |gpu| GpuState::idle(GpuKind::new(driver, gpu), geometry.clone()))
        });
        let idle = Self {
            driver: driver.cloned(),
            states: states.collect(),
            gpus,
            misannotation: None,
            taints: Box::default(),
            replicas: Vec::new(),
            owners: 0,
        };
        idle.with_granted(granted)
    }

    /// Applies the node's annotations. They affect new placements, and never [`Self::book`].
    #[must_use]
    pub fn restricted(mut self, restrictions: &Result<Restrictions, InvalidRestriction>) -> Self {
        self.misannotation = restrictions.as_ref().err().cloned().map(Arc::new);
        for (gpu, GpuState { kind, .. }) in self.gpus.iter().zip(&mut self.states) {
            let Ok(Restrictions { cordon, strategies }) = restrictions else {
                kind.closed = Some(FilterReason::Misannotated);
                continue;
            };
            kind.strategies = *strategies;
            if cordon.covers(gpu) {
                kind.closed = Some(FilterReason::Cordoned);
            }
        }
        self
    }

    /// Applies the DeviceTaintRules that cover the node. Like its annotations, they affect new
    /// placements only.
    #[must_use]
    pub fn tainted<'a>(mut self, rules: impl IntoIterator<Item = &'a CompiledRule>) -> Self {
        let taints = rules.into_iter().filter_map(|rule| {
            let gpus = (self.all()).filter(|at| rule.selects(self.driver.as_ref(), &self.gpus[at]));
            (!gpus.is_empty()).then(|| (rule.taint.clone(), gpus))
        });
        self.taints = taints.collect();
        self
    }

    /// The node as it would be if none of its GPUs were cordoned.
    pub(crate) fn uncordoned(&self) -> Self {
        let mut node = self.clone();
        for (gpu, GpuState { kind, .. }) in self.gpus.iter().zip(&mut node.states) {
            if kind.closed == Some(FilterReason::Cordoned) {
                kind.closed = GpuKind::new(self.driver.as_ref(), gpu).closed;
            }
        }
        node
    }

    /// The same GPUs, under the same restrictions, with nothing booked but `granted`.
    #[must_use]
    pub fn with_only<'a>(&self, granted: impl IntoIterator<Item = &'a GrantedRequest>) -> Self {
        let idle = Self {
            driver: self.driver.clone(),
            gpus: self.gpus.clone(),
            states: self.states.iter().map(GpuState::vacated).collect(),
            misannotation: self.misannotation.clone(),
            taints: self.taints.clone(),
            ..Self::default()
        };
        idle.with_granted(granted)
    }

    /// Books all of `requests`, or none if that would overbook a GPU or mix its modes.
    /// Those with admin access book nothing.
    pub fn book(&mut self, requests: &[GrantedRequest]) -> Result<(), Conflict> {
        let mut booked = self.clone();
        for request in requests.iter().filter(|request| !request.admin) {
            booked.check(request)?;
            booked.add(request);
        }
        *self = booked;
        Ok(())
    }

    pub fn gpu(&self, uuid: &GpuUuid) -> Option<&Gpu> {
        self.position(uuid).map(|at| &self.gpus[at])
    }

    pub(crate) fn is_booked_like(&self, other: &Self) -> bool {
        (
            &self.states,
            &self.replicas,
            &self.misannotation,
            &self.taints,
        ) == (
            &other.states,
            &other.replicas,
            &other.misannotation,
            &other.taints,
        )
    }

    pub(crate) fn all(&self) -> GpuSet {
        GpuSet::below(self.gpus.len())
    }

    /// Those of `uuids` that the node has.
    pub(crate) fn set_of<'a>(&self, uuids: impl IntoIterator<Item = &'a GpuUuid>) -> GpuSet {
        let positions = uuids.into_iter().filter_map(|uuid| self.position(uuid));
        positions.collect()
    }

    /// The fewest shares that `owner`'s pods hold of any of `gpus`.
    #[inline]
    pub(crate) fn fewest_replicas(&self, gpus: GpuSet, owner: Owner) -> usize {
        if self.owners & owner.bit() == 0 {
            return 0;
        }
        let first = self.replicas.partition_point(|(other, _)| *other < owner);
        let own = self.replicas[first..]
            .iter()
            .take_while(|(other, _)| *other == owner);

        let on = |at| own.clone().filter(|(_, gpus)| gpus.contains(at)).count();
        gpus.iter().map(on).min().unwrap_or(0)
    }

    fn with_granted<'a>(mut self, granted: impl IntoIterator<Item = &'a GrantedRequest>) -> Self {
        for request in granted.into_iter().filter(|request| !request.admin) {
            self.add(request);
        }
        self
    }

    pub(crate) fn position(&self, uuid: &GpuUuid) -> Option<usize> {
        self.gpus.iter().position(|gpu| gpu.uuid == *uuid)
    }

    fn mode_of(&self, request: &GrantedRequest) -> Mode {
        request.mode_with(|client| Daemon {
            audience: Arc::new(client.audience.clone()),
            gpus: self.set_of(request.gpus.keys()),
            count: request.gpus.len(),
        })
    }

    fn check(&self, request: &GrantedRequest) -> Result<(), Conflict> {
        let mode = self.mode_of(request);
        for (uuid, booking) in &request.gpus {
            let gpu = uuid.clone();
            let Some(at) = self.position(uuid) else {
                return Err(Conflict::NoSuchGpu(gpu));
            };
            let (state, booked) = (&self.states[at], Amount::from(booking));
            if let Some(placement) = &booking.mig {
                check_instance(gpu, state, placement)?;
                continue;
            }
            let is_other = |current: &Mode| *current != mode || mode == Mode::Whole;
            if state.kind.mig_only || state.mode.as_ref().is_some_and(is_other) {
                return Err(Conflict::Mode(gpu));
            }
            let (free, wanted) = (state.free.memory, booked.memory);
            if wanted > free {
                return Err(Conflict::Memory { gpu, free, wanted });
            }
            let (free, wanted) = (state.free.compute, booked.compute);
            if wanted > free {
                return Err(Conflict::Compute { gpu, free, wanted });
            }
        }
        Ok(())
    }

    fn add(&mut self, request: &GrantedRequest) {
        let mode = self.mode_of(request);
        for (uuid, booking) in &request.gpus {
            if let Some(at) = self.position(uuid) {
                if let Some(placement) = &booking.mig {
                    self.states[at].cut(placement);
                }
                self.states[at].add(&mode, booking.into());
            }
        }
        if let Some(owner) = request.owner.as_deref().filter(|_| !request.whole) {
            let replica = (Owner::new(owner), self.set_of(request.gpus.keys()));
            let at = self.replicas.partition_point(|other| *other < replica);
            self.replicas.insert(at, replica);
            self.owners |= replica.0.bit();
        }
    }
}

/// Checks a MIG instance by its slices alone, since the largest profile has more memory than a GPU
/// without MIG can book.
fn check_instance(
    gpu: GpuUuid,
    state: &GpuState,
    placement: &MigPlacement,
) -> Result<(), Conflict> {
    let spot = (state.geometry.as_ref()).and_then(|geometry| geometry.spot(placement));
    match (spot, state.layout()) {
        (None, _) => Err(Conflict::ImpossibleInstance(gpu, placement.clone())),
        (_, None) => Err(Conflict::Mode(gpu)),
        (Some(spot), Some(layout)) if layout.open.contains(spot) => Ok(()),
        _ => Err(Conflict::InstanceInTheWay(gpu, placement.clone())),
    }
}
