//! The shim's own threads. They take none of the program's signals, and stay out of the driver
//! once it may be shutting down.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::{mem, ptr};

use crate::cuda::OPERATING_SYSTEM;
use crate::elf::Address;
use crate::ffi::{Result, glibc};
use crate::sys::{self, MILLISECOND, SECOND};

type SignalSet = [u64; 16];
pub type Main<T> = extern "C" fn(&'static T) -> !;

const SIG_SETMASK: c_int = 2;
const PR_SET_NAME: c_int = 15;

unsafe extern "C" {
    safe fn sigfillset(set: &mut SignalSet) -> c_int;
    safe fn sigprocmask(how: c_int, set: &SignalSet, old: Option<&mut SignalSet>) -> c_int;
    safe fn atexit(handler: extern "C" fn()) -> c_int;
    fn prctl(option: c_int, name: *const c_char) -> c_int;
}

static EXITING: AtomicBool = AtomicBool::new(false);
static AT_WORK: AtomicU32 = AtomicU32::new(0);

pub fn spawn<T: Sync>(main: Main<T>, argument: &'static T) -> Result {
    type Create<T> = unsafe extern "C" fn(&mut usize, *const c_void, Main<T>, &T) -> c_int;
    let (mut all, mut old) = ([0; 16], [0; 16]);
    sigfillset(&mut all);
    sigprocmask(SIG_SETMASK, &all, Some(&mut old));
    // SAFETY: that is `pthread_create`'s signature, and null asks for the default attributes.
    let status = glibc(c"pthread_create").map(|create| unsafe {
        mem::transmute::<Address, Create<T>>(create)(&mut 0, ptr::null(), main, argument)
    });
    sigprocmask(SIG_SETMASK, &old, None);
    if status != Some(0) {
        return Err(OPERATING_SYSTEM.because(format_args!("cannot start a thread")));
    }
    // Exit handlers run last to first, so this one runs before those that the driver has registered.
    atexit(stop);
    Ok(())
}

pub fn name(name: &CStr) {
    // SAFETY: this option reads a C string.
    unsafe { prctl(PR_SET_NAME, name.as_ptr()) };
}

/// The body of a thread: calls `work` and `rest` in turn.
pub fn repeat<T>(name: &CStr, mut work: impl FnMut() -> T, rest: impl Fn(T)) -> ! {
    self::name(name);
    loop {
        AT_WORK.fetch_add(1, SeqCst);
        let outcome = (!is_exiting()).then(&mut work);
        AT_WORK.fetch_sub(1, SeqCst);
        outcome.map_or_else(|| sys::sleep(SECOND), &rest);
    }
}

pub fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// A forked child has none of these threads, and so must not wait for them at exit.
pub fn forget_after_fork() {
    AT_WORK.store(0, SeqCst);
}

extern "C" fn stop() {
    EXITING.store(true, SeqCst);
    let deadline = sys::now() + SECOND;
    while AT_WORK.load(SeqCst) != 0 && sys::now() < deadline {
        sys::sleep(MILLISECOND);
    }
}
