//! Kernels, streams and events. Whatever its code, a kernel takes as many microseconds as its first
//! argument says. All of a process's work on a GPU runs in one order, whichever stream it is in.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_uint;
use std::thread;
use std::time::Duration;

use nvidia_sim_protocol::Request;

use crate::error::{Error, Status};
use crate::{Handle, Out, Session, contexts, put, with, with_context};

const PER_THREAD: Handle = 2;
/// A launch blocks while this many have yet to run.
const QUEUE_LENGTH: usize = 1024;
const POLL: Duration = Duration::from_micros(500);

/// How far one GPU has got, in nanoseconds of work.
#[derive(Default)]
struct Progress {
    launched: u64,
    done: u64,
    /// Where each of the last launches ends.
    queue: VecDeque<u64>,
}

struct Event {
    context: Handle,
    /// The work that it follows, or `None` if it was recorded in a capture.
    after: Option<u64>,
}

#[derive(Default)]
pub struct State {
    /// Each stream's context.
    streams: BTreeMap<Handle, Handle>,
    events: BTreeMap<Handle, Event>,
    /// By ordinal.
    progress: BTreeMap<usize, Progress>,
}

impl State {
    pub fn forget_events_of(&mut self, context: Handle) {
        self.events.retain(|_, event| event.context != context);
    }

    /// The real driver would follow a dangling pointer.
    fn event(&mut self, event: Handle) -> &mut Event {
        self.events.get_mut(&event).expect("the event still exists")
    }

    fn progress(&mut self, ordinal: usize) -> &mut Progress {
        self.progress.entry(ordinal).or_default()
    }
}

/// What a stream means to a `_ptsz` function.
pub fn per_thread(stream: Handle) -> Handle {
    if stream == 0 { PER_THREAD } else { stream }
}

impl Session {
    fn stream_context(&self, stream: Handle) -> Result<Handle, Error> {
        match stream {
            0..=PER_THREAD => Ok(contexts::current()),
            _ => (self.streams.streams.get(&stream).copied()).ok_or(Error::InvalidHandle),
        }
    }

    pub fn stream_ordinal(&self, stream: Handle) -> Result<usize, Error> {
        self.ordinal_of(self.stream_context(stream)?)
    }

    fn has_reached(&mut self, ordinal: usize, position: u64) -> Result<(), Error> {
        if self.streams.progress(ordinal).done < position {
            let backlog: u64 = self.call(ordinal, |gpu| Request::Backlog { gpu })?;
            let progress = self.streams.progress(ordinal);
            progress.done = progress.launched - backlog;
        }
        let has_reached = self.streams.progress(ordinal).done >= position;
        has_reached.then_some(()).ok_or(Error::NotReady)
    }
}

/// Other threads may use CUDA meanwhile.
fn wait_for(ordinal: usize, position: u64) -> Status {
    loop {
        match with(|session| session.has_reached(ordinal, position)) {
            status if status == Error::NotReady as Status => thread::sleep(POLL),
            status => return status,
        }
    }
}

/// Queues work, or adds it to the stream's capture.
pub fn launch(stream: Handle, nanoseconds: u64) -> Status {
    let mut oldest = None;
    let status = with(|session| {
        let ordinal = session.stream_ordinal(stream)?;
        if let Some(graph) = session.capture.graph_of(stream)? {
            graph.nanoseconds += nanoseconds;
        } else if nanoseconds > 0 {
            session.take(ordinal, session.contexts.due_at_launch)?;
            session.contexts.due_at_launch = 0;
            session.call::<()>(ordinal, |gpu| Request::Launch { gpu, nanoseconds })?;
            let progress = session.streams.progress(ordinal);
            progress.launched += nanoseconds;
            progress.queue.push_back(progress.launched);
            if progress.queue.len() > QUEUE_LENGTH {
                oldest = Some(ordinal).zip(progress.queue.pop_front());
            }
        }
        Ok(())
    });
    oldest.map_or(status, |(ordinal, position)| wait_for(ordinal, position))
}

fn synchronize(stream: Handle, check: impl Fn(&mut Session) -> Result<(), Error>) -> Status {
    let mut end = None;
    let status = with(|session| {
        check(session)?;
        let ordinal = session.stream_ordinal(stream)?;
        session.check_mps(ordinal)?;
        end = Some((ordinal, session.streams.progress(ordinal).launched));
        session.trim_pools_to_thresholds()
    });
    (end.filter(|_| status == 0)).map_or(status, |(ordinal, position)| wait_for(ordinal, position))
}

macro_rules! launch_kernel {
    ($name:ident, $stream:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(
            _kernel: Handle,
            _grid_x: c_uint,
            _grid_y: c_uint,
            _grid_z: c_uint,
            _block_x: c_uint,
            _block_y: c_uint,
            _block_z: c_uint,
            _shared_bytes: c_uint,
            stream: Handle,
            arguments: Option<&&u32>,
            _extra: usize,
        ) -> Status {
            launch(
                $stream(stream),
                arguments.map_or(0, |first| u64::from(**first) * 1000),
            )
        }
    };
}

launch_kernel!(cuLaunchKernel, std::convert::identity);
launch_kernel!(cuLaunchKernel_ptsz, per_thread);

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(out: Out<Handle>, _image: usize) -> Status {
    with_context(|session, _| put(out, session.new_handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(out: Out<Handle>, module: Handle, _name: usize) -> Status {
    with(|_| put(out, module))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    synchronize(0, |session| session.capture.forbid(|_| true))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    synchronize(stream, |session| {
        session.capture.forbid(|captured| captured == stream)?;
        session.capture.check_unsafe_call()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<Handle>, _flags: c_uint) -> Status {
    with_context(|session, _| {
        let stream = session.new_handle();
        session.streams.streams.insert(stream, contexts::current());
        put(out, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, out: Out<Handle>) -> Status {
    with(|session| put(out, session.stream_context(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<Handle>, _flags: c_uint) -> Status {
    with_context(|session, _| {
        let (event, context) = (session.new_handle(), contexts::current());
        session.streams.events.insert(
            event,
            Event {
                context,
                after: Some(0),
            },
        );
        put(out, event)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    with(|session| {
        let is_captured = session.capture.graph_of(stream)?.is_some();
        let ordinal = session.stream_ordinal(stream)?;
        let launched = session.streams.progress(ordinal).launched;
        session.streams.event(event).after = (!is_captured).then_some(launched);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Status {
    with(|session| {
        let Event { context, after } = *session.streams.event(event);
        session.capture.forbid(|_| after.is_none())?;
        session.capture.check_unsafe_call()?;
        session.has_reached(session.ordinal_of(context)?, after.unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    with(|session| (session.streams.events.remove(&event).map(drop)).ok_or(Error::InvalidHandle))
}
