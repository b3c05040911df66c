//! What the plugin and the library agree on. Both compile this file.
//!
//! A container that restarts after an upgrade gets the new library with its claim's old files, and
//! neighbours may run different releases. So keys can be added, but none can change its meaning.

use core::fmt;

/// In a container, holds a directory for each of its GPUs, named by UUID. Each has either
/// [`WHOLE`], or [`LIMITS`], [`LEDGER`], [`NEIGHBOURS`] and a [`SHARE`].
pub const GPUS_DIR: &str = "/run/aliquot/gpus";
/// An empty file: the container may use the GPU without limits.
pub const WHOLE: &str = "whole";
/// The prefix of an empty file's name, which ends in the share's ID. Where two requests' files have the
/// same path the later hides the earlier, so these files are how the library learns that there are two.
pub const SHARE: &str = "share.";
/// Read-only [`Limits`].
pub const LIMITS: &str = "limits";
/// What the share's processes use. It is the only file that they can write.
pub const LEDGER: &str = "ledger";
/// A read-only directory with `<name>.limits` and `<name>.ledger` for every share of the GPU.
pub const NEIGHBOURS: &str = "neighbours";
/// Beside those, `<name>.bell` is a FIFO. A write to it continues the share's stopped processes, if
/// the share may borrow.
pub const BELL: &str = "bell";

/// A new ledger is this many zeros.
pub const LEDGER_BYTES: usize = 32 << 10;

/// Where a container finds its MPS daemon. The path is short, because the daemon dies silently on a
/// pipe directory longer than 87 bytes. It is not NVIDIA's default, which other tools mount into
/// every GPU container.
pub const MPS_PIPE_DIR: &str = "/run/aliquot/mps/pipe";
/// Where a container has its MPS daemon's log, read-only.
pub const MPS_LOG_DIR: &str = "/run/aliquot/mps/log";
/// A socket in that directory. The supervisor ends the GPU work of the process that connects, and then
/// hangs up.
pub const MPS_EXIT: &str = "exit.sock";

/// What one share may use of one GPU. Sizes are in bytes. As text, it is `key=number` lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// An ID that is unique among the GPU's shares.
    pub id: u64,
    /// What all of the share's processes together can count on.
    pub memory: u64,
    /// What they may hold while the GPU has room.
    pub max_memory: Option<u64>,
    /// All of the GPU's memory that can be booked, of which a container's limit may be a part.
    pub bookable: Option<u64>,
    /// Percent of the GPU's time, under time-slicing.
    pub compute: Option<u64>,
    pub mps: Option<Mps>,
    pub managed: Option<Managed>,
    /// Whether the share began with a library that notices a resize and asks borrowers for its memory.
    pub is_elastic: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mps {
    /// The only UID that the server admits.
    pub user: Option<u64>,
    /// Percent of the GPU's threads, for each process.
    pub threads: Option<u64>,
    pub process_memory: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Managed {
    /// How much of the share's memory may be of the kinds that cannot page.
    pub resident_memory: u64,
    /// The length of a turn between equal shares.
    pub quantum_ms: u64,
}

impl Limits {
    /// The most that the share can ever hold.
    pub fn cap(&self) -> u64 {
        self.max_memory.unwrap_or(0).max(self.memory)
    }

    /// `None` unless `text` is complete and well formed. Unknown keys are ignored.
    pub fn parse(text: &str) -> Option<Self> {
        let entries = text.lines().map(|line| {
            let (key, value) = line.split_once('=')?;
            Some((key, value.parse::<u64>().ok()?))
        });
        let get = |wanted| {
            let entry = entries.clone().flatten().find(|(key, _)| *key == wanted);
            entry.map(|(_, value)| value)
        };
        // The version comes last, so a file that was cut short has none.
        if entries.clone().any(|entry| entry.is_none()) || get("version") != Some(1) {
            return None;
        }
        let managed = get("resident-memory").zip(get("quantum-ms"));
        Some(Self {
            id: get("id")?,
            memory: get("memory")?,
            max_memory: get("max-memory"),
            bookable: get("bookable"),
            compute: get("compute"),
            mps: get("mps").map(|_| Mps {
                user: get("mps-user"),
                threads: get("mps-threads"),
                process_memory: get("mps-process-memory"),
            }),
            managed: managed.map(|(resident_memory, quantum_ms)| Managed {
                resident_memory,
                quantum_ms,
            }),
            is_elastic: get("elastic").is_some(),
        })
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mps = self.mps.unwrap_or_default();
        let entries = [
            ("id", Some(self.id)),
            ("memory", Some(self.memory)),
            ("max-memory", self.max_memory),
            ("bookable", self.bookable),
            ("compute", self.compute),
            ("mps", self.mps.map(|_| 1)),
            ("mps-user", mps.user),
            ("mps-threads", mps.threads),
            ("mps-process-memory", mps.process_memory),
            ("resident-memory", self.managed.map(|m| m.resident_memory)),
            ("quantum-ms", self.managed.map(|m| m.quantum_ms)),
            ("elastic", self.is_elastic.then_some(1)),
            ("version", Some(1)),
        ];
        for (key, value) in entries {
            if let Some(value) = value {
                writeln!(f, "{key}={value}")?;
            }
        }
        Ok(())
    }
}
