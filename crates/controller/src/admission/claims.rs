//! Reviews of claims, their templates and classes.

use aliquot_api::GpuConfig;
use anyhow::Context;
use k8s_openapi::api::resource::v1::{DeviceClaim, OpaqueDeviceConfiguration};
use serde::Deserialize;
use serde_json::Value;

use super::cluster::Cluster;
use super::gated;
use super::review::{Admitted, Subject};
use crate::model::gpu_config;
use crate::request::{self, Classes};

pub fn check_claim(cluster: &Cluster, subject: &Subject) -> anyhow::Result<Admitted> {
    let (path, devices) = devices(subject)?;
    configs(subject, path)?;
    request::check_config_selectors(&devices).with_context(|| format!("{path}.config"))?;
    gated::check_admin_access(subject, &devices)?;
    classes(cluster, &devices).check_configs(&devices)?;
    Ok(Admitted::default())
}

pub fn check_class(subject: &Subject) -> anyhow::Result<Admitted> {
    request::check_class_config(&configs(subject, "spec")?).context("spec.config")?;
    Ok(Admitted::default())
}

fn at<'a>(subject: &'a Subject, path: &str) -> &'a Value {
    let keys = path.split('.');
    keys.fold(&subject.object, |outer, key| &outer[key])
}

/// Those of a claim or a template, with their path in it.
pub fn devices(subject: &Subject) -> anyhow::Result<(&'static str, DeviceClaim)> {
    let path = match subject.object["kind"].as_str() {
        Some("ResourceClaimTemplate") => "spec.spec.devices",
        _ => "spec.devices",
    };
    let devices = DeviceClaim::deserialize(at(subject, path)).context(path)?;
    Ok((path, devices))
}

/// Reads each of our configs under `path`, and merges them.
fn configs(subject: &Subject, path: &str) -> anyhow::Result<GpuConfig> {
    let entries = at(subject, path)["config"].as_array().into_iter().flatten();
    let mut merged = GpuConfig::default();
    for (index, entry) in entries.enumerate() {
        let opaque = OpaqueDeviceConfiguration::deserialize(&entry["opaque"]).ok();
        if let Some(config) = opaque.as_ref().and_then(gpu_config) {
            let config = config.with_context(|| format!("{path}.config[{index}].opaque"))?;
            merged = merged.overridden_by(&config);
        }
    }
    Ok(merged)
}

/// The classes that the claim names.
pub fn classes(cluster: &Cluster, devices: &DeviceClaim) -> Classes {
    let mut classes = Classes::default();
    for name in request::class_names(devices) {
        if !classes.by_name.contains_key(name) {
            let class = cluster.class(name);
            classes
                .by_name
                .extend(class.map(|class| (name.clone(), class)));
        }
    }
    classes
}
