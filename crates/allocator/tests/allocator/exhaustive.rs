//! The rules written out a second time, as plainly as can be, and a search that tries everything.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use aliquot_allocator::{Claim, Count, Pod, Relation, Subrequest};
use aliquot_api::{
    Booking, Bytes, Driver, Gpu, GpuUuid, GrantedRequest, Inventory, Measure, MigMode,
    MigPlacement, Percent, Sharing,
};

use crate::cluster::placement;

/// A request with its GPUs. One that was granted earlier has no claim.
#[derive(Clone)]
pub struct Use<'a> {
    pub claim: Option<usize>,
    pub subrequest: &'a Subrequest,
    pub gpus: Vec<&'a Gpu>,
    /// Empty until it is granted. Its MIG instances may lie anywhere until then.
    pub bookings: BTreeMap<GpuUuid, Booking>,
}

impl<'a> Use<'a> {
    pub fn new(
        claim: Option<usize>,
        subrequest: &'a Subrequest,
        granted: &GrantedRequest,
        node: &'a Inventory,
    ) -> Self {
        let gpus = node
            .gpus
            .iter()
            .filter(|gpu| granted.gpus.contains_key(&gpu.uuid))
            .collect();
        Self {
            claim,
            subrequest,
            gpus,
            bookings: granted.gpus.clone(),
        }
    }
}

pub fn has_solution<'a>(node: &'a Inventory, pod: &'a Pod, uses: &[Use<'a>]) -> bool {
    let mut requests = (pod.claims.iter().enumerate()).flat_map(|(at, claim)| {
        claim
            .requests
            .iter()
            .map(move |subrequests| (at, subrequests))
    });
    let placed = uses.iter().filter(|used| used.claim.is_some()).count();
    let Some((claim, alternatives)) = requests.nth(placed) else {
        return true;
    };
    alternatives.iter().any(|subrequest| {
        (1..1_u32 << node.gpus.len()).any(|subset| {
            let gpus = node
                .gpus
                .iter()
                .filter(|gpu| subset >> gpu.index & 1 == 1)
                .collect();
            let uses = [
                uses,
                &[Use {
                    claim: Some(claim),
                    subrequest,
                    gpus,
                    bookings: BTreeMap::new(),
                }],
            ]
            .concat();
            is_valid(node, pod, &uses) && has_solution(node, pod, &uses)
        })
    })
}

pub fn is_valid(node: &Inventory, pod: &Pod, uses: &[Use<'_>]) -> bool {
    let driver = node.driver.as_ref().expect("test nodes have a driver");
    let mut new = uses.iter().filter(|used| used.claim.is_some());
    new.all(|used| has_its_gpus(driver, node, used))
        && node.gpus.iter().all(|gpu| is_within_bounds(gpu, uses))
        && is_allowed(node, pod, uses)
        && pod.claims.iter().enumerate().all(|(at, claim)| {
            let own: Vec<_> = uses.iter().filter(|used| used.claim == Some(at)).collect();
            meets_constraints(driver, claim, &own)
        })
}

fn has_its_gpus(
    driver: &Driver,
    node: &Inventory,
    Use {
        subrequest, gpus, ..
    }: &Use<'_>,
) -> bool {
    let selected = |gpu: &Gpu| {
        subrequest
            .selectors
            .iter()
            .all(|s| s.matches(driver, gpu) == Ok(true))
    };
    let count = match subrequest.count {
        Count::Exactly(count) => count,
        Count::All => node.gpus.iter().filter(|gpu| selected(gpu)).count(),
    };
    let is_open = |gpu: &Gpu| {
        let is_mig_only = gpu.mig.as_ref().is_some_and(|mig| mig.mode == MigMode::On);
        subrequest.admin
            || gpu.unhealthy.is_none() && (subrequest.config.mig.is_some() || !is_mig_only)
    };
    gpus.len() == count && gpus.iter().all(|gpu| selected(gpu) && is_open(gpu))
}

/// Whether the MIG instances can all be made, and the pod then keeps to its allowance of memory.
fn is_allowed(node: &Inventory, pod: &Pod, uses: &[Use<'_>]) -> bool {
    let on_each = node.gpus.iter().map(|gpu| {
        let here = uses
            .iter()
            .filter(|used| !used.subrequest.admin && used.gpus.contains(&gpu));
        least_memory(node, gpu, &here.collect::<Vec<_>>(), &[])
    });
    let most = pod.allowance.get(&Measure::Memory).unwrap_or(u64::MAX);
    (on_each.sum::<Option<Bytes>>()).is_some_and(|memory| memory.as_mib() <= most)
}

/// The least memory that the new requests in `uses` take of `gpu`, over every way to add their
/// instances to `made`.
fn least_memory(
    node: &Inventory,
    gpu: &Gpu,
    uses: &[&Use<'_>],
    made: &[MigPlacement],
) -> Option<Bytes> {
    let Some((used, rest)) = uses.split_first() else {
        return Some(Bytes::ZERO);
    };
    let with = |memory: Bytes, made: &[MigPlacement]| {
        let own = used.claim.map_or(Bytes::ZERO, |_| memory);
        Some(own + least_memory(node, gpu, rest, made)?)
    };
    let Some(settings) = &used.subrequest.config.mig else {
        let all = gpu.bookable_memory;
        return with(
            used.subrequest
                .config
                .share
                .map_or(all, |share| share.memory.on(all)),
            made,
        );
    };
    let mig = gpu.mig.as_ref().filter(|mig| mig.mode != MigMode::Off)?;
    let profiles = node.mig_profiles[&gpu.product_name].iter();
    let profiles = profiles.filter(|p| settings.admits(p) && settings.is_covered_by(p, 8));
    let smallest = profiles.clone().min_by_key(|p| (p.size, p.compute))?;
    let places = profiles.flat_map(|p| {
        p.starts
            .iter()
            .map(move |start| (p, placement(&p.name, *start)))
    });
    let possible = places.filter(|(profile, place)| {
        let existing: BTreeSet<_> = made.iter().chain(&mig.instances).collect();
        let of_its_kind = existing
            .iter()
            .filter(|other| other.profile == place.profile);
        let can_be_cut = *profile == smallest
            && of_its_kind.count() < profile.most.into()
            && !existing.iter().any(|other| other.overlaps(place));
        let granted = used.bookings.get(&gpu.uuid);
        granted.is_none_or(|booking| booking.mig.as_ref() == Some(place))
            && (can_be_cut || mig.instances.contains(place) && !made.contains(place))
    });
    let costs =
        possible.filter_map(|(profile, place)| with(profile.memory, &[made, &[place]].concat()));
    costs.min()
}

fn is_within_bounds(gpu: &Gpu, uses: &[Use<'_>]) -> bool {
    let here: Vec<_> = uses
        .iter()
        .filter(|used| used.gpus.contains(&gpu))
        .collect();
    let (mut memory, mut compute) = (Bytes::ZERO, 0);
    for (at, used) in here.iter().enumerate() {
        if !here[..at].iter().all(|earlier| may_meet(earlier, used)) {
            return false;
        }
        if let Some(share) = used
            .subrequest
            .config
            .share
            .filter(|_| !used.subrequest.admin)
        {
            let was_full = compute >= 100;
            memory = memory + share.memory.on(gpu.bookable_memory);
            compute += share.compute.map_or(0, Percent::get);
            if was_full || compute > 100 || memory > gpu.bookable_memory {
                return false;
            }
        }
    }
    true
}

fn may_meet(a: &Use<'_>, b: &Use<'_>) -> bool {
    if a.subrequest.admin || b.subrequest.admin {
        return a.claim.is_none() || a.claim != b.claim;
    }
    let is_apart = a.claim.is_none()
        || a.subrequest
            .containers
            .is_disjoint(&b.subrequest.containers);
    if a.subrequest.config.mig.is_some() && b.subrequest.config.mig.is_some() {
        return is_apart;
    }
    let leaves_room = |used: &Use<'_>| {
        used.subrequest
            .config
            .share
            .is_some_and(|s| s.compute != Some(Percent::ALL))
    };
    let one_daemon = a.gpus == b.gpus && a.subrequest.user == b.subrequest.user;
    leaves_room(a)
        && leaves_room(b)
        && a.subrequest.config.sharing == b.subrequest.config.sharing
        && (one_daemon || !matches!(a.subrequest.config.sharing, Sharing::Mps(_)))
        && is_apart
}

fn meets_constraints(driver: &Driver, claim: &Claim, uses: &[&Use<'_>]) -> bool {
    claim.constraints.iter().all(|constraint| {
        let names: BTreeSet<_> = constraint
            .requests
            .iter()
            .map(|name| format!("{name}/"))
            .collect();
        let covered = uses.iter().filter(|used| {
            let path = format!("{}/", used.subrequest.name);
            names.is_empty() || names.iter().any(|name| path.starts_with(name))
        });
        let gpus = covered.flat_map(|used| &used.gpus);
        let values: Vec<_> = gpus
            .map(|gpu| constraint.attribute?.of(driver, gpu))
            .collect();
        let different = values.iter().collect::<HashSet<_>>().len();
        !values.contains(&None)
            && match constraint.relation {
                Relation::Match => different <= 1,
                Relation::Distinct => different == values.len(),
            }
    })
}
