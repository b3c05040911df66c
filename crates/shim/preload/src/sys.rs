//! The C library, behind safe functions. The numbers are those of both x86-64 and arm64.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int, c_long, c_short, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
use core::{fmt, str};

/// Instants and durations are in nanoseconds.
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

const O_RDWR: c_int = 2;
const O_CLOEXEC: c_int = 0o2_000_000;
const SEEK_END: c_int = 2;
const F_OFD_SETLK: c_int = 37;
const F_WRLCK: c_short = 1;
const F_UNLCK: c_short = 2;
const PROT_READ: c_int = 1;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const MAP_PRIVATE_ANONYMOUS: c_int = 0x22;
const CLOCK_MONOTONIC: c_int = 1;
const SYS_FUTEX: c_long = if cfg!(target_arch = "x86_64") {
    202
} else {
    98
};
const FUTEX_WAIT_PRIVATE: c_int = 128;
const FUTEX_WAKE_PRIVATE: c_int = 129;
/// Where the name starts in a `struct dirent`.
const D_NAME: usize = 19;

#[repr(C)]
struct Timespec {
    seconds: u64,
    nanoseconds: u64,
}

#[repr(C)]
struct Flock {
    kind: c_short,
    whence: c_short,
    start: usize,
    length: usize,
    pid: c_int,
}

#[link(name = "c")]
unsafe extern "C" {
    pub safe fn geteuid() -> u32;
    pub safe fn getpid() -> u32;
    pub safe fn pthread_self() -> usize;
    pub safe fn getpagesize() -> u32;
    pub safe fn _exit(status: c_int) -> !;
    safe fn clock_gettime(clock: c_int, out: &mut Timespec) -> c_int;
    safe fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn pread(fd: c_int, buffer: *mut u8, length: usize, offset: i64) -> isize;
    fn write(fd: c_int, buffer: *const u8, length: usize) -> isize;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn mmap(at: *mut u8, size: usize, prot: c_int, flags: c_int, fd: c_int, from: i64) -> *mut u8;
    fn mprotect(at: usize, size: usize, prot: c_int) -> c_int;
    fn opendir(path: *const c_char) -> Option<NonNull<c_void>>;
    fn readdir(dir: NonNull<c_void>) -> Option<NonNull<c_char>>;
    fn closedir(dir: NonNull<c_void>) -> c_int;
    fn getenv(name: *const c_char) -> Option<NonNull<c_char>>;
    fn setenv(name: *const c_char, value: *const c_char, overwrite: c_int) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
}

/// Writes one line to standard error.
pub fn say(message: fmt::Arguments) {
    let line = format!("aliquot: {message}\n");
    // SAFETY: the pointer and length are those of `line`.
    unsafe { write(2, line.as_ptr(), line.len()) };
}

/// The time since boot, which every container on the node shares.
pub fn now() -> u64 {
    let mut time = Timespec {
        seconds: 0,
        nanoseconds: 0,
    };
    clock_gettime(CLOCK_MONOTONIC, &mut time);
    time.seconds * SECOND + time.nanoseconds
}

/// Sleeps while `word` is `value`, until it is woken or `timeout` has passed.
pub fn wait(word: &AtomicU32, value: u32, timeout: u64) {
    let timeout = Timespec {
        seconds: timeout / SECOND,
        nanoseconds: timeout % SECOND,
    };
    // SAFETY: the kernel only reads the two, and both outlive the call.
    unsafe { syscall(SYS_FUTEX, word, FUTEX_WAIT_PRIVATE, value, &timeout) };
}

pub fn wake(word: &AtomicU32, threads: c_int) {
    // SAFETY: the address is only a key.
    unsafe { syscall(SYS_FUTEX, word, FUTEX_WAKE_PRIVATE, threads) };
}

/// A signal may cut this short.
pub fn sleep(duration: u64) {
    wait(&AtomicU32::new(0), 0, duration);
}

pub fn variable(name: &CStr) -> Option<String> {
    // SAFETY: `getenv` takes a C string and returns one, which is copied at once.
    let value = unsafe { CStr::from_ptr(getenv(name.as_ptr())?.as_ptr()) };
    Some(value.to_string_lossy().into())
}

/// This can race with another thread's `getenv`, so it is only for restoring a dropped variable.
pub fn set_variable(name: &CStr, value: &str) {
    if let Ok(value) = CString::new(value) {
        // SAFETY: both are C strings, and `setenv` copies them.
        unsafe { setenv(name.as_ptr(), value.as_ptr(), 1) };
    }
}

/// The names in a directory, without hidden ones. One that cannot be read has none.
pub fn list(path: &str) -> Vec<String> {
    let mut names = Vec::new();
    // SAFETY: the path is a C string.
    let dir = (CString::new(path).ok()).and_then(|path| unsafe { opendir(path.as_ptr()) });
    let Some(dir) = dir else { return names };
    // SAFETY: `dir` is open until the end, and each entry's name is copied before the next read.
    unsafe {
        while let Some(entry) = readdir(dir) {
            let name = CStr::from_ptr(entry.as_ptr().add(D_NAME));
            names.push(name.to_string_lossy().into());
        }
        closedir(dir);
    }
    names.retain(|name| !name.starts_with('.'));
    names
}

/// Memory that is never freed. Unlike `malloc`, this works before any constructor has run.
pub fn map_zeros(size: usize) -> Option<NonNull<u8>> {
    map(size, MAP_PRIVATE_ANONYMOUS, -1)
}

fn map(size: usize, flags: c_int, fd: c_int) -> Option<NonNull<u8>> {
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let at = unsafe { mmap(ptr::null_mut(), size, PROT_READ_WRITE, flags, fd, 0) };
    NonNull::new(at).filter(|at| at.addr().get() != usize::MAX)
}

/// Makes a page of data writable, or read-only.
///
/// # Safety
/// The page holds no code, and nothing writes to it while it is read-only.
pub unsafe fn protect(page: usize, is_writable: bool) -> Option<()> {
    let access = if is_writable {
        PROT_READ_WRITE
    } else {
        PROT_READ
    };
    // SAFETY: the caller vouches for the page.
    (unsafe { mprotect(page, 1, access) } == 0).then_some(())
}

pub struct File(c_int);

impl File {
    pub fn open(path: &str) -> Option<Self> {
        Self::with_flags(path, O_CLOEXEC)
    }

    pub fn open_writable(path: &str) -> Option<Self> {
        Self::with_flags(path, O_CLOEXEC | O_RDWR)
    }

    fn with_flags(path: &str, flags: c_int) -> Option<Self> {
        let path = CString::new(path).ok()?;
        // SAFETY: the path is a C string, and these flags need no mode.
        let fd = unsafe { open(path.as_ptr(), flags) };
        (fd >= 0).then(|| Self(fd))
    }

    /// Fills `buffer` from the start of the file, as far as it can. Returns how far that was.
    pub fn read(&self, buffer: &mut [u8]) -> usize {
        // SAFETY: the pointer and length are those of `buffer`.
        let length = unsafe { pread(self.0, buffer.as_mut_ptr(), buffer.len(), 0) };
        length.try_into().unwrap_or(0)
    }

    /// The file's first KiB, as text.
    pub fn text(&self) -> Option<String> {
        let mut buffer = [0; 1024];
        let length = self.read(&mut buffer);
        str::from_utf8(&buffer[..length]).ok().map(String::from)
    }

    /// Maps the file and never unmaps it, if it has `size` bytes.
    pub fn map(&self, size: usize) -> Option<NonNull<u8>> {
        if usize::try_from(lseek(self.0, 0, SEEK_END)).ok()? < size {
            return None;
        }
        map(size, MAP_SHARED, self.0)
    }

    /// Locks one byte without waiting. The lock belongs to this open file, not to a PID, so it
    /// works across containers, and ends with the last process that has the file open or mapped.
    pub fn try_lock(&self, byte: usize) -> bool {
        self.set_lock(byte, F_WRLCK)
    }

    pub fn unlock(&self, byte: usize) {
        self.set_lock(byte, F_UNLCK);
    }

    fn set_lock(&self, start: usize, kind: c_short) -> bool {
        let lock = Flock {
            kind,
            whence: 0,
            start,
            length: 1,
            pid: 0,
        };
        // SAFETY: this command only reads a `struct flock`.
        unsafe { fcntl(self.0, F_OFD_SETLK, &lock) == 0 }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: this owns the descriptor.
        unsafe { close(self.0) };
    }
}
