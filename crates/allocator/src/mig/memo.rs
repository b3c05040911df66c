//! What one request has found out about the MIG layouts that it has met.

use std::cell::RefCell;

use aliquot_api::Bytes;
use foldhash::HashMap;

use super::Layout;
use crate::gpu_state::GpuState;

/// Trying a request on a layout is slow, and a cluster has far fewer layouts than GPUs.
#[derive(Default)]
pub(crate) struct Memo<T>(RefCell<HashMap<Key, Vec<(GpuState, T)>>>);

/// Quicker to hash than a slot, and nearly always enough to tell two apart.
type Key = (Bytes, Layout);

impl<T: Copy> Memo<T> {
    /// `None` if `state` has no layout. `work_out` must give one answer for equal slots.
    #[inline]
    pub fn get(&self, state: &GpuState, work_out: impl FnOnce() -> T) -> Option<T> {
        let key = (state.kind.bookable, state.layout()?);
        let mut memo = self.0.borrow_mut();
        let known = memo.entry(key).or_default();
        if let Some((_, answer)) = known.iter().find(|(other, _)| other == state) {
            return Some(*answer);
        }
        let answer = work_out();
        known.push((state.clone(), answer));
        Some(answer)
    }
}
