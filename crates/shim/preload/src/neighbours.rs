//! The files of all of a GPU's shares, this one's among them, which a container can only read.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use crate::contract::{BELL, GPUS_DIR, LEDGER, LEDGER_BYTES, LIMITS, Limits, NEIGHBOURS};
use crate::lending::{Survey, Tenant};
use crate::snapshot::Snapshot;
use crate::sys::{self, File};
use crate::{limits, mps, signals};

pub struct Neighbours {
    pub uuid: String,
    dir: String,
}

impl Neighbours {
    pub fn on(uuid: &str) -> Self {
        Self {
            uuid: uuid.into(),
            dir: format!("{GPUS_DIR}/{uuid}/{NEIGHBOURS}"),
        }
    }

    /// Each share's stem, limits and ledger, or `None` for one whose files cannot be read.
    pub fn open(&self) -> impl Iterator<Item = Option<(String, Limits, File)>> {
        let names = sys::list(&self.dir).into_iter();
        let stems = names.filter_map(|name| name.strip_suffix(LIMITS).map(String::from));
        stems.map(|stem| {
            let open = |kind| File::open(&format!("{}/{stem}{kind}", self.dir));
            let (limits, ledger) = (limits::read(&open(LIMITS)?)?, open(LEDGER)?);
            Some((stem, limits, ledger))
        })
    }

    pub fn may_any_borrow(&self) -> bool {
        (self.open().flatten()).any(|(_, limits, _)| limits.max_memory.is_some())
    }

    pub fn survey(&self) -> Survey {
        let mut bytes = vec![0; LEDGER_BYTES];
        let mut read = |(stem, limits, file): (String, Limits, File)| {
            let length = file.read(&mut bytes);
            Tenant {
                stem,
                limits,
                ledger: Snapshot::parse(&bytes[..length], |slot| file.is_locked(slot)),
            }
        };
        let tenants: Vec<_> = self.open().map(|share| share.map(&mut read)).collect();
        Survey {
            is_complete: tenants.iter().all(Option::is_some),
            tenants: tenants.into_iter().flatten().collect(),
            time: sys::date(),
        }
    }

    /// How many more bytes a share with these limits could borrow, but for its own cap. `None` if it
    /// may not even keep a loan that it has just published.
    pub fn lendable(&self, limits: &Limits) -> Option<u64> {
        limits.max_memory?;
        if limits.mps.is_some() && !mps::can_leave() {
            return None;
        }
        self.survey().lendable()
    }

    /// What a share that holds `used` bytes could have now, borrowed or not.
    pub fn room(&self, limits: &Limits, used: u64) -> u64 {
        let lendable = self.lendable(limits).unwrap_or(0);
        let borrowable = limits.cap().saturating_sub(used).min(lendable);
        limits.memory.saturating_sub(used).max(borrowable)
    }

    /// If a process must end, continues every stopped borrower, so that it trims its pools or ends.
    pub fn wake_borrowers(&self, survey: &Survey) {
        if !survey.victims().is_empty() {
            for tenant in survey.tenants.iter().filter(|it| it.borrowed() > 0) {
                signals::ring(&self.bell(&tenant.stem));
            }
        }
    }

    pub fn bell(&self, stem: &str) -> String {
        format!("{}/{stem}{BELL}", self.dir)
    }
}
