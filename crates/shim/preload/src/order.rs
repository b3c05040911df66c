//! Keeps the limits in programs in which this library does not come first: those that preload the
//! driver or another `dlsym`, or that load code with `RTLD_DEEPBIND` or `dlmopen`.
//!
//! There, the driver's own symbols are made to lead to the hooks, so it does not matter who looks
//! them up or in which order. In any other program, the driver is left as it is.

use alloc::collections::BTreeMap;
use core::ffi::{CStr, c_int, c_void};
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use crate::cuda::{CUDA, Opaque};
use crate::elf::Library;
use crate::ffi::glibc;
use crate::loader::{self, Handle, LM_ID_NEWLM, trampoline};
use crate::lookup::{self, RTLD_NEXT};
use crate::mutex::Mutex;
use crate::nvml::NVML;
use crate::sys::{self, say};

/// With this flag, a library's own dependencies come first, glibc's `dlsym` among them.
const RTLD_DEEPBIND: c_int = 8;

/// Whether some code in this namespace can reach the driver without passing this library.
static IS_BYPASSED: AtomicBool = AtomicBool::new(false);

/// The start-up code of each library calls this if anything defines it, for the sake of `gprof`. By
/// then, everything that is being loaded is bound, but no constructor has run in that library or in
/// any that depends on it. A constructor of the shim's would run after theirs, and only once.
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn __gmon_start__() {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    if !HAS_LOOKED.swap(true, Relaxed) && is_outranked() {
        IS_BYPASSED.store(true, Relaxed);
    }
    if IS_BYPASSED.load(Relaxed) {
        while let Some(driver) = Library::find(is_untouched_driver) {
            redirect(driver, true);
        }
    }
}

/// Whether a library that was loaded earlier takes precedence over this one. That is always so in a
/// namespace that `dlmopen` made, where this one is first but the next is given precedence.
fn is_outranked() -> bool {
    let takes_over = |library: Library| {
        let names = [c"dlopen", c"dlsym", c"dlvsym"];
        is_driver(library) || names.iter().any(|name| library.function(name).is_some())
    };
    Library::find(|_| true).is_some_and(Library::is_own)
        || !Library::find(takes_over).is_some_and(Library::is_own)
}

fn is_driver(library: Library) -> bool {
    CUDA.is(library) || NVML.is(library)
}

/// Some images have an empty library of the driver's name, to satisfy the loader.
fn is_untouched_driver(library: Library) -> bool {
    let hooked = [c"cuInit", c"nvmlDeviceGetMemoryInfo"];
    is_driver(library)
        && !library.is_redirected()
        && hooked.iter().any(|name| library.function(name).is_some())
}

/// Gets ready for code that will not come through this library's `dlsym`.
pub fn expect_bypass() {
    IS_BYPASSED.store(true, Relaxed);
    while let Some(driver) = Library::find(is_untouched_driver)
        && let Some(_loaded) = Handle::of(driver)
    {
        redirect(driver, false);
    }
}

/// `has_callers` says that other libraries may have been bound to the driver's own functions.
fn redirect(driver: Library, has_callers: bool) {
    let rewrite = || {
        let own = Library::own()?;
        driver.redirect(own)?;
        let fails = |caller: Library| !is_driver(caller) && caller.rebind(driver, own).is_none();
        (!has_callers || Library::find(fails).is_none()).then_some(())
    };
    let mut has_failed = false;
    // `find` is called only to hold the loader's lock during the rewrite.
    Library::find(|_| {
        has_failed = !driver.is_redirected() && rewrite().is_none();
        true
    });
    if has_failed {
        say(format_args!(
            "this process loads NVIDIA's driver ahead of the library that keeps its GPU limits, and \
             that cannot be put right; take the driver out of LD_PRELOAD, and do without \
             RTLD_DEEPBIND and dlmopen"
        ));
        sys::_exit(1);
    }
}

trampoline!(dlopen, route_dlopen);
trampoline!(dlmopen, route_dlmopen);

extern "C" fn route_dlopen(_path: Opaque, flags: c_int) -> *const c_void {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    if flags & RTLD_DEEPBIND != 0 {
        expect_bypass();
    }
    next(&NEXT, c"dlopen")
}

/// A new namespace has no preloaded libraries, so it is started with a copy of this one.
extern "C" fn route_dlmopen(
    namespace: usize,
    _path: Opaque,
    flags: c_int,
    arguments: &mut [usize; 3],
) -> *const c_void {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    /// Each thread's latest copy of the shim. The program's library keeps a copy loaded once it is
    /// bound to it. Keeping more here would use up the few namespaces that glibc has.
    static COPIES: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());
    if flags & RTLD_DEEPBIND != 0 {
        expect_bypass();
    }
    let next = next(&NEXT, c"dlmopen");
    if namespace == LM_ID_NEWLM {
        let thread = sys::pthread_self();
        let last = COPIES.lock().remove(&thread);
        drop(last);
        let Some((copy, namespace)) = Library::own().and_then(Handle::in_new_namespace) else {
            return loader::null as _;
        };
        COPIES.lock().insert(thread, copy);
        arguments[0] = namespace;
        // The program's library still comes before `libc`, as it would have in first place.
        arguments[2] |= RTLD_DEEPBIND as usize;
    }
    next
}

/// The function that would have been called without this library. Sanitizers have their own.
fn next(cache: &AtomicPtr<c_void>, name: &CStr) -> *const c_void {
    loader::cached(cache, || {
        lookup::real(RTLD_NEXT, name).or_else(|| glibc(name))
    })
}
