//! Reviews of pods whose limits ask for GPUs, and of the LimitRanges that bound those.

use std::path::Path;

use aliquot_api::Version;
use aliquot_dialect::{CLAIM_ALIAS, Dialects, SHORT_FORM, Translation};
use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::api::resource::v1::DeviceClaim;
use serde::Deserialize;
use serde_json::json;

use super::claims;
use super::cluster::Cluster;
use super::extended::{Asked, bounded_classes, no_class};
use super::review::{Admitted, Subject};

/// Where the chart sends a pod whose label names a dialect that does not exist.
const UNKNOWN: &str = "unknown";

pub fn admit(
    cluster: &Cluster,
    dialects: &Dialects,
    dialect: &str,
    asked: Asked,
    pod: &Subject,
) -> anyhow::Result<Admitted> {
    if dialect == UNKNOWN {
        let names = dialects.iter().map(|(name, _)| name);
        bail!(
            "the label aliquot.dev/dialect, on the pod or its namespace, must be {} or none",
            Vec::from_iter(names.filter(|name| *name != SHORT_FORM)).join(", ")
        );
    }
    // A pod has no UID yet, and perhaps no name, or that of a pod whose claim is still going away.
    let claim = format!(
        "aliquot-{}",
        &uuid::Uuid::new_v4().simple().to_string()[16..]
    );
    let dialect = Some(dialect).filter(|name| *name != SHORT_FORM);
    let classes = Vec::from_iter(asked.classes.values().map(|class| class.name().to_owned()));
    let dialects = &dialects.with_classes(asked.classes);
    let ranges = cluster.limit_ranges(&pod.namespace);
    let written = ranges.without_false_defaults(dialects, &pod.object);
    let Some(mut admitted) = dialects.admit(&written, dialect, &claim)? else {
        let mut rest = dialects.without_limits(&written, dialect)?;
        ranges.leave_zeros(&written, &mut rest);
        return Ok(Admitted::changed(&pod.object, &rest));
    };
    // Without its class, the container's other limits would get a GPU of the default one.
    if let Some(class) = asked.missing.first() {
        bail!(no_class(class));
    }
    if !classes.is_empty() {
        let devices = DeviceClaim::deserialize(&admitted.claim["devices"])?;
        let checked = claims::classes(cluster, &devices).check_configs(&devices);
        let classes = classes.join(" or ");
        checked.with_context(|| format!("the pod does not suit DeviceClass {classes}"))?;
    }
    ranges.check(dialects, &admitted)?;
    dialects.check_charged(&pod.object, &admitted)?;
    ranges.leave_zeros(&written, &mut admitted.pod);
    let changed = Admitted::changed(&pod.object, &admitted.pod);
    let hidden = hidden_shm(cluster, &admitted);
    let scheduler = &pod.object["spec"]["schedulerName"];
    let unscheduled = (*scheduler != admitted.pod["spec"]["schedulerName"]).then(|| {
        format!("the scheduler {scheduler} was removed from the pod, and with it any queue or gang")
    });
    let warnings = admitted.losses.into_iter().chain(hidden).chain(unscheduled);
    Ok(Admitted {
        warnings: warnings.collect(),
        ..changed
    })
}

/// The warning for a pod whose volume at `/dev/shm` some node would hide.
fn hidden_shm(cluster: &Cluster, admitted: &Translation) -> Option<String> {
    if !cluster.mps_hides_shm() {
        return None;
    }
    let spec = PodSpec::deserialize(&admitted.pod["spec"]).ok()?;
    let mut containers = spec
        .init_containers
        .iter()
        .flatten()
        .chain(&spec.containers);
    let container = containers.find(|container| {
        let mut claims = (container.resources.iter()).flat_map(|r| r.claims.iter().flatten());
        let mut mounts = container.volume_mounts.iter().flatten();
        claims.any(|claim| claim.name == CLAIM_ALIAS)
            && mounts.any(|mount| Path::new(&mount.mount_path) == Path::new("/dev/shm"))
    })?;
    let devices = DeviceClaim::deserialize(&admitted.claim["devices"]).ok()?;
    claims::classes(cluster, &devices).asks_for_mps(&devices).then(|| {
        format!(
            "container {}: on this cluster's nodes with a driver older than {}, MPS hides the volume at /dev/shm",
            container.name,
            Version::FIRST_WITH_OWN_SHM
        )
    })
}

/// Runs after every mutating webhook.
pub fn refuse_late_limits(
    dialects: &Dialects,
    dialect: &str,
    pod: &Subject,
) -> anyhow::Result<Admitted> {
    if dialects
        .translate(&pod.object, Some(dialect), &json!({}))?
        .is_some()
    {
        bail!(
            "the pod got its GPU limits too late for them to become a claim; give the \
             MutatingWebhookConfiguration that adds them a name that sorts before zz-aliquot-webhook"
        );
    }
    Ok(Admitted::default())
}

/// Moves the bounds by which Kubernetes would refuse every pod whose limits become a claim.
pub fn move_bounds(
    cluster: &Cluster,
    dialects: &Dialects,
    dialect: &str,
    range: &Subject,
) -> anyhow::Result<Admitted> {
    let dialects = dialects.with_classes(bounded_classes(cluster, &range.object));
    let moved = dialects.move_bounds(&range.object, Some(dialect))?;
    let mut admitted = Admitted::changed(&range.object, &moved);
    if moved != range.object {
        let warning = "min and maxLimitRequestRatio of GPU resources were moved to items of type \
                       aliquot.dev/*, and hold for the pods that Aliquot serves";
        admitted.warnings.push(warning.into());
    }
    Ok(admitted)
}

pub fn reapply(pod: &Subject) -> Admitted {
    let unchanged = aliquot_dialect::reapply(&pod.old, &pod.object);
    Admitted::changed(&pod.object, &unchanged)
}
