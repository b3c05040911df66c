//! The allocations that belong to a context, and so end with it.

use alloc::collections::BTreeMap;

use crate::account::{Charge, Kind};
use crate::cuda::{Context, Device};
use crate::ffi::Result;
use crate::mutex::Mutex;
use crate::share::Share;
use crate::shortage;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Pointer(u64),
    Array(u64),
}

struct Allocation {
    device: Device,
    context: Context,
    _charge: Charge,
}

static ALLOCATIONS: Mutex<BTreeMap<Key, Allocation>> = Mutex::new(BTreeMap::new());

/// What the driver takes for `bytes`: small allocations share pages, and others have their own.
pub fn footprint(bytes: u64) -> u64 {
    let unit = if bytes <= 1 << 20 { 512 } else { 2 << 20 };
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

/// Calls `allocate` if the share has room for `bytes`, and keeps the charge until they are freed.
pub fn make(
    owner @ (share, _): (&Share, Context),
    kind: Kind,
    bytes: u64,
    allocate: impl Fn() -> Result<Key>,
) -> Result {
    let charge = share.charge(kind, footprint(bytes))?;
    let key = shortage::insist(share.account, Some(bytes), allocate)?;
    insert(key, owner, charge);
    Ok(())
}

pub fn insert(key: Key, (share, context): (&Share, Context), charge: Charge) {
    let allocation = Allocation {
        device: share.device,
        context,
        _charge: charge,
    };
    ALLOCATIONS.lock().insert(key, allocation);
}

/// Refunds the allocation if `real` frees it. One that was never charged is just passed to the driver.
pub fn free(key: Key, real: impl Fn() -> Result) -> Result {
    if crate::process::is_forked() {
        return real();
    }
    // The entry is removed first, because another thread may be given the same address at once.
    let allocation = ALLOCATIONS.lock().remove(&key);
    let freed = real();
    if let (Err(_), Some(allocation)) = (freed, allocation) {
        ALLOCATIONS.lock().insert(key, allocation);
    }
    freed
}

/// Refunds a context's allocations, or with `None` those of all of the device's contexts.
pub fn forget(device: Device, context: Option<Context>) {
    ALLOCATIONS.lock().retain(|_, allocation| {
        allocation.device != device || context.is_some_and(|c| c != allocation.context)
    });
}
