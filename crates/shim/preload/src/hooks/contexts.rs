//! Creating and ending contexts. Ending one frees its allocations without any call to free them.

use core::ffi::{c_int, c_uint};

use super::allocations;
use crate::contexts::{Contexts, LARGEST_CONTEXT};
use crate::cuda::{self, CUDA, Context, Device, INVALID_VALUE, Opaque};
use crate::ffi::{Pointer, Result, hook};
use crate::share::Share;
use crate::{process, shortage, turns};

type Out = Pointer<Context>;

hook!(CUDA: cuDevicePrimaryCtxRetain, (out: Out, device: Device), |real| retain(out, device, real));

hook!(CUDA: cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2
        | cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2,
    (device: Device),
    |real| release(device, real));

hook!(CUDA: cuCtxCreate_v2, (out: Out, flags: c_uint, device: Device),
    |real| create(out, device, real));

hook!(CUDA: cuCtxCreate_v3, (out: Out, affinity: Opaque, count: c_int, flags: c_uint, device: Device),
    |real| create(out, device, real));

hook!(CUDA: cuCtxCreate_v4, (out: Out, parameters: Opaque, flags: c_uint, device: Device),
    |real| create(out, device, real));

// PyCUDA ends its contexts by detaching.
hook!(CUDA: cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach, (context: Context),
    |real| destroy(context, real));

// The driver makes the primary context for it, which is charged when it is first used.
hook!(CUDA: cuGreenCtxCreate, (out: Opaque, resources: Opaque, device: Device, flags: c_uint),
|real| match process::share(device)? {
    Some(share) => shortage::insist(share.account, Some(LARGEST_CONTEXT), real),
    None => real(),
});

hook!(CUDA: cuGreenCtxDestroy, (context: Opaque), |real| turns::without_markers(real));

fn retain(out: Out, device: Device, real: impl Fn() -> Result) -> Result {
    let Some(share) = process::share(device)? else {
        return real();
    };
    let create = || real().and_then(|()| out.get().ok_or(INVALID_VALUE));
    let release = |_| cuda::cuDevicePrimaryCtxRelease_v2(device);
    share.with_room(|| {
        share.with_contexts(|contexts| match contexts.primary() {
            Some(_) => real(),
            None => contexts.add(true, create, release),
        })
    })
}

fn create(out: Out, device: Device, real: impl Fn() -> Result) -> Result {
    let Some(share) = process::share(device)? else {
        return real();
    };
    let create = || real().and_then(|()| out.get().ok_or(INVALID_VALUE));
    share.with_room(|| {
        share.with_contexts(|contexts| contexts.add(false, create, cuda::cuCtxDestroy_v2))
    })
}

fn release(device: Device, real: impl Fn() -> Result) -> Result {
    let Some(share) = process::shares().find(|share| share.device == device) else {
        return real();
    };
    share.with_contexts(|contexts| {
        turns::without_markers(real)?;
        if let Some(primary) = contexts.primary()
            && cuda::has_primary_context(device) == Ok(false)
        {
            refund(share, contexts, primary);
        }
        Ok(())
    })
}

fn destroy(context: Context, real: impl Fn() -> Result) -> Result {
    let owner = process::shares().find(|share| share.with_contexts(|all| all.has(context)));
    let Some(share) = owner else {
        return turns::without_markers(real);
    };
    share.with_contexts(|contexts| {
        turns::without_markers(real).map(|()| refund(share, contexts, context))
    })
}

fn refund(share: &Share, contexts: &mut Contexts, context: Context) {
    contexts.remove(context);
    // The last context takes the allocations of green contexts with it, which have other handles.
    allocations::forget(share.device, (!contexts.is_empty()).then_some(context));
    share.pools.lock().audit();
}
