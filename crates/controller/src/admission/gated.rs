//! Fields that an API server drops, without a word, while their feature gate is off.
//!
//! It drops them after the mutating webhooks and before the validating ones, so these reviews are
//! mutating ones. A request without its `firstAvailable`, or a constraint without its only
//! attribute, is invalid, so the API server refuses those itself.
//! A request that has lost its `tolerations` only stays off more GPUs.

use aliquot_dialect::SHORT_FORM;
use anyhow::ensure;
use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceClass};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::review::{Admitted, Subject, Verdict};
use crate::model::{Class, EXTENDED_NAME, is_extended_resource};
use crate::request::class_names;

/// Tells the validating review that a request had `adminAccess`.
const ADMIN_ACCESS: &str = "aliquot.dev/admin-access";

/// Writes what `capacity.requests` says into fields that no API server drops.
pub fn keep_capacity(cluster: &Cluster, subject: &Subject) -> Verdict {
    let (path, before) = subject.devices()?;
    let classes = cluster.classes(class_names(&before));
    let after = classes.spell_out_capacity(&before)?;
    // Both sides lack the fields that our types do not know, so the patch leaves those alone.
    let [before, after] = [before, after].map(|devices| {
        let keys = path.rsplit('.');
        keys.fold(json!(devices), |inner, key| json!({key: inner}))
    });
    Ok(Admitted::changed(&before, &after))
}

/// Refuses the other such fields that Aliquot cannot serve, and notes `adminAccess`.
pub fn review_claim(cluster: &Cluster, subject: &Subject) -> Verdict {
    let (_, devices) = subject.devices()?;
    let classes = cluster.classes(class_names(&devices));
    classes.check_gated_fields(&devices)?;
    let mut noted = subject.object.clone();
    if classes.asks_for_admin_access(&devices) {
        noted["metadata"]["annotations"][ADMIN_ACCESS] = "true".into();
    } else if let Some(Value::Object(all)) = noted["metadata"].get_mut("annotations") {
        // A manifest that was copied from such a claim still has the note.
        all.remove(ADMIN_ACCESS);
    }
    Ok(Admitted::changed(&subject.object, &noted))
}

/// Without its `adminAccess`, a monitor's claim would take the GPUs that it was to watch.
pub fn check_admin_access(subject: &Subject, devices: &DeviceClaim) -> anyhow::Result<()> {
    let mut requests = devices.requests.iter().flatten();
    let has_it = requests.any(|it| it.exactly.iter().any(|it| it.admin_access == Some(true)));
    ensure!(
        has_it || subject.object["metadata"]["annotations"][ADMIN_ACCESS].is_null(),
        "adminAccess: the API server drops this field, since its feature gate DRAAdminAccess is off"
    );
    Ok(())
}

/// Repeats a class's `extendedResourceName` in an annotation, and takes that away with the field.
pub fn keep_extended_name(cluster: &Cluster, subject: &Subject) -> Verdict {
    let class = DeviceClass::deserialize(&subject.object)?;
    let name = class.name_any();
    if !Class::from(class).is_ours() {
        return Ok(Admitted::default());
    }
    let [field, old_field] =
        [&subject.object, &subject.old].map(|class| &class["spec"]["extendedResourceName"]);
    let mut noted = subject.object.clone();
    if !field.is_null() || !old_field.is_null() {
        let note = json!({"metadata": {"annotations": {EXTENDED_NAME: field}}});
        json_patch::merge(&mut noted, &note);
    }
    let admitted = Admitted::changed(&subject.object, &noted);
    let Some(resource) = noted["metadata"]["annotations"][EXTENDED_NAME].as_str() else {
        return Ok(admitted);
    };
    ensure!(
        is_extended_resource(resource),
        "extendedResourceName: {resource:?} is not the name of an extended resource, such as \
         example.com/gpu"
    );
    ensure!(
        !(cluster.dialects.get(SHORT_FORM)).is_some_and(|short| short.has_name(resource)),
        "extendedResourceName: {resource} is one of the short form's own names; choose another"
    );
    cluster.expect_class();
    let names = cluster.extended_names();
    let other = names.class_for(resource).filter(|other| *other != name);
    Ok(admitted.warning(other.map(|other| {
        format!("DeviceClass {other} has the name {resource} too; pods get the newer of the two")
    })))
}
