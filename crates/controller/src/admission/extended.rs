//! Which DeviceClasses a pod or a LimitRange names as extended resources.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::GpuConfig;
use aliquot_dialect::{
    CLASS_PREFIX, Classes, SHORT_FORM, extended_resources, is_other_systems, recorded_classes,
};
use serde_json::{Map, Value};
use tokio::time::sleep;

use super::cluster::Cluster;
use super::review::Subject;
use crate::model::Class;

/// A class and its pod are often applied together, and the pod may get here before the class does.
const WATCH_LAG: Duration = Duration::from_millis(250);

/// What a pod's resource names stand for.
#[derive(Default)]
pub struct Asked {
    /// Aliquot's classes.
    pub classes: Classes,
    /// The classes that it asks for by their own names, and that do not exist.
    pub missing: Vec<String>,
}

impl Asked {
    /// Leaves out the names that belong to the pod's dialect or to the short form.
    pub async fn by(pod: &Subject, cluster: &Cluster) -> Self {
        let mut resources = extended_resources(&pod.object);
        resources.extend(recorded_classes(&pod.object).into_keys());
        let dialects = [&pod.dialect, SHORT_FORM].map(|name| cluster.dialects.get(name));
        resources.retain(|name| !dialects.iter().flatten().any(|one| one.has_name(name)));
        if resources.is_empty() {
            return Self::default();
        }
        let asked = Self::look_up(cluster, &resources);
        if asked.missing.is_empty() && !cluster.expects_class() {
            return asked;
        }
        sleep(WATCH_LAG).await;
        Self::look_up(cluster, &resources)
    }

    fn look_up(cluster: &Cluster, resources: &BTreeSet<String>) -> Self {
        let (mut asked, names) = (Self::default(), cluster.extended_names());
        for resource in resources {
            let Some(name) = names.class_for(resource) else {
                continue;
            };
            match cluster.class(name) {
                None => asked.missing.push(name.into()),
                Some(Class::Foreign) => {}
                // The allocator tells the pod what is wrong with a class that cannot be used.
                Some(Class::Ours(own)) => {
                    let config = own.map_or_else(|_| GpuConfig::default(), |own| own.config);
                    let class = aliquot_dialect::Class::new(name, &config);
                    asked.classes.insert(resource.clone(), class);
                }
            }
        }
        asked
    }

    pub fn names_class_directly(&self) -> bool {
        (self.classes.keys()).any(|resource| resource.starts_with(CLASS_PREFIX))
    }
}

/// The classes whose names have a `min` or a ratio in a LimitRange. A name in another system's domain
/// is left out, since Kubernetes may have to check the bound for a device plugin's pods.
pub fn bounded_classes(cluster: &Cluster, range: &Value) -> Classes {
    let items = range["spec"]["limits"].as_array().into_iter().flatten();
    let bounds = items.flat_map(|item| [&item["min"], &item["maxLimitRequestRatio"]]);
    let names = bounds.filter_map(Value::as_object).flat_map(Map::keys);
    let names = names.filter(|name| !is_other_systems(name));
    Asked::look_up(cluster, &names.cloned().collect()).classes
}
