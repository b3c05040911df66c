//! Graphs. Their allocation nodes take no memory until the graph is uploaded or launched.

use core::ffi::c_int;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::cuda::{CUDA, Device, Opaque, Stream};
use crate::ffi::{Pointer, Result, hook};
use crate::{process, turns};

const ALLOCATION_NODE: c_int = 10;

/// Most programs' graphs allocate nothing, and their launches are spared the check.
static ALLOCATES: AtomicBool = AtomicBool::new(false);

hook!(CUDA: cuGraphAddMemAllocNode,
    (out: Opaque, graph: Opaque, after: Opaque, count: Opaque, parameters: Opaque),
    |real| add_allocation(real));

// `CUgraphNodeParams` starts with the node's type.
hook!(CUDA: cuGraphAddNode,
    (out: Opaque, graph: Opaque, after: Opaque, count: Opaque, kind: Pointer<c_int>),
    |real| add_node(kind, real));

hook!(CUDA: cuGraphAddNode_v2 | cuGraphAddNode_v3,
    (out: Opaque, graph: Opaque, after: Opaque, edges: Opaque, count: Opaque, kind: Pointer<c_int>),
    |real| add_node(kind, real));

hook!(CUDA: cuGraphUpload, (graph: Opaque, stream: Stream),
    |real| make_room(graph, stream).and_then(|()| real()));

hook!(CUDA: cuGraphUpload_ptsz, (graph: Opaque, stream: Stream),
    |real| make_room(graph, stream.or_per_thread()).and_then(|()| real()));

hook!(CUDA: cuGraphLaunch, (graph: Opaque, stream: Stream),
    |real| launch(graph, stream, real));

hook!(CUDA: cuGraphLaunch_ptsz, (graph: Opaque, stream: Stream),
    |real| launch(graph, stream.or_per_thread(), real));

hook!(CUDA: cuDeviceGraphMemTrim, (device: Device), |real| trim(device, real));

pub fn add_allocation(real: impl Fn() -> Result) -> Result {
    ALLOCATES.store(true, Relaxed);
    real()
}

fn add_node(kind: Pointer<c_int>, real: impl Fn() -> Result) -> Result {
    match kind.get() {
        Some(ALLOCATION_NODE) => add_allocation(real),
        _ => real(),
    }
}

fn launch(graph: Opaque, stream: Stream, real: impl Fn() -> Result) -> Result {
    make_room(graph, stream)?;
    turns::launch(stream, real)
}

fn make_room(graph: Opaque, stream: Stream) -> Result {
    if !ALLOCATES.load(Relaxed) || stream.is_capturing() {
        return Ok(());
    }
    process::share(stream.device()?)?.map_or(Ok(()), |share| {
        share.with_room(|| share.pools.lock().upload(graph, stream))
    })
}

fn trim(device: Device, real: impl Fn() -> Result) -> Result {
    real()?;
    if let Some(share) = process::share(device)? {
        share.pools.lock().audit();
    }
    Ok(())
}
