//! Calls glibc's loader, and stands in for its functions.

use core::ffi::{c_char, c_int, c_void};
use core::mem;
use core::num::NonZeroUsize;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::elf::{Address, Library};
use crate::ffi::glibc;

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;
/// The namespace that asks `dlmopen` for a new one.
pub const LM_ID_NEWLM: usize = usize::MAX;

/// Defines a function that asks `route` where to go, and jumps there with its return address intact.
/// glibc finds the caller by that address, and what `RTLD_NEXT` means or where a library is sought
/// depends on who is calling. `route` gets the three arguments, and then an array of them to change.
macro_rules! trampoline {
    ($name:ident, $route:ident) => {
        #[unsafe(naked)]
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(
                "push rdx", "push rsi", "push rdi",
                "mov rcx, rsp",
                "call {}",
                "pop rdi", "pop rsi", "pop rdx",
                "jmp rax",
                sym $route,
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(
                "stp x0, x1, [sp, -32]!", "stp x2, x30, [sp, 16]",
                "mov x3, sp",
                "bl {}",
                "mov x16, x0",
                "ldp x2, x30, [sp, 16]", "ldp x0, x1, [sp], 32",
                "br x16",
                sym $route,
            );
        }
    };
}

pub(crate) use trampoline;

/// A trampoline jumps here to make its call return null.
pub extern "C" fn null() -> Option<Address> {
    None
}

/// One of the loader's functions. Before glibc 2.34, a program may call one without having loaded
/// `libdl`, and then the call fails.
pub fn cached(cache: &AtomicPtr<c_void>, find: impl FnOnce() -> Option<Address>) -> *const c_void {
    if cache.load(Relaxed).is_null() {
        let Some(address) = find() else {
            return null as _;
        };
        cache.store(address.as_ptr(), Relaxed);
    }
    cache.load(Relaxed)
}

/// Keeps a library loaded until it is dropped.
pub struct Handle(NonZeroUsize);

impl Handle {
    /// If another thread is still loading `library`, this waits for it.
    pub fn of(library: Library) -> Option<Self> {
        type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> Option<NonZeroUsize>;
        // SAFETY: that is `dlopen`'s signature, and the path is a C string.
        let handle = unsafe {
            let dlopen = mem::transmute::<Address, Dlopen>(glibc(c"dlopen")?);
            dlopen(library.path(), RTLD_LAZY | RTLD_NOLOAD)
        };
        handle.map(Self)
    }

    /// Loads another copy of `library` as the first in a new namespace, and returns that too.
    pub fn in_new_namespace(library: Library) -> Option<(Self, usize)> {
        const RTLD_DI_LMID: c_int = 1;
        type Dlmopen = unsafe extern "C" fn(usize, *const c_char, c_int) -> Option<NonZeroUsize>;
        type Dlinfo = unsafe extern "C" fn(usize, c_int, &mut usize) -> c_int;
        // SAFETY: those are the two signatures, the path is a C string, and the handle is open.
        unsafe {
            let dlmopen = mem::transmute::<Address, Dlmopen>(glibc(c"dlmopen")?);
            let dlinfo = mem::transmute::<Address, Dlinfo>(glibc(c"dlinfo")?);
            let handle = Self(dlmopen(LM_ID_NEWLM, library.path(), RTLD_LAZY)?);
            let mut namespace = 0;
            (dlinfo(handle.raw(), RTLD_DI_LMID, &mut namespace) == 0).then_some((handle, namespace))
        }
    }

    pub fn raw(&self) -> usize {
        self.0.get()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        type Dlclose = unsafe extern "C" fn(usize) -> c_int;
        if let Some(dlclose) = glibc(c"dlclose") {
            // SAFETY: that is `dlclose`'s signature, and this owns the handle.
            unsafe { mem::transmute::<Address, Dlclose>(dlclose)(self.raw()) };
        }
    }
}
