//! The thread that ends its own process when what the share has borrowed is needed.
//!
//! It takes no lock that is held across a call to the driver, and makes no such call, so it works in a
//! process that hangs. It judges by the ledgers and the limits, so no neighbour can have it end a share
//! that is within its `memory`.

use core::mem;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::account::Account;
use crate::cuda::OPERATING_SYSTEM;
use crate::ffi::Result;
use crate::lending::Tenant;
use crate::snapshot::{Holder, Note};
use crate::sys::{self, MILLISECOND};
use crate::{mps, signals, thread};

const LOOK_PERIOD: u64 = 100 * MILLISECOND;
/// For how many looks in a row a process must be chosen. Meanwhile every borrower trims its pools, and
/// a charge that was only being tried is withdrawn. Time would not do, since it passes while stopped.
const GRACE_LOOKS: u32 = 5;
/// The same, for a process whose pools are still being trimmed.
const MOST_LOOKS: u32 = 12;

/// Nonzero when the pools are to be trimmed.
static TRIM: AtomicU32 = AtomicU32::new(0);
static TRIMS_DONE: AtomicU64 = AtomicU64::new(0);

/// Lets the process borrow.
pub fn start(account: &'static Account) -> Result {
    let id = account.limits.get().id;
    let own = (account.neighbours.open().flatten()).find(|(_, limits, _)| limits.id == id);
    let bell = own.and_then(|(stem, ..)| signals::listen(&account.neighbours.bell(&stem)));
    mem::forget(bell.ok_or_else(|| {
        OPERATING_SYSTEM.because(format_args!(
            "this process cannot borrow GPU memory, because it cannot open its share's bell"
        ))
    })?);
    thread::spawn(run, account)?;
    account.mark_guarded();
    Ok(())
}

/// Sleeps, until a guard wants the pools trimmed.
pub fn rest(duration: u64) {
    sys::wait(&TRIM, 0, duration);
}

/// For a thread that may call the driver.
pub fn trim_if_asked(trim: impl FnOnce()) {
    if TRIM.swap(0, SeqCst) != 0 {
        trim();
        TRIMS_DONE.fetch_add(1, SeqCst);
    }
}

/// This goes on while the process exits, because an exit handler can hang too.
extern "C" fn run(account: &'static Account) -> ! {
    thread::name(c"aliquot-guard");
    let (mut looks, mut trims) = (0, 0);
    loop {
        sys::sleep(LOOK_PERIOD);
        if looks == 0 {
            trims = TRIMS_DONE.load(SeqCst);
        }
        let Some((share, process)) = look(account) else {
            looks = 0;
            continue;
        };
        looks += 1;
        if looks >= MOST_LOOKS || (looks >= GRACE_LOOKS && TRIMS_DONE.load(SeqCst) != trims) {
            end(account, &share, process);
        }
    }
}

/// Has the pools trimmed if any borrower must end. Returns this process if it is one.
fn look(account: &Account) -> Option<(Tenant, Holder)> {
    let limits = account.limits.get();
    if account.ledger.page.usage().total <= limits.memory {
        return None;
    }
    let survey = account.neighbours.survey();
    let victims = survey.victims();
    victims.first()?;
    TRIM.store(1, SeqCst);
    sys::wake(&TRIM, 1);
    let own = (limits.id, account.ledger.index());
    let mut victims = victims.into_iter();
    let (share, process) = victims.find(|(it, holder)| (it.limits.id, holder.slot) == own)?;
    Some((share.clone(), process))
}

fn end(account: &Account, share: &Tenant, process: Holder) -> ! {
    account
        .ledger
        .page
        .note(Note::Reclaims)
        .fetch_add(1, SeqCst);
    let (pid, why) = (sys::getpid(), share.why_it_ends(process));
    sys::say_unless_blocked(format_args!("ending process {pid}, which {why}"));
    let heirs = signals::heirs(&account.ledger.file);
    if share.limits.mps.is_some() {
        mps::leave();
    }
    signals::die_with(&heirs)
}
