//! Memory that the driver keeps on a process's behalf: stream-ordered pools, and the pool behind
//! graphs. They hold on to what is freed and reuse it, so each is charged what the driver says that
//! it has reserved, and allocations are not counted at all.

use alloc::collections::BTreeMap;
use core::ffi::c_int;

use crate::account::{Account, Charge, Kind};
use crate::cuda::{self, Device, DevicePointer, Opaque, Pool, Stream};
use crate::ffi::{Result, output};
use crate::shortage;

const POOL_RESERVED: c_int = 5;
const POOL_USED: c_int = 7;
const GRAPH_RESERVED: c_int = 2;

pub struct Pools {
    account: &'static Account,
    device: Device,
    streams: BTreeMap<Pool, Charge>,
    graphs: Charge,
}

fn attribute(pool: Pool, attribute: c_int) -> Result<u64> {
    output(|out| cuda::cuMemPoolGetAttribute(pool, attribute, out))
}

impl Pools {
    pub fn new(account: &'static Account, device: Device) -> Self {
        Self {
            account,
            device,
            streams: BTreeMap::new(),
            graphs: account.empty_charge(Kind::Resident),
        }
    }

    pub fn has(&self, pool: Pool) -> bool {
        self.streams.contains_key(&pool)
    }

    /// Starts charging for the pool, unless that has been done.
    pub fn add(&mut self, pool: Pool, kind: Kind) -> &mut Charge {
        let entry = self.streams.entry(pool);
        entry.or_insert_with(|| self.account.empty_charge(kind))
    }

    pub fn remove(&mut self, pool: Pool) {
        self.streams.remove(&pool);
    }

    /// Lets `allocate` take `bytes` from the pool, if the share has room for the pool to grow.
    pub fn allocate(
        &mut self,
        pool: Pool,
        bytes: u64,
        stream: Stream,
        allocate: impl Fn() -> Result<DevicePointer>,
    ) -> Result {
        let account = self.account;
        let charge = self.add(pool, Kind::Resident);
        // Driver 580 goes on counting as used whatever `cuMemFree` has returned to a pool.
        let used = attribute(pool, POOL_USED)?.min(charge.bytes());
        charge.resize(used.saturating_add(bytes).max(charge.bytes()))?;
        let pointer = shortage::insist(account, Some(bytes), allocate);
        // Pools grow in steps, and their free space may be in pieces that are too small.
        let fitted = attribute(pool, POOL_RESERVED).and_then(|reserved| charge.resize(reserved));
        let pointer = pointer?;
        if fitted.is_err() {
            cuda::cuMemFreeAsync(pointer, stream)?;
            // A pool releases memory only once the host knows that it is free, which takes a sync.
            cuda::despite_capture(|| cuda::cuStreamSynchronize(stream))?;
            self.trim();
        }
        fitted
    }

    /// Has the driver find memory for a graph's allocations without running it, and gives that
    /// back if the share has no room.
    pub fn upload(&mut self, graph: Opaque, stream: Stream) -> Result {
        shortage::insist(self.account, None, || cuda::cuGraphUpload(graph, stream))?;
        let fitted = self.graphs.resize(self.reserved_for_graphs()?);
        if fitted.is_err() {
            cuda::despite_capture(|| cuda::cuStreamSynchronize(stream))?;
            self.trim();
        }
        fitted
    }

    /// Gives back what the pools keep only for reuse, as the driver does when a GPU is full.
    pub fn trim(&mut self) {
        // What cannot be trimmed stays charged.
        cuda::despite_capture(|| {
            for pool in self.streams.keys() {
                let _ = cuda::cuMemPoolTrimTo(*pool, 0);
            }
            if self.reserved_for_graphs().is_ok_and(|bytes| bytes > 0) {
                let _ = cuda::cuDeviceGraphMemTrim(self.device);
            }
        });
        self.audit();
    }

    /// Pools also shrink by themselves, whenever a stream is synchronised.
    pub fn audit(&mut self) {
        for (pool, charge) in &mut self.streams {
            charge.set(attribute(*pool, POOL_RESERVED).unwrap_or(charge.bytes()));
        }
        if let Ok(reserved) = self.reserved_for_graphs() {
            self.graphs.set(reserved);
        }
    }

    fn reserved_for_graphs(&self) -> Result<u64> {
        output(|out| cuda::cuDeviceGetGraphMemAttribute(self.device, GRAPH_RESERVED, out))
    }
}
