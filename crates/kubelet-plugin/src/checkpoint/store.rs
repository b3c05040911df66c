//! The checkpoint on disk, with a copy in memory that is never ahead of it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::time::Duration;

use aliquot_api::ClaimUid;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::contents::{Checkpoint, Claim};
use crate::error::{Error, already_gone, chain};
use crate::system::calls::blocking;
use crate::system::files::{sweep, write, write_json};

const VERSION: &str = "v1";

const CHECKPOINT: &str = "checkpoint.json";
const SET_ASIDE: &str = "checkpoint.json.corrupt";

/// This copy of the setups is in the run directory. The cluster knows the claims, but not what was
/// changed for them. This file does, and a reboot clears it together with those changes.
const SETUPS: &str = "setups.json";

/// This file reserves disk space, and is deleted when the disk is full so that pods can still end.
const RESERVE: &str = "reserve";

/// This is more than the checkpoint of eight GPUs takes, with all the claims that they can hold.
const RESERVE_BYTES: usize = 1 << 20;

/// A write takes milliseconds. While one takes this long, no claim can be prepared in time.
const LONGEST_WRITE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: String,
    #[serde(flatten)]
    content: T,
}

/// Why the claims must be [restored](CheckpointStore::restore) before the store is used.
#[derive(Debug, PartialEq, Eq)]
pub enum Loss {
    /// There is no checkpoint, as on a new node.
    Missing,
    Corrupt {
        problem: String,
        set_aside: PathBuf,
    },
}

#[derive(Clone)]
pub struct CheckpointStore {
    dir: PathBuf,
    run_dir: PathBuf,
    current: watch::Sender<Checkpoint>,
    /// The directory, locked against a second plugin. The mutex admits one writer at a time.
    lock: Arc<Mutex<File>>,
    writing_since: watch::Sender<Option<Instant>>,
    /// Why the last write failed. It is cleared once a write works without using the reserve.
    failure: watch::Sender<Option<String>>,
}

impl CheckpointStore {
    /// Opens the checkpoint in `dir`. One that a later release wrote is an error, and is left alone.
    pub fn open(dir: &Path, run_dir: &Path) -> Result<(Self, Option<Loss>), Error> {
        let lock = File::open(dir).map_err(Error::io("open", dir))?;
        lock.try_lock()
            .map_err(|error| Error::io("lock", dir)(error.into()))?;
        sweep(dir, CHECKPOINT)?;
        sweep(dir, RESERVE)?;
        sweep(run_dir, SETUPS)?;
        let path = dir.join(CHECKPOINT);
        let (checkpoint, loss) = match read(&path) {
            Ok(checkpoint) => (checkpoint, None),
            Err(error) => {
                let loss = match error.kind() {
                    ErrorKind::NotFound => Loss::Missing,
                    ErrorKind::InvalidData | ErrorKind::UnexpectedEof => {
                        // A link leaves the file in place, so a restart still finds it corrupt.
                        let set_aside = dir.join(SET_ASIDE);
                        (fs::remove_file(&set_aside).or_else(already_gone))
                            .and_then(|()| fs::hard_link(&path, &set_aside))
                            .map_err(Error::io("set aside", &path))?;
                        Loss::Corrupt {
                            problem: error.to_string(),
                            set_aside,
                        }
                    }
                    _ => return Err(Error::io("read", path)(error)),
                };
                (read(&run_dir.join(SETUPS)).unwrap_or_default(), Some(loss))
            }
        };
        let store = Self {
            dir: dir.into(),
            run_dir: run_dir.into(),
            current: watch::Sender::new(checkpoint),
            lock: Arc::new(Mutex::new(lock)),
            writing_since: watch::Sender::default(),
            failure: watch::Sender::default(),
        };
        Ok((store, loss))
    }

    /// This blocks.
    pub fn restore(&self, claims: BTreeMap<ClaimUid, Claim>) -> Result<(), Error> {
        self.current.send_modify(|current| current.claims = claims);
        self.write(self.read(Checkpoint::clone), false)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Checkpoint) -> T) -> T {
        read(&self.current.borrow())
    }

    pub fn subscribe(&self) -> watch::Receiver<Checkpoint> {
        self.current.subscribe()
    }

    /// Makes a change durable, or fails and changes nothing.
    pub async fn update<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Checkpoint) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store = self.clone();
        blocking(move || {
            let _writer = store.lock.lock().unwrap_or_else(PoisonError::into_inner);
            let mut next = store.read(Checkpoint::clone);
            let result = change(&mut next)?;
            if store.read(|current| *current != next) {
                let adds_claim = store.read(|current| next.claims.len() > current.claims.len());
                store.write_watched(next, adds_claim)?;
            }
            Ok(result)
        })
        .await
    }

    /// Whether the disk holds up a write, and every other change behind it.
    pub fn is_stuck(&self) -> bool {
        (self.writing_since.borrow()).is_some_and(|since| since.elapsed() > LONGEST_WRITE)
    }

    /// Fails after a failed write, until a test write shows that a new claim could be recorded.
    pub async fn check_writable(&self) -> Result<(), String> {
        if self.failure.borrow().is_some() {
            let store = self.clone();
            let retry = blocking(move || {
                // Probes must not pile up behind a write that hangs.
                let writer = store.lock.try_lock();
                if !matches!(writer, Err(TryLockError::WouldBlock)) {
                    // The result can be dropped, because it is kept in `failure`.
                    let _ = store.write_watched(store.read(Checkpoint::clone), true);
                }
            });
            retry.await;
        }
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// Removes the files if they record nothing, and returns whether it did. This blocks.
    pub fn remove_if_empty(&self) -> Result<bool, Error> {
        let _writer = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        if self.read(|current| *current != Checkpoint::default()) {
            return Ok(false);
        }
        let own = [CHECKPOINT, SET_ASIDE, RESERVE].map(|name| self.dir.join(name));
        for path in own.into_iter().chain([self.run_dir.join(SETUPS)]) {
            fs::remove_file(&path)
                .or_else(already_gone)
                .map_err(Error::io("remove", path))?;
        }
        Ok(true)
    }

    /// Writes, and notes for the probes how that goes. The caller holds the lock.
    fn write_watched(&self, next: Checkpoint, keeps_reserve: bool) -> Result<(), Error> {
        self.writing_since.send_replace(Some(Instant::now()));
        let written = self.write(next, keeps_reserve);
        self.writing_since.send_replace(None);
        // A write that may have used the reserve does not show that there is room for a claim.
        if written.is_err() || keeps_reserve {
            let failure = written.as_ref().err().map(|error| chain(error));
            self.failure.send_replace(failure);
        }
        written
    }

    fn write(&self, next: Checkpoint, keeps_reserve: bool) -> Result<(), Error> {
        let (path, reserve) = (self.dir.join(CHECKPOINT), self.dir.join(RESERVE));
        // The reserve may be too short, if it was written again while the disk was still full.
        let is_whole = |file: fs::Metadata| file.len() == RESERVE_BYTES as u64;
        if keeps_reserve && !reserve.metadata().is_ok_and(is_whole) {
            write(&reserve, &vec![0; RESERVE_BYTES])?;
        }
        write_json(&path, &versioned(&next)).or_else(|error| {
            if keeps_reserve || fs::remove_file(&reserve).is_err() {
                return Err(error);
            }
            write_json(&path, &versioned(&next))?;
            // The reserve is put back at once, before whatever filled the disk takes the space.
            let _ = fs::write(&reserve, vec![0; RESERVE_BYTES]);
            Ok(())
        })?;

        let setups = Checkpoint {
            setups: next.setups.clone(),
            ..Checkpoint::default()
        };
        if self.current.send_replace(next).setups != setups.setups
            && let Err(error) = write_json(&self.run_dir.join(SETUPS), &versioned(&setups))
        {
            warn!(error = chain(&error), "cannot keep a second record");
        }
        Ok(())
    }
}

fn versioned(content: &Checkpoint) -> Versioned<&Checkpoint> {
    Versioned {
        version: VERSION.into(),
        content,
    }
}

fn read(path: &Path) -> io::Result<Checkpoint> {
    let Versioned { version, content } = serde_json::from_slice(&fs::read(path)?)?;
    if version != VERSION {
        let problem = format!("a later release wrote it, in format {version:?}");
        return Err(io::Error::new(ErrorKind::Unsupported, problem));
    }
    Ok(serde_json::from_value(content)?)
}

#[cfg(test)]
mod tests {
    use atomic_write_file::AtomicWriteFile;

    use super::*;

    fn open_with(contents: &[u8]) -> Result<Option<Loss>, String> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(CHECKPOINT), contents).unwrap();
        let (_, loss) =
            CheckpointStore::open(dir.path(), dir.path()).map_err(|error| chain(&error))?;
        if let Some(Loss::Corrupt { set_aside, .. }) = &loss {
            assert_eq!(fs::read(set_aside).unwrap(), contents);
        }
        Ok(loss)
    }

    #[test]
    fn a_corrupt_checkpoint_is_set_aside_and_never_taken_for_an_empty_one() {
        assert_eq!(
            open_with(br#"{"version": "v1", "claims": {}, "setups": {}}"#),
            Ok(None)
        );
        for corrupt in [
            &b""[..],
            b"\0\0\xff",
            br#"{"version": "v1", "cl"#,
            br#"{"version": "v1", "claims": {}}"#,
        ] {
            assert!(matches!(open_with(corrupt), Ok(Some(Loss::Corrupt { .. }))));
        }
    }

    #[test]
    fn a_later_releases_checkpoint_is_an_error() {
        let error = open_with(br#"{"version": "v9"}"#).unwrap_err();
        assert!(
            error.ends_with(r#"a later release wrote it, in format "v9""#),
            "{error}"
        );
    }

    #[test]
    fn a_write_that_was_cut_off_leaves_nothing() {
        let dir = tempfile::tempdir().unwrap();
        std::mem::forget(AtomicWriteFile::open(dir.path().join(CHECKPOINT)).unwrap());
        let files = || fs::read_dir(dir.path()).unwrap().count();
        assert_eq!(files(), 1);
        CheckpointStore::open(dir.path(), dir.path()).unwrap();
        assert_eq!(files(), 0);
    }

    async fn add_claim(store: CheckpointStore) -> Result<(), Error> {
        let claim = r#"{"grantId": "a", "phase": "Preparing", "grant":
            {"claim": {"namespace": "a", "name": "a", "uid": "a"}, "requests": []}}"#;
        let claim = serde_json::from_str(claim).unwrap();
        let add =
            store.update(|checkpoint| Ok(checkpoint.claims.insert(ClaimUid::new("a"), claim)));
        add.await.map(drop)
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_hangs_is_noticed_until_it_ends() {
        let dir = tempfile::tempdir().unwrap();
        let (store, _) = CheckpointStore::open(dir.path(), dir.path()).unwrap();
        // A write cannot end while the checkpoint is borrowed.
        let hindrance = store.current.borrow();
        let write = tokio::spawn(add_claim(store.clone()));
        let mut since = store.writing_since.subscribe();
        drop(since.wait_for(Option::is_some).await);
        assert!(!store.is_stuck());

        tokio::time::advance(LONGEST_WRITE * 2).await;
        assert!(store.is_stuck());

        drop(hindrance);
        write.await.unwrap().unwrap();
        assert!(!store.is_stuck());
    }

    #[tokio::test]
    async fn a_write_that_failed_is_tried_again_until_a_new_claim_could_be_recorded() {
        for name in [CHECKPOINT, RESERVE] {
            let dir = tempfile::tempdir().unwrap();
            let (store, _) = CheckpointStore::open(dir.path(), dir.path()).unwrap();
            // No file can replace a directory.
            let hindrance = dir.path().join(name);
            fs::create_dir(&hindrance).unwrap();
            assert_eq!(store.check_writable().await, Ok(()));

            add_claim(store.clone()).await.unwrap_err();
            let failure = store.check_writable().await.unwrap_err();
            assert!(failure.contains(name), "{failure}");

            fs::remove_dir(hindrance).unwrap();
            assert_eq!(store.check_writable().await, Ok(()));
            assert!(store.read(|checkpoint| checkpoint.claims.is_empty()));
        }
    }

    #[tokio::test]
    async fn a_reserve_that_came_back_short_is_made_whole_before_the_next_claim() {
        let dir = tempfile::tempdir().unwrap();
        let reserve = dir.path().join(RESERVE);
        fs::write(&reserve, "short").unwrap();
        let (store, _) = CheckpointStore::open(dir.path(), dir.path()).unwrap();
        add_claim(store).await.unwrap();
        assert_eq!(fs::read(reserve).unwrap().len(), RESERVE_BYTES);
    }

    #[test]
    fn two_plugins_cannot_share_a_checkpoint() {
        let dir = tempfile::tempdir().unwrap();
        let _first = CheckpointStore::open(dir.path(), dir.path()).unwrap();
        assert!(CheckpointStore::open(dir.path(), dir.path()).is_err());
    }
}
