//! Reviews of claims, their templates and classes.

use aliquot_api::GpuConfig;
use anyhow::Context;
use k8s_openapi::api::resource::v1::OpaqueDeviceConfiguration;
use serde::Deserialize;

use super::cluster::Cluster;
use super::gated;
use super::review::{Admitted, Subject, Verdict};
use crate::model::gpu_config;
use crate::request::{check_class_config, check_config_selectors, class_names};

pub fn check_claim(cluster: &Cluster, subject: &Subject) -> Verdict {
    let (path, devices) = subject.devices()?;
    configs(subject, path)?;
    check_config_selectors(&devices).with_context(|| format!("{path}.config"))?;
    gated::check_admin_access(subject, &devices)?;
    let classes = cluster.classes(class_names(&devices));
    classes.check_configs(&devices)?;
    Ok(Admitted::default())
}

pub fn check_class(_: &Cluster, subject: &Subject) -> Verdict {
    check_class_config(&configs(subject, "spec")?).context("spec.config")?;
    Ok(Admitted::default())
}

/// Reads each of our configs under `path`, and merges them.
fn configs(subject: &Subject, path: &str) -> anyhow::Result<GpuConfig> {
    let entries = subject.at(path)["config"].as_array().into_iter().flatten();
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
