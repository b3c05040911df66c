//! Steers a program to the hooks when it asks `dlsym` or `cuGetProcAddress` for a function. One
//! that links against the driver finds them anyway, because this library is loaded first. [`order`]
//! deals with the programs for which it is not.
//!
//! There is no list of names: a function is hooked if this library exports it.

use alloc::ffi::CString;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicPtr;
use core::{mem, ptr};

use crate::cuda::{CUDA, Opaque};
use crate::elf::{Address, Library};
use crate::ffi::{Pointer, Result, Text, glibc, hook};
use crate::loader::{Handle, cached, trampoline};
use crate::nvml::NVML;
use crate::order;
use crate::sys::say;

const RTLD_DEFAULT: usize = 0;
pub const RTLD_NEXT: usize = usize::MAX;

/// The suffixes of a function's versions, oldest first.
const VERSIONS: [&str; 6] = ["", "_v2", "_v3", "_v4", "_v5", "_v6"];
const STREAM_VARIANTS: [&str; 3] = ["", "_ptsz", "_ptds"];

trampoline!(dlsym, route_dlsym);
trampoline!(dlvsym, route_dlvsym);

extern "C" fn route_dlsym(handle: usize, name: Text) -> *const c_void {
    route(handle, name.get()).unwrap_or_else(real_dlsym)
}

extern "C" fn route_dlvsym(handle: usize, name: Text) -> *const c_void {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    /// Profilers wrap `dlsym` too, and ask for the real one in this way. They have to get ours, or
    /// the program would run without limits.
    extern "C" fn own_dlsym() -> *const c_void {
        dlsym as _
    }
    match name.get() {
        name if name == c"dlsym" => own_dlsym as _,
        name => route(handle, name).unwrap_or_else(|| cached(&REAL, || glibc(c"dlvsym"))),
    }
}

/// The function that is to answer a lookup of `name`, or `None` to leave it to glibc's `dlsym`.
fn route(handle: usize, name: &CStr) -> Option<*const c_void> {
    extern "C" fn own_dlmopen() -> Option<Address> {
        Library::own()?.function(c"dlmopen")
    }
    match name.to_bytes() {
        // .NET and ctypes look these up, and from then on call glibc's functions directly.
        b"dlopen" | b"dlsym" | b"dlvsym" => order::expect_bypass(),
        // The shim could not enter a namespace that glibc's `dlmopen` made, so callers get the
        // shim's. A wrapper that asks for the next `dlmopen` is already called by the shim's.
        b"dlmopen" if handle != RTLD_NEXT => return Some(own_dlmopen as _),
        _ => {}
    }
    hook_for(name).map(|_| substitute as _)
}

fn real_dlsym() -> *const c_void {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    cached(&REAL, || glibc(c"dlsym"))
}

fn hook_for(name: &CStr) -> Option<Address> {
    let bytes = name.to_bytes();
    if !bytes.starts_with(b"cu") && !bytes.starts_with(b"nvml") {
        return None;
    }
    Library::own()?.function(name)
}

/// Goes on to [`substitute_for`], with the return address as its third argument.
#[unsafe(naked)]
unsafe extern "C" fn substitute() {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!("mov rdx, [rsp]", "jmp {}", sym substitute_for);
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!("mov x2, x30", "b {}", sym substitute_for);
}

/// `dlsym`, for a name that has a hook. The hook stands in only for NVIDIA's own function, so a
/// program that probes for CUDA gets a true answer, and another wrapper is not called in a circle.
extern "C" fn substitute_for(handle: usize, name: Text, caller: usize) -> Option<Address> {
    let name = name.get();
    let hook = hook_for(name);
    let found = match handle {
        RTLD_DEFAULT | RTLD_NEXT => hook,
        _ => real(handle, name),
    };
    if found != hook {
        let is_nvidias = found.is_some_and(|found| CUDA.choose(found) || NVML.choose(found));
        return if is_nvidias { hook } else { found };
    }
    // The hook is returned only if the caller could find the library's unhooked functions in the
    // same way. Otherwise it would get half of the library.
    let libraries = [(&CUDA, c"cuDeviceGetCount"), (&NVML, c"nvmlShutdown")];
    let is_offered = libraries.into_iter().any(|(driver, unhooked)| {
        driver
            .library()
            .is_some_and(|library| library.function(name).is_some())
            && match handle {
                RTLD_DEFAULT | RTLD_NEXT => {
                    real(RTLD_DEFAULT, unhooked).is_some() || links_to(caller, unhooked)
                }
                // A copy whose symbols lead to the hooks can be identified only by its other functions.
                _ => real(handle, unhooked)
                    .inspect(|found| _ = driver.choose(*found))
                    .is_some(),
            }
    });
    match is_offered {
        true => hook,
        // A failure has to leave a message for `dlerror`, and on old glibc, `RTLD_NEXT` does not.
        false => real(RTLD_NEXT, name).or_else(|| real(RTLD_DEFAULT, c"of NVIDIA's driver")),
    }
}

/// glibc's own `dlsym`.
pub fn real(handle: usize, name: &CStr) -> Option<Address> {
    type Dlsym = unsafe extern "C" fn(usize, *const c_char) -> Option<Address>;
    // SAFETY: that is `dlsym`'s signature. The handle is an open one, or a pseudo-handle.
    unsafe { mem::transmute::<*const c_void, Dlsym>(real_dlsym())(handle, name.as_ptr()) }
}

/// Whether the library that holds the address `caller`, or one that it needs, defines `name`.
fn links_to(caller: usize, name: &CStr) -> bool {
    let handle = Library::containing(caller).and_then(Handle::of);
    handle.is_some_and(|handle| real(handle.raw(), name).is_some())
}

hook!(CUDA: cuGetProcAddress,
    (name: Text, out: Pointer<Option<Address>>, version: c_int, flags: u64),
    |real| get_proc_address(name, out, real));

hook!(CUDA: cuGetProcAddress_v2,
    (name: Text, out: Pointer<Option<Address>>, version: c_int, flags: u64, status: Opaque),
    |real| get_proc_address(name, out, real));

/// Lets the driver choose the function's version, and finds that version's hook by the driver's
/// exports. So a hook is never called with the arguments of another version.
fn get_proc_address(
    name: Text,
    out: Pointer<Option<Address>>,
    real: impl Fn() -> Result,
) -> Result {
    real()?;
    if let Some(function) = out.get().flatten() {
        out.set(stand_in(name.get(), function));
    }
    Ok(())
}

fn stand_in(base: &CStr, function: Address) -> Option<Address> {
    let (driver, own) = (CUDA.library()?, Library::own()?);
    let (mut is_exported, mut is_hooked) = (false, false);
    for version in VERSIONS {
        for variant in STREAM_VARIANTS {
            let name = [base.to_bytes(), version.as_bytes(), variant.as_bytes()].concat();
            let name = CString::new(name).ok()?;
            let is_it = driver.function(&name) == Some(function);
            match own.function(&name) {
                Some(hook) if is_it => return Some(hook),
                // The function is older than the hooked version, and was left unhooked on purpose.
                Some(_) if is_exported => return Some(function),
                Some(_) => is_hooked = true,
                None => is_exported |= is_it,
            }
        }
    }
    if is_hooked {
        say(format_args!(
            "cannot limit this driver's version of {base:?}, so it is unavailable; upgrade Aliquot"
        ));
    }
    (!is_hooked).then_some(function)
}
