//! What `std` would have provided.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::{c_int, c_void};
use core::panic::PanicInfo;
use core::ptr;

use crate::sys::say;

unsafe extern "C" {
    safe fn abort() -> !;
    safe fn posix_memalign(out: &mut *mut c_void, alignment: usize, size: usize) -> c_int;
    fn free(pointer: *mut c_void);
}

struct Malloc;

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

// SAFETY: `posix_memalign` honours the size and alignment, and leaves the pointer null on failure.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut pointer = ptr::null_mut();
        let alignment = layout.align().max(size_of::<usize>());
        posix_memalign(&mut pointer, alignment, layout.size());
        pointer.cast()
    }

    unsafe fn dealloc(&self, pointer: *mut u8, _: Layout) {
        // SAFETY: the caller got the pointer from `alloc`.
        unsafe { free(pointer.cast()) }
    }
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    say(format_args!("{info}"));
    abort()
}

/// The precompiled `alloc` refers to the unwinder, though nothing here unwinds.
extern "C" fn unwind() -> ! {
    abort()
}

core::arch::global_asm!(
    ".globl _Unwind_Resume, rust_eh_personality",
    ".hidden _Unwind_Resume, rust_eh_personality",
    ".set _Unwind_Resume, {0}",
    ".set rust_eh_personality, {0}",
    sym unwind,
);
