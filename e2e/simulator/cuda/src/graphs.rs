//! Graphs. Their allocations come from one pool for each GPU, when they are uploaded or launched.

use std::collections::BTreeMap;
use std::ffi::c_int;

use crate::error::{Error, Status};
use crate::{Handle, Out, Session, put, streams, with, with_device};

const RESERVED: c_int = 2;

/// All of its kernels, and all of its allocations.
#[derive(Clone, Copy, Default)]
pub struct Graph {
    pub nanoseconds: u64,
    pub bytes: u64,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
struct AllocationNode {
    pool_and_access: [u64; 13],
    bytes: u64,
    address: u64,
}

#[derive(Default)]
pub struct State {
    graphs: BTreeMap<Handle, Graph>,
    /// Bytes, by ordinal.
    reserved: BTreeMap<usize, u64>,
}

impl Session {
    pub fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.graphs.insert(handle, graph);
        handle
    }

    fn graph(&mut self, graph: Handle) -> Result<&mut Graph, Error> {
        (self.graphs.graphs.get_mut(&graph)).ok_or(Error::InvalidValue)
    }

    fn reserved_for_graphs(&mut self, ordinal: usize) -> &mut u64 {
        self.graphs.reserved.entry(ordinal).or_default()
    }

    fn upload(&mut self, graph: Handle, stream: Handle) -> Result<Graph, Error> {
        let (graph, ordinal) = (*self.graph(graph)?, self.stream_ordinal(stream)?);
        let more = (graph.bytes).saturating_sub(*self.reserved_for_graphs(ordinal));
        self.take(ordinal, more)?;
        *self.reserved_for_graphs(ordinal) += more;
        Ok(graph)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(out: Out<Handle>, _flags: c_int) -> Status {
    with(|session| put(out, session.add_graph(Graph::default())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphAddMemAllocNode(
    out: Out<Handle>,
    graph: Handle,
    _after: usize,
    _count: usize,
    node: Option<&mut AllocationNode>,
) -> Status {
    with(|session| {
        let node = node.ok_or(Error::InvalidValue)?;
        session.graph(graph)?.bytes += node.bytes;
        node.address = session.new_address(node.bytes);
        put(out, node.address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphAddMemFreeNode(
    out: Out<Handle>,
    _graph: Handle,
    _after: usize,
    _count: usize,
    _address: u64,
) -> Status {
    with(|session| put(out, session.new_handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) -> Status {
    with(|session| {
        let graph = *session.graph(graph)?;
        put(out, session.add_graph(graph))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(graph: Handle, stream: Handle) -> Status {
    with(|session| session.upload(graph, stream).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Status {
    let mut uploaded = Graph::default();
    match with(|session| session.upload(graph, stream).map(|graph| uploaded = graph)) {
        0 => streams::launch(stream, uploaded.nanoseconds),
        status => status,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetGraphMemAttribute(
    device: c_int,
    attribute: c_int,
    out: Out<u64>,
) -> Status {
    with_device(device, |session, ordinal| match attribute {
        RESERVED => put(out, *session.reserved_for_graphs(ordinal)),
        _ => Err(Error::InvalidValue),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGraphMemTrim(device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        let bytes = std::mem::take(session.reserved_for_graphs(ordinal));
        session.give_back(ordinal, bytes)
    })
}
