//! Watches of everything that allocation depends on, as one stream of changes.

mod taint_rules;

use std::collections::HashSet;
use std::fmt::Debug;
use std::future::ready;

use aliquot_api::{
    AliquotConfig, GpuAllowance, GpuBudget, GpuCatalog, Guarded, NodeAllocationState,
};
use futures::stream::{BoxStream, select_all};
use futures::{Stream, StreamExt};
use k8s_openapi::api::{core::v1 as core, policy::v1 as policy, resource::v1 as resource};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tracing::{error, warn};

use crate::model::{Change, Delta, KINDS, Key, Slice};

type Deltas<T> = BoxStream<'static, Delta<T>>;

pub fn all(client: &Client) -> impl Stream<Item = Change> + Unpin + use<> {
    let taint_rules = deltas("DeviceTaintRule", taint_rules::events(client.clone()));
    let streams: [_; KINDS] = [
        changes::<core::Pod, _>(client, Change::Pod),
        changes::<resource::ResourceClaim, _>(client, Change::Claim),
        changes::<resource::DeviceClass, _>(client, Change::Class),
        changes::<core::Node, _>(client, Change::Node),
        changes::<NodeAllocationState, _>(client, Change::Ledger),
        changes::<AliquotConfig, _>(client, Change::Config),
        changes::<core::Namespace, _>(client, Change::Namespace),
        changes::<core::PersistentVolume, _>(client, Change::Volume),
        changes::<core::PersistentVolumeClaim, _>(client, Change::VolumeClaim),
        changes::<GpuBudget, _>(client, Change::Budget),
        changes::<core::ResourceQuota, _>(client, Change::ResourceQuota),
        changes::<GpuAllowance, _>(client, Change::Allowance),
        changes::<GpuCatalog, _>(client, Change::Catalog),
        changes::<policy::PodDisruptionBudget, _>(client, Change::Disruption),
        changes::<Slice, _>(client, Change::Slice),
        taint_rules.map(Change::TaintRule).boxed(),
    ];
    select_all(streams)
}

/// An API object that can be watched.
pub trait Kind:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync> Kind for K {}

fn changes<K: Kind + 'static, T: From<K> + Send + 'static>(
    client: &Client,
    wrap: fn(Delta<T>) -> Change,
) -> BoxStream<'static, Change> {
    deltas_of::<K, T>(client).map(wrap).boxed()
}

/// Watches all objects of one kind, and converts each to a `T`.
pub fn deltas_of<K: Kind + 'static, T: From<K> + Send + 'static>(client: &Client) -> Deltas<T> {
    let api = Api::<Guarded<K>>::all(client.clone());
    let events = watcher(api, watcher::Config::default()).default_backoff();
    deltas(&K::kind(&()), events)
}

/// An object that cannot be read is logged, and the watch goes on.
fn deltas<K: Resource + 'static, T: From<K> + Send + 'static>(
    kind: &str,
    events: impl Stream<Item = watcher::Result<Event<Guarded<K>>>> + Send + 'static,
) -> Deltas<T> {
    let convert = |kind: &str, object: Guarded<K>| {
        let key = Key::of(object.meta());
        if let Err(error) = &object.0 {
            error!(%kind, %key, %error, "cannot read object");
        }
        (key, object.0.map(|object| Box::new(T::from(object))))
    };
    let put = move |kind: &str, object| match convert(kind, object) {
        (key, Ok(object)) => Delta::Put(key, object),
        (key, Err(invalid)) => Delta::Unreadable(key, invalid.error),
    };

    let (kind, mut listed) = (kind.to_owned(), HashSet::new());
    let deltas = events.map(move |event| match event {
        Ok(Event::Init) => {
            listed.clear();
            None
        }
        Ok(Event::InitApply(object)) => {
            listed.insert(Key::of(object.meta()));
            Some(put(&kind, object))
        }
        Ok(Event::InitDone) => Some(Delta::Listed(std::mem::take(&mut listed))),
        Ok(Event::Apply(object)) => Some(put(&kind, object)),
        Ok(Event::Delete(object)) => {
            let (key, last) = convert(&kind, object);
            Some(Delta::Gone(key, last.ok()))
        }
        Err(error) => {
            warn!(%kind, %error, "watch failed");
            None
        }
    });
    deltas.filter_map(ready).boxed()
}
