//! Contexts. A primary context's handle is its device's ordinal plus one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};

use nvidia_sim_protocol::{CONTEXT_BYTES, Request};

use crate::error::{Error, Status};
use crate::memory::Source;
use crate::{Handle, Out, Session, put, with, with_context, with_device};

const PRINTF_FIFO_SIZE: c_int = 1;
const MALLOC_HEAP_SIZE: c_int = 2;

thread_local! {
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct State {
    /// Each one's ordinal, and how often it has to be released.
    live: BTreeMap<Handle, (usize, usize)>,
    /// What the next launch takes, as a real one does for its code and its stacks.
    pub due_at_launch: u64,
}

/// Zero if the thread has none.
pub fn current() -> Handle {
    STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn primary(ordinal: usize) -> Handle {
    ordinal as Handle + 1
}

impl Session {
    pub fn ordinal_of(&self, context: Handle) -> Result<usize, Error> {
        let live = self.contexts.live.get(&context);
        Ok(live.ok_or(Error::InvalidContext)?.0)
    }

    fn has_context_on(&self, ordinal: usize) -> bool {
        self.contexts.live.values().any(|(on, _)| *on == ordinal)
    }

    /// The module knows one context for each process and GPU. Others only take memory.
    fn retain(&mut self, context: Handle, ordinal: usize) -> Result<(), Error> {
        if !self.has_context_on(ordinal) {
            let mps = self.mps_client(ordinal);
            self.call::<()>(ordinal, |gpu| Request::OpenContext { gpu, mps })?;
        } else if self.ordinal_of(context).is_err() {
            self.take(ordinal, CONTEXT_BYTES)?;
        }
        self.contexts.live.entry(context).or_insert((ordinal, 0)).1 += 1;
        Ok(())
    }

    fn release(&mut self, context: Handle) -> Result<(), Error> {
        let live = self.contexts.live.get_mut(&context);
        let (_, count) = live.ok_or(Error::InvalidContext)?;
        *count -= 1;
        if *count == 0 {
            self.end(context)
        } else {
            Ok(())
        }
    }

    fn end(&mut self, context: Handle) -> Result<(), Error> {
        let ordinal = self.ordinal_of(context)?;
        self.free_all_of(context)?;
        self.streams.forget_events_of(context);
        self.contexts.live.remove(&context);
        if self.has_context_on(ordinal) {
            return self.give_back(ordinal, CONTEXT_BYTES);
        }
        self.memory.forget(ordinal);
        self.call(ordinal, |gpu| Request::CloseContext { gpu })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        put(out, primary(ordinal))?;
        session.retain(primary(ordinal), ordinal)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    with_device(device, |session, ordinal| session.release(primary(ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxReset_v2(device: c_int) -> Status {
    with_device(device, |session, ordinal| session.end(primary(ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: c_int,
    flags: Out<c_uint>,
    active: Out<c_int>,
) -> Status {
    with_device(device, |session, ordinal| {
        put(flags, 0).and(put(active, session.ordinal_of(primary(ordinal)).is_ok()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v2(out: Out<Handle>, _flags: c_uint, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        let context = session.new_handle();
        put(out, context)?;
        session.retain(context, ordinal)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v3(
    out: Out<Handle>,
    _affinity: usize,
    _count: c_int,
    flags: c_uint,
    device: c_int,
) -> Status {
    cuCtxCreate_v2(out, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
    with(|session| session.end(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    STACK.with_borrow_mut(Vec::pop);
    if context == 0 {
        return 0;
    }
    cuCtxPushCurrent_v2(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    with(|session| {
        session.ordinal_of(context)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: Out<Handle>) -> Status {
    with(|_| {
        put(
            out,
            STACK
                .with_borrow_mut(Vec::pop)
                .ok_or(Error::InvalidContext)?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<Handle>) -> Status {
    with(|_| put(out, current()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(out: Out<c_int>) -> Status {
    with_context(|_, ordinal| put(out, ordinal))
}

/// Stands for all the memory that a context takes without any call to allocate it.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetLimit(limit: c_int, bytes: u64) -> Status {
    with_context(|session, ordinal| match limit {
        MALLOC_HEAP_SIZE => session.allocate(ordinal, bytes, Source::Device).map(drop),
        PRINTF_FIFO_SIZE => {
            session.contexts.due_at_launch = bytes;
            Ok(())
        }
        _ => Err(Error::InvalidValue),
    })
}
