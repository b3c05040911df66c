//! Linear, pitched and managed memory.

use std::collections::BTreeMap;
use std::ffi::c_uint;

use nvidia_sim_protocol::{MIB, Request};

use crate::error::{Error, Status};
use crate::{Handle, Out, Session, contexts, put, total_bytes, with, with_context};

const PITCH_ALIGNMENT: u64 = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Device,
    Managed,
    Pool(Handle),
}

struct Allocation {
    context: Handle,
    ordinal: usize,
    bytes: u64,
    source: Source,
}

#[derive(Default)]
pub struct State {
    allocations: BTreeMap<u64, Allocation>,
    /// Bytes, by ordinal.
    resident: BTreeMap<usize, u64>,
    managed: BTreeMap<usize, u64>,
}

impl State {
    /// For a GPU that the module has closed.
    pub fn forget(&mut self, ordinal: usize) {
        self.resident.remove(&ordinal);
    }
}

impl Session {
    pub fn take(&mut self, ordinal: usize, bytes: u64) -> Result<(), Error> {
        self.change_resident(ordinal, |held| held.saturating_add(bytes))
    }

    pub fn give_back(&mut self, ordinal: usize, bytes: u64) -> Result<(), Error> {
        self.change_resident(ordinal, |held| held.saturating_sub(bytes))
    }

    /// The module deals in whole MiB, so as with the real driver, most small allocations cost no
    /// call to it.
    fn change_resident(
        &mut self,
        ordinal: usize,
        change: impl Fn(u64) -> u64,
    ) -> Result<(), Error> {
        let old = self.memory.resident.get(&ordinal).copied().unwrap_or(0);
        let new = change(old);
        let bytes = (new.div_ceil(MIB).abs_diff(old.div_ceil(MIB))).saturating_mul(MIB);
        match bytes {
            0 => {}
            _ if new > old => self.call(ordinal, |gpu| Request::Allocate { gpu, bytes })?,
            _ => self.call(ordinal, |gpu| Request::Free { gpu, bytes })?,
        }
        self.memory.resident.insert(ordinal, new);
        Ok(())
    }

    fn change_managed(&mut self, ordinal: usize, change: impl Fn(u64) -> u64) -> Result<(), Error> {
        let held = self.memory.managed.entry(ordinal).or_default();
        *held = change(*held);
        let bytes = *held;
        self.call(ordinal, |gpu| Request::SetManaged { gpu, bytes })
    }

    /// A vGPU has no unified memory, unless its host has turned that on.
    fn is_vgpu(&mut self, ordinal: usize) -> Result<bool, Error> {
        let state: nvidia_sim_protocol::State = self.call(ordinal, |_| Request::State)?;
        Ok(state.gpus[self.gpu(ordinal)?.target.gpu].vgpu)
    }

    pub fn allocate(&mut self, ordinal: usize, bytes: u64, source: Source) -> Result<u64, Error> {
        match source {
            _ if bytes == 0 => return Err(Error::InvalidValue),
            Source::Device => self.take(ordinal, bytes)?,
            Source::Managed if self.is_vgpu(ordinal)? => return Err(Error::NotSupported),
            Source::Managed => self.change_managed(ordinal, |held| held + bytes)?,
            Source::Pool(pool) => self.draw_from_pool(pool, bytes)?,
        }
        let allocation = Allocation {
            context: contexts::current(),
            ordinal,
            bytes,
            source,
        };
        let address = self.new_address(bytes);
        self.memory.allocations.insert(address, allocation);
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Result<(), Error> {
        let allocation = self.memory.allocations.remove(&address);
        let Allocation {
            ordinal,
            bytes,
            source,
            ..
        } = allocation.ok_or(Error::InvalidValue)?;
        match source {
            Source::Device => self.give_back(ordinal, bytes),
            Source::Managed => self.change_managed(ordinal, |held| held - bytes),
            Source::Pool(pool) => self.return_to_pool(pool, bytes),
        }
    }

    pub fn free_all_of(&mut self, context: Handle) -> Result<(), Error> {
        let all = self.memory.allocations.iter();
        let owned = all.filter(|(_, allocation)| allocation.context == context);
        let addresses: Vec<_> = owned.map(|(address, _)| *address).collect();
        (addresses.into_iter()).try_for_each(|address| self.free(address))
    }
}

/// Allocates in the current context, which cannot be done during a capture.
pub fn allocate(out: Out<u64>, bytes: u64, source: Source) -> Status {
    with_context(|session, ordinal| {
        let out = out.ok_or(Error::InvalidValue)?;
        session.capture.check_unsafe_call()?;
        out.write(session.allocate(ordinal, bytes, source)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(out: Out<u64>, bytes: u64) -> Status {
    allocate(out, bytes, Source::Device)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(out: Out<u64>, bytes: u64, _flags: c_uint) -> Status {
    allocate(out, bytes, Source::Managed)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocPitch_v2(
    out: Out<u64>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
    _element: c_uint,
) -> Status {
    let row = width.next_multiple_of(PITCH_ALIGNMENT);
    match put(pitch, row) {
        Ok(()) => allocate(out, row.saturating_mul(height), Source::Device),
        Err(error) => error as Status,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    with(|session| {
        if let Some(allocation) = session.memory.allocations.get(&address)
            && let Source::Pool(pool) = allocation.source
        {
            session.miscount(pool, allocation.bytes)?;
        }
        session.free(address)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    with_context(|session, ordinal| {
        put(
            free,
            session.call::<u64>(ordinal, |gpu| Request::Available { gpu })?,
        )?;
        put(total, total_bytes(session, ordinal)?)
    })
}
