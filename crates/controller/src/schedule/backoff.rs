//! How long a pod stays away from nodes that have rejected it, and from evicting others.
//!
//! An obstacle that Aliquot does not know of could make a pod evict round after round. So each
//! round that does not start the pod puts the next off for longer, though never for ever.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::{Duration, Instant};

/// How long a node is left alone after its first rejection. Each further one doubles that.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// After the scheduler rejects a node, the pod evicts nobody there for this long. If it had evicted
/// pods for that node, it evicts nobody anywhere.
const FIRST_EVICTION_PAUSE: Duration = Duration::from_secs(300);
const LONGEST_EVICTION_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// The rounds of eviction that need no pause. A victim may be stuck, or a more urgent pod may take
/// the room, and neither says that the next round will fail.
const FREE_ROUNDS: u32 = 3;

/// How often a failed allocation is repeated at once, for room that pods were evicted for. A pause
/// would give that room away.
const WRITE_RETRIES: u32 = 10;

#[derive(Debug, Default)]
pub struct Backoff {
    nodes: BTreeMap<String, Rejection>,
    everywhere: Option<Pause>,
    last_cause: String,
    /// This is boxed because few pods ever evict.
    evictions: Option<Box<Evictions>>,
}

#[derive(Debug)]
struct Rejection {
    pause: Pause,
    no_eviction_until: Instant,
}

#[derive(Debug, Default)]
struct Evictions {
    /// The rounds of eviction in which some victim had claims.
    rounds: u32,
    /// The last round will count once one of its evictions is accepted.
    is_uncounted: bool,
    /// The pod has not been rejected since its last round.
    has_room_made: bool,
    failed_writes: u32,
    pause: Option<Pause>,
}

#[derive(Clone, Copy, Debug)]
struct Pause {
    length: Duration,
    until: Instant,
}

impl Pause {
    fn after(last: Option<Self>, [first, longest]: [Duration; 2], now: Instant) -> Self {
        let length = match last {
            // The pod's other claims are leaving the node, for the same rejection.
            Some(last) if last.until > now => return last,
            Some(last) => (last.length * 2).min(longest),
            None => first,
        };
        let until = now + length;
        Self { length, until }
    }
}

impl Evictions {
    fn pause(&mut self, now: Instant) {
        let bounds = [FIRST_EVICTION_PAUSE, LONGEST_EVICTION_PAUSE];
        self.pause = Some(Pause::after(self.pause, bounds, now));
    }
}

impl Backoff {
    pub fn add(&mut self, node: &str, cause: String, now: Instant) {
        self.pause(node, cause, FIRST_EVICTION_PAUSE, now);
    }

    /// A failed write does not mean that the node is infeasible, so the pod may still preempt there.
    pub fn add_failed_write(&mut self, node: &str, cause: String, now: Instant) {
        if let Some(evictions) = self.evictions.as_mut().filter(|it| it.has_room_made) {
            evictions.failed_writes += 1;
            if evictions.failed_writes <= WRITE_RETRIES {
                return;
            }
        }
        self.pause(node, cause, Duration::ZERO, now);
    }

    /// The scheduler has no other node for the pod either, so moving on would only hold other GPUs.
    pub fn add_everywhere(&mut self, now: Instant) {
        let bounds = [FIRST_PAUSE, LONGEST_PAUSE];
        self.everywhere = Some(Pause::after(self.everywhere, bounds, now));
        self.lose_room(now);
    }

    /// Victims without claims may be replacements that took the pod's CPU, and do not count against it.
    pub fn begin_round(&mut self, frees_gpus: bool) {
        self.evictions.get_or_insert_default().is_uncounted = frees_gpus;
    }

    /// Notes that one of the last round's victims is leaving.
    pub fn note_eviction(&mut self, now: Instant) {
        let evictions = self.evictions.get_or_insert_default();
        (evictions.has_room_made, evictions.failed_writes) = (true, 0);
        if take(&mut evictions.is_uncounted) {
            evictions.rounds += 1;
            if evictions.rounds >= FREE_ROUNDS {
                evictions.pause(now);
            }
        }
    }

    pub fn may_evict(&self, now: Instant) -> bool {
        self.no_eviction_until().is_none_or(|until| until <= now)
    }

    pub fn may_preempt_on(&self, node: &str, now: Instant) -> bool {
        (self.nodes.get(node)).is_none_or(|rejection| rejection.no_eviction_until <= now)
    }

    /// When [`Self::may_evict`] or [`Self::may_preempt_on`] next changes its answer.
    pub fn next_lapse(&self, now: Instant) -> Option<Instant> {
        let ends = self.nodes.values().map(|it| it.no_eviction_until);
        let ends = ends.chain(self.no_eviction_until());
        ends.filter(|end| *end > now).min()
    }

    pub fn was_rejected(&self) -> bool {
        !self.nodes.is_empty() || self.everywhere.is_some()
    }

    pub fn is_empty(&self) -> bool {
        !self.was_rejected() && self.evictions.is_none()
    }

    pub fn has_rejected(&self, node: &str) -> bool {
        self.nodes.contains_key(node)
    }

    /// When the pod may be tried on `node` again, if that is still to come.
    pub fn paused_until(&self, node: &str, now: Instant) -> Option<Instant> {
        let here = self.nodes.get(node).map(|rejection| rejection.pause);
        let ends = here.into_iter().chain(self.everywhere).map(|it| it.until);
        ends.max().filter(|until| *until > now)
    }

    pub fn last_cause(&self) -> &str {
        &self.last_cause
    }

    fn pause(&mut self, node: &str, cause: String, no_eviction: Duration, now: Instant) {
        let last = self.nodes.get(node).map(|rejection| rejection.pause);
        let pause = Pause::after(last, [FIRST_PAUSE, LONGEST_PAUSE], now);
        let rejection = Rejection {
            pause,
            no_eviction_until: pause.until.max(now + no_eviction),
        };
        self.nodes.insert(node.into(), rejection);
        self.last_cause = cause;
        self.lose_room(now);
    }

    fn lose_room(&mut self, now: Instant) {
        if let Some(evictions) = &mut self.evictions
            && take(&mut evictions.has_room_made)
        {
            evictions.pause(now);
        }
    }

    fn no_eviction_until(&self) -> Option<Instant> {
        Some(self.evictions.as_ref()?.pause?.until)
    }
}
