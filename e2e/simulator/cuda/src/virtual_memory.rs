//! Virtual memory management. Memory lasts until it is both released and unmapped.

use std::collections::BTreeMap;
use std::ffi::c_int;

use crate::error::{Error, Status};
use crate::{Handle, Out, Session, put, with};

const GRANULARITY: u64 = 2 << 20;

/// The start of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location_kind: c_int,
    location_id: c_int,
}

impl Properties {
    /// `None` for host memory.
    pub fn ordinal(&self) -> Option<usize> {
        (self.location_kind == 1).then_some(self.location_id.unsigned_abs() as usize)
    }
}

struct Physical {
    ordinal: Option<usize>,
    bytes: u64,
    references: usize,
}

#[derive(Default)]
pub struct State {
    physical: BTreeMap<Handle, Physical>,
    mappings: BTreeMap<u64, Handle>,
}

impl Session {
    fn physical(&mut self, handle: Handle) -> Result<&mut Physical, Error> {
        (self.virtual_memory.physical.get_mut(&handle)).ok_or(Error::InvalidValue)
    }

    fn drop_reference(&mut self, handle: Handle) -> Result<(), Error> {
        let physical = self.physical(handle)?;
        physical.references -= 1;
        if let Physical {
            ordinal,
            bytes,
            references: 0,
        } = *physical
        {
            self.virtual_memory.physical.remove(&handle);
            ordinal.map_or(Ok(()), |ordinal| self.give_back(ordinal, bytes))?;
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    out: Out<Handle>,
    bytes: u64,
    properties: Option<&Properties>,
    _flags: u64,
) -> Status {
    with(|session| {
        let properties = properties.filter(|_| bytes.is_multiple_of(GRANULARITY));
        let ordinal = properties.ok_or(Error::InvalidValue)?.ordinal();
        ordinal.map_or(Ok(()), |ordinal| session.take(ordinal, bytes))?;
        let handle = session.new_handle();
        let physical = Physical {
            ordinal,
            bytes,
            references: 1,
        };
        session.virtual_memory.physical.insert(handle, physical);
        put(out, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Status {
    with(|session| session.drop_reference(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(out: Out<u64>, bytes: u64, _: u64, _: u64, _: u64) -> Status {
    with(|session| put(out, session.new_address(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(
    start: u64,
    _bytes: u64,
    _offset: u64,
    handle: Handle,
    _flags: u64,
) -> Status {
    with(|session| {
        session.physical(handle)?.references += 1;
        session.virtual_memory.mappings.insert(start, handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: u64, bytes: u64) -> Status {
    with(|session| {
        let mappings = &mut session.virtual_memory.mappings;
        let removed: Vec<_> = (mappings.extract_if(start..start + bytes, |_, _| true)).collect();
        (removed.into_iter()).try_for_each(|(_, handle)| session.drop_reference(handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) -> Status {
    with(|session| {
        let mapping = session
            .virtual_memory
            .mappings
            .range(..=address)
            .next_back();
        let handle = *mapping.ok_or(Error::InvalidValue)?.1;
        session.physical(handle)?.references += 1;
        put(out, handle)
    })
}
