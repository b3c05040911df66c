//! The little that a review needs to know of the cluster, kept by watches.

use std::collections::BTreeSet;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aliquot_api::{GpuCatalog, Guarded, Listing};
use aliquot_dialect::{Dialects, LimitRanges};
use futures::future::{BoxFuture, join_all, select_all};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::LimitRange;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tracing::warn;

use super::device_plugins::DevicePlugins;
use crate::io::watch::Kind;
use crate::model::{Class, ExtendedName, ExtendedNames};
use crate::request::Classes;

/// How long after its review a class may still be on its way to the watch.
const CLASS_EXPECTED_FOR: Duration = Duration::from_secs(1);

type Watches = Vec<BoxFuture<'static, ()>>;

pub struct Cluster {
    pub dialects: Arc<Dialects>,
    classes: Store<DeviceClass>,
    ranges: Store<LimitRange>,
    catalogs: Store<GpuCatalog>,
    pub device_plugins: DevicePlugins,
    /// When a class with an `extendedResourceName` was last reviewed.
    class_reviewed: Mutex<Option<Instant>>,
}

impl Cluster {
    /// The cluster stays up to date for as long as the returned future runs.
    pub fn watch(
        client: &Client,
        dialects: Arc<Dialects>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (device_plugins, nodes) = DevicePlugins::watch(client);
        let mut watches = vec![nodes.boxed()];
        let cluster = Self {
            dialects,
            device_plugins,
            class_reviewed: Mutex::default(),
            classes: mirror(client, &mut watches),
            ranges: mirror(client, &mut watches),
            catalogs: mirror(client, &mut watches),
        };
        (cluster, select_all(watches).map(drop))
    }

    pub async fn listed(&self) -> anyhow::Result<()> {
        self.classes.wait_until_ready().await?;
        let names = self.extended_names();
        let is_ours = |resource: &&str| {
            let class = names.class_for(resource).and_then(|name| self.class(name));
            class.is_some_and(|class| class.is_ours())
        };
        let ours = Vec::from_iter(names.resources().filter(is_ours));
        join_all((ours.into_iter()).map(|resource| self.device_plugins.learn(resource))).await;
        Ok(self.ranges.wait_until_ready().await?)
    }

    pub fn class(&self, name: &str) -> Option<Class> {
        let class = self.classes.get(&ObjectRef::new(name))?;
        Some(DeviceClass::clone(&class).into())
    }

    /// Those of the named classes that exist.
    pub fn classes<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Classes {
        let mut classes = Classes::default();
        for name in BTreeSet::from_iter(names) {
            let found = self.class(name).map(|class| (name.clone(), class));
            classes.by_name.extend(found);
        }
        classes
    }

    /// Whether any class sets a maximum for each pod.
    pub fn has_maximums(&self) -> bool {
        let has_one = |class: &DeviceClass| {
            Listing::of(class.annotations()).is_ok_and(|listing| listing.max_per_pod.is_some())
        };
        self.classes.find(has_one).is_some()
    }

    pub fn expect_class(&self) {
        *self.class_reviewed.lock().expect("no holder panics") = Some(Instant::now());
    }

    /// Whether [`Self::extended_names`] may be about to change.
    pub fn expects_class(&self) -> bool {
        let reviewed = *self.class_reviewed.lock().expect("no holder panics");
        reviewed.is_some_and(|then| then.elapsed() < CLASS_EXPECTED_FOR)
    }

    pub fn extended_names(&self) -> ExtendedNames {
        let mut names = ExtendedNames::default();
        for class in self.classes.state() {
            names.put(&class.name_any(), ExtendedName::of(&class));
        }
        names
    }

    pub fn limit_ranges(&self, namespace: &str) -> LimitRanges {
        let all = self.ranges.state().into_iter();
        let own = all.filter(|range| range.metadata.namespace.as_deref() == Some(namespace));
        LimitRanges(own.map(|range| json!(*range)).collect())
    }

    /// Whether MPS would hide a pod's own `/dev/shm` on some node.
    pub fn mps_hides_shm(&self) -> bool {
        self.catalogs.find(|it| it.spec.mps_hides_shm).is_some()
    }
}

pub fn mirror<K: Kind + 'static>(client: &Client, watches: &mut Watches) -> Store<K> {
    let (store, writer) = reflector::store();
    let events = watcher(Api::all(client.clone()), watcher::Config::default())
        .default_backoff()
        .filter_map(|event| ready(event.map(readable::<K>).transpose()))
        .modify(|object| object.meta_mut().managed_fields = None)
        .reflect(writer);
    let watch = events.for_each(|event| {
        if let Err(error) = event {
            warn!(kind = %K::kind(&()), %error, "watch failed");
        }
        ready(())
    });
    watches.push(watch.boxed());
    store
}

fn readable<K>(event: Event<Guarded<K>>) -> Option<Event<K>> {
    match event {
        Event::Init => Some(Event::Init),
        Event::InitApply(object) => object.0.ok().map(Event::InitApply),
        Event::InitDone => Some(Event::InitDone),
        Event::Apply(object) => object.0.ok().map(Event::Apply),
        Event::Delete(object) => object.0.ok().map(Event::Delete),
    }
}
