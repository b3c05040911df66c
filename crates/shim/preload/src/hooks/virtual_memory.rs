//! Virtual memory management. Its allocations belong to no context, and last until every handle is
//! released and every mapping is gone.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::account::{Charge, Kind};
use crate::cuda::{CUDA, DevicePointer, Opaque, Properties};
use crate::ffi::{Pointer, Result, hook};
use crate::mutex::Mutex;
use crate::{process, shortage};

type Handle = u64;

struct References {
    /// Each handle holds its charge once for each time that it has to be released.
    handles: BTreeMap<Handle, Vec<Arc<Charge>>>,
    /// The mappings by their start addresses, each with its length.
    mappings: BTreeMap<DevicePointer, (u64, Arc<Charge>)>,
}

static REFERENCES: Mutex<References> = Mutex::new(References {
    handles: BTreeMap::new(),
    mappings: BTreeMap::new(),
});

hook!(CUDA: cuMemCreate,
    (out: Pointer<Handle>, bytes: u64, properties: Pointer<Properties>, flags: u64),
    |real| create(out, bytes, properties.get(), real));

hook!(CUDA: cuMemRelease, (handle: Handle),
    |real| follow(real, |references| references.release(handle)));

hook!(CUDA: cuMemMap, (start: DevicePointer, bytes: u64, offset: Opaque, handle: Handle, flags: u64),
    |real| follow(real, |references| references.map(start, bytes, handle)));

hook!(CUDA: cuMemUnmap, (start: DevicePointer, bytes: u64),
    |real| follow(real, |references| references.unmap(start, bytes)));

hook!(CUDA: cuMemRetainAllocationHandle, (out: Pointer<Handle>, address: DevicePointer),
    |real| follow(real, |references| references.retain(out.get(), address)));

fn create(
    out: Pointer<Handle>,
    bytes: u64,
    properties: Option<Properties>,
    real: impl Fn() -> Result,
) -> Result {
    let device = properties.and_then(|properties| properties.location.device());
    let Some(share) = device.map_or(Ok(None), process::share)? else {
        return real();
    };
    let charge = Arc::new(share.charge(Kind::Resident, bytes)?);
    shortage::insist(share.account, Some(bytes), || {
        follow(&real, |references| {
            references.hold(out.get(), charge.clone())
        })
    })
}

/// Holds the lock across the call, since the driver reuses handles and addresses at once.
fn follow(real: impl Fn() -> Result, change: impl FnOnce(&mut References)) -> Result {
    if process::is_forked() {
        return real();
    }
    let mut references = REFERENCES.lock();
    real().map(|()| change(&mut references))
}

impl References {
    fn hold(&mut self, handle: Option<Handle>, charge: Arc<Charge>) {
        if let Some(handle) = handle {
            self.handles.entry(handle).or_default().push(charge);
        }
    }

    fn release(&mut self, handle: Handle) {
        if let Some(held) = self.handles.get_mut(&handle) {
            held.pop();
            if held.is_empty() {
                self.handles.remove(&handle);
            }
        }
    }

    fn map(&mut self, start: DevicePointer, bytes: u64, handle: Handle) {
        if let Some(charge) = self.handles.get(&handle).and_then(|held| held.first()) {
            self.mappings.insert(start, (bytes, charge.clone()));
        }
    }

    /// One call can remove several adjacent mappings.
    fn unmap(&mut self, start: DevicePointer, bytes: u64) {
        let range = start..start.saturating_add(bytes);
        self.mappings.extract_if(range, |_, _| true).for_each(drop);
    }

    fn retain(&mut self, handle: Option<Handle>, address: DevicePointer) {
        if let Some((start, (bytes, charge))) = self.mappings.range(..=address).next_back()
            && address - start < *bytes
        {
            self.hold(handle, charge.clone());
        }
    }
}
