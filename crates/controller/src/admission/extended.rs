//! Reviews of pods that may ask for a DeviceClass as an extended resource.
//!
//! No match condition can tell whose class a name is for, so other drivers' pods come here too.
//! Those are left as they are.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::GpuConfig;
use aliquot_dialect::{
    CLASS_PREFIX, Classes, Dialects, SHORT_FORM, extended_resources, is_other_systems,
    recorded_classes,
};
use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::cluster::Cluster;
use super::pods;
use super::review::{Admitted, Subject};
use crate::model::Class;

/// A class and its pod are often applied together, and the pod may get here before the class does.
const WATCH_LAG: Duration = Duration::from_millis(250);

/// For the first list of nodes. The API server waits 2 s for these reviews.
const NODES_DEADLINE: Duration = Duration::from_millis(1500);

/// What a pod's resource names stand for.
#[derive(Default)]
pub struct Asked {
    /// Aliquot's classes.
    pub classes: Classes,
    /// The classes that it asks for by their own names, and that do not exist.
    pub missing: Vec<String>,
}

impl Asked {
    /// Leaves out the names that the dialect `chosen` has.
    pub async fn by(pod: &Value, cluster: &Cluster, dialects: &Dialects, chosen: &str) -> Self {
        let mut resources = extended_resources(pod);
        resources.extend(recorded_classes(pod).into_keys());
        let spoken = [chosen, SHORT_FORM].map(|name| dialects.get(name));
        resources.retain(|name| !spoken.iter().flatten().any(|one| one.has_name(name)));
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
                Some(Class::Ours(terms)) => {
                    let config = terms.map_or_else(|_| GpuConfig::default(), |terms| terms.config);
                    let class = aliquot_dialect::Class::new(name, &config);
                    asked.classes.insert(resource.clone(), class);
                }
            }
        }
        asked
    }

    fn names_class_directly(&self) -> bool {
        (self.classes.keys()).any(|resource| resource.starts_with(CLASS_PREFIX))
    }
}

/// The classes whose names have a `min` or a ratio in a LimitRange. A name in another system's domain
/// is left out, since Kubernetes may have to check the bound for a device plugin's pods.
pub fn bounded_classes(cluster: &Cluster, range: &Value) -> Classes {
    let items = range["spec"]["limits"].as_array().into_iter().flatten();
    let bounds = items.flat_map(|item| [&item["min"], &item["maxLimitRequestRatio"]]);
    let names = bounds
        .filter_map(Value::as_object)
        .flat_map(|bound| bound.keys());
    let names = names.filter(|name| !is_other_systems(name));
    Asked::look_up(cluster, &names.cloned().collect()).classes
}

pub fn no_class(name: &str) -> String {
    format!("there is no DeviceClass {name}; kubectl aliquot catalog lists Aliquot's")
}

/// For a pod that has limits in the short form, or in the dialect that is on for it.
pub async fn admit_in_dialect(
    cluster: &Cluster,
    dialects: &Dialects,
    dialect: &str,
    pod: Subject,
) -> anyhow::Result<Admitted> {
    let mut asked = Asked::by(&pod.object, cluster, dialects, dialect).await;
    // A pod that only has zeros of those may yet be a device plugin's.
    let is_spoken = |name: &String| {
        name.starts_with("aliquot.dev/")
            || dialects.get(dialect).is_some_and(|it| it.has_name(name))
    };
    let is_ours = asked.names_class_directly()
        || !recorded_classes(&pod.object).is_empty()
        || extended_resources(&pod.object).iter().any(is_spoken);
    if !is_ours {
        asked.classes.clear();
    }
    pods::admit(cluster, dialects, dialect, asked, &pod)
}

/// For a pod with a name that has the [`CLASS_PREFIX`].
pub async fn admit_by_class_name(
    cluster: &Cluster,
    dialects: &Dialects,
    pod: Subject,
) -> anyhow::Result<Admitted> {
    let asked = Asked::by(&pod.object, cluster, dialects, SHORT_FORM).await;
    if asked.names_class_directly() {
        return pods::admit(cluster, dialects, SHORT_FORM, asked, &pod);
    }
    // It may turn out to be another driver's.
    let warnings = asked.missing.iter().map(|class| no_class(class));
    Ok(Admitted {
        warnings: warnings.collect(),
        ..Admitted::default()
    })
}

/// For a pod with any other extended resource.
pub async fn admit_by_extended_name(
    cluster: &Cluster,
    dialects: &Dialects,
    pod: Subject,
) -> anyhow::Result<Admitted> {
    let asked = Asked::by(&pod.object, cluster, dialects, SHORT_FORM).await;
    let Ok(spec) = PodSpec::deserialize(&pod.object["spec"]) else {
        return Ok(Admitted::default());
    };
    let mut is_ours = false;
    for resource in extended_resources(&pod.object) {
        if asked.classes.contains_key(&resource) {
            let can_serve = cluster.device_plugins.can_serve(&resource, &spec);
            is_ours |= timeout(NODES_DEADLINE, can_serve).await == Ok(false);
        }
    }
    match is_ours {
        true => pods::admit(cluster, dialects, SHORT_FORM, asked, &pod),
        false => Ok(Admitted::default()),
    }
}
