//! Lets Kueue count an admitted pod as it would count a Job with the same limits.
//!
//! Kueue reads a Job's template, which keeps its limits. But it reads a plain pod, or a Deployment's,
//! after the limits have become a named claim, and it admits no Workload that has one of those.

use std::collections::BTreeSet;
use std::hash::Hasher;

use aliquot_api::Quantity;
use serde_json::{Map, Value, json};

use crate::admitted::{names_claim, record};
use crate::pod::{self, text};
use crate::{CLAIM_ALIAS, Counts, Dialects, InvalidPod, Translation};

/// Kueue puts this label in a Job's template when it lets the Job start.
pub const POD_SET: &str = "kueue.x-k8s.io/podset";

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

impl Dialects {
    /// A Workload in which the recorded limits stand in place of each admitted pod's claim.
    ///
    /// They go into `overhead`, which Kueue adds to the containers' requests. The containers must
    /// stay as they are, since Kueue replaces a Workload whose containers differ from its pod's.
    pub fn with_recorded_limits(&self, workload: &Value) -> Value {
        let mut workload = workload.clone();
        let sets = workload.pointer_mut("/spec/podSets");
        let sets = sets.and_then(Value::as_array_mut).into_iter().flatten();
        for template in sets.filter_map(|set| set.get_mut("template")) {
            let Some(mut overhead) = overhead(template) else {
                continue;
            };
            let own = pod::containers(template).map(|(_, one)| pod::amounts(one, |_| true));
            let amounts = Vec::from_iter(own.chain([overhead.clone()]));
            for count in self.cancelling_counts(&amounts) {
                overhead.insert(count.into(), "1".into());
            }
            json_patch::merge(template, &json!({"spec": {"overhead": overhead}}));
            pod::remove_named(template.pointer_mut("/spec/resourceClaims"), CLAIM_ALIAS);
        }
        workload
    }

    /// Refuses a pod that Kueue has let start, if it was charged nothing for some container's GPU.
    ///
    /// `pod` is as it came for review, since that has the amounts which Kueue has read.
    pub fn check_charged(&self, pod: &Value, admitted: &Translation) -> Result<(), InvalidPod> {
        if !pod["metadata"]["labels"][POD_SET].is_string() {
            return Ok(());
        }
        let pairs = pod::containers(pod).zip(pod::containers(&admitted.pod));
        let amounts = Vec::from_iter(pairs.map(|((_, written), (_, container))| {
            let mut amounts = pod::amounts(written, |_| true);
            // A container that names a class is charged for that, as a claim would be.
            let has_class = record(container).is_some_and(|taken| !taken.classes.is_empty());
            if has_class || !names_claim(container) {
                amounts.retain(|name, _| self.counts(name) == Some(Counts::Devices));
            }
            amounts
        }));
        let mut counts = self.cancelling_counts(&amounts);
        (counts.next()).map_or(Ok(()), |count| Err(InvalidPod::Uncharged(count.into())))
    }

    /// The counts that add up to zero in `amounts`, beside a memory or compute of their dialect.
    /// Kueue multiplies those by the count, unless the count is missing altogether.
    fn cancelling_counts<'a>(
        &'a self,
        amounts: &'a [Map<String, Value>],
    ) -> impl Iterator<Item = &'a str> {
        let all = move |name: &'a str| amounts.iter().filter_map(move |one| one.get(name));
        let is_asked = move |name: &'a str| !all(name).all(pod::is_zero);
        self.iter().filter_map(move |(_, dialect)| {
            let count = dialect.count.as_deref()?;
            let has_size = amounts.iter().any(|one| dialect.has_size(one));
            (has_size && all(count).next().is_some() && !is_asked(count)).then_some(count)
        })
    }
}

/// The pod's overhead of each recorded resource, plus the most that its containers have at one time.
/// `None` if the pod was not admitted, or a record cannot be read.
fn overhead(pod: &Value) -> Option<Map<String, Value>> {
    pod::named(&pod["spec"]["resourceClaims"], CLAIM_ALIAS)?["resourceClaimName"].as_str()?;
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
        Some((name.clone(), total.to_string().into()))
    });
    let totals = totals.collect::<Option<Map<_, _>>>()?;
    (!totals.is_empty()).then_some(totals)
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
