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
pub const O_NONBLOCK: c_int = 0o4000;
const O_CLOEXEC: c_int = 0o2_000_000;
const SEEK_END: c_int = 2;
const F_OFD_GETLK: c_int = 36;
const F_OFD_SETLK: c_int = 37;
const F_RDLCK: c_short = 0;
const F_WRLCK: c_short = 1;
const F_UNLCK: c_short = 2;
const PROT_READ: c_int = 1;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const MAP_PRIVATE_ANONYMOUS: c_int = 0x22;
const POLLIN: c_short = 1;
const POLLOUT: c_short = 4;
const AF_UNIX: u16 = 1;
const SOCK_STREAM: c_int = 1;
const CLOCK_REALTIME: c_int = 0;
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

impl Flock {
    fn on(byte: usize, kind: c_short) -> Self {
        Self {
            kind,
            whence: 0,
            start: byte,
            length: 1,
            pid: 0,
        }
    }
}

/// A descriptor, the events to wait for, and those that happened.
#[repr(C)]
struct PollFd(c_int, c_short, c_short);

/// A family and a path.
#[repr(C)]
struct SocketAddress(u16, [u8; 108]);

#[link(name = "c")]
unsafe extern "C" {
    pub safe fn geteuid() -> u32;
    pub safe fn getpid() -> u32;
    pub safe fn pthread_self() -> usize;
    pub safe fn getpagesize() -> u32;
    pub safe fn _exit(status: c_int) -> !;
    safe fn clock_gettime(clock: c_int, out: &mut Timespec) -> c_int;
    safe fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn connect(fd: c_int, address: &SocketAddress, length: u32) -> c_int;
    fn poll(fds: &mut PollFd, count: usize, milliseconds: c_int) -> c_int;
    fn access(path: *const c_char, mode: c_int) -> c_int;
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

/// The same, but gives up soon if nobody is reading standard error.
pub fn say_unless_blocked(message: fmt::Arguments) {
    if wait_for(2, POLLOUT, 200 * MILLISECOND) {
        say(message);
    }
}

fn wait_for(fd: c_int, event: c_short, timeout: u64) -> bool {
    let milliseconds = (timeout / MILLISECOND).try_into().unwrap_or(c_int::MAX);
    // SAFETY: the count is that of the one entry.
    unsafe { poll(&mut PollFd(fd, event, 0), 1, milliseconds) == 1 }
}

/// The time since boot, which every container on the node shares.
pub fn now() -> u64 {
    time(CLOCK_MONOTONIC)
}

/// Milliseconds since 1970.
pub fn date() -> u64 {
    time(CLOCK_REALTIME) / MILLISECOND
}

fn time(clock: c_int) -> u64 {
    let mut time = Timespec {
        seconds: 0,
        nanoseconds: 0,
    };
    clock_gettime(clock, &mut time);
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

pub fn exists(path: &str) -> bool {
    // SAFETY: the path is a C string.
    CString::new(path).is_ok_and(|path| unsafe { access(path.as_ptr(), 0) } == 0)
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

    /// Opens both ends, which works on a read-only mount too. A FIFO that lost its last writer would
    /// signal its readers.
    pub fn open_fifo(path: &str) -> Option<Self> {
        Self::with_flags(path, O_CLOEXEC | O_RDWR | O_NONBLOCK)
    }

    /// Connects to a Unix socket, without waiting for it to accept.
    pub fn connect(path: &str) -> Option<Self> {
        let mut address = SocketAddress(AF_UNIX, [0; 108]);
        (address.1.get_mut(..path.len())?).copy_from_slice(path.as_bytes());
        let fd = socket(AF_UNIX.into(), SOCK_STREAM | O_CLOEXEC | O_NONBLOCK, 0);
        let file = (fd >= 0).then(|| Self(fd))?;
        let length = size_of::<SocketAddress>().try_into().ok()?;
        // SAFETY: the length is that of the address.
        (unsafe { connect(fd, &address, length) } == 0).then_some(file)
    }

    pub fn fd(&self) -> c_int {
        self.0
    }

    /// Returns once the other end has written or hung up, or the time is over.
    pub fn wait_for_input(&self, timeout: u64) {
        wait_for(self.0, POLLIN, timeout);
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

    /// Whether another open file has that byte's lock. This needs no right to write.
    pub fn is_locked(&self, byte: usize) -> bool {
        let mut lock = Flock::on(byte, F_RDLCK);
        // SAFETY: this command reads and writes a `struct flock`.
        unsafe { fcntl(self.0, F_OFD_GETLK, &mut lock) != 0 || lock.kind != F_UNLCK }
    }

    fn set_lock(&self, byte: usize, kind: c_short) -> bool {
        // SAFETY: this command only reads a `struct flock`.
        unsafe { fcntl(self.0, F_OFD_SETLK, &Flock::on(byte, kind)) == 0 }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: this owns the descriptor.
        unsafe { close(self.0) };
    }
}
