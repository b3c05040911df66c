//! A ledger file, as those read it who have no slot in it. The plugin and the library both compile
//! this file.

use alloc::vec::Vec;

pub const SLOTS: usize = 1000;
pub const SLOTS_AT: usize = 128;
pub const SLOT_BYTES: usize = 32;
pub const NOTES_AT: usize = 48;
pub const NOTES: usize = 10;

/// In a slot's last word, marks a process that notices a resize and asks borrowers for its memory.
/// An older library overwrites the whole word with its container's ID, which is small.
pub const ELASTIC: u64 = 1 << 63;
/// Marks a process that ends itself when what its share has borrowed is needed.
pub const GUARDED: u64 = 1 << 62;

/// The words of a ledger that concern the whole share. Times are milliseconds since 1970.
#[derive(Clone, Copy)]
pub enum Note {
    /// The plugin makes this odd while it changes the limits, and then even.
    Revision,
    /// The most bytes that the share has held.
    Peak,
    LastLaunch,
    /// What a process that the driver refuses wants the GPU's total use to come down to.
    Ceiling,
    /// When it last said so.
    CeilingSet,
    /// How many processes have been ended for what they borrowed.
    Reclaims,
    /// How many of those the plugin has reported.
    Reported,
    /// When a process last had launches that it had not waited for.
    LastUnsynchronized,
}

/// A live process that holds memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holder {
    pub slot: usize,
    pub bytes: u64,
    pub flags: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub notes: [u64; NOTES],
    pub holders: Vec<Holder>,
}

impl Snapshot {
    /// Accepts any bytes, since a tenant wrote them. `is_alive` says whether a slot is locked.
    pub fn parse(file: &[u8], is_alive: impl Fn(usize) -> bool) -> Self {
        let word = |at: usize| {
            let bytes = file.get(at..).and_then(<[u8]>::first_chunk);
            bytes.map_or(0, |bytes| u64::from_ne_bytes(*bytes))
        };
        let high_water = usize::try_from(word(0)).unwrap_or(SLOTS).min(SLOTS);
        let holders = (0..high_water).map(|slot| {
            let at = SLOTS_AT + slot * SLOT_BYTES;
            Holder {
                slot,
                bytes: word(at),
                flags: word(at + 24),
            }
        });
        let holders = holders.filter(|holder| holder.bytes > 0 && is_alive(holder.slot));
        Self {
            notes: core::array::from_fn(|index| word(NOTES_AT + 8 * index)),
            holders: holders.collect(),
        }
    }

    pub fn note(&self, note: Note) -> u64 {
        self.notes[note as usize]
    }

    pub fn used(&self) -> u64 {
        (self.holders.iter()).fold(0, |sum, holder| sum.saturating_add(holder.bytes))
    }
}
