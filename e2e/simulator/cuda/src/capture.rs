//! Stream capture, always in the global mode, which is the strictest: a call that is not safe
//! during a capture spoils it, from whichever thread, unless that thread has relaxed its own mode.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;

use crate::error::{Error, Status};
use crate::graphs::Graph;
use crate::{Handle, Out, put, with};

const RELAXED: c_int = 2;

thread_local! {
    static MODE: Cell<c_int> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct State {
    /// By stream. One that has been spoiled has no graph.
    captures: BTreeMap<Handle, Option<Graph>>,
}

impl State {
    /// The graph that the stream's work goes into, if it is being captured.
    pub fn graph_of(&mut self, stream: Handle) -> Result<Option<&mut Graph>, Error> {
        let capture = self.captures.get_mut(&stream);
        (capture.map(|graph| graph.as_mut().ok_or(Error::CaptureInvalidated))).transpose()
    }

    /// Spoils the captures of the chosen streams, and fails if there are any.
    pub fn forbid(&mut self, is_chosen: impl Fn(Handle) -> bool) -> Result<(), Error> {
        let mut result = Ok(());
        for (_, graph) in (self.captures.iter_mut()).filter(|(stream, _)| is_chosen(**stream)) {
            *graph = None;
            result = Err(Error::CaptureUnsupported);
        }
        result
    }

    pub fn check_unsafe_call(&mut self) -> Result<(), Error> {
        self.forbid(|_| MODE.get() != RELAXED)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, _mode: c_int) -> Status {
    with(|session| {
        session.stream_ordinal(stream)?;
        let earlier = (session.capture.captures).insert(stream, Some(Graph::default()));
        earlier.map_or(Ok(()), |_| Err(Error::IllegalState))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) -> Status {
    with(|session| {
        let capture = (session.capture.captures.remove(&stream)).ok_or(Error::IllegalState)?;
        put(
            out,
            session.add_graph(capture.ok_or(Error::CaptureInvalidated)?),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, out: Out<c_int>) -> Status {
    with(|session| match session.capture.graph_of(stream) {
        Ok(graph) => put(out, graph.is_some()),
        Err(_) => put(out, 2),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut c_int>) -> Status {
    with(|_| (mode.map(|mode| *mode = MODE.replace(*mode))).ok_or(Error::InvalidValue))
}
