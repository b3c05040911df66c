//! Taking times, and waiting in ways that add little to them.

use std::collections::HashSet;
use std::fmt::{self, Debug};
use std::pin::pin;
use std::thread;
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::timeout_at;

/// Long enough to time a pod that the kubelet has to try a second and a third time.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// The times of one case, in seconds, from the shortest to the longest.
#[derive(Default)]
pub struct Times(Vec<f64>);

impl Times {
    pub fn add(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64());
        self.0.sort_by(f64::total_cmp);
    }

    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.add(start.elapsed());
        result
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn percentile(&self, rank: usize) -> f64 {
        self.0[(self.0.len() - 1) * rank / 100]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50).midpoint(self.0[self.0.len() / 2])
    }
}

/// The median, and the range.
impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, most] = [0, 100].map(|rank| self.percentile(rank));
        write!(f, "{:.3} ({least:.2}-{most:.2})", self.median())
    }
}

/// Polls ten times as often as a test does. `what` completes "waiting for ...".
#[track_caller]
pub fn promptly(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Watches until `wanted` objects with those `fields` are done, or until none has followed for
/// `pause`. Returns how many are, and when the last was.
pub async fn count_done<K>(
    api: Api<K>,
    fields: &str,
    is_done: impl Fn(&K) -> bool,
    wanted: usize,
    pause: Duration,
) -> (usize, Instant)
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let objects = watcher(api, watcher::Config::default().fields(fields));
    let mut objects = pin!(objects.default_backoff().applied_objects());
    let (mut done, mut last) = (HashSet::new(), Instant::now());
    while done.len() < wanted
        && let Ok(Some(object)) = timeout_at((last + pause).into(), objects.next()).await
    {
        if object.is_ok_and(|object| is_done(&object) && done.insert(object.name_any())) {
            last = Instant::now();
        }
    }
    (done.len(), last)
}
