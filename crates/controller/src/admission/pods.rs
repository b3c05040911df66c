//! Reviews of pods whose limits ask for GPUs.
//!
//! No match condition can tell whose class an extended resource stands for, so other drivers' pods
//! come here too. Those are left as they are.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::Version;
use aliquot_dialect::{CLAIM_ALIAS, SHORT_FORM, Translation, extended_resources, recorded_classes};
use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::api::resource::v1::DeviceClaim;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::cluster::Cluster;
use super::extended::Asked;
use super::review::{Admitted, Subject, Verdict};
use crate::model::all_containers;
use crate::request::class_names;

/// Where the chart sends a pod whose label names a dialect that does not exist.
const UNKNOWN: &str = "unknown";

/// How long a review waits for the first list of nodes. The API server waits 2 s for the review.
const NODES_DEADLINE: Duration = Duration::from_millis(1500);

/// Reviews a pod that has limits in the short form, or in the dialect that is on for it.
pub async fn admit_in_dialect(cluster: Arc<Cluster>, pod: Subject) -> Verdict {
    let mut asked = Asked::by(&pod, &cluster).await;
    // A pod whose limits in the dialect are all zero may yet be a device plugin's.
    let dialect = cluster.dialects.get(&pod.dialect);
    let is_in_dialect = |name: &String| {
        name.starts_with("aliquot.dev/") || dialect.is_some_and(|it| it.has_name(name))
    };
    let is_ours = asked.names_class_directly()
        || !recorded_classes(&pod.object).is_empty()
        || extended_resources(&pod.object).iter().any(is_in_dialect);
    if !is_ours {
        asked.classes.clear();
    }
    admit(&cluster, asked, &pod)
}

/// Reviews a pod with a resource name that has the [`aliquot_dialect::CLASS_PREFIX`].
pub async fn admit_by_class_name(cluster: Arc<Cluster>, pod: Subject) -> Verdict {
    let asked = Asked::by(&pod, &cluster).await;
    if asked.names_class_directly() {
        return admit(&cluster, asked, &pod);
    }
    // A missing class may turn out to be another driver's, so the pod is not refused.
    Ok(Admitted::default().warning(asked.missing.iter().map(|class| no_class(class))))
}

/// Reviews a pod with any other extended resource.
pub async fn admit_by_extended_name(cluster: Arc<Cluster>, pod: Subject) -> Verdict {
    let asked = Asked::by(&pod, &cluster).await;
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
        true => admit(&cluster, asked, &pod),
        false => Ok(Admitted::default()),
    }
}

fn no_class(name: &str) -> String {
    format!("there is no DeviceClass {name}; kubectl aliquot catalog lists Aliquot's")
}

fn admit(cluster: &Cluster, asked: Asked, pod: &Subject) -> Verdict {
    let (dialects, dialect) = (&cluster.dialects, &*pod.dialect);
    if dialect == UNKNOWN {
        let names = dialects.iter().map(|(name, _)| name);
        bail!(
            "the label aliquot.dev/dialect, on the pod or its namespace, must be {} or none",
            Vec::from_iter(names.filter(|name| *name != SHORT_FORM)).join(", ")
        );
    }
    // A pod has no UID yet, and perhaps no name, or that of a pod whose claim is still going away.
    let random = uuid::Uuid::new_v4().simple().to_string();
    let claim = format!("aliquot-{}", &random[16..]);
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
        let (named, classes) = (cluster.classes(class_names(&devices)), classes.join(" or "));
        let checked = named.check_configs(&devices);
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
    Ok(changed.warning(admitted.losses.into_iter().chain(hidden).chain(unscheduled)))
}

/// The warning for a pod whose volume at `/dev/shm` some node would hide.
fn hidden_shm(cluster: &Cluster, admitted: &Translation) -> Option<String> {
    if !cluster.mps_hides_shm() {
        return None;
    }
    let spec = PodSpec::deserialize(&admitted.pod["spec"]).ok()?;
    let container = all_containers(&spec).find(|container| {
        let mut claims = (container.resources.iter()).flat_map(|r| r.claims.iter().flatten());
        let mut mounts = container.volume_mounts.iter().flatten();
        claims.any(|claim| claim.name == CLAIM_ALIAS)
            && mounts.any(|mount| Path::new(&mount.mount_path) == Path::new("/dev/shm"))
    })?;
    let devices = DeviceClaim::deserialize(&admitted.claim["devices"]).ok()?;
    cluster.classes(class_names(&devices)).asks_for_mps(&devices).then(|| {
        format!(
            "container {}: on this cluster's nodes with a driver older than {}, MPS hides the volume at /dev/shm",
            container.name,
            Version::FIRST_WITH_OWN_SHM
        )
    })
}

/// This review runs after every mutating webhook.
pub fn refuse_late_limits(Cluster { dialects, .. }: &Cluster, pod: &Subject) -> Verdict {
    let late = dialects.translate(&pod.object, Some(&pod.dialect), &json!({}))?;
    ensure!(
        late.is_none(),
        "the pod got its GPU limits too late for them to become a claim; give the \
         MutatingWebhookConfiguration that adds them a name that sorts before zz-aliquot-webhook"
    );
    Ok(Admitted::default())
}

pub fn reapply(_: &Cluster, pod: &Subject) -> Verdict {
    let unchanged = aliquot_dialect::reapply(&pod.old, &pod.object);
    Ok(Admitted::changed(&pod.object, &unchanged))
}
