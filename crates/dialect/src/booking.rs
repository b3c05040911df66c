//! Which of a pod's containers use the same GPU or share.
//!
//! A pod keeps its claim from start to end, so containers that run in turn use one booking, as large
//! as the largest of them. Containers that run together use one only if it has room for them all. So
//! no booking is larger than some container asks for, and it fits on any GPU which that one would.

use std::cmp::Reverse;

use aliquot_api::{Bytes, Memory, Percent, Strategy};
use serde_json::Value;

use crate::gpu_request::GpuRequest;
use crate::pod::{Role, peak, text};

/// The facts about one container that its bookings depend on.
pub struct Container<'a> {
    pub role: Role,
    pub gpu_requests: &'a [GpuRequest],
    pub user: u64,
    /// Whether it names other claims too.
    pub has_other_claims: bool,
}

/// MPS or MIG, if the GpuConfig whose fields `field` looks up chooses one. For MPS inside a MIG
/// instance this is MPS, whose rules for sharing a booking are safe for both.
pub fn strategy_of<'a>(field: impl Fn(&'static str) -> Option<&'a Value>) -> Option<Strategy> {
    let strategy = field("sharing").map(|sharing| text(&sharing["strategy"]));
    if strategy.is_some_and(|name| name.eq_ignore_ascii_case("MPS")) {
        return Some(Strategy::Mps);
    }
    field("mig")
        .filter(|mig| !mig.is_null())
        .map(|_| Strategy::Mig)
}

/// One request of one container, which holds a booking or a part of it.
#[derive(Clone, Copy)]
pub struct Holder<'a> {
    /// The container's place in the pod, init containers first.
    pub at: usize,
    pub container: &'a Container<'a>,
    pub gpu_request: &'a GpuRequest,
}

/// A request of the new claim: `count` different GPUs, or the same share of each.
#[derive(Clone)]
pub struct Booking<'a> {
    /// In the pod's order.
    pub holders: Vec<Holder<'a>>,
    pub count: u64,
    pub strategy: Strategy,
}

/// What a booking needs of each of its GPUs. With neither `size` nor `part`, it needs the whole GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub size: Option<Bytes>,
    /// In hundredths of a percent. The larger of this and `size` depends on the GPU.
    pub part: Option<u16>,
    pub compute: Option<Percent>,
}

impl Capacity {
    pub fn of(gpu_request: &GpuRequest) -> Self {
        let (size, part) = match gpu_request.memory {
            Some(Memory::Size(size)) => (Some(size), None),
            Some(Memory::Part(part)) => (None, Some(part)),
            None => (None, None),
        };
        let compute = gpu_request.compute;
        Self {
            size,
            part,
            compute,
        }
    }

    pub fn is_all(self) -> bool {
        self == Self::default()
    }
}

/// Groups the containers' requests into bookings. Each requested GPU, largest first, joins the
/// booking that it changes least.
pub fn book<'a>(containers: &'a [Container<'a>], strategy: Strategy) -> Vec<Booking<'a>> {
    let holders = containers.iter().enumerate().flat_map(|(at, container)| {
        let gpu_requests = container.gpu_requests.iter();
        gpu_requests.map(move |gpu_request| Holder {
            at,
            container,
            gpu_request,
        })
    });
    let mut holders = Vec::from_iter(holders);
    holders.sort_by_key(|one| {
        (
            one.is_share(),
            Reverse(one.gpu_request.memory),
            one.container.role,
        )
    });

    let mut gpus: Vec<Booking<'_>> = Vec::new();
    for holder in holders {
        for _ in 0..holder.gpu_request.count {
            let joined = gpus.iter().enumerate().filter_map(|(index, gpu)| {
                let joined = gpu.with(holder).filter(Booking::works)?;
                let capacity = joined.capacity();
                let cost = (
                    capacity != gpu.capacity(),
                    capacity.is_all(),
                    joined.is_concurrent(),
                );
                Some((cost, index, joined))
            });
            match joined.min_by_key(|(cost, ..)| *cost) {
                Some((_, index, joined)) => gpus[index] = joined,
                None => gpus.push(Booking {
                    holders: vec![holder],
                    count: 1,
                    strategy: holder.strategy(strategy),
                }),
            }
        }
    }

    let mut bookings: Vec<Booking<'_>> = Vec::new();
    for gpu in gpus {
        match bookings.iter_mut().find(|other| other.is_like(&gpu)) {
            Some(other) => other.count += 1,
            None => bookings.push(gpu),
        }
    }
    bookings.sort_by_key(|booking| {
        let Holder {
            at,
            container,
            gpu_request,
        } = booking.longest();
        (gpu_request.is_whole(), container.role, at)
    });
    bookings
}

impl Holder<'_> {
    pub fn is_share(&self) -> bool {
        self.gpu_request.memory.is_some()
    }

    /// The strategy of its booking. A MIG instance that is requested by its profile's name follows
    /// the pod's strategy.
    pub fn strategy(&self, of_pod: Strategy) -> Strategy {
        let own = self.gpu_request.strategy();
        own.filter(|own| *own == Strategy::Mps || self.gpu_request.class.is_some())
            .unwrap_or(of_pod)
    }

    fn lasts(&self) -> bool {
        self.container.role != Role::Init
    }

    /// Whether the two run at the same time. A sidecar or a main container runs beside all that
    /// start after it.
    fn runs_with(&self, other: &Self) -> bool {
        (self.at < other.at && self.lasts()) || (other.at < self.at && other.lasts())
    }

    /// The memory that it requests, where a whole GPU counts as 100%.
    fn memory(&self) -> Memory {
        self.gpu_request.memory.unwrap_or(Percent::ALL.into())
    }
}

impl<'a> Booking<'a> {
    /// The holder that keeps the booking for longest.
    pub fn longest(&self) -> Holder<'a> {
        let longest = self.holders.iter().min_by_key(|one| one.container.role);
        *longest.expect("a booking has a holder")
    }

    /// What the booking needs of each GPU. A whole GPU stays whole for a sidecar or a main
    /// container. An init container's whole GPU becomes a share of 100% if others use less of it,
    /// because only a share can hold them to their limits.
    pub fn capacity(&self) -> Capacity {
        let (shares, wholes): (Vec<Holder<'_>>, Vec<_>) =
            self.holders.iter().partition(|one| one.is_share());
        if shares.is_empty() || wholes.iter().any(Holder::lasts) {
            return Capacity::default();
        }
        let all = GpuRequest {
            memory: Some(Percent::ALL.into()),
            compute: Some(Percent::ALL),
            ..GpuRequest::default()
        };
        let gpu_requests = shares.iter().map(|one| one.gpu_request);
        let capacities = gpu_requests
            .chain(wholes.first().map(|_| &all))
            .map(Capacity::of);
        let mut most = capacities.fold(Capacity::default(), |most, capacity| Capacity {
            size: most.size.max(capacity.size),
            part: most.part.max(capacity.part),
            compute: most.compute.max(capacity.compute),
        });
        // Under time-slicing every holder runs with the booking's compute, so an init container's
        // compute would throttle a holder that sets none. A booking without compute uses only the
        // time that nobody has booked.
        if self.strategy == Strategy::TimeSlicing && self.is_kept_without_compute() {
            most.compute = most.compute.filter(|compute| *compute == Percent::ALL);
        }
        most
    }

    /// Whether a sidecar or a main container among the holders sets no compute. If all are init
    /// containers, any of them counts.
    fn is_kept_without_compute(&self) -> bool {
        let lasts = self.longest().lasts();
        (self.holders.iter()).any(|one| one.lasts() == lasts && one.gpu_request.compute.is_none())
    }

    /// Whether the booking alone would let `holder` take more than it asked for.
    pub fn exceeds(&self, holder: &Holder<'_>) -> bool {
        let capacity = self.capacity();
        let runs_with_others = self.holders.iter().any(|other| other.runs_with(holder));
        holder.is_share()
            && !capacity.is_all()
            && (capacity != Capacity::of(holder.gpu_request) || runs_with_others)
    }

    /// The booking with `holder` added. `None` if that container already has this GPU, or requests
    /// another config or class.
    fn with(&self, holder: Holder<'a>) -> Option<Self> {
        let place = self.holders.binary_search_by_key(&holder.at, |one| one.at);
        let place = place.err()?;
        self.longest()
            .gpu_request
            .is_same_kind(holder.gpu_request)
            .then(|| {
                let mut joined = self.clone();
                joined.holders.insert(place, holder);
                joined
            })
    }

    fn is_like(&self, other: &Self) -> bool {
        let holders = |booking: &Self| {
            let holders = booking.holders.iter();
            Vec::from_iter(holders.map(|one| (one.at, one.gpu_request)))
        };
        holders(self) == holders(other)
    }

    fn is_concurrent(&self) -> bool {
        peak(self.holders.iter().map(|one| (one.container.role, 1))) > 1
    }

    /// Whether each holder gets what it would from a booking of its own.
    fn works(&self) -> bool {
        // A limit on the container would also lower its other shares, and keep it from borrowing.
        let takes_no_limit =
            |one: &Holder<'_>| one.container.has_other_claims || one.gpu_request.borrows();
        if (self.holders.iter()).any(|one| takes_no_limit(one) && self.exceeds(one)) {
            return false;
        }
        let shares = self.holders.iter().filter(|one| one.is_share()).count();
        let is_mixed = shares != 0 && shares != self.holders.len();
        match self.strategy {
            Strategy::TimeSlicing if self.is_concurrent() => self.has_room(),
            _ if self.is_concurrent() => false,
            Strategy::TimeSlicing | Strategy::Whole => true,
            Strategy::Mps if shares == 0 && !self.is_always_mps() => true,
            Strategy::Mps => self.suits_one_daemon(is_mixed),
            Strategy::Mig => !is_mixed || self.capacity().is_all(),
        }
    }

    /// Whether the holders that run together fit in the largest holder's memory. A share's compute
    /// cannot be divided among containers.
    fn has_room(&self) -> bool {
        let is_size = |one: &Holder<'_>| matches!(one.memory(), Memory::Size(_));
        let amount = |one: &Holder<'_>| match one.memory() {
            Memory::Size(size) => size.as_mib(),
            Memory::Part(part) => part.into(),
        };
        let holders = || self.holders.iter();
        let runs_with_others = |one| holders().any(|other| other.runs_with(one));
        let at_once = peak(holders().map(|one| (one.container.role, amount(one))));
        holders().all(|one| is_size(one) == is_size(&self.holders[0]))
            && holders().all(|one| one.gpu_request.compute.is_none() || !runs_with_others(one))
            && holders().any(|one| amount(one) >= at_once)
    }

    /// Whether the booking has an MPS daemon even if it is a whole GPU.
    fn is_always_mps(&self) -> bool {
        self.longest().gpu_request.strategy() == Some(Strategy::Mps)
    }

    /// Whether one MPS daemon can serve all the holders. An MPS client has one request, whose daemon
    /// serves one user and caps every process's threads.
    fn suits_one_daemon(&self, is_mixed: bool) -> bool {
        let (longest, capacity) = (self.longest(), self.capacity());
        let has_daemon = !capacity.is_all() || self.is_always_mps();
        let is_alike = |one: &Holder<'_>| {
            one.gpu_request.count == longest.gpu_request.count
                && (!has_daemon || one.container.user == longest.container.user)
        };
        let is_capped = capacity
            .compute
            .is_some_and(|compute| compute < Percent::ALL);
        self.holders.iter().all(is_alike)
            && (!is_mixed || longest.gpu_request.count == 1)
            && !(is_capped && longest.lasts() && longest.gpu_request.compute.is_none())
    }
}
