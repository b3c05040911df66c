//! Whether a claim may have the size that it asks for.

use aliquot_allocator::{NoGrowth, check_growth};
use aliquot_api::{Charge, GpuConfig, Grant, ResizeRequest, ShareSize};
use aliquot_dialect::{CLAIM_ALIAS, POD_SET};

use crate::cluster::Cluster;
use crate::model::{Allocation, Key};
use crate::snapshot::Snapshot;

/// A refusal names no more of the tenant's other claims than this.
const MOST_NAMED: usize = 8;

pub enum Obstacle {
    CountingBudgets,
    /// The claim's owner reads the message, so it names nothing in another namespace.
    Refused(String),
}

impl<E: std::error::Error> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Returns the grant at the requested size. The claim has `held` now, and its ledger books `stored`.
pub fn check(
    request: &ResizeRequest,
    allocation: &Allocation,
    held: &Grant,
    stored: &Grant,
    cluster: &Cluster,
    snapshot: &Snapshot,
) -> Result<Grant, Obstacle> {
    let size = request.size()?;
    let target = allocation.grant().resized(size)?;
    if target == *held {
        return Ok(target);
    }
    let change = Change {
        node: &allocation.node,
        held,
        stored,
        target: &target,
        cluster,
        snapshot,
    };
    change.check_class(size)?;
    change.check_pods()?;
    change.check_node()?;
    if !held.covers(&target) {
        change.check_limits()?;
        change.check_room()?;
    }
    Ok(target)
}

struct Change<'a> {
    node: &'a str,
    held: &'a Grant,
    stored: &'a Grant,
    target: &'a Grant,
    cluster: &'a Cluster,
    snapshot: &'a Snapshot,
}

fn refuse<T>(message: String) -> Result<T, Obstacle> {
    Err(Obstacle::Refused(message))
}

impl Change<'_> {
    fn check_class(&self, size: ShareSize) -> Result<(), Obstacle> {
        let name = &self.held.requests[0].class;
        let Some(class) = self.cluster.cache.classes.valid(name) else {
            return refuse(format!("DeviceClass {name} is gone, or cannot be used"));
        };
        if let Err(error) = GpuConfig::of_size(size).under_class(&class.config) {
            return refuse(format!("{error} (DeviceClass {name})"));
        }
        let pairs = self.held.bookings().zip(self.target.bookings());
        for ((_, held), (_, target)) in pairs {
            let most = class.config.max_memory().zip(held.bookable);
            let most = most.map(|(most, bookable)| most.on(bookable));
            if let Some(most) = most.filter(|most| target.memory > held.memory.max(*most)) {
                return refuse(format!("DeviceClass {name} has a maxMemory of {most}"));
            }
        }
        Ok(())
    }

    /// A pod's spec cannot change, so neither can what has been derived from its limits.
    fn check_pods(&self) -> Result<(), Obstacle> {
        let key = Key::from(&self.held.claim);
        for pod in self.cluster.cache.consumers(&key) {
            let mut claims = pod.claims.iter();
            if !claims.any(|it| it.alias == CLAIM_ALIAS && it.key.as_ref() == Some(&key)) {
                continue;
            }
            if let Some(container) = pod.containers.iter().find(|it| it.has_own_limits) {
                return refuse(format!(
                    "the pod's containers divide one share, and the part of container {} is \
                     fixed in the pod's spec",
                    container.name
                ));
            }
            if pod.info.labels.contains_key(POD_SET) && !self.held.covers(self.target) {
                return refuse("the pod cannot grow past what Kueue has charged its queue".into());
            }
        }
        Ok(())
    }

    fn check_node(&self) -> Result<(), Obstacle> {
        let (node, cluster) = (self.node, self.cluster);
        match cluster.nodes.outage(node) {
            Some(outage) => refuse(format!(
                "node {node} cannot change a share now, because {}",
                outage.cause
            )),
            None if cluster.ledgers.fence.is_unwritable(node) => {
                refuse(format!("the ledger of node {node} cannot be written"))
            }
            None => Ok(()),
        }
    }

    fn check_limits(&self) -> Result<(), Obstacle> {
        let Cluster { cache, quotas, .. } = self.cluster;
        let limits = match quotas.limits_on(self.held, cache) {
            Ok(limits) => limits,
            Err(barred) => match barred.explain() {
                Some((_, message)) => return refuse(message),
                None => return Err(Obstacle::CountingBudgets),
            },
        };
        let [before, after] = [self.held, self.target].map(|it| Charge::of(&it.requests));
        for mut limit in limits {
            if !limit.is_shared() {
                return refuse(limit.explain(0).1);
            }
            if !self.cluster.ledgers.fence.is_closed() {
                return Err(Obstacle::CountingBudgets);
            }
            // The growth may be booked already, and must not count twice.
            quotas.refund(&mut limit, self.stored, true, cache);
            quotas.charge(&mut limit, &self.held.claim.namespace, &self.held.requests);
            for (pod, hold) in self.snapshot.holds.of_preemptors() {
                let planned = hold.planned.as_deref().unwrap_or_default();
                quotas.charge(&mut limit, &pod.namespace, planned);
            }
            let (measure, left) = limit.left();
            let needed = after.get(&measure).saturating_sub(before.get(&measure));
            if needed > left {
                return refuse(limit.explain(needed).1 + " more");
            }
        }
        Ok(())
    }

    fn check_room(&self) -> Result<(), Obstacle> {
        let (node, claim) = (self.node, &self.held.claim);
        let Some(id) = self.snapshot.nodes.id(node) else {
            return refuse(format!("Aliquot no longer serves node {node}"));
        };
        let grants = self.cluster.ledgers.of(node).grants();
        let others = Vec::from_iter(grants.filter(|it| it.claim.uid != claim.uid));
        let gpus = self.snapshot.allocator.gpus(id);
        let gpus = gpus.with_only(others.iter().flat_map(|it| &it.requests));
        let is_own = |gpu: &_| self.held.bookings().any(|(own, _)| own == gpu);
        if let Err(error) = check_growth(&gpus, self.held, self.target) {
            let is_neighbour = |grant: &&Grant| {
                let mut booking = grant.requests.iter().filter(|it| !it.admin);
                grant.claim.namespace == claim.namespace
                    && booking.any(|it| it.gpus.keys().any(is_own))
            };
            let named = others.into_iter().filter(is_neighbour).take(MOST_NAMED);
            let named = Vec::from_iter(named.map(|it| it.claim.name.as_str())).join(", ");
            return refuse(match error {
                NoGrowth::Memory { .. } | NoGrowth::Compute { .. } if !named.is_empty() => {
                    format!("on node {node}, {error}. This namespace's claims there: {named}")
                }
                _ => format!("on node {node}, {error}"),
            });
        }

        let pods = self.cluster.cache.consumers(&Key::from(claim));
        let running = pods.filter(|pod| !pod.is_inactive);
        let priority = running
            .map(|pod| pod.info.priority)
            .min()
            .unwrap_or(i32::MIN);
        // A pod that has evicted others keeps that room, whatever its priority.
        let mut holds = self.snapshot.holds.on(node).map(|(_, hold)| hold);
        if holds.any(|it| {
            (it.planned.is_some() || it.priority > priority) && it.gpus.iter().any(is_own)
        }) {
            return refuse(format!(
                "on node {node}, the GPU's free room is held for a waiting pod"
            ));
        }
        Ok(())
    }
}
