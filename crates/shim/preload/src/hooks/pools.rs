//! Stream-ordered allocation.

use core::ffi::c_int;

use super::graphs;
use crate::account::Kind;
use crate::cuda::{self, CUDA, DevicePointer, INVALID_VALUE, Location, Pool, Properties, Stream};
use crate::ffi::{Pointer, Result, hook, output};
use crate::process;
use crate::share::Share;

const MANAGED: c_int = 2;

type Out = Pointer<DevicePointer>;

hook!(CUDA: cuMemAllocAsync, (out: Out, bytes: u64, stream: Stream),
    |real| allocate(out, bytes, None, stream, real));

hook!(CUDA: cuMemAllocAsync_ptsz, (out: Out, bytes: u64, stream: Stream),
    |real| allocate(out, bytes, None, stream.or_per_thread(), real));

hook!(CUDA: cuMemAllocFromPoolAsync, (out: Out, bytes: u64, pool: Pool, stream: Stream),
    |real| allocate(out, bytes, Some(pool), stream, real));

hook!(CUDA: cuMemAllocFromPoolAsync_ptsz, (out: Out, bytes: u64, pool: Pool, stream: Stream),
    |real| allocate(out, bytes, Some(pool), stream.or_per_thread(), real));

hook!(CUDA: cuMemPoolCreate, (out: Pointer<Pool>, properties: Pointer<Properties>),
    |real| register(out, properties.get().map(|p| (p.location, p.kind)), real));

hook!(CUDA: cuMemGetDefaultMemPool | cuMemGetMemPool,
    (out: Pointer<Pool>, location: Pointer<Location>, kind: c_int),
    |real| register(out, location.get().map(|location| (location, kind)), real));

hook!(CUDA: cuMemPoolDestroy, (pool: Pool), |real| destroy(pool, real));

hook!(CUDA: cuMemPoolTrimTo, (pool: Pool, keep: u64), |real| trim(pool, real));

fn allocate(
    out: Out,
    bytes: u64,
    pool: Option<Pool>,
    stream: Stream,
    real: impl Fn() -> Result,
) -> Result {
    if stream.is_capturing() {
        return graphs::add_allocation(real);
    }
    let (share, pool) = match pool {
        Some(pool) => (owner(pool), pool),
        None => {
            let device = stream.device()?;
            let pool = output(|out| cuda::cuDeviceGetMemPool(out, device))?;
            (process::share(device)?, pool)
        }
    };
    let Some(share) = share else { return real() };
    let allocate = || real().and_then(|()| out.get().ok_or(INVALID_VALUE));
    share.expect(bytes);
    share.with_room(|| share.pools.lock().allocate(pool, bytes, stream, allocate))
}

/// The share that pays for the pool. There is none for a pool of host memory, an imported pool, or
/// one on a GPU that is held whole.
fn owner(pool: Pool) -> Option<&'static Share> {
    let is_default = |share: &&Share| {
        output(|out| cuda::cuDeviceGetDefaultMemPool(out, share.device)) == Ok(pool)
    };
    let known = process::shares().find(|share| share.pools.lock().has(pool));
    known.or_else(|| process::shares().find(is_default))
}

/// Notes whose memory a pool holds, which the driver will not say later.
fn register(
    out: Pointer<Pool>,
    place: Option<(Location, c_int)>,
    real: impl Fn() -> Result,
) -> Result {
    let Some((location, kind)) = place else {
        return real();
    };
    let (device, kind) = match (location.device(), kind) {
        // A managed pool's pages go to whichever GPU touches them, so the current one pays.
        (None, MANAGED) => (output(cuda::cuCtxGetDevice).unwrap_or(0), Kind::Pageable),
        (None, _) => return real(),
        (Some(device), MANAGED) => (device, Kind::Pageable),
        (Some(device), _) => (device, Kind::Resident),
    };
    let share = process::share(device)?;
    real()?;
    if let Some((share, pool)) = share.zip(out.get()) {
        share.pools.lock().add(pool, kind);
    }
    Ok(())
}

/// Allocations that outlive their pool are left to the audit.
fn destroy(pool: Pool, real: impl Fn() -> Result) -> Result {
    let Some(share) = owner(pool) else {
        return real();
    };
    let mut pools = share.pools.lock();
    real().map(|()| pools.remove(pool))
}

fn trim(pool: Pool, real: impl Fn() -> Result) -> Result {
    real()?;
    if let Some(share) = owner(pool) {
        share.pools.lock().audit();
    }
    Ok(())
}
