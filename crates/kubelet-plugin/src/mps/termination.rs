//! Ends a deleted pod's MPS clients before the kubelet kills them. A client that dies with work in
//! flight can hang or corrupt its neighbours'.
//!
//! A client that SIGTERM would end is terminated when that signal is due. One that handles it keeps
//! the GPU to finish its work, until just before the grace period ends. A sidecar's signal is due only
//! once the containers that start after it have exited.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;

use super::daemons::Daemons;
use super::protocol::Clients;
use crate::checkpoint::{Checkpoint, CheckpointStore, SetupSpec};
use crate::cluster::pods::{Container, Pod, Pods, Role};
use crate::system::calls::blocking;
use crate::system::process::Process;

/// Terminating a client takes milliseconds. The rest of this margin allows for clock skew.
const MARGIN: Duration = Duration::from_secs(2);

/// How long before a preStop hook ends to act. Deletion times are rounded down, which adds up to 1 s.
const HOOK_MARGIN: Duration = Duration::from_millis(200);

/// How often to check whether a sidecar is next to be stopped. The kubelet takes longer to find
/// out, and the pod's status cannot tell, because the kubelet writes none while it stops the pod.
const TURN_INTERVAL: Duration = Duration::from_millis(10);

/// Never returns.
pub async fn terminate_clients(pods: &Pods, store: &CheckpointStore, daemons: &Daemons) {
    let mut listing = pods.subscribe();
    let mut last = BTreeMap::<String, Pod>::new();
    let mut done = BTreeSet::<(String, String, Clients)>::new();
    // The processes of each leaving pod that has sidecars. `None` until they have been listed.
    let mut processes = BTreeMap::<String, Option<Vec<Process>>>::new();
    let mut listings = FuturesUnordered::new();
    let mut calls = FuturesUnordered::new();
    loop {
        let (current, now) = (
            listing.borrow_and_update().clone().unwrap_or_default(),
            Timestamp::now(),
        );
        // A pod that vanishes without a deletion time was deleted by force, and is being killed now.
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
            let ids = store.read(|checkpoint| daemons_of(checkpoint, pod));
            if ids.is_empty() {
                continue;
            }
            if has_sidecars(pod) && !processes.contains_key(&pod.uid) {
                let uid = pod.uid.clone();
                processes.insert(uid.clone(), None);
                listings.push(blocking(move || (Process::all_in(&uid), uid)));
            }
            let is_running = |container: &Container| match processes.get(&pod.uid) {
                Some(Some(all)) => all.iter().any(|p| p.is_in(&container.id) && p.is_alive()),
                _ => true,
            };
            for (wait, cgroup, clients) in steps(pod, left, is_running) {
                if !wait.is_zero() {
                    next = next.min(wait);
                } else if done.insert((pod.uid.clone(), cgroup.into(), clients)) {
                    for id in ids.clone() {
                        let cgroup = cgroup.to_owned();
                        calls.push(async move { daemons.terminate(&id, &cgroup, clients).await });
                    }
                }
            }
        }
        done.retain(|(uid, ..)| current.contains_key(uid));
        processes.retain(|uid, _| current.contains_key(uid));
        last = current;

        tokio::select! {
            _ = timeout(next, listing.changed()) => {}
            Some(()) = calls.next() => {}
            Some((all, uid)) = listings.next() => drop(processes.insert(uid, Some(all))),
        }
    }
}

/// Each step says how long to wait, and then which clients of which container or pod to terminate.
/// `left` is what remains of the grace period. A sidecar that is not yet due waits only until the
/// next check.
fn steps(
    pod: &Pod,
    left: Duration,
    is_running: impl Fn(&Container) -> bool,
) -> Vec<(Duration, &str, Clients)> {
    let passed = pod.grace.saturating_sub(left);
    let hook = |container: &Container| {
        let length = container.sigterm_after?;
        Some(length.saturating_sub(passed + HOOK_MARGIN))
    };
    let last_moment = left.saturating_sub(MARGIN);

    let mut steps = Vec::new();
    for (at, container) in pod.containers.iter().enumerate() {
        // The kubelet runs every hook at once. It then holds a sidecar's signal back until the later
        // containers are through their hooks and have exited, or the grace period is over.
        let later = pod.containers[at + 1..].iter();
        let awaited = later.filter(|c| container.role == Role::Sidecar && c.role != Role::Init);
        let waits = awaited.map(|other| match is_running(other) {
            true => TURN_INTERVAL,
            false => hook(other).unwrap_or_default(),
        });
        let turn = waits.max().unwrap_or_default().min(left);

        let id = container.id.as_str();
        steps.extend(hook(container).map(|hook| (hook.max(turn), id, Clients::WithoutHandler)));
        if has_sidecars(pod) {
            // The kubelet leaves 2 s between SIGTERM and SIGKILL, however late the first is.
            steps.push((last_moment.max(turn), id, Clients::All));
        }
    }
    let end = if has_sidecars(pod) { left } else { last_moment };
    steps.push((end, &pod.uid, Clients::All));
    steps
}

fn has_sidecars(pod: &Pod) -> bool {
    pod.containers.iter().any(|c| c.role == Role::Sidecar)
}

pub fn daemons_of(checkpoint: &Checkpoint, pod: &Pod) -> Vec<String> {
    let requests = checkpoint
        .grants()
        .filter(|grant| pod.uses(&grant.claim))
        .flat_map(|grant| &grant.requests);
    let specs: Vec<_> = requests.flat_map(SetupSpec::of).collect();
    let setups = checkpoint.setups.iter();
    setups
        .filter(|(_, setup)| setup.spec.daemon().is_some() && specs.contains(&setup.spec))
        .map(|(id, _)| id.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_container_is_terminated_just_before_its_own_signal() {
        let container = |(id, hook): (&str, Option<u64>)| Container {
            id: id.into(),
            sigterm_after: hook.map(Duration::from_secs),
            ..Container::default()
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
        let steps = steps(&pod, Duration::from_secs(29), |_| true).into_iter();
        let steps = steps.map(|(wait, id, who)| (wait.as_millis(), id, who));
        assert_eq!(
            Vec::from_iter(steps),
            [
                (0, "plain", Clients::WithoutHandler),
                (3800, "sleeps", Clients::WithoutHandler),
                (27_000, "pod", Clients::All)
            ]
        );
    }

    /// Whose clients of this kind lose the GPU now, in a pod with two sidecars and 30 s of grace.
    fn due(clients: Clients, seconds_left: u64, running: &[&str]) -> Vec<String> {
        let container = |(id, role, hook): (&str, _, _)| Container {
            id: id.into(),
            role,
            sigterm_after: Some(Duration::from_secs(hook)),
            ..Container::default()
        };
        let containers = [
            ("first", Role::Sidecar, 0),
            ("second", Role::Sidecar, 0),
            ("main", Role::Main, 5),
        ];
        let pod = Pod {
            uid: "pod".into(),
            grace: Duration::from_secs(30),
            containers: containers.map(container).into(),
            ..Pod::default()
        };
        let left = Duration::from_secs(seconds_left);
        let steps = steps(&pod, left, |c| running.contains(&c.id.as_str())).into_iter();
        let due = steps.filter(|(wait, _, who)| wait.is_zero() && *who == clients);
        due.map(|(_, id, _)| id.into()).collect()
    }

    #[test]
    fn sidecars_are_terminated_from_the_last_to_the_first_as_the_others_exit() {
        let due = |left, running: &[&str]| due(Clients::WithoutHandler, left, running);
        assert_eq!(due(20, &["first", "second", "main"]), ["main"]);
        assert_eq!(due(20, &["first", "second"]), ["second", "main"]);
        assert_eq!(due(20, &["first"]), ["first", "second", "main"]);
        // The kubelet waits for a sleep hook to end, even if its container has exited.
        assert_eq!(due(28, &["first", "second"]), [""; 0]);
    }

    #[test]
    fn a_sidecar_whose_turn_never_comes_keeps_the_gpu_for_the_whole_grace_period() {
        let due = |left, running: &[&str]| due(Clients::All, left, running);
        let all = ["first", "second", "main"];
        assert_eq!(due(1, &all), ["main"]);
        assert_eq!(due(1, &all[..2]), ["second", "main"]);
        assert_eq!(due(0, &all), ["first", "second", "main", "pod"]);
    }
}
