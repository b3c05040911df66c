//! Signals. No process can name one in another container, but it can write to a FIFO for which that
//! one has asked the kernel to signal it. The numbers are those of both x86-64 and arm64.

use alloc::format;
use alloc::vec::Vec;
use core::ffi::c_int;

use crate::sys::{self, File};

const SIGKILL: c_int = 9;
const SIGCONT: c_int = 18;
const F_SETFL: c_int = 4;
const F_SETOWN: c_int = 8;
const F_SETSIG: c_int = 10;
const O_ASYNC: c_int = 0o20_000;
/// The most that a FIFO holds, unless it has been enlarged.
const FIFO_BYTES: usize = 64 << 10;

unsafe extern "C" {
    safe fn kill(pid: u32, signal: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn read(fd: c_int, buffer: *mut u8, length: usize) -> isize;
    fn write(fd: c_int, buffer: *const u8, length: usize) -> isize;
}

/// While the file stays open, [`ring`] continues this process if it is stopped. That is all that a
/// neighbour can do to it, and it works on a container's first process too, which SIGKILL would not.
pub fn listen(path: &str) -> Option<File> {
    let bell = File::open_fifo(path)?;
    let settings = [
        (F_SETOWN, sys::getpid().cast_signed()),
        (F_SETSIG, SIGCONT),
        (F_SETFL, O_ASYNC | sys::O_NONBLOCK),
    ];
    // SAFETY: each of these commands takes an integer.
    let set = |(command, value): (c_int, c_int)| unsafe { fcntl(bell.fd(), command, value) } == 0;
    settings.into_iter().all(set).then_some(bell)
}

pub fn ring(path: &str) {
    let Some(bell) = File::open_fifo(path) else {
        return;
    };
    let mut buffer = alloc::vec![0; FIFO_BYTES];
    // SAFETY: both lengths are within `buffer`.
    unsafe {
        // Some kernels signal only when the FIFO was empty.
        read(bell.fd(), buffer.as_mut_ptr(), FIFO_BYTES);
        write(bell.fd(), buffer.as_ptr(), 1);
    }
}

/// The other processes that have this very file open and locked. They were forked from this one, and
/// have its GPU open too, so its memory is not freed while they live.
pub fn heirs(file: &File) -> Vec<u32> {
    let describe = |pid: &str| File::open(&format!("/proc/{pid}/fdinfo/{}", file.fd()))?.text();
    let Some(own) = describe("self").filter(|text| text.contains("OFDLCK")) else {
        return Vec::new();
    };
    let names = sys::list("/proc").into_iter();
    let holders = names.filter(|name| describe(name).as_ref() == Some(&own));
    let pids = holders.filter_map(|name| name.parse().ok());
    pids.filter(|pid| *pid != sys::getpid()).collect()
}

/// Kills those processes, and then this one.
pub fn die_with(others: &[u32]) -> ! {
    for pid in others.iter().chain(&[sys::getpid()]) {
        kill(*pid, SIGKILL);
    }
    // A container's first process ignores its own SIGKILL.
    sys::_exit(128 + SIGKILL)
}
