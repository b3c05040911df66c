//! What `cuInit` sets up: the process's access to each GPU that it sees.
//!
//! Whatever goes wrong here fails the call, and later ones too, so nothing runs without its limits.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::ffi::{c_int, c_uint};
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use crate::container::Container;
use crate::contract::{GPUS_DIR, Limits, Mps, SHARE};
use crate::cuda::{self, CUDA, Context, Device};
use crate::cuda::{INVALID_DEVICE, NOT_INITIALIZED, NOT_PERMITTED, OUT_OF_MEMORY};
use crate::ffi::{Result, hook, output};
use crate::mutex::Mutex;
use crate::share::{Access, Share};
use crate::sys::{self, SECOND};
use crate::{guard, launched, mps, shortage, thread, turns};

/// How long memory that no hook sees can go uncharged, or a pool's freed memory stay charged.
const AUDIT_PERIOD: u64 = 2 * SECOND;

type Handler = Option<extern "C" fn()>;

unsafe extern "C" {
    /// `pthread_atfork`, which is not in `libc.so.6` itself.
    safe fn __register_atfork(
        before: Handler,
        parent: Handler,
        child: Handler,
        dso: usize,
    ) -> c_int;
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
/// The outcome of the first start. As in the driver, a start that got this far is not tried again.
static STARTED: Mutex<Option<Result>> = Mutex::new(None);
/// CUDA does not work in the child of a process that has used it, and the slot is the parent's.
static FORKED: AtomicBool = AtomicBool::new(false);

pub struct Process {
    /// The GPUs by their ordinals.
    gpus: Vec<Access<Share>>,
}

hook!(CUDA: cuInit, (flags: c_uint), |real| init(real));

fn init(real: impl Fn() -> Result) -> Result {
    if is_forked() || started().is_some() {
        return real();
    }
    for limits in granted()? {
        let threads = Container::within(&limits)?.threads;
        if let Some(client) = limits.mps {
            mps::prepare(Mps { threads, ..client })?;
        }
    }
    real()?;
    start()
}

/// The limits on each GPU. This checks for claims that clash, because the controller cannot refuse
/// a pod whose claims were all allocated for other pods before.
fn granted() -> Result<Vec<Limits>> {
    let mut all = Vec::new();
    for uuid in sys::list(GPUS_DIR) {
        let files = sys::list(&format!("{GPUS_DIR}/{uuid}"));
        if files.iter().filter(|name| name.starts_with(SHARE)).count() > 1 {
            return Err(NOT_PERMITTED.because(format_args!(
                "this container names two shares of {uuid}; name one claim that is large enough"
            )));
        }
        if let Access::Share(limits) = Access::read(&uuid)? {
            all.push(limits);
        }
    }
    let clashes =
        |limits: &Limits| limits.mps.is_some() && all.iter().any(|other| other.id != limits.id);
    if all.iter().any(clashes) {
        return Err(NOT_PERMITTED.because(format_args!(
            "this container names an MPS request beside another GPU request; name only one"
        )));
    }
    Ok(all)
}

fn start() -> Result {
    *STARTED.lock().get_or_insert_with(|| {
        granted()?;
        CUDA.pin();
        let devices = 0..output(cuda::cuDeviceGetCount)?;
        let gpus = devices.map(open).collect::<Result<Vec<_>>>()?;
        if gpus.iter().all(|gpu| matches!(gpu, Access::Unclaimed)) {
            return Err(NOT_PERMITTED.because(format_args!(
                "{GPUS_DIR} has no limits for any GPU that this process sees; \
                 check CUDA_VISIBLE_DEVICES, and that nothing is mounted over that directory"
            )));
        }
        let process = Box::leak(Box::new(Process { gpus }));
        __register_atfork(None, None, Some(forked), 0);
        process.shares().for_each(Share::prepare_to_borrow);
        watch_borrowers(process.shares());
        thread::spawn(audit, &())?;
        if process.shares().any(|share| share.gate.is_some()) {
            turns::start()?;
        }
        PROCESS.store(process, Release);
        Ok(())
    })
}

fn open(device: Device) -> Result<Access<Share>> {
    let uuid = cuda::uuid(device)?;
    Ok(match Access::read(&uuid)? {
        Access::Unclaimed => Access::Unclaimed,
        Access::Whole => Access::Whole,
        Access::Share(limits) => {
            if limits.mps.is_some() {
                mps::verify(device)?;
            }
            Access::Share(Share::join(device, &uuid, limits)?)
        }
    })
}

extern "C" fn forked() {
    FORKED.store(true, Relaxed);
    PROCESS.store(ptr::null_mut(), Release);
    thread::forget_after_fork();
    turns::stop();
}

extern "C" fn audit(_: &()) -> ! {
    let audit = || {
        guard::trim_if_asked(|| shares().for_each(|share| share.pools.lock().trim()));
        shares().for_each(Share::audit);
        if let Some(process) = started() {
            watch_borrowers(process.shares());
        }
        launched::audit();
    };
    thread::repeat(c"aliquot-audit", audit, |()| guard::rest(AUDIT_PERIOD))
}

/// A stopped borrower would not notice that the GPU's headroom has been used up.
fn watch_borrowers<'a>(shares: impl Iterator<Item = &'a Share>) {
    let mut may_any_borrow = false;
    for neighbours in shares.map(|share| &share.account.neighbours) {
        if neighbours.may_any_borrow() {
            may_any_borrow = true;
            neighbours.wake_borrowers(&neighbours.survey());
        }
    }
    turns::expect_borrowers(may_any_borrow);
}

fn started() -> Option<&'static Process> {
    // SAFETY: the pointer is null, or to a `Process` that was leaked and is never changed.
    unsafe { PROCESS.load(Acquire).as_ref() }
}

fn process() -> Result<&'static Process> {
    if started().is_none() && !is_forked() {
        // The driver may have been initialised by a route that has no hook.
        output(cuda::cuDeviceGetCount)?;
        start()?;
    }
    started().ok_or(NOT_INITIALIZED)
}

impl Process {
    fn shares(&self) -> impl Iterator<Item = &Share> {
        self.gpus.iter().filter_map(|gpu| match gpu {
            Access::Share(share) => Some(share),
            _ => None,
        })
    }
}

pub fn shares() -> impl Iterator<Item = &'static Share> {
    started().into_iter().flat_map(Process::shares)
}

pub fn access(device: Device) -> Result<&'static Access<Share>> {
    let gpus = &process()?.gpus;
    let index = usize::try_from(device).ok();
    index.and_then(|i| gpus.get(i)).ok_or(INVALID_DEVICE)
}

/// The share to charge for using `device`, or `None` if the container has all of it.
pub fn share(device: Device) -> Result<Option<&'static Share>> {
    match access(device)? {
        Access::Share(share) => Ok(Some(share)),
        Access::Whole => Ok(None),
        Access::Unclaimed => Err(NOT_PERMITTED.because(format_args!(
            "CUDA device {device} belongs to none of this container's claims; \
             set CUDA_VISIBLE_DEVICES to the UUIDs in {GPUS_DIR}"
        ))),
    }
}

/// The calling thread's context with its share, or `None` if the container has all of that GPU.
pub fn current() -> Result<Option<(&'static Share, Context)>> {
    let Some(share) = share(output(cuda::cuCtxGetDevice)?)? else {
        return Ok(None);
    };
    let context = output(cuda::cuCtxGetCurrent)?;
    share.notice(context);
    Ok(Some((share, context)))
}

/// Makes a call for which the driver may take an unknown amount of memory in the current context.
pub fn insist(real: impl Fn() -> Result) -> Result {
    match real() {
        Err(OUT_OF_MEMORY) if let Ok(Some((share, _))) = current() => {
            shortage::retry(share.account, None, real)
        }
        outcome => outcome,
    }
}

/// Whether this is a forked child, in which a thread that no longer exists may hold any lock.
pub fn is_forked() -> bool {
    FORKED.load(Relaxed)
}
