//! Everything that the controller knows and decides. It does no I/O and reads no clock.
//!
//! Changes ([`observe`]) and the outcomes of writes ([`commit`]) mark pods and nodes as stale. A
//! decision then brings each stale node's ledger in line with the claims ([`settle`]), and gives each
//! stale pod its turn ([`serve`]), which ends in GPUs ([`place`]) or in the [`queue`], with the reason
//! for that ([`report`]).
//!
//! Budgets and [`quotas`] are counted in [`accounts`], behind a [`fence`], and bound what a pod may take
//! ([`allow`]). Tenants read of them, and of the [`catalog`], on the [`board`].
//!
//! A pod that has no room may [`preempt`] others. One that is not bound in time gives its GPUs back
//! ([`unbound`], [`schedulers`]), and one that is bound where it has none is moved ([`displace`]).
//!
//! A node takes no claims during [`closures`], such as its plugin's [`outages`], which may leave
//! pods [`stuck`] on it. Node [`autoscalers`] are told which nodes to keep.

mod accounts;
mod allow;
mod autoscalers;
mod board;
mod book;
mod catalog;
mod closures;
mod commit;
mod daemon_budget;
mod displace;
mod drain;
mod fence;
mod fleet;
mod missed;
mod nominate;
mod observe;
mod outages;
mod pace;
mod place;
mod preempt;
mod pulse;
mod queue;
mod quotas;
mod reach;
mod refusals;
mod report;
mod schedulers;
mod search;
mod serve;
mod settle;
mod stuck;
mod taints;
mod tenancy;
#[cfg(test)]
mod tests;
mod unbound;
mod vacate;
mod workload;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::{Discriminant, take};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_api::{DRIVER, GrantId};
use aliquot_dialect::Dialects;

use self::accounts::Accounts;
use self::autoscalers::Autoscalers;
use self::board::Board;
use self::closures::Rivals;
use self::daemon_budget::DaemonBudget;
use self::displace::{BoundBy, Displaced};
use self::drain::Drains;
use self::fence::Fence;
use self::fleet::Fleet;
use self::missed::Missed;
use self::outages::Outages;
use self::pace::Pace;
use self::preempt::{Preemption, Prospects};
use self::queue::Queue;
use self::quotas::Quotas;
use self::reach::Storage;
use self::refusals::Refusals;
use self::report::Reports;
use self::schedulers::Schedulers;
use self::stuck::StuckPods;
use self::unbound::Unbound;
use self::vacate::Leavers;
use crate::objects::{Claim, Key, Pod, PodRef};
use crate::suit::{Resident, Surroundings};
use crate::telemetry::Census;
use crate::wants::Offer;
use crate::watch::{Change, KINDS};
use crate::writes::{Allocate, Write};

#[derive(Default)]
pub struct State {
    /// Aliquot's own, where the plugins' pods are.
    namespace: String,
    /// Nothing is decided until every kind has been listed once.
    listed: HashSet<Discriminant<Change>>,
    offer: Offer,
    around: Surroundings,
    fleet: Fleet,
    accounts: Accounts,
    fence: Fence,
    board: Board,
    rivals: Rivals,
    outages: Outages,
    stuck: StuckPods,
    leavers: Leavers,
    displaced: Displaced,
    drains: Drains,
    missed: Missed,
    daemon_budget: DaemonBudget,
    autoscalers: Autoscalers,
    claims: HashMap<Key, Claim>,
    /// Only those that have claims.
    pods: HashMap<Key, Box<PodEntry>>,
    arrivals: u64,
    /// The pods that name each claim.
    consumers: HashMap<Key, Vec<Key>>,
    storage: Storage,
    /// The pods that have volumes, and are not bound yet.
    with_volumes: HashSet<Key>,

    /// Claims with a write on its way. An allocation is kept here until it is in the claim.
    busy: HashMap<Key, Option<Box<Allocate>>>,
    /// Claims that this leader granted, and none of whose pods has been seen on the node.
    never_bound: HashMap<Key, GrantId>,
    /// The nodes that have a grant to free once a claim's write has ended.
    unsure: HashMap<Key, BTreeSet<String>>,
    queue: Queue,
    pace: Pace,
    preemption: Preemption,
    unbound: Unbound,
    schedulers: Schedulers,
    /// The pods that are not tried until their budgets can be told.
    deferred: HashSet<Key>,
    /// The pods that were last told to wait, and the reason.
    told_to_wait: HashMap<Key, &'static str>,
    /// Of those pods, until one of them changes.
    census: Option<Census>,
    /// How long each pod took that has been allocated since the last pulse.
    allocations: Vec<Duration>,

    stale_nodes: BTreeSet<String>,
    stale_pods: HashSet<Key>,
    writes: Vec<Write>,
}

struct PodEntry {
    pod: Pod,
    /// Orders pods that were created in the same second.
    arrival: u64,
    arrived: Instant,
    /// When its scheduler was last seen to change its mind.
    attempted: Instant,
    bound_by: BoundBy,
    /// The allocator has counted it into the mix of requests.
    learned: bool,
    /// Its `nominatedNodeName` is Aliquot's to clear, until it is seen to be gone.
    has_our_nomination: bool,
    refusals: Refusals,
    prospects: Prospects,
    reports: Reports,
}

/// A pod's priority, its age and its arrival. The least goes first.
type Turn = (Reverse<i32>, i64, u64);

impl PodEntry {
    fn turn(&self) -> Turn {
        (Reverse(self.pod.priority), self.pod.created, self.arrival)
    }
}

impl State {
    pub fn new(namespace: &str, dialects: Arc<Dialects>) -> Self {
        let mut state = Self {
            namespace: namespace.into(),
            ..Self::default()
        };
        state.accounts.quotas = Quotas::new(dialects);
        state
    }

    /// Says that this controller serves the webhook.
    pub fn expect_webhook(&mut self) {
        self.missed.expect_webhook();
    }

    /// The writes that bring the cluster closer to what it should be.
    pub fn decide(&mut self, now: Instant) -> Vec<Write> {
        if self.listed.len() < KINDS {
            return Vec::new();
        }
        if let Some(writes) = self.fence.doubt() {
            return writes;
        }
        self.writes.extend(self.daemon_budget.write(now));
        self.follow_tree();
        // Ledgers first, so that a grant that one has lost is back before its GPU is offered.
        for node in self.stale_nodes.clone() {
            self.settle(&node);
        }

        self.close_fence(now);

        let limited = self.follow_use();
        let opened = Vec::from_iter(take(&mut self.fleet.opened));
        self.wake_promised(&opened);
        let stale = take(&mut self.stale_pods);
        let hopeful = self.hopeful(&opened);
        let turns = (stale.iter().chain(&hopeful).chain(&limited))
            .filter_map(|key| Some((self.pods.get(key)?.turn(), key)));
        for (_, pod) in turns.collect::<BTreeSet<_>>() {
            // The pods before it may have taken the room or the budget that it hoped for.
            if stale.contains(pod)
                || self.is_richer(pod)
                || (hopeful.contains(pod) && self.might_fit(pod, &opened))
            {
                self.serve(pod, now);
            }
        }

        self.serve_paced(now);
        self.hunt_again(now);

        for node in take(&mut self.stale_nodes) {
            let site = self.fleet.sites.get_mut(&node);
            self.writes
                .extend(site.and_then(|site| site.book.flush(&node)));
        }
        if take(&mut self.board.is_due) {
            self.post(now);
        }
        take(&mut self.writes)
    }

    /// Acts on what is due.
    pub fn tick(&mut self, now: Instant) {
        self.stale_pods
            .extend(self.queue.due(self.fleet.version, now));
        self.pace.tick();
        self.give_up_on_unbound(now);
        self.give_up_on_schedulers(now);
        self.tick_preemption(now);
        self.tick_outages(now);
        self.vacate(now);
        self.label_drainable(now);
        self.report_slow_fence(now);
        if self.listed.len() == KINDS {
            (self.writes).extend(self.missed.tick(&self.offer, &self.around, now));
        }
        self.board.is_due = true;
        if self.listed.len() == KINDS {
            let has_class = self.offer.classes.contains_key(DRIVER);
            let writes = (self.autoscalers).tick(&self.around, &self.fleet, has_class, now);
            self.writes.extend(writes);
        }
    }

    fn pod_mut(&mut self, pod: &PodRef) -> Option<&mut Box<PodEntry>> {
        self.pods
            .get_mut(&pod.key)
            .filter(|entry| entry.pod.uid == pod.uid)
    }

    /// Counts a pod on the node that it is bound to or has or is promised its GPUs on, or on none.
    fn set_home(&mut self, pod: &Key, home: Option<(&str, Resident)>) {
        let residents = &mut self.around.residents;
        if residents.home(pod) == home.as_ref().map(|(node, resident)| (*node, resident)) {
            return;
        }
        if pod.namespace == self.namespace {
            let before = residents.home(pod).map(|(_, resident)| resident);
            (self.daemon_budget).count(before, home.as_ref().map(|(_, resident)| resident));
        }
        let left = residents.remove(pod);
        let joined = home.map(|(node, resident)| {
            residents.add(pod.clone(), node, resident);
            node
        });
        for node in left.as_deref().into_iter().chain(joined) {
            self.fleet.sync_resources(node, &self.around);
            self.drains.stale.insert(node.into());
        }
        self.queue.neighbours_changed();
    }
}

/// The claims of `pod`, whose key is `key`, that exist by now.
fn claim_keys(key: &Key, pod: &Pod) -> Vec<Key> {
    let names = pod.claims.iter().filter_map(|claim| claim.name.as_deref());
    names.map(|name| Key::new(&key.namespace, name)).collect()
}
