//! Fails unless glibc's loader would be able to preload the shim. Where it cannot, the loader prints a
//! warning and runs the program without its limits.
//!
//! The container runtime runs this inside the container, with its user and its SELinux label. The image
//! may have any C library or none, so this uses none.
#![no_std]
#![cfg_attr(panic = "abort", no_main)]

#[path = "../../src/paths.rs"]
mod paths;
mod sys;

use core::ffi::CStr;

use paths::{LIBRARY_PATH, PRELOAD_PATHS};
use sys::{Errno, PROT_EXEC, PROT_READ};

#[unsafe(no_mangle)]
extern "C" fn check() -> ! {
    for path in PRELOAD_PATHS {
        let mut words = read(path, PROT_READ).split(u8::is_ascii_whitespace);
        if !words.any(|word| word.iter().eq(LIBRARY_PATH.to_bytes())) {
            let problem = " does not name Aliquot's library; something else is mounted over it";
            refuse(path, problem);
        }
    }
    if is_whole(read(LIBRARY_PATH, PROT_READ | PROT_EXEC)) != Some(true) {
        let problem = " is damaged; restart Aliquot's kubelet plugin on this node";
        refuse(LIBRARY_PATH, problem);
    }
    sys::exit(0)
}

fn read(path: &CStr, protection: usize) -> &'static [u8] {
    sys::map(path, protection).unwrap_or_else(|errno| {
        let problem = match errno {
            Errno::PERM => " is on a noexec mount; restart Aliquot's kubelet plugin on this node",
            Errno::ACCES => " is forbidden to it; check the node's SELinux or AppArmor denials",
            _ => " cannot be read; restart Aliquot's kubelet plugin on this node",
        };
        refuse(path, problem)
    })
}

/// Whether the file was not cut short. Its section headers come last, so they show that.
fn is_whole(elf: &[u8]) -> Option<bool> {
    const SECTION_HEADER_BYTES: usize = 64;
    let start = usize::from_le_bytes(*elf.get(40..)?.first_chunk()?);
    let count = u16::from_le_bytes(*elf.get(60..)?.first_chunk()?);
    let end = start.checked_add(usize::from(count) * SECTION_HEADER_BYTES)?;
    Some(matches!(elf, [0x7f, b'E', b'L', b'F', ..]) && end <= elf.len())
}

fn refuse(path: &CStr, problem: &str) -> ! {
    sys::complain(b"aliquot: this container cannot be held to its GPU limits, because ");
    sys::complain(path.to_bytes());
    sys::complain(problem.as_bytes());
    sys::complain(b"\n");
    sys::exit(1)
}

/// What the C library and `std` would have provided.
#[cfg(panic = "abort")]
mod runtime {
    #[unsafe(naked)]
    #[unsafe(no_mangle)]
    unsafe extern "C" fn _start() {
        #[cfg(target_arch = "x86_64")]
        core::arch::naked_asm!("call {}", sym super::check);
        #[cfg(target_arch = "aarch64")]
        core::arch::naked_asm!("bl {}", sym super::check);
    }

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        super::sys::exit(1)
    }
}
