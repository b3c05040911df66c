//! A simulated `libnvidia-ml.so.1`. NVML's users bind symbols lazily, so it exports only the calls
//! that Aliquot makes. Each has the contract that `nvml.h` gives it; a pointer to one value is
//! declared as an optional reference, which has the same ABI.

mod device;
mod session;
mod topology;

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::MaybeUninit;
use std::ptr;

use session::{Error, Status};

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

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    session::init()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: c_uint) -> Status {
    session::init()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Status {
    session::shutdown()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(status: Status) -> *const c_char {
    let text: &CStr = match status {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        4 => c"Insufficient Permissions",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        25 => c"Argument Version Mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, length: c_uint) -> Status {
    session::with(|session| {
        let version = session.driver.state()?.driver_version.to_string();
        // SAFETY: the caller passes the buffer's length.
        unsafe { put_text(buffer, length, &version) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(out: Out<c_int>) -> Status {
    session::with(|session| put(out, session.driver.state()?.driver_version.cuda()))
}
