//! Caches one request's results for each MIG layout that it has been tried on.

use std::cell::RefCell;

use aliquot_api::Bytes;
use foldhash::HashMap;

use super::Layout;
use crate::gpu_state::GpuState;

/// Trying a request on a layout is slow, and a cluster has far fewer layouts than GPUs.
#[derive(Default)]
pub(crate) struct Memo<T>(RefCell<HashMap<Key, Vec<(GpuState, T)>>>);

/// This is quicker to hash than a [`GpuState`], and nearly always enough to tell two apart.
type Key = (Bytes, Layout);

impl<T: Copy> Memo<T> {
    /// The cached result, or else that of `work_out`, which must give one answer for equal states.
    /// `None` if `state` has no layout.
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
