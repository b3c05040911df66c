//! A simulated `libcuda.so.1`. Each export has the contract that `cuda.h` gives it; a pointer to
//! one value is declared as an optional reference, which has the same ABI. A `CUdevice` is an
//! ordinal, and every other handle is a number.

mod arrays;
mod capture;
mod contexts;
mod error;
mod graphs;
mod lookup;
mod memory;
mod pools;
mod session;
mod streams;
mod version;
mod virtual_memory;

use std::ffi::{c_char, c_int, c_uint};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};

use nvidia_sim_protocol::MIB;
use uuid::Uuid;

use error::{Error, Status, status};
use session::Session;

type Handle = u64;
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const MULTIPROCESSOR_COUNT: c_int = 16;
const THREADS_PER_MULTIPROCESSOR: c_int = 39;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;
const MPS_ENABLED: c_int = 133;

/// As in the real library, a failed `cuInit` stays failed.
static SESSION: OnceLock<Result<Mutex<Session>, Error>> = OnceLock::new();

/// A child cannot use its parent's CUDA.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn pthread_atfork(before: usize, parent: usize, child: extern "C" fn()) -> c_int;
}

extern "C" fn forked() {
    IS_FORKED.store(true, Relaxed);
}

fn put<T>(out: Out<T>, value: impl TryInto<T>) -> Result<(), Error> {
    let value = value.try_into().map_err(|_| Error::Unknown)?;
    out.ok_or(Error::InvalidValue)?.write(value);
    Ok(())
}

fn with(call: impl FnOnce(&mut Session) -> Result<(), Error>) -> Status {
    status(match SESSION.get() {
        Some(Ok(session)) if !IS_FORKED.load(Relaxed) => {
            call(&mut session.lock().unwrap_or_else(PoisonError::into_inner))
        }
        _ => Err(Error::NotInitialized),
    })
}

fn with_device(
    device: c_int,
    call: impl FnOnce(&mut Session, usize) -> Result<(), Error>,
) -> Status {
    with(|session| {
        call(
            session,
            device.try_into().map_err(|_| Error::InvalidDevice)?,
        )
    })
}

fn with_context(call: impl FnOnce(&mut Session, usize) -> Result<(), Error>) -> Status {
    with(|session| call(session, session.ordinal_of(contexts::current())?))
}

/// CUDA's total is the whole card less the driver's reserve, whatever the MPS limit.
fn total_bytes(session: &Session, ordinal: usize) -> Result<u64, Error> {
    Ok(session.gpu(ordinal)?.usable_mib * MIB)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> Status {
    let session = SESSION.get_or_init(|| {
        pthread_atfork(0, 0, forked);
        version::check()?;
        Session::open().map(Mutex::new)
    });
    status(session.as_ref().map(drop).map_err(|error| *error))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Status, out: Out<*const c_char>) -> Status {
    status(match error::name(code) {
        Some(name) => put(out, name.as_ptr()),
        None => put(out, ptr::null()).and(Err(Error::InvalidValue)),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<c_int>) -> Status {
    with(|session| put(out, session.gpu_count()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<c_int>, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        session.gpu(ordinal).and_then(|_| put(out, device))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(buffer: *mut c_char, length: c_int, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        let name = &session.gpu(ordinal)?.name;
        if buffer.is_null() || length < 1 {
            return Err(Error::InvalidValue);
        }
        let kept = name.len().min(length.unsigned_abs() as usize - 1);
        // SAFETY: the caller's buffer has `length` bytes, and `kept` leaves one for the terminator.
        unsafe {
            ptr::copy_nonoverlapping(name.as_ptr().cast(), buffer, kept);
            buffer.add(kept).write(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        put(out, uuid_bytes(&session.gpu(ordinal)?.uuid)?)
    })
}

fn uuid_bytes(uuid: &str) -> Result<[u8; 16], Error> {
    let uuid = Uuid::parse_str(&uuid["GPU-".len()..]).map_err(|_| Error::Unknown)?;
    Ok(uuid.into_bytes())
}

/// Only the second version knows of MIG.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        put(out, uuid_bytes(&session.gpu(ordinal)?.gpu_uuid)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: Out<usize>, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        put(out, total_bytes(session, ordinal)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<c_int>, attribute: c_int, device: c_int) -> Status {
    with_device(device, |session, ordinal| {
        let (major, minor) = session.gpu(ordinal)?.model.spec().compute_capability;
        match attribute {
            MULTIPROCESSOR_COUNT => put(out, session.multiprocessors(ordinal)?),
            THREADS_PER_MULTIPROCESSOR => {
                put(out, if (major, minor) == (7, 5) { 1024 } else { 2048 })
            }
            COMPUTE_CAPABILITY_MAJOR => put(out, major),
            COMPUTE_CAPABILITY_MINOR => put(out, minor),
            MPS_ENABLED => put(out, session.uses_mps()),
            _ => Err(Error::InvalidValue),
        }
    })
}
