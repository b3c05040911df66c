//! What one request has found out about the MIG layouts that it has met.

use std::cell::RefCell;

use aliquot_api::Bytes;
use foldhash::HashMap;

use super::Layout;
use crate::slot::Slot;

/// Trying a request on a layout is slow, and a cluster has far fewer layouts than GPUs.
#[derive(Default)]
pub(crate) struct Memo<T>(RefCell<HashMap<Key, Vec<(Slot, T)>>>);

/// Quicker to hash than a slot, and nearly always enough to tell two apart.
type Key = (Bytes, Layout);

impl<T: Copy> Memo<T> {
    /// `None` if `slot` has no layout. `work_out` must give one answer for equal slots.
    #[inline]
    pub fn get(&self, slot: &Slot, work_out: impl FnOnce() -> T) -> Option<T> {
        let key = (slot.card.bookable, slot.layout()?);
        let mut memo = self.0.borrow_mut();
        let known = memo.entry(key).or_default();
        if let Some((_, answer)) = known.iter().find(|(other, _)| other == slot) {
            return Some(*answer);
        }
        let answer = work_out();
        known.push((slot.clone(), answer));
        Some(answer)
    }
}
