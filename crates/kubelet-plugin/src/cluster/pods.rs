//! The node's pods that may use a GPU: those with claims, the MPS daemons, and the driver's own.

use std::collections::BTreeMap;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use aliquot_api::{ClaimRef, GrantedRequest, Guarded, MPS_DAEMON_LABEL};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tracing::warn;

use super::driver_manager::DriverManager;
use crate::system::calls::watch_backoff;

/// The pods by UID, or `None` until they have been listed.
pub type Listing = Option<BTreeMap<String, Pod>>;

#[derive(Clone, Default)]
pub struct Pods(watch::Sender<Listing>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The names of its ResourceClaims.
    pub claims: Vec<String>,
    /// Its containers, in the order in which they start.
    pub containers: Vec<Container>,
    /// When its processes will be killed, once it has been deleted.
    pub ends: Option<Timestamp>,
    pub grace: Duration,
    pub driver_manager: Option<DriverManager>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    /// The runtime's ID for the container, which is empty until it has started.
    pub id: String,
    pub name: String,
    pub role: Role,
    /// Whether it mounts a volume at `/dev/shm`.
    pub has_own_shm: bool,
    /// How long its preStop hook delays SIGTERM. This is `None` unless the hook is absent or a sleep.
    pub sigterm_after: Option<Duration>,
    /// Each ResourceClaim that it names, and the request if it names only one.
    pub claims: Vec<(String, Option<String>)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    Init,
    /// An init container that runs beside the others, and is stopped after them.
    Sidecar,
    #[default]
    Main,
}

impl Pods {
    pub fn subscribe(&self) -> watch::Receiver<Listing> {
        self.0.subscribe()
    }

    pub fn read<T>(&self, read: impl FnOnce(&Listing) -> T) -> T {
        read(&self.0.borrow())
    }

    /// Never returns.
    pub async fn watch(&self, client: Client, node: &str) {
        let config = watcher::Config::default()
            .fields(&format!(
                "spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
            ))
            .any_semantic();
        let mut events =
            pin!(watcher(Api::<Guarded<core::Pod>>::all(client), config).backoff(watch_backoff()));
        let mut listed = BTreeMap::new();
        let entry = |Guarded(pod)| Pod::of(pod.ok()?).map(|pod| (pod.uid.clone(), pod));
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(pod)) => listed.extend(entry(pod)),
                Ok(Event::InitDone) => drop(self.0.send_replace(Some(std::mem::take(&mut listed)))),
                Ok(Event::Apply(pod)) => self.change(|pods| pods.extend(entry(pod))),
                Ok(Event::Delete(pod)) => {
                    self.change(|pods| drop(pod.uid().and_then(|uid| pods.remove(&uid))))
                }
                Err(error) => warn!(%error, "cannot watch the node's pods"),
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<String, Pod>)) {
        self.0
            .send_modify(|pods| change(pods.get_or_insert_default()));
    }
}

impl Container {
    /// Whether it names the claim's request, or all of the claim.
    pub fn uses(&self, claim: &ClaimRef, request: &GrantedRequest) -> bool {
        let is_it = |only: &String| only == request.request_name();
        (self.claims.iter()).any(|(name, only)| *name == claim.name && only.iter().all(is_it))
    }
}

impl Pod {
    pub fn uses(&self, claim: &ClaimRef) -> bool {
        self.namespace == claim.namespace && self.claims.contains(&claim.name)
    }

    fn of(pod: core::Pod) -> Option<Self> {
        let is_daemon = pod.labels().contains_key(MPS_DAEMON_LABEL);
        let driver_manager = DriverManager::of(&pod);
        let (spec, status) = (pod.spec?, pod.status.unwrap_or_default());
        let generated = (status.resource_claim_statuses.into_iter().flatten())
            .map(|c| (c.name, c.resource_claim_name));
        let named =
            (spec.resource_claims.into_iter().flatten()).map(|c| (c.name, c.resource_claim_name));
        let claims: BTreeMap<_, _> = generated
            .chain(named)
            .filter_map(|(alias, name)| Some((alias, name?)))
            .collect();
        if claims.is_empty() && !is_daemon && driver_manager.is_none() {
            return None;
        }

        let statuses = [status.init_container_statuses, status.container_statuses];
        let ids: BTreeMap<_, _> = (statuses.into_iter().flatten().flatten())
            .filter_map(|c| Some((c.name, c.container_id?.split_once("://")?.1.to_owned())))
            .collect();
        let init = spec.init_containers.iter().flatten();
        let init = init.map(|spec| match spec.restart_policy.as_deref() {
            Some("Always") => (spec, Role::Sidecar),
            _ => (spec, Role::Init),
        });
        let specs = init.chain(spec.containers.iter().map(|spec| (spec, Role::Main)));
        let container = |(spec, role): (&core::Container, Role)| {
            let named = spec
                .resources
                .iter()
                .flat_map(|r| r.claims.iter().flatten());
            let named =
                named.filter_map(|c| Some((claims.get(&c.name)?.clone(), c.request.clone())));
            Container {
                id: ids.get(&spec.name).cloned().unwrap_or_default(),
                name: spec.name.clone(),
                role,
                has_own_shm: (spec.volume_mounts.iter().flatten())
                    .any(|mount| Path::new(&mount.mount_path) == Path::new("/dev/shm")),
                sigterm_after: match spec.lifecycle.iter().find_map(|it| it.pre_stop.as_ref()) {
                    None => Some(Duration::ZERO),
                    Some(hook) => hook.sleep.as_ref().map(|sleep| seconds(sleep.seconds)),
                },
                claims: named.collect(),
            }
        };
        Some(Self {
            namespace: pod.metadata.namespace?,
            name: pod.metadata.name?,
            uid: pod.metadata.uid?,
            containers: specs.map(container).collect(),
            claims: claims.into_values().collect(),
            ends: pod.metadata.deletion_timestamp.map(|time| time.0),
            grace: seconds(pod.metadata.deletion_grace_period_seconds),
            driver_manager,
        })
    }
}

fn seconds(count: impl Into<Option<i64>>) -> Duration {
    Duration::from_secs(count.into().unwrap_or(0).unsigned_abs())
}
