//! A simulated `libnvidia-ml.so.1`. NVML's users bind symbols lazily, so it exports only the calls
//! that Aliquot makes. Each has the contract that `nvml.h` gives it; a pointer to one value is
//! declared as an optional reference, which has the same ABI.

mod device;
mod error;
mod handle;
mod health;
mod instances;
mod mig;
mod session;
mod topology;
mod usage;
mod utilization;

use std::ffi::{c_char, c_int, c_uint};
use std::mem::{self, MaybeUninit};
use std::ptr;

use error::{Error, Status};

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result<(), Error> {
    out.ok_or(Error::InvalidArgument)?.write(value);
    Ok(())
}

/// # Safety
///
/// `buffer` is null or has room for `length` bytes.
unsafe fn put_text(buffer: *mut c_char, length: c_uint, text: &str) -> Result<(), Error> {
    if buffer.is_null() {
        return Err(Error::InvalidArgument);
    }
    if text.len() >= length as usize {
        return Err(Error::InsufficientSize);
    }
    // SAFETY: the text and its terminator fit, as was just checked.
    unsafe {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), buffer, text.len());
        buffer.add(text.len()).write(0);
    }
    Ok(())
}

/// For the calls whose `count` is only written.
///
/// # Safety
///
/// `buffer` is null or has room for all of `items`.
unsafe fn put_all<T>(buffer: *mut T, count: Out<c_uint>, items: Vec<T>) -> Result<(), Error> {
    if buffer.is_null() {
        return Err(Error::InvalidArgument);
    }
    put(count, narrow(items.len())?)?;
    for (i, item) in items.into_iter().enumerate() {
        // SAFETY: the caller promises the room.
        unsafe { buffer.add(i).write(item) };
    }
    Ok(())
}

/// For the calls whose `count` also says how much room there is.
///
/// # Safety
///
/// `buffer` is null or has room for `count` items.
unsafe fn put_list<T>(
    buffer: *mut T,
    count: Option<&mut c_uint>,
    items: Vec<T>,
) -> Result<(), Error> {
    let count = count.ok_or(Error::InvalidArgument)?;
    let room = mem::replace(count, narrow(items.len())?);
    if room < *count {
        return Err(Error::InsufficientSize);
    }
    if items.is_empty() {
        return Ok(());
    }
    // SAFETY: the room was just found to be enough.
    unsafe { put_all(buffer, Some(&mut MaybeUninit::uninit()), items) }
}

/// A versioned struct starts with its size and its version's number.
fn check_version<T>(version: c_uint, number: usize) -> Result<(), Error> {
    let matches = version as usize == size_of::<T>() | number << 24;
    matches.then_some(()).ok_or(Error::ArgumentVersionMismatch)
}

fn narrow(number: usize) -> Result<c_uint, Error> {
    number.try_into().map_err(|_| Error::Unknown)
}

fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let byte = |i| text.as_bytes().get(i).copied().unwrap_or(0);
    std::array::from_fn(|i| c_char::from_ne_bytes([byte(i)]))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    session::init()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    session::shutdown()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, length: c_uint) -> Status {
    session::with(|session| {
        let version = session.state()?.driver_version.to_string();
        // SAFETY: the caller passes the buffer's length.
        unsafe { put_text(buffer, length, &version) }
    })
}

/// The real one has this number built in, for when it cannot ask CUDA.
#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion(out: Out<c_int>) -> Status {
    session::with(|session| put(out, session.state()?.driver_version.cuda()))
}

/// The real one always asks CUDA, which it leaves the loader to find.
#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(out: Out<c_int>) -> Status {
    session::with(|session| {
        // SAFETY: loading and unloading CUDA's library starts nothing.
        unsafe { libloading::Library::new("libcuda.so.1") }.or(Err(Error::LibraryNotFound))?;
        put(out, session.state()?.driver_version.cuda())
    })
}
