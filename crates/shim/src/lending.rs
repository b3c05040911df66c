//! Decides how much of a GPU can be lent, and which processes must end so that it is given back. It
//! does no I/O and reads no clock. The plugin and the library both compile this file.
//!
//! Everyone who reads the same files comes to the same answer, so nobody has to be told.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::cmp::Reverse;

use crate::contract::Limits;
use crate::snapshot::{ELASTIC, GUARDED, Holder, Note, Snapshot};

/// Borrowers must leave this much free, for memory that the driver takes before the ledgers show it.
/// They may not borrow the same amount again, so that a neighbour can grow a little at no cost.
pub const HEADROOM: u64 = 512 << 20;
/// How long a ceiling counts, in case the process that set it is killed or stopped.
const CEILING_LIFE_MS: u64 = 1000;

#[derive(Clone, Debug)]
pub struct Tenant {
    /// The name of the share's files, up to and with its last dot.
    pub stem: String,
    pub limits: Limits,
    pub ledger: Snapshot,
}

impl Tenant {
    /// Whether any of its processes may fail to notice a resize, or to ask for its memory back.
    pub fn is_old(&self) -> bool {
        let mut holders = self.ledger.holders.iter();
        !self.limits.is_elastic || holders.any(|holder| holder.flags & ELASTIC == 0)
    }

    /// A false ledger can show no more than the share could really hold.
    fn used(&self) -> u64 {
        match self.is_old() {
            true => self.limits.memory,
            false => self.ledger.used().min(self.limits.cap()),
        }
    }

    pub fn borrowed(&self) -> u64 {
        self.used().saturating_sub(self.limits.memory)
    }

    /// What one of its processes wants the GPU's total use to come down to, at that time.
    pub fn ceiling(&self, time: u64) -> Option<u64> {
        let age = time.abs_diff(self.ledger.note(Note::CeilingSet));
        (age < CEILING_LIFE_MS).then(|| self.ledger.note(Note::Ceiling))
    }

    /// The end of the line that a process gets on its standard error.
    pub fn why_it_ends(&self, process: Holder) -> String {
        format!(
            "holds {}Mi of GPU memory: its claim has borrowed {}Mi above its memory of {}Mi, and \
             another claim needs that back; raise memory to be safe from this",
            process.bytes >> 20,
            self.borrowed().div_ceil(1 << 20),
            self.limits.memory >> 20,
        )
    }
}

/// All of one GPU's shares, at one moment.
#[derive(Clone, Debug)]
pub struct Survey {
    pub tenants: Vec<Tenant>,
    /// Whether every share's files could be read.
    pub is_complete: bool,
    /// In milliseconds since 1970.
    pub time: u64,
}

impl Survey {
    pub fn used(&self) -> u64 {
        (self.tenants.iter().map(Tenant::used)).fold(0, u64::saturating_add)
    }

    /// The total use above which borrowers are ended, unless a share asks for less.
    pub fn usual_ceiling(&self) -> u64 {
        let bookable = self.tenants.iter().filter_map(|it| it.limits.bookable);
        bookable.min().unwrap_or(0).saturating_sub(HEADROOM)
    }

    fn asked_ceiling(&self) -> Option<u64> {
        (self.tenants.iter().filter_map(|it| it.ceiling(self.time))).min()
    }

    /// How many more bytes can be lent. `None` if too much has been, or if nobody may borrow. Nothing
    /// is lent while a share asks for a ceiling, since no ledger shows what that share waits for.
    pub fn lendable(&self) -> Option<u64> {
        let is_safe = self.is_complete && !self.tenants.iter().any(Tenant::is_old);
        let most = self.usual_ceiling().checked_sub(HEADROOM)?;
        (most.checked_sub(self.used())).filter(|_| is_safe && self.asked_ceiling().is_none())
    }

    /// The processes that must end: each time the one that has borrowed most, until there is room. A
    /// share loses no further process once it is within its `memory`, and a process is spared if those
    /// that follow it are enough.
    pub fn victims(&self) -> Vec<(&Tenant, Holder)> {
        let ceiling = (self.asked_ceiling().into_iter()).fold(self.usual_ceiling(), u64::min);
        let (short, mut freed) = (self.used().saturating_sub(ceiling), 0_u64);
        let mut borrowed: Vec<_> = self.tenants.iter().map(Tenant::borrowed).collect();
        let mut spared: Vec<_> = (self.tenants.iter().enumerate())
            .flat_map(|(at, tenant)| tenant.ledger.holders.iter().map(move |it| (at, *it)))
            .filter(|(_, holder)| holder.flags & GUARDED != 0)
            .collect();
        let mut victims = Vec::new();
        while freed < short {
            let rank = |(at, holder): (usize, Holder)| {
                let place = Reverse((self.tenants[at].limits.id, holder.slot));
                (holder.bytes.min(borrowed[at]), holder.bytes, place)
            };
            let borrowers = (0..spared.len()).filter(|index| borrowed[spared[*index].0] > 0);
            let Some(first) = borrowers.max_by_key(|index| rank(spared[*index])) else {
                break;
            };
            let (at, holder) = spared.swap_remove(first);
            freed = freed.saturating_add(holder.bytes);
            borrowed[at] = borrowed[at].saturating_sub(holder.bytes);
            victims.push((&self.tenants[at], holder));
        }
        victims.retain(|(_, holder)| {
            let is_needed = freed.saturating_sub(holder.bytes) < short;
            freed -= if is_needed { 0 } else { holder.bytes };
            is_needed
        });
        victims
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// A GPU of 41 GiB. Each share has its `memory`, and what each of its processes holds.
    fn survey(shares: &[(u64, &[u64])]) -> Survey {
        let tenant = |(id, (memory, held)): (u64, &(u64, &[u64]))| {
            let holder = |(slot, gib): (usize, &u64)| Holder {
                slot,
                bytes: gib * GIB,
                flags: ELASTIC | GUARDED,
            };
            Tenant {
                stem: String::new(),
                limits: Limits {
                    id,
                    memory: memory * GIB,
                    max_memory: Some(30 * GIB),
                    bookable: Some(41 * GIB),
                    is_elastic: true,
                    ..Limits::default()
                },
                ledger: Snapshot {
                    holders: held.iter().enumerate().map(holder).collect(),
                    ..Snapshot::default()
                },
            }
        };
        Survey {
            tenants: (0..).zip(shares).map(tenant).collect(),
            is_complete: true,
            time: 5000,
        }
    }

    fn victims(survey: &Survey) -> Vec<(u64, usize)> {
        let victims = survey.victims().into_iter();
        victims
            .map(|(it, holder)| (it.limits.id, holder.slot))
            .collect()
    }

    #[test]
    fn those_who_have_borrowed_most_end_and_no_more_than_will_do() {
        let with = |gib| survey(&[(12, &[13]), (2, &[1, 9]), (2, &[7]), (25, &[gib])]);
        assert_eq!(victims(&with(10)), []);
        assert_eq!(victims(&with(11)), [(1, 1)]);
        assert_eq!(victims(&with(19)), [(1, 1)]);
        assert_eq!(victims(&with(20)), [(1, 1), (2, 0)]);
        let larger_is_enough = survey(&[(1, &[7]), (20, &[25]), (20, &[18])]);
        assert_eq!(victims(&larger_is_enough), [(1, 0)]);
    }

    #[test]
    fn a_ceiling_counts_while_it_is_renewed_and_never_against_a_guarantee() {
        let mut survey = survey(&[(4, &[3, 3, 3]), (20, &[20])]);
        assert_eq!(survey.lendable(), Some(11 * GIB));
        survey.tenants[1].ledger.notes[Note::CeilingSet as usize] = survey.time;
        assert_eq!(victims(&survey), [(0, 0), (0, 1)]);
        survey.tenants[1].ledger.notes[Note::Ceiling as usize] = 40 * GIB;
        assert_eq!(survey.lendable(), None);
        survey.time += CEILING_LIFE_MS;
        assert_eq!(victims(&survey), []);
    }

    #[test]
    fn a_share_that_cannot_ask_stops_all_borrowing_and_counts_as_full() {
        let mut survey = survey(&[(4, &[25]), (20, &[1])]);
        survey.tenants[1].ledger.holders[0].flags = 0;
        assert_eq!(victims(&survey), [(0, 0)]);
        survey.tenants[0].ledger.holders.clear();
        assert_eq!(survey.lendable(), None);
    }

    #[test]
    fn a_false_ledger_shows_no_more_than_its_shares_cap() {
        let mut survey = survey(&[(4, &[25]), (8, &[1000])]);
        survey.tenants[1].limits.max_memory = None;
        assert_eq!(
            (victims(&survey), survey.lendable()),
            (vec![], Some(7 * GIB))
        );
    }
}
