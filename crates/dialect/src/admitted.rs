//! Pods that the webhook has changed, and whose claims are made afterwards.
//!
//! Each container keeps a record of the limits that it had, and never of the claim. The claim is
//! worked out again from the records, so a forged one gets no more than writing those limits would.
//! A record is a variable, since those cannot be edited, and every copy of a pod has them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::classes::recorded_classes;
use crate::pod::{self, text};
use crate::requests::CONTAINER_LIMITS;
use crate::translate::Taken;
use crate::{Dialects, InvalidPod, SHORT_FORM, Translation};

/// The label on each admitted pod, so that the controller needs to watch only those.
pub const ADMITTED_LABEL: &str = "aliquot.dev/admitted";

/// What an admitted pod's containers call its claim.
pub const CLAIM_ALIAS: &str = "aliquot-limits";

const RECORD: &str = "ALIQUOT_LIMITS";

/// The claim that an admitted pod names.
#[derive(Debug)]
pub struct Owed {
    pub name: String,
    pub spec: Value,
    /// The names of the limits that the claim replaces.
    pub resources: BTreeSet<String>,
}

impl Dialects {
    /// Makes a new pod name the claim `claim`. In a copy of an admitted pod, that replaces the
    /// original's claim.
    pub fn admit(
        &self,
        pod: &Value,
        dialect: Option<&str>,
        claim: &str,
    ) -> Result<Option<Translation>, InvalidPod> {
        let mut written = pod.clone();
        let recorded = restore(&mut written)?;
        let reference = json!({"name": CLAIM_ALIAS, "resourceClaimName": claim});
        let dialect = dialect.or(recorded.as_deref());
        let spoken = self.spoken(dialect)?;
        let is_gone = |name: &String| !spoken.iter().any(|(_, one)| one.has_name(name));
        if let Some(resource) = recorded_classes(pod).into_keys().find(is_gone) {
            return Err(InvalidPod::ClassGone(resource));
        }
        let Some(mut admitted) = self.translate(&written, dialect, &reference)? else {
            return Ok(None);
        };
        let containers = pod::containers_mut(&mut admitted.pod);
        for (container, taken) in containers.into_iter().zip(&admitted.taken) {
            if let Some(taken) = taken {
                let record = json!({"name": RECORD, "value": json!(taken).to_string()});
                pod::list(container, "env")?.push(record);
            }
        }
        let label = json!({"metadata": {"labels": {ADMITTED_LABEL: "true"}}});
        json_patch::merge(&mut admitted.pod, &label);
        crate::kueue::set_role(&mut admitted.pod);
        Ok(Some(admitted))
    }

    /// The claim to make for a pod, if it was admitted.
    pub fn owed(&self, pod: &Value) -> Result<Option<Owed>, InvalidPod> {
        let reference = pod::named(&pod["spec"]["resourceClaims"], CLAIM_ALIAS);
        let Some(name) = reference.and_then(|entry| entry["resourceClaimName"].as_str()) else {
            return Ok(None);
        };
        let names = Vec::from_iter(pod::containers(pod).map(|(_, container)| {
            let claims = pod::items(&container["resources"]["claims"]);
            let ours = claims.filter(|claim| claim["name"] == CLAIM_ALIAS);
            Vec::from_iter(ours.map(|claim| text(&claim["request"])))
        }));
        let mut written = pod.clone();
        let dialect = restore(&mut written)?;
        let reference = json!({"name": CLAIM_ALIAS});
        let classes = recorded_classes(pod);
        // A limit on a class replaces the short form's count, so the claim stands for the count too.
        let short = self.get(SHORT_FORM).filter(|_| !classes.is_empty());
        let count = short.and_then(|short| short.count.as_ref());
        let dialects = self.with_classes(classes);
        let translation =
            dialects.translate_as_named(&written, dialect.as_deref(), &reference, Some(&names))?;
        Ok(translation.map(|translation| Owed {
            name: name.into(),
            resources: translation.resources().chain(count).cloned().collect(),
            spec: translation.claim,
        }))
    }
}

/// Repeats the webhook's changes in an update, since applying the pod's manifest again undoes them.
pub fn reapply(old: &Value, new: &Value) -> Value {
    let mut pod = new.clone();
    let pairs = pod::containers(old).zip(pod::containers_mut(&mut pod));
    for ((_, was), container) in pairs {
        let Some(Taken { limits, .. }) = record(was) else {
            continue;
        };
        pod::remove_amounts(container, |name, amount| limits.get(name) == Some(amount));
        let written = pod::amounts(container, |_| true);
        for name in pod::amounts(was, |name| limits.contains_key(name)).keys() {
            if written.get(name).is_none_or(|amount| amount == pod::ZERO) {
                pod::set_zero(container, name);
            }
        }
        // A manifest with its own list of claims replaces the whole list, so ours is added back.
        let is_ours = |claim: &&Value| claim["name"] == CLAIM_ALIAS;
        let own = pod::items(&container["resources"]["claims"]).filter(|claim| !is_ours(claim));
        let ours = pod::items(&was["resources"]["claims"]).filter(is_ours);
        let claims = Value::from_iter(own.chain(ours).cloned());
        json_patch::merge(container, &json!({"resources": {"claims": claims}}));
    }
    let scheduler = json!({"spec": {"schedulerName": old["spec"]["schedulerName"]}});
    json_patch::merge(&mut pod, &scheduler);
    pod
}

/// Takes the claim out of a pod whose records ask for nothing. Kueue has charged for those records,
/// and not for whatever the claim's entry names.
pub(crate) fn remove_claim(pod: &mut Value) {
    for container in pod::containers_mut(pod) {
        pod::remove_named(container.pointer_mut("/resources/claims"), CLAIM_ALIAS);
    }
    pod::remove_named(pod.pointer_mut("/spec/resourceClaims"), CLAIM_ALIAS);
}

pub(crate) fn names_claim(container: &Value) -> bool {
    pod::named(&container["resources"]["claims"], CLAIM_ALIAS).is_some()
}

pub(crate) fn record(container: &Value) -> Option<Taken> {
    serde_json::from_str(pod::named(&container["env"], RECORD)?["value"].as_str()?).ok()
}

/// Puts the containers' recorded limits back in place of the claim. Returns their dialect, if it was
/// not the short form.
fn restore(pod: &mut Value) -> Result<Option<String>, InvalidPod> {
    let mut recorded = None;
    for container in pod::containers_mut(pod) {
        let record = record(container);
        pod::remove_named(container.get_mut("env"), RECORD);
        if !names_claim(container) {
            continue;
        }
        let Some(Taken {
            dialect, limits, ..
        }) = record
        else {
            return Err(InvalidPod::Container {
                container: text(&container["name"]),
                problem: format!(
                    "the claim {CLAIM_ALIAS} stands for limits, which the variable {RECORD} no \
                     longer records; write the limits in its place"
                ),
            });
        };
        pod::remove_named(container.pointer_mut("/resources/claims"), CLAIM_ALIAS);
        pod::remove_named(container.get_mut("env"), CONTAINER_LIMITS);
        // Limits that were written into a copy of the pod override the record. Zeros do not, since
        // the webhook left those for a LimitRange.
        let mut written = pod::amounts(container, |_| true);
        written.retain(|_, amount| amount != pod::ZERO);
        let limits = limits.into_iter();
        let limits = Value::from_iter(limits.filter(|(name, _)| !written.contains_key(name)));
        json_patch::merge(container, &json!({"resources": {"limits": limits}}));
        recorded = recorded.or(Some(dialect).filter(|name| name != SHORT_FORM));
    }
    pod::remove_named(pod.pointer_mut("/spec/resourceClaims"), CLAIM_ALIAS);
    Ok(recorded)
}
