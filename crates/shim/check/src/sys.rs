//! The few system calls that the check makes.

use core::arch::asm;
use core::ffi::CStr;
use core::{ptr, slice};

pub const PROT_READ: usize = 1;
pub const PROT_EXEC: usize = 4;

const AT_FDCWD: usize = 100_usize.wrapping_neg();
const SEEK_END: usize = 2;
const MAP_PRIVATE: usize = 2;

const fn number(x86_64: usize, arm64: usize) -> usize {
    if cfg!(target_arch = "x86_64") {
        x86_64
    } else {
        arm64
    }
}

const WRITE: usize = number(1, 64);
const LSEEK: usize = number(8, 62);
const MMAP: usize = number(9, 222);
const EXIT_GROUP: usize = number(231, 94);
const OPENAT: usize = number(257, 56);

#[derive(PartialEq)]
pub struct Errno(usize);

impl Errno {
    pub const PERM: Self = Self(1);
    pub const ACCES: Self = Self(13);
}

/// Makes a system call, with zero as its sixth argument.
///
/// # Safety
/// The arguments are right for the call.
#[inline(always)]
unsafe fn call(number: usize, [a, b, c, d, e]: [usize; 5]) -> Result<usize, Errno> {
    let result: usize;
    // SAFETY: these are the kernel's registers, and the caller vouches for the rest.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") 0_usize, out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") 0_usize);
    }
    match result.wrapping_neg() {
        errno @ 1..4096 => Err(Errno(errno)),
        _ => Ok(result),
    }
}

/// Maps a whole file, and never unmaps it.
pub fn map(path: &CStr, protection: usize) -> Result<&'static [u8], Errno> {
    // SAFETY: the path is a C string, and the kernel chooses the address. The plugin replaces these
    // files and never changes them.
    unsafe {
        let fd = call(
            OPENAT,
            [AT_FDCWD, path.as_ptr().expose_provenance(), 0, 0, 0],
        )?;
        let size = call(LSEEK, [fd, 0, SEEK_END, 0, 0])?;
        if size == 0 {
            return Ok(&[]);
        }
        let address = call(MMAP, [0, size, protection, MAP_PRIVATE, fd])?;
        Ok(slice::from_raw_parts(
            ptr::with_exposed_provenance(address),
            size,
        ))
    }
}

/// Writes to standard error.
pub fn complain(text: &[u8]) {
    // SAFETY: the pointer and length are those of `text`.
    let _ = unsafe {
        call(
            WRITE,
            [2, text.as_ptr().expose_provenance(), text.len(), 0, 0],
        )
    };
}

pub fn exit(status: usize) -> ! {
    loop {
        // SAFETY: this takes only a number.
        let _ = unsafe { call(EXIT_GROUP, [status, 0, 0, 0, 0]) };
    }
}
