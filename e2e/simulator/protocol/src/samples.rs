//! What a GPU remembers of its work.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The size of the real driver's buffer of samples.
pub const MOST_SAMPLES: u32 = 72;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Samples {
    /// The newest come first.
    pub periods: Vec<Period>,
    /// For how long each GPU instance has been busy in all, by its ID.
    pub instances: BTreeMap<u32, Duration>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Period {
    /// How long ago it ended.
    pub age: Duration,
    pub percent: u32,
    /// The one process that is credited with all of that.
    pub pid: Option<u32>,
}
