//! Tracks when a process's launches end, by recording a CUDA event after each.
//!
//! Synchronising would be simpler, but it spoils any capture in progress, and spins on a core.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ffi::c_uint;

use crate::cuda::{self, Context, Event, NOT_READY, Stream};
use crate::ffi::output;
use crate::sys::{MILLISECOND, SECOND};

const DISABLE_TIMING: c_uint = 2;

/// About how much work a process may queue. Queued work cannot be held back, and a shallow queue
/// would leave the GPU idle whenever the process is late.
const QUEUE_TIME: u64 = 20 * MILLISECOND;
/// The queue always has room for one launch that runs and one that is ready.
const LEAST_QUEUE: usize = 2;
/// A kernel this old may be waiting for a later one, so it no longer counts against the queue.
const STALE: u64 = 2 * SECOND;

#[derive(Default)]
pub struct Markers {
    /// Each stream's events, oldest first, with the time at which each was recorded.
    pending: BTreeMap<(Context, Stream), VecDeque<(Event, u64)>>,
    spare: BTreeMap<Context, Vec<Event>>,
    /// How many launches ended in this `QUEUE_TIME`, and in the one before.
    ended: [usize; 2],
    period_began: u64,
}

impl Markers {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// A launch that cannot be marked is taken to end at once.
    pub fn mark(&mut self, context: Context, stream: Stream, now: u64) {
        let create = || output(|out| cuda::cuEventCreate(out, DISABLE_TIMING)).ok();
        let spare = self.spare.entry(context).or_default();
        let Some(event) = spare.pop().or_else(create) else {
            return;
        };
        if cuda::cuEventRecord(event, stream).is_err() {
            return spare.push(event);
        }
        let queue = self.pending.entry((context, stream)).or_default();
        queue.push_back((event, now));
    }

    /// Forgets the launches that have ended.
    pub fn poll(&mut self, now: u64) {
        if now.saturating_sub(self.period_began) > QUEUE_TIME {
            self.period_began = now;
            self.ended = [0, self.ended[0]];
        }
        if self.pending.is_empty() {
            return;
        }
        let has_ended = |(event, _): &(Event, u64)| cuda::cuEventQuery(*event) != Err(NOT_READY);
        cuda::despite_capture(|| {
            self.pending.retain(|(context, _), queue| {
                // A stream's work ends in order.
                let ended = queue.partition_point(has_ended);
                self.ended[0] += ended;
                let spare = self.spare.entry(*context).or_default();
                spare.extend(queue.drain(..ended).map(|(event, _)| event));
                !queue.is_empty()
            });
        });
    }

    /// Whether another launch would keep the queue to about `QUEUE_TIME`.
    pub fn has_room(&self, now: u64) -> bool {
        let recent = |queue: &VecDeque<(Event, u64)>| {
            queue.len() - queue.partition_point(|(_, at)| now.saturating_sub(*at) > STALE)
        };
        let queued: usize = self.pending.values().map(recent).sum();
        queued < self.ended[0].max(self.ended[1]).max(LEAST_QUEUE)
    }

    /// Destroys every event, while their contexts still exist.
    pub fn clear(&mut self) {
        let pending = self.pending.values().flatten().map(|(event, _)| event);
        for event in pending.chain(self.spare.values().flatten()) {
            // A failure is harmless, because the event is destroyed with its context.
            let _ = cuda::cuEventDestroy_v2(*event);
        }
        *self = Self::default();
    }
}
