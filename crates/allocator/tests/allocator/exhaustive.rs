//! The rules written out a second time, as plainly as can be, and a search that tries everything.

use std::collections::{BTreeSet, HashSet};

use aliquot_allocator::{Claim, Count, Pod, Relation, Want};
use aliquot_api::{Bytes, Driver, Gpu, GrantedRequest, Inventory, Percent, Strategy};

/// A request with its GPUs. Those already held have no claim.
#[derive(Clone)]
pub struct Use<'a> {
    pub claim: Option<usize>,
    pub want: &'a Want,
    pub gpus: Vec<&'a Gpu>,
}

impl<'a> Use<'a> {
    pub fn new(
        claim: Option<usize>,
        want: &'a Want,
        granted: &GrantedRequest,
        node: &'a Inventory,
    ) -> Self {
        let gpus = node
            .gpus
            .iter()
            .filter(|gpu| granted.gpus.contains_key(&gpu.uuid))
            .collect();
        Self { claim, want, gpus }
    }
}

pub fn has_solution<'a>(node: &'a Inventory, pod: &'a Pod, uses: &[Use<'a>]) -> bool {
    let mut requests = (pod.claims.iter().enumerate())
        .flat_map(|(at, claim)| claim.requests.iter().map(move |wants| (at, wants)));
    let placed = uses.iter().filter(|used| used.claim.is_some()).count();
    let Some((claim, alternatives)) = requests.nth(placed) else {
        return true;
    };
    alternatives.iter().any(|want| {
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
                    want,
                    gpus,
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
        && pod.claims.iter().enumerate().all(|(at, claim)| {
            let own: Vec<_> = uses.iter().filter(|used| used.claim == Some(at)).collect();
            meets_constraints(driver, claim, &own)
        })
}

fn has_its_gpus(driver: &Driver, node: &Inventory, Use { want, gpus, .. }: &Use<'_>) -> bool {
    let selected = |gpu: &Gpu| {
        want.selectors
            .iter()
            .all(|s| s.matches(driver, gpu) == Ok(true))
    };
    let count = match want.count {
        Count::Exactly(count) => count,
        Count::All => node.gpus.iter().filter(|gpu| selected(gpu)).count(),
    };
    gpus.len() == count && gpus.iter().all(|gpu| selected(gpu))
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
        if let Some(share) = used.want.demand.share.filter(|_| !used.want.admin) {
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
    if a.want.admin || b.want.admin {
        return a.claim.is_none() || a.claim != b.claim;
    }
    let leaves_room = |used: &Use<'_>| {
        used.want
            .demand
            .share
            .is_some_and(|s| s.compute != Some(Percent::ALL))
    };
    let one_daemon = a.gpus == b.gpus && a.want.user == b.want.user;
    leaves_room(a)
        && leaves_room(b)
        && a.want.demand.strategy == b.want.demand.strategy
        && (one_daemon || !matches!(a.want.demand.strategy, Strategy::Mps(_)))
        && (a.claim.is_none() || a.want.containers.is_disjoint(&b.want.containers))
}

fn meets_constraints(driver: &Driver, claim: &Claim, uses: &[&Use<'_>]) -> bool {
    claim.constraints.iter().all(|constraint| {
        let names: BTreeSet<_> = constraint
            .requests
            .iter()
            .map(|name| format!("{name}/"))
            .collect();
        let covered = uses.iter().filter(|used| {
            let path = format!("{}/", used.want.name);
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
