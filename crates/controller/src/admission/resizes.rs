//! Reviews of the annotations that resize a claim.

use std::collections::BTreeMap;

use aliquot_api::{COMPUTE_ANNOTATION, MEMORY_ANNOTATION, ResizeRequest};
use anyhow::ensure;
use serde::Deserialize;
use serde_json::Value;

use super::cluster::Cluster;
use super::review::{Admitted, Subject, Verdict};
use crate::model::Origin;

/// LimitRanges are checked only here, as they are for pods, so this review fails closed.
pub fn check(cluster: &Cluster, subject: &Subject) -> Verdict {
    if subject.object["kind"] == "ResourceClaimTemplate" {
        let mut all = annotations(&subject.object);
        all.extend(annotations(&subject.object["spec"]));
        for key in [MEMORY_ANNOTATION, COMPUTE_ANNOTATION] {
            ensure!(
                !all.contains_key(key),
                "annotation {key} resizes a claim that is allocated; in a template, set memory \
                 and compute in the GpuConfig"
            );
        }
        return Ok(Admitted::default());
    }
    let size = ResizeRequest::of(&annotations(&subject.object)).size()?;
    // The same write could take the claim's origin away.
    let mut origins = [&subject.old, &subject.object].into_iter();
    if let Some(origin) = origins.find_map(|claim| Origin::of(&annotations(claim))) {
        let ranges = cluster.limit_ranges(&subject.namespace);
        ranges.check_resize(&cluster.dialects, &origin.resources, size)?;
    }
    Ok(Admitted::default())
}

fn annotations(object: &Value) -> BTreeMap<String, String> {
    BTreeMap::deserialize(&object["metadata"]["annotations"]).unwrap_or_default()
}
