//! A share's limits, which the plugin can change under a running process.

use alloc::string::String;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::contract::Limits;
use crate::ledger::{Page, Usage};
use crate::mutex::Mutex;
use crate::snapshot::Note;
use crate::sys::{self, File, MILLISECOND, SECOND};

/// A resize takes a few system calls, so after this long the plugin has died in the middle of one.
const LONGEST_RESIZE: u64 = 2 * SECOND;

/// The plugin overwrites the file in place, so only a text that has been read twice is believed.
pub fn read(file: &File) -> Option<Limits> {
    (0..3).find_map(|attempt| {
        if attempt > 0 {
            sys::sleep(MILLISECOND);
        }
        let text = file.text()?;
        Limits::parse(&text).filter(|_| file.text().as_ref() == Some(&text))
    })
}

pub struct Current {
    path: String,
    published: &'static AtomicU64,
    /// The revision that the other fields are from.
    revision: AtomicU64,
    limits: Mutex<Limits>,
    /// These two spare an allocation the lock.
    total: AtomicU64,
    resident: AtomicU64,
}

impl Current {
    /// `limits` count until the ledger shows that the share has ever been resized.
    pub fn new(path: String, page: &'static Page, limits: Limits) -> Self {
        let current = Self {
            path,
            published: page.note(Note::Revision),
            revision: AtomicU64::new(0),
            limits: Mutex::new(limits),
            total: AtomicU64::new(0),
            resident: AtomicU64::new(0),
        };
        current.keep(&limits, 0);
        current
    }

    /// What the share is guaranteed, as of the last call of [`Self::get`].
    pub fn guarantee(&self) -> Usage {
        Usage {
            total: self.total.load(Relaxed),
            resident: self.resident.load(Relaxed),
        }
    }

    /// Whether a resize has begun since then.
    pub fn is_stale(&self) -> bool {
        self.published.load(SeqCst) != self.revision.load(Acquire)
    }

    /// Waits for a resize that has begun. If the file cannot be read, the limits stay stale, and so
    /// nothing more is charged.
    pub fn get(&self) -> Limits {
        let mut limits = self.limits.lock();
        if self.is_stale() {
            let deadline = sys::now() + LONGEST_RESIZE;
            let mut revision = self.published.load(SeqCst);
            while revision % 2 == 1 && sys::now() < deadline {
                sys::sleep(MILLISECOND);
                revision = self.published.load(SeqCst);
            }
            if let Some(new) = File::open(&self.path).and_then(|file| read(&file)) {
                *limits = new;
                self.keep(&new, revision);
            }
        }
        *limits
    }

    fn keep(&self, limits: &Limits, revision: u64) {
        let resident = (limits.managed).map_or(limits.memory, |m| m.resident_memory);
        self.total.store(limits.memory, Relaxed);
        self.resident.store(resident, Relaxed);
        self.revision.store(revision, Release);
    }
}
