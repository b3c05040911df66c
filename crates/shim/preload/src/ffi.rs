//! Calls NVIDIA's functions and stands in for them, so that the rest of the shim can be safe code.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::num::NonZeroU32;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use core::{fmt, mem};

use crate::elf::{Address, Library};
use crate::sys::say;

/// Without a value, this has the ABI of `CUresult` and `nvmlReturn_t`: zero is success.
pub type Result<T = ()> = core::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Error(NonZeroU32);

impl Error {
    pub const fn new(code: u32) -> Self {
        Self(NonZeroU32::new(code).expect("zero is success"))
    }

    /// Tells the user why, since the code alone would not.
    pub fn because(self, reason: fmt::Arguments) -> Self {
        say(reason);
        self
    }
}

/// A program's pointer to one value. Only C makes these, and it vouches for any that is not null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<T>(Option<NonNull<T>>);

impl<T: Copy> Pointer<T> {
    pub fn is_null(self) -> bool {
        self.0.is_none()
    }

    /// If the pointer is for a result, call this only once the driver has written it.
    pub fn get(self) -> Option<T> {
        // SAFETY: the program passed this as a pointer to a `T`, and its call has not returned.
        self.0.map(|pointer| unsafe { pointer.read() })
    }

    pub fn set(self, value: T) {
        if let Some(pointer) = self.0 {
            // SAFETY: as above, and hooks set only what the driver would.
            unsafe { pointer.write(value) }
        }
    }
}

/// A program's C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(Option<NonNull<c_char>>);

impl Text {
    pub fn get(&self) -> &CStr {
        // SAFETY: the program passed this as a C string, and its call has not returned.
        let text = |pointer: NonNull<c_char>| unsafe { CStr::from_ptr(pointer.as_ptr()) };
        self.0.map_or(c"", text)
    }
}

/// One of NVIDIA's libraries.
pub struct Driver {
    soname: &'static CStr,
    /// What calls return if the library is not loaded, or lacks the function.
    missing: Error,
    /// An address inside the copy of the library that calls go to. An image may bring its own copy,
    /// and programs may try several.
    chosen: AtomicUsize,
    pinned: AtomicBool,
}

impl Driver {
    pub const fn new(soname: &'static CStr, missing: Error) -> Self {
        Self {
            soname,
            missing,
            chosen: AtomicUsize::new(0),
            pinned: AtomicBool::new(false),
        }
    }

    pub fn library(&self) -> Option<Library> {
        let chosen = self.holding(self.chosen.load(Relaxed));
        chosen.or_else(|| Library::named(self.soname))
    }

    /// Whether `function` is in a copy of this library. If so, calls go to that copy, unless one is
    /// pinned.
    pub fn choose(&self, function: Address) -> bool {
        let address = function.addr().get();
        let is_ours = self.holding(address).is_some();
        if is_ours && !self.pinned.load(Relaxed) {
            self.chosen.store(address, Relaxed);
        }
        is_ours
    }

    fn holding(&self, address: usize) -> Option<Library> {
        Library::containing(address).filter(|library| self.is(*library))
    }

    /// Whether `library` is a copy of this one.
    pub fn is(&self, library: Library) -> bool {
        library.is(self.soname)
    }

    /// Loads the library if need be, and keeps it loaded, so that its functions can be cached.
    pub fn pin(&self) {
        const RTLD_LAZY: c_int = 1;
        type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
        let Some(dlopen) = glibc(c"dlopen") else {
            return;
        };
        let path = self.library().map_or(self.soname.as_ptr(), Library::path);
        // SAFETY: that is `dlopen`'s signature, and the path is a C string.
        let handle = unsafe { mem::transmute::<Address, Dlopen>(dlopen)(path, RTLD_LAZY) };
        self.pinned.store(!handle.is_null(), Relaxed);
    }
}

/// One of glibc's own functions, whichever of its libraries has it, and whoever else wraps it.
pub fn glibc(name: &CStr) -> Option<Address> {
    let libraries = [c"libc.so.6", c"libdl.so.2", c"libpthread.so.0"];
    (libraries.into_iter()).find_map(|soname| Library::named(soname)?.function(name))
}

/// One of a [`Driver`]'s functions.
pub struct Function {
    driver: &'static Driver,
    name: &'static CStr,
    cached: AtomicPtr<c_void>,
}

impl Function {
    /// `name` ends in a NUL.
    pub const fn new(driver: &'static Driver, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("not a C string")
        };
        Self {
            driver,
            name,
            cached: AtomicPtr::new(ptr::null_mut()),
        }
    }

    #[inline]
    pub fn address(&self) -> Result<Address> {
        NonNull::new(self.cached.load(Relaxed)).map_or_else(|| self.look_up(), Ok)
    }

    #[cold]
    fn look_up(&self) -> Result<Address> {
        // The driver may not be loaded yet, because the hook has replaced a library's own stub that
        // would have loaded it.
        if self.driver.library().is_none() {
            self.driver.pin();
        }
        let may_cache = self.driver.pinned.load(Relaxed);
        let address = (self.driver.library()).and_then(|library| library.function(self.name));
        let address = address.ok_or(self.driver.missing)?;
        if may_cache {
            self.cached.store(address.as_ptr(), Relaxed);
        }
        Ok(address)
    }
}

/// Calls the driver's own function of this name.
macro_rules! forward {
    ($driver:path, $name:ident($($argument:ident: $type:ty),*)) => {{
        use $crate::ffi::{Function, Result};
        type Signature = unsafe extern "C" fn($($type),*) -> Result;
        static FUNCTION: Function = Function::new(&$driver, concat!(stringify!($name), "\0"));
        FUNCTION.address().and_then(|address| {
            // SAFETY: each use gives the signature in NVIDIA's header. The arguments are the
            // program's own, references, or handles that the driver gave out.
            unsafe { core::mem::transmute::<$crate::elf::Address, Signature>(address)($($argument),*) }
        })
    }};
}

/// Declares driver functions that the shim itself calls.
macro_rules! import {
    ($driver:path: $($visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {$(
        $visibility fn $name($($argument: $type),*) -> $crate::ffi::Result {
            $crate::ffi::forward!($driver, $name($($argument: $type),*))
        }
    )*};
}

/// Exports a hook under each of the names. In its body, `real()` calls the function that it
/// replaces with the same arguments.
macro_rules! hook {
    ($driver:path: $($name:ident)|+, $parameters:tt, |$real:ident| $body:expr) => {
        $($crate::ffi::hook!(@one $driver, $name, $parameters, $real, $body);)+
    };
    (@one $driver:path, $name:ident, ($($argument:ident: $type:ty),* $(,)?), $real:ident, $body:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $crate::ffi::Result {
            let $real = move || $crate::ffi::forward!($driver, $name($($argument: $type),*));
            $body
        }
    };
}

pub(crate) use {forward, hook, import};

/// The value that `call` writes.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
