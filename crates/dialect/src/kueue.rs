//! Lets Kueue count an admitted pod as it would count a Job with the same limits.
//!
//! Kueue reads a Job's template, which keeps its limits. But it reads a plain pod, or a Deployment's,
//! after the limits have become a named claim, and it admits no Workload that has one of those.

use std::collections::BTreeSet;
use std::hash::Hasher;

use aliquot_api::Quantity;
use serde_json::{Value, json};

use crate::CLAIM_ALIAS;
use crate::admitted::{names_claim, record};
use crate::pod::{self, text};

/// The label or annotation of the pods that Kueue admits together.
const GROUP: &str = "kueue.x-k8s.io/pod-group-name";

/// Kueue treats the pods of a group that have the same value as one pod set, in which they can
/// replace each other.
const ROLE_HASH: &str = "kueue.x-k8s.io/role-hash";

/// What Kueue hashes of a pod's spec, beside its containers and claims.
const ROLE_FIELDS: [&str; 8] = [
    "affinity",
    "nodeSelector",
    "overhead",
    "priority",
    "resources",
    "runtimeClassName",
    "tolerations",
    "topologySpreadConstraints",
];

/// A Workload in which the recorded limits stand in place of each admitted pod's claim.
///
/// They go into `overhead`, which Kueue adds to the containers' requests. The containers must stay
/// as they are, since Kueue replaces a Workload whose containers differ from its pod's.
pub fn with_recorded_limits(workload: &Value) -> Value {
    let mut workload = workload.clone();
    let sets = workload.pointer_mut("/spec/podSets");
    let sets = sets.and_then(Value::as_array_mut).into_iter().flatten();
    for template in sets.filter_map(|set| set.get_mut("template")) {
        if let Some(overhead) = overhead(template) {
            json_patch::merge(template, &json!({"spec": {"overhead": overhead}}));
            pod::remove_named(template.pointer_mut("/spec/resourceClaims"), CLAIM_ALIAS);
        }
    }
    workload
}

/// The pod's overhead of each recorded resource, plus the most that its containers have at one time.
/// `None` if the pod was not admitted, or a record cannot be read.
fn overhead(pod: &Value) -> Option<Value> {
    pod::named(&pod["spec"]["resourceClaims"], CLAIM_ALIAS)?;
    let asking = pod::containers(pod).filter(|(_, container)| names_claim(container));
    let records = asking.map(|(role, container)| Some((role, record(container)?.limits)));
    let records = records.collect::<Option<Vec<_>>>()?;
    let units = |amount: Option<&Value>| match amount {
        Some(amount) => text(amount).parse::<Quantity>().ok()?.units(),
        None => Some(0),
    };
    let names = BTreeSet::from_iter(records.iter().flat_map(|(_, limits)| limits.keys()));
    let totals = names.into_iter().map(|name| {
        let amounts =
            (records.iter()).map(|(role, limits)| Some((*role, units(limits.get(name))?)));
        let peak = pod::peak(amounts.collect::<Option<Vec<_>>>()?);
        let total = peak.saturating_add(units(pod["spec"]["overhead"].get(name))?);
        Some((name, total.to_string()))
    });
    totals.collect()
}

/// Sets the role hash of an admitted pod in a group. Kueue's own hash would cover the claim's name,
/// which differs for each pod, and would miss the limits.
pub(crate) fn set_role(pod: &mut Value) {
    let has = |map: &str, key: &str| pod["metadata"][map][key].is_string();
    if !(has("labels", GROUP) || has("annotations", GROUP)) || has("annotations", ROLE_HASH) {
        return;
    }
    let spec = &pod["spec"];
    let containers = Value::from_iter(pod::containers(pod).map(|(role, one)| {
        let requests = &one["resources"]["requests"];
        json!([role as u8, requests, one["ports"], record(one)])
    }));
    let claims = pod::items(&spec["resourceClaims"]).filter(|claim| claim["name"] != CLAIM_ALIAS);
    let fields = ROLE_FIELDS.map(|field| &spec[field]);
    let mut shape = json!([containers, Vec::from_iter(claims), fields]);
    shape.sort_all_objects();
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(shape.to_string().as_bytes());
    let hash = format!("{:016x}", hasher.finish());
    json_patch::merge(
        pod,
        &json!({"metadata": {"annotations": {ROLE_HASH: hash}}}),
    );
}
