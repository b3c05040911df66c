//! Ends a deleted pod's MPS clients before the kubelet kills them. A client that dies with work in
//! flight can hang or corrupt its neighbours'.
//!
//! A client that SIGTERM would end is terminated when that signal is due. One that handles it keeps
//! the GPU to finish its work, until just before the grace period ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use super::Daemons;
use super::protocol::Clients;
use crate::checkpoint::Checkpoint;
use crate::need::Need;
use crate::pods::{Pod, Pods};
use crate::store::Store;

/// Terminating a client takes milliseconds. The rest is for the node's clock.
const MARGIN: Duration = Duration::from_secs(2);

/// Deletion times are rounded down to the second, which adds to this.
const HOOK_MARGIN: Duration = Duration::from_millis(200);

/// Never returns.
pub async fn see_clients_off(pods: &Pods, store: &Store, daemons: &Daemons) {
    let mut listing = pods.subscribe();
    let mut last = BTreeMap::<String, Pod>::new();
    let mut done = BTreeSet::<(String, String)>::new();
    let mut calls = FuturesUnordered::new();
    loop {
        let (current, now) = (
            listing.borrow_and_update().clone().unwrap_or_default(),
            Timestamp::now(),
        );
        // One that is gone without notice was deleted by force, and is being killed now.
        let gone = last.values().filter(|pod| !current.contains_key(&pod.uid));
        let gone = gone.map(|pod| (pod, Duration::ZERO));
        let leaving = current.values().filter_map(|pod| {
            Some((
                pod,
                pod.ends?.duration_since(now).try_into().unwrap_or_default(),
            ))
        });

        let mut next = Duration::MAX;
        for (pod, left) in gone.chain(leaving) {
            for (wait, cgroup, clients) in steps(pod, left) {
                if !wait.is_zero() {
                    next = next.min(wait);
                } else if done.insert((pod.uid.clone(), cgroup.into())) {
                    for id in store.read(|checkpoint| daemons_of(checkpoint, pod)) {
                        let cgroup = cgroup.to_owned();
                        calls.push(async move { daemons.terminate(&id, &cgroup, clients).await });
                    }
                }
            }
        }
        done.retain(|(uid, _)| current.contains_key(uid));
        last = current;

        tokio::select! {
            _ = timeout(next, listing.changed()) => {}
            Some(()) = calls.next() => {}
        }
    }
}

/// How long from now to terminate which clients of which container or pod, with `left` of its grace.
fn steps(pod: &Pod, left: Duration) -> impl Iterator<Item = (Duration, &str, Clients)> {
    let passed = pod.grace.saturating_sub(left);
    let signals = pod.containers.iter().filter_map(move |container| {
        let wait = container
            .sigterm_after?
            .saturating_sub(passed + HOOK_MARGIN);
        Some((wait, container.id.as_str(), Clients::Unprepared))
    });
    signals.chain([(left.saturating_sub(MARGIN), pod.uid.as_str(), Clients::All)])
}

fn daemons_of(checkpoint: &Checkpoint, pod: &Pod) -> Vec<String> {
    let requests = checkpoint
        .grants()
        .filter(|grant| pod.uses(&grant.claim))
        .flat_map(|grant| &grant.requests);
    let needs: Vec<_> = requests.flat_map(Need::of).collect();
    let setups = checkpoint.setups.iter();
    setups
        .filter(|(_, setup)| setup.need.daemon().is_some() && needs.contains(&setup.need))
        .map(|(id, _)| id.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pods::Container;

    #[test]
    fn each_container_is_seen_off_just_before_its_own_signal() {
        let container = |(id, hook): (&str, Option<u64>)| Container {
            id: id.into(),
            sigterm_after: hook.map(Duration::from_secs),
            claims: Vec::new(),
        };
        let pod = Pod {
            uid: "pod".into(),
            grace: Duration::from_secs(30),
            containers: [
                ("plain", Some(0)),
                ("sleeps", Some(5)),
                ("other-hook", None),
            ]
            .map(container)
            .into(),
            ..Pod::default()
        };
        let steps =
            steps(&pod, Duration::from_secs(29)).map(|(wait, id, who)| (wait.as_millis(), id, who));
        assert_eq!(
            Vec::from_iter(steps),
            [
                (0, "plain", Clients::Unprepared),
                (3800, "sleeps", Clients::Unprepared),
                (27_000, "pod", Clients::All)
            ]
        );
    }
}
