//! Decides whether a share may launch work now, given what its neighbours are doing. It does no I/O
//! and reads no clock.
//!
//! Shares pass no token between them. Each decides for itself from what the others publish, so the
//! worst that a broken share can do is to look busy, which gets it no more than its own part.

use crate::sys::{MILLISECOND, SECOND};

/// The time between ticks for a process that has work. It is about one of the driver's time slices.
pub const TICK: u64 = 2 * MILLISECOND;
/// How long a share that has paid its debt goes on waiting. Work is seen only at each tick, so
/// shorter runs would be measured badly.
const PAUSE: u64 = 60 * MILLISECOND;
/// A share that has had no work for less than this is taken to be between two steps. A share in
/// debt may not use such a gap, because its work would run on long after it.
const LONGEST_GAP: u64 = 10 * MILLISECOND;
/// The most GPU time that a share can save up by using less than its part.
const MOST_CREDIT: i64 = PAUSE.cast_signed();
/// The most GPU time that a share can owe, after kernels that could not be interrupted.
const MOST_DEBT: i64 = (10 * SECOND).cast_signed();
/// At most this much time counts between two ticks, since nothing is known of a longer gap.
const LONGEST_STEP: u64 = SECOND;
/// A turn ends once its holder has been idle for this part of a quantum.
const IDLE_DIVISOR: u64 = 10;

/// What a share carries from one tick to the next. A time of zero means never.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    pub updated: u64,
    /// GPU time that the share is owed, or owes.
    pub credit: i64,
    pub last_busy: u64,
    pub waiting_since: u64,
    pub holding_since: u64,
}

/// A share that has used the GPU lately.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contender {
    pub id: u64,
    pub compute: Option<u64>,
    /// How many of its processes have work on the GPU. The driver gives each process equal time.
    pub busy: u64,
    /// Whether any of its processes has work that is being held back.
    pub waiting: bool,
    pub standing: Standing,
}

impl Contender {
    fn wants(&self) -> bool {
        self.busy > 0 || self.waiting
    }

    fn leaves_gpu_idle(&self, now: u64) -> bool {
        self.busy == 0 && (self.waiting || now.abs_diff(self.standing.last_busy) >= LONGEST_GAP)
    }
}

/// How the contenders divide the GPU's time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Regime {
    /// The driver divides the time, because no share was promised any.
    Free,
    /// The shares run side by side, and each pauses when it is ahead of its part.
    Shares,
    /// The shares run one at a time, because their memory does not fit on the GPU together.
    Turns { quantum: u64 },
}

/// The share's new standing, and whether it may launch.
pub fn decide(regime: Regime, me: Contender, others: &[Contender], now: u64) -> (Standing, bool) {
    let last_busy = if me.busy > 0 {
        now
    } else {
        me.standing.last_busy
    };
    let fresh = Standing {
        updated: now,
        last_busy,
        ..Standing::default()
    };
    match regime {
        Regime::Free => (fresh, true),
        Regime::Shares => {
            let credit = credit(&me, others, now);
            let (weight, total) = part(&me, others, Contender::wants);
            let needed = u64::from(me.waiting) * PAUSE * weight / total;
            let is_idle = others.iter().all(|other| other.leaves_gpu_idle(now));
            (
                Standing { credit, ..fresh },
                credit >= needed.cast_signed() || is_idle,
            )
        }
        Regime::Turns { quantum } => {
            let standing = take_turns(&me, others, quantum, fresh);
            (standing, standing.holding_since != 0)
        }
    }
}

/// The share's part of the GPU among its rivals, as a fraction. Those that booked no compute divide
/// what the others did not book.
fn part(me: &Contender, others: &[Contender], is_rival: impl Fn(&Contender) -> bool) -> (u64, u64) {
    let all = || others.iter().filter(|other| is_rival(other)).chain([me]);
    let booked: u64 = all().filter_map(|share| share.compute).sum();
    let unbooked = all().filter(|share| share.compute.is_none()).count() as u64;
    let rest = 100_u64.saturating_sub(booked) / unbooked.max(1);
    let weight = |share: &Contender| share.compute.unwrap_or(rest).max(1);
    (weight(me), all().map(weight).sum())
}

/// Adds the time that the share was due since the last tick, less the time that it got.
fn credit(me: &Contender, others: &[Contender], now: u64) -> i64 {
    let step = now.saturating_sub(me.standing.updated).min(LONGEST_STEP);
    // A share that is held back does not earn the gaps between a neighbour's steps.
    let is_held = me.waiting && me.busy == 0;
    let is_rival = |other: &Contender| other.wants() || (is_held && !other.leaves_gpu_idle(now));
    let (weight, total) = part(me, others, is_rival);
    let all_busy = me.busy + others.iter().map(|other| other.busy).sum::<u64>();
    // If every share is in debt, the debt is owed to nobody, and would never clear unless written off.
    let rivals = || others.iter().filter(|other| other.wants());
    let is_forgiven = rivals().next().is_some() && rivals().chain([me]).all(is_in_debt);
    // An idle share ticks rarely, but at once when it launches, so its work has only just begun.
    let was_busy = me.standing.last_busy == me.standing.updated;
    let busy_time = if was_busy { step } else { step.min(TICK) };
    let got = match is_forgiven {
        true => 0,
        false => busy_time * me.busy / all_busy.max(1),
    };
    let change = (step * weight / total).cast_signed() - got.cast_signed();
    (me.standing.credit.saturating_add(change)).clamp(-MOST_DEBT, MOST_CREDIT)
}

fn is_in_debt(share: &Contender) -> bool {
    share.standing.credit < 0
}

/// Shares get the GPU in the order in which they began to wait, each for a time in proportion to
/// its part.
fn take_turns(me: &Contender, others: &[Contender], quantum: u64, fresh: Standing) -> Standing {
    let now = fresh.updated;
    let since = |instant: u64| now.saturating_sub(instant);
    let round = quantum.saturating_mul(1 + others.iter().filter(|o| o.wants()).count() as u64);
    let mut waiters = others.iter().filter(|other| other.waiting);
    let Standing {
        waiting_since,
        holding_since,
        ..
    } = me.standing;

    if (1..=now).contains(&holding_since) {
        let (weight, total) = part(me, others, Contender::wants);
        let is_idle = since(fresh.last_busy.max(holding_since)) > quantum / IDLE_DIVISOR;
        let is_over = since(holding_since) > round / total * weight && waiters.next().is_some();
        if is_idle || is_over {
            return fresh;
        }
        return Standing {
            holding_since,
            ..fresh
        };
    }
    if !me.waiting {
        return fresh;
    }
    // A share says that it waits before it looks at who else does, so two cannot both go first.
    if !(1..=now).contains(&waiting_since) {
        return Standing {
            waiting_since: now,
            ..fresh
        };
    }
    let is_taken = (others.iter()).any(|other| other.busy > 0 || other.standing.holding_since != 0);
    let is_first = !waiters.any(|other| {
        let since = other.standing.waiting_since;
        since != 0 && (since, other.id) < (waiting_since, me.id)
    });
    // Paging is slow, but less so than waiting for a kernel that never ends.
    let is_overdue = since(waiting_since) > round.saturating_mul(2);
    if (is_first && !is_taken) || is_overdue {
        return Standing {
            holding_since: now,
            ..fresh
        };
    }
    Standing {
        waiting_since,
        ..fresh
    }
}

#[cfg(test)]
mod tests;
