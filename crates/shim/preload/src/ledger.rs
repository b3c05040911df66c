//! The file in which all of a share's processes, in any container, record their memory use.
//!
//! Each process writes only its own slot, and totals are sums, so there is no lock to die holding
//! and no tally to drift. A process proves that it is alive by a lock on the byte whose offset is
//! its slot's index, which the kernel drops at the same moment as its GPU memory.

use alloc::boxed::Box;
use alloc::string::String;
use core::mem::offset_of;
use core::slice;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::contract::LEDGER_BYTES;
use crate::snapshot::{ELASTIC, GUARDED, NOTES, NOTES_AT, Note, SLOT_BYTES, SLOTS, SLOTS_AT};
use crate::sys::File;

/// The bits of a slot's label that say which container its process is in.
const CONTAINER: u64 = !(ELASTIC | GUARDED);

/// The file's layout. Different releases of the shim read each other's files, so only the spare
/// notes can be given a new meaning.
#[repr(C)]
pub struct Page {
    /// No slot from this one on has been used.
    high_water: AtomicUsize,
    /// The share's `Standing` in the division of GPU time, as its neighbours read it.
    pub standing: [AtomicU64; 5],
    notes: [AtomicU64; NOTES],
    slots: [Slot; SLOTS],
}

const _: () = assert!(size_of::<Page>() <= LEDGER_BYTES);
const _: () = assert!(offset_of!(Page, notes) == NOTES_AT && offset_of!(Page, slots) == SLOTS_AT);
const _: () = assert!(size_of::<Slot>() == SLOT_BYTES);

#[repr(C)]
pub struct Slot {
    total: AtomicU64,
    resident: AtomicU64,
    /// What the process is doing on the GPU, and when it last said so.
    pub pulse: AtomicU64,
    /// Which of the pod's containers the process is in, if that has limits of its own, and its flags.
    label: AtomicU64,
}

/// Memory use, in bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Usage {
    pub total: u64,
    /// The part that cannot page to host memory.
    pub resident: u64,
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        Self {
            total: self.total.saturating_add(other.total),
            resident: self.resident.saturating_add(other.resident),
        }
    }

    pub fn is_within(self, limit: Self) -> bool {
        self.total <= limit.total && self.resident <= limit.resident
    }
}

impl Slot {
    pub fn usage(&self) -> Usage {
        Usage {
            total: self.total.load(SeqCst),
            resident: self.resident.load(SeqCst),
        }
    }

    fn set_usage(&self, usage: Usage) {
        self.resident.store(usage.resident, SeqCst);
        self.total.store(usage.total, SeqCst);
    }

    fn clear(&self) {
        self.set_usage(Usage::default());
        self.pulse.store(0, Relaxed);
    }
}

impl Page {
    pub fn blank() -> Box<Self> {
        // SAFETY: a page holds only integers.
        unsafe { Box::new_zeroed().assume_init() }
    }

    /// Copies a neighbour's page into this one. The file is read rather than mapped, because a
    /// mapping would crash this process if the neighbour cut its file short.
    pub fn copy_from(&mut self, file: &File) {
        let header = offset_of!(Self, slots);
        let is_whole = self.read(file, header)
            && self.read(file, header + size_of_val(self.slots()) + size_of::<Slot>());
        if !is_whole {
            *self.high_water.get_mut() = 0;
        }
    }

    fn read(&mut self, file: &File, length: usize) -> bool {
        let length = length.min(size_of::<Self>());
        // SAFETY: the range is within `self`, which is borrowed exclusively and holds only integers.
        file.read(unsafe { slice::from_raw_parts_mut((&raw mut *self).cast(), length) }) == length
    }

    pub fn note(&self, note: Note) -> &AtomicU64 {
        &self.notes[note as usize]
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots[..self.high_water.load(SeqCst).min(SLOTS)]
    }

    /// This counts dead processes until they are reaped.
    pub fn usage(&self) -> Usage {
        let usages = self.slots().iter().map(Slot::usage);
        usages.fold(Usage::default(), Usage::plus)
    }

    /// The bytes that one container's processes hold. With no ID, it counts them all.
    pub fn total_of(&self, container: Option<u64>) -> u64 {
        let is_in = |slot: &Slot, id| (slot.label.load(SeqCst) ^ id) & CONTAINER == 0;
        let is_its = |slot: &&Slot| container.is_none_or(|id| is_in(slot, id));
        let totals = self.slots().iter().filter(is_its);
        totals.fold(0, |sum, slot| sum.saturating_add(slot.total.load(SeqCst)))
    }

    /// Clears the slots whose locks `file` can take, which are those of dead processes.
    fn reap(&self, file: &File) {
        for (index, slot) in self.slots().iter().enumerate() {
            if slot.usage() != Usage::default() && file.try_lock(index) {
                slot.clear();
                file.unlock(index);
            }
        }
    }
}

/// One process's place in its share's ledger.
pub struct Ledger {
    pub page: &'static Page,
    index: usize,
    label: AtomicU64,
    path: String,
    /// This keeps the slot's lock. A forked child inherits it, as it inherits the GPU memory.
    pub file: File,
}

impl Ledger {
    /// Takes a free slot. Fails if there is none, or if the file is missing or too short.
    pub fn join(path: String, container: Option<u64>) -> Option<Self> {
        let file = File::open_writable(&path)?;
        // SAFETY: the mapping is large enough, aligned and never removed, and a page holds only
        // atomics, so other processes may write it.
        let page = unsafe { file.map(size_of::<Page>())?.cast::<Page>().as_ref() };
        let index = (0..SLOTS).find(|index| file.try_lock(*index))?;
        page.slots[index].clear();
        let ledger = Self {
            page,
            index,
            label: AtomicU64::new(container.unwrap_or(0) & CONTAINER | ELASTIC),
            path,
            file,
        };
        ledger.publish(Usage::default());
        Some(ledger)
    }

    /// A copy without the dead processes, for a process that has no slot.
    pub fn copy_of(path: &str) -> Option<Box<Page>> {
        let file = File::open_writable(path)?;
        let mut page = Page::blank();
        page.copy_from(&file);
        page.reap(&file);
        Some(page)
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn slot(&self) -> &Slot {
        &self.page.slots[self.index]
    }

    /// Writes totals rather than differences, so that this also repairs a damaged file.
    pub fn publish(&self, usage: Usage) {
        if self.page.high_water.load(SeqCst) <= self.index {
            self.page.high_water.fetch_max(self.index + 1, SeqCst);
        }
        // `Relaxed` is enough, because the stores that follow publish this one.
        self.slot().label.store(self.label.load(Relaxed), Relaxed);
        self.slot().set_usage(usage);
    }

    /// This shows from the next [`Self::publish`] on.
    pub fn mark_guarded(&self) {
        self.label.fetch_or(GUARDED, Relaxed);
    }

    pub fn is_guarded(&self) -> bool {
        self.label.load(Relaxed) & GUARDED != 0
    }

    /// `total` is what the page shows, dead processes included.
    #[inline]
    pub fn note_peak(&self, total: u64) {
        let peak = self.page.note(Note::Peak).load(Relaxed);
        if total > peak {
            self.raise_peak(peak, total);
        }
    }

    /// Reaping is slow, so it is done only when one of the peak's five highest bits changes. The dead
    /// can thus add a sixteenth.
    #[cold]
    fn raise_peak(&self, peak: u64, mut total: u64) {
        if (peak ^ total) > total >> 4 {
            self.reap();
            total = total.min(self.page.usage().total);
        }
        self.page.note(Note::Peak).fetch_max(total, Relaxed);
    }

    /// Takes back what dead processes held.
    pub fn reap(&self) {
        // The file is opened again, so that this process's own slot counts as locked too.
        if let Some(file) = File::open_writable(&self.path) {
            self.page.reap(&file);
        }
    }
}
