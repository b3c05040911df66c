//! Limits that the conversion did not reach, and that would silently stop meaning anything.

use std::collections::BTreeSet;

use aliquot_dialect::{Dialects, SHORT_FORM, is_other_systems};
use serde_json::{Map, Value};

use crate::claim::{GROUP, Kind};
use crate::dialects::opts_out;
use crate::kai;
use crate::object::{Fate, Object, children};
use crate::report::{Outcome, Remark, Report, Under, refuse};

/// The schedulers of the GPU systems that have no dialect.
const OTHER_SCHEDULERS: [&str; 3] = [kai::SCHEDULERS[0], kai::SCHEDULERS[1], "nos-scheduler"];

const NOS_DOMAIN: &str = "nos.nebuly.com/";

/// The maps of amounts in a LimitRange, and in Volcano's and nos's queues, groups and quotas.
const BOUNDS: [&str; 7] = [
    "default",
    "defaultRequest",
    "min",
    "max",
    "capability",
    "deserved",
    "minResources",
];

/// The resources of which a container has more than zero, each paired with the name of the map that
/// it is in.
pub fn amounts(resources: &Value) -> impl Iterator<Item = (&'static str, &str)> {
    ["limits", "requests"].into_iter().flat_map(|side| {
        let amounts = resources[side].as_object().into_iter().flatten();
        let amounts = amounts.filter(|(_, amount)| **amount != 0 && **amount != "0");
        amounts.map(move |(name, _)| (side, name.as_str()))
    })
}

fn is_in_a_dialect(resource: &str, dialects: &Dialects) -> bool {
    let mut dialects = dialects.iter();
    dialects.any(|(name, dialect)| name != SHORT_FORM && dialect.has_name(resource))
}

pub fn check_limits(object: &Object, dialects: &Dialects) -> Outcome {
    match object.fate {
        Fate::Untouched | Fate::Changed => search(&object.value, dialects),
        Fate::Dependent | Fate::Absorbed => Ok(()),
    }
}

fn search(value: &Value, dialects: &Dialects) -> Outcome {
    if opts_out(value) {
        return Ok(());
    }
    for (side, name) in amounts(&value["resources"]) {
        let field = format!("resources.{side}.{name}");
        if is_in_a_dialect(name, dialects) {
            return refuse(
                field,
                "this is not in a pod template, so it cannot name a claim; \
                 leave the object as it is, and switch its dialect on for the namespace",
            );
        }
        if name.starts_with("deviceclass.resource.kubernetes.io/") && name.ends_with(".nvidia.com")
        {
            return refuse(
                field,
                "this names NVIDIA's DeviceClass; write aliquot.dev/gpu instead",
            );
        }
        if name.contains("gpu") && is_other_systems(name) {
            return refuse(
                field,
                "no dialect has this name; write a size such as aliquot.dev/gpu-memory: 8Gi in its \
                 place, or say what was renamed, as in --set hami.memory=NAME, \
                 --set nvidia.count=NAME or --set nvidia.replica=NAME",
            );
        }
    }
    children(value).try_for_each(|(field, child)| search(child, dialects).under(field))
}

/// Warnings for limits that may still be meant for the old system, or may be for something else,
/// such as a network card.
pub fn doubts(object: &Object, dialects: &Dialects) -> Vec<Remark> {
    fn within(value: &Value, is_changed: bool, dialects: &Dialects) -> Vec<Remark> {
        let mut doubts = Vec::new();
        if opts_out(value) {
            return doubts;
        }
        let limits = amounts(&value["resources"]);
        for (side, name) in limits.filter(|(_, name)| is_other_systems(name)) {
            let message = "this was left as it is; if it is a GPU's, name it with --set";
            doubts.push(Remark::new(format!("resources.{side}.{name}"), message));
        }
        for bound in BOUNDS {
            let names = value[bound].as_object().into_iter().flat_map(Map::keys);
            let is_old =
                |name: &&String| is_in_a_dialect(name, dialects) || name.starts_with(NOS_DOMAIN);
            doubts.extend(names.filter(is_old).map(|name| {
                let message = "converted pods do not have this resource, so a bound on it does not \
                    hold them, and a default keeps them from starting; use a GpuBudget instead";
                Remark::new(format!("{bound}.{name}"), message)
            }));
        }
        if value["name"]
            .as_str()
            .is_some_and(|name| is_in_a_dialect(name, dialects))
        {
            doubts.push(Remark::new("name", "this resource name was left as it is"));
        }
        if let Some(name) = value["schedulerName"].as_str().filter(|_| is_changed)
            && (OTHER_SCHEDULERS.contains(&name)
                || dialects.iter().any(|(_, one)| one.has_scheduler(name)))
        {
            doubts.push(Remark::new(
                "schedulerName",
                "remove this if that scheduler is to go",
            ));
        }
        for (field, child) in children(value) {
            let below = within(child, is_changed, dialects).into_iter();
            doubts.extend(below.map(|remark| remark.under(&field)));
        }
        doubts
    }
    let mut doubts = within(&object.value, object.fate == Fate::Changed, dialects);
    let is_known = Kind::of(object).is_some() || object.kind() == "DeviceClass";
    if object.version_in(GROUP).is_some() && !is_known {
        let message = "this was left as it is, since it is no claim, template or class";
        doubts.push(Remark::new("kind", message));
    }
    doubts
}

/// A quota on the old names stops counting the namespace's converted workloads.
pub fn check_quotas(objects: &[Object], dialects: &Dialects, report: &mut Report) {
    let namespaces = |wanted: fn(&Object) -> bool| -> BTreeSet<_> {
        let objects = objects.iter().filter(|object| wanted(object));
        objects.map(|object| &object.namespace).collect()
    };
    let changed = namespaces(|object| object.fate == Fate::Changed);
    let budgeted = namespaces(|object| object.kind() == "GpuBudget");
    for quota in objects {
        let is_escaped = changed.contains(&quota.namespace) && !budgeted.contains(&quota.namespace);
        if quota.kind() != "ResourceQuota" || !is_escaped {
            continue;
        }
        let hard = quota.value["spec"]["hard"].as_object();
        for (name, _) in hard.into_iter().flatten() {
            let resource = name
                .trim_start_matches("requests.")
                .trim_start_matches("limits.");
            let is_class = name.ends_with(".nvidia.com.deviceclass.resource.k8s.io/devices");
            if is_class || dialects.iter().any(|(_, one)| one.has_name(resource)) {
                let problem = "the converted workloads would escape this quota; \
                    add a GpuBudget for the namespace to the input";
                report.problem(quota, &Remark::new(format!("spec.hard.{name}"), problem));
            }
        }
    }
}
