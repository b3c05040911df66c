//! One share's files, as the node reads and changes them while containers use them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, SystemTime};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, flock};

use crate::contract::{LEDGER, LEDGER_BYTES, LIMITS, Limits};
use crate::error::{Error, ResizeError};
use crate::lending::{Survey, Tenant};
use crate::snapshot::{NOTES_AT, Note, SLOTS, Snapshot};

/// A process renews a note that still holds every 2 s.
const NOTE_LIFE: Duration = Duration::from_secs(5);

/// What a share's live processes hold, by their own account. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShareUse {
    pub used: u64,
    /// The part of `used` that is above `memory`, in a share that may borrow.
    pub borrowed: u64,
    /// The most that it has held since it was prepared.
    pub peak: u64,
    /// When it was last seen to launch work. Under MPS, the shim looks only every 2 s.
    pub last_launch: Option<SystemTime>,
    /// One of its processes has not waited for its last launch, so a kernel may still be running.
    pub is_unsynchronized: bool,
    /// One of its processes has a shim that notes no launches.
    pub is_old: bool,
}

/// A process that must end, because what its share has borrowed is needed.
#[derive(Clone, Debug)]
pub struct Victim {
    pub claim: String,
    pub lock: Lock,
    /// What follows "a process that" in the line for its standard error.
    pub why: String,
    pub(crate) gpu: String,
    pub(crate) stem: String,
}

/// The byte of a ledger that a process keeps locked, as do those that are forked from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lock {
    pub device: u64,
    pub inode: u64,
    pub byte: usize,
}

/// The processes that must end on `gpu`, whose shares are in `dir`.
pub fn victims(dir: &Path, gpu: &str) -> Vec<Victim> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let read = |entry: fs::DirEntry| {
        let stem = entry.file_name().to_str()?.strip_suffix(LIMITS)?.into();
        Files::open(dir, stem).ok()?.read().ok()
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let survey = Survey {
        tenants: entries.filter_map(read).collect(),
        is_complete: false,
        time: now.as_millis().try_into().unwrap_or(0),
    };
    let victims = survey.victims().into_iter().filter_map(|(tenant, holder)| {
        let ledger = fs::metadata(dir.join(format!("{}{LEDGER}", tenant.stem))).ok()?;
        Some(Victim {
            claim: tenant.stem.rsplitn(3, '.').last()?.into(),
            lock: Lock {
                device: ledger.dev(),
                inode: ledger.ino(),
                byte: holder.slot,
            },
            why: tenant.why_it_ends(holder),
            gpu: gpu.into(),
            stem: tenant.stem.clone(),
        })
    });
    victims.collect()
}

pub struct Files {
    dir: PathBuf,
    stem: String,
    ledger: File,
}

impl Files {
    pub fn open(dir: &Path, stem: String) -> Result<Self, Error> {
        let path = dir.join(format!("{stem}{LEDGER}"));
        let ledger = File::options().read(true).write(true).open(&path);
        Ok(Self {
            dir: dir.into(),
            stem,
            ledger: ledger.map_err(Error::at("open", &path))?,
        })
    }

    fn path(&self, kind: &str) -> PathBuf {
        self.dir.join(format!("{}{kind}", self.stem))
    }

    pub fn read(&self) -> Result<Tenant, Error> {
        let path = self.path(LIMITS);
        let parse = |text: String| Limits::parse(&text).ok_or(io::ErrorKind::InvalidData.into());
        let limits = fs::read_to_string(&path).and_then(parse);
        let mut bytes = vec![0; LEDGER_BYTES];
        (self.ledger.read_at(&mut bytes, 0)).map_err(Error::at("read", &self.path(LEDGER)))?;
        Ok(Tenant {
            stem: self.stem.clone(),
            limits: limits.map_err(Error::at("read", &path))?,
            ledger: Snapshot::parse(&bytes, |slot| self.is_alive(slot)),
        })
    }

    fn is_alive(&self, slot: usize) -> bool {
        let kind = |kind: i32| kind.try_into().expect("lock types are small");
        let mut lock = flock {
            l_type: kind(F_RDLCK),
            l_whence: 0,
            l_start: slot.try_into().expect("there are few slots"),
            l_len: 1,
            l_pid: 0,
        };
        let asked = fcntl(&self.ledger, FcntlArg::F_OFD_GETLK(&mut lock));
        asked.is_err() || lock.l_type != kind(F_UNLCK)
    }

    fn write_note(&self, note: Note, value: u64) -> Result<(), Error> {
        let at = NOTES_AT as u64 + 8 * note as u64;
        let written = self.ledger.write_all_at(&value.to_ne_bytes(), at);
        written.map_err(Error::at("write", &self.path(LEDGER)))
    }

    pub fn usage(&self) -> Result<ShareUse, Error> {
        let tenant = self.read()?;
        let used = tenant.ledger.used();
        let time = |note| {
            let milliseconds = Some(tenant.ledger.note(note)).filter(|it| *it != 0)?;
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(milliseconds))
        };
        let is_recent = |time: SystemTime| time.elapsed().unwrap_or_default() < NOTE_LIFE;
        Ok(ShareUse {
            used,
            borrowed: tenant.borrowed(),
            peak: tenant.ledger.note(Note::Peak).max(used),
            last_launch: time(Note::LastLaunch),
            is_unsynchronized: time(Note::LastUnsynchronized).is_some_and(is_recent),
            is_old: tenant.is_old(),
        })
    }

    pub fn count_reclaim(&self) -> Result<(), Error> {
        let count = self.read()?.ledger.note(Note::Reclaims);
        self.write_note(Note::Reclaims, count.wrapping_add(1))
    }

    /// How many processes have been ended since this was last called.
    pub fn take_reclaims(&self) -> Result<u64, Error> {
        let ledger = self.read()?.ledger;
        let new = (ledger.note(Note::Reclaims)).saturating_sub(ledger.note(Note::Reported));
        if new > 0 {
            self.write_note(Note::Reported, ledger.note(Note::Reclaims))?;
        }
        Ok(new.min(SLOTS as u64))
    }

    /// A process publishes a charge before it looks at the revision, and this changes the revision
    /// before it looks at the charges. So either this sees an allocation, or that waits for this.
    pub fn resize(&self, wanted: Limits) -> Result<(), ResizeError> {
        let before = self.read()?;
        let wanted = Limits {
            id: before.limits.id,
            is_elastic: before.limits.is_elastic,
            // Running clients got their user and threads when they started.
            mps: before.limits.mps,
            ..wanted
        };
        let revision = before.ledger.note(Note::Revision);
        // An odd revision was left by a plugin that died here.
        if wanted == before.limits && revision % 2 == 0 {
            return Ok(());
        }
        let changing = revision.wrapping_add(1) | 1;
        self.write_note(Note::Revision, changing)?;
        fence(Ordering::SeqCst);
        let outcome = self.replace_limits(wanted);
        self.write_note(Note::Revision, changing.wrapping_add(1))?;
        outcome
    }

    fn replace_limits(&self, wanted: Limits) -> Result<(), ResizeError> {
        let now = self.read()?;
        if now.limits == wanted {
            return Ok(());
        }
        if now.is_old() {
            return Err(ResizeError::OldShim);
        }
        // Guaranteed memory that is in use never turns into borrowed memory.
        let is_cut = |size: fn(&Limits) -> u64, bytes| size(&wanted) < size(&now.limits).min(bytes);
        let bytes = now.ledger.used();
        if is_cut(|it| it.memory, bytes) || is_cut(Limits::cap, bytes) {
            return Err(ResizeError::InUse { bytes });
        }
        // Containers have this inode mounted, so it is overwritten, and in one write, so that no crash
        // leaves half of it. Zeros before the ID make the text cover all of the old one.
        let (path, text) = (self.path(LIMITS), wanted.to_string());
        let write = || {
            let file = File::options().write(true).open(&path)?;
            let length = usize::try_from(file.metadata()?.len()).unwrap_or(0);
            let zeros = "0".repeat(length.saturating_sub(text.len()));
            file.write_all_at(text.replacen('=', &format!("={zeros}"), 1).as_bytes(), 0)
        };
        Ok(write().map_err(Error::at("write", &path))?)
    }
}
