//! GPU resource names in containers' limits, translated as the admission webhook translates them, and
//! the other changes that a pod needs once it has Aliquot's GPUs.

use std::collections::BTreeSet;

use aliquot_dialect::{Dialect, SHORT_FORM, Translation, extended_resources};
use serde_json::{Value, json};

use crate::claim::{Key, Kind, template_for};
use crate::object::{Fate, Object, items, items_mut};
use crate::pod::{self, CONTAINER_LISTS};
use crate::report::{Outcome, Remark, Report, refuse};
use crate::{Options, kai, leftovers, remnants};

/// The label by which a pod chooses its dialect, as it would in a cluster.
const LABEL: &str = "aliquot.dev/dialect";

/// Whether a pod or a pod template is to stay with the system that it was written for.
pub fn opts_out(pod: &Value) -> bool {
    pod["metadata"]["labels"][LABEL] == "none"
}

pub fn convert(objects: &mut [Object], options: &Options, report: &mut Report) {
    let changed = objects.iter().filter(|object| object.fate == Fate::Changed);
    let mut run = Run {
        options,
        converted_claims: changed.filter_map(Key::of).collect(),
        needs: Vec::new(),
        general_warnings: BTreeSet::new(),
    };
    for object in objects {
        let is_done =
            pod::edit_each_with_warnings(object, report, |pod, object| run.convert(pod, object));
        object.needs.append(&mut run.needs);
        if is_done {
            report.check(object, leftovers::check_limits(object, &options.dialects));
            for remark in leftovers::doubts(object, &options.dialects) {
                report.warn(object, &remark);
            }
        }
    }
    report.warnings.extend(run.general_warnings);
}

struct Run<'a> {
    options: &'a Options,
    /// The claims and templates that were for NVIDIA's DRA drivers.
    converted_claims: BTreeSet<Key>,
    /// The templates that the current object's pods name.
    needs: Vec<Value>,
    /// Warnings that are printed once, however many pods they apply to.
    general_warnings: BTreeSet<String>,
}

impl Run<'_> {
    fn convert(&mut self, pod: &mut Value, object: &Object) -> Outcome<Vec<Remark>> {
        if opts_out(pod) {
            return Ok(Vec::new());
        }
        let before = pod.clone();
        let mut warnings = Vec::new();
        let mut claim = match kai::translate(pod, &reference(pod), &mut warnings)? {
            Some(claim) => Some(claim),
            None => self.translate(pod)?,
        };
        let entries = items(&pod["spec"]["resourceClaims"]).iter();
        let mut named = entries.filter_map(|entry| Key::named_by(entry, &object.namespace));
        let has_converted_claim = named.any(|key| {
            let mut made = object.needs.iter();
            self.converted_claims.contains(&key)
                || made.any(|it| it["metadata"]["name"] == key.name)
        });
        let asked = resource_names(&before);
        let has_short_form = asked.iter().any(|name| name.starts_with("aliquot.dev/"));
        if claim.is_none() && !has_converted_claim && !has_short_form {
            warnings.extend(remnants::in_unconverted(pod));
            return Ok(warnings);
        }
        warnings.extend(remnants::clear(pod, claim.as_mut(), object)?);

        let scheduler = &before["spec"]["schedulerName"];
        if *scheduler != pod["spec"]["schedulerName"] {
            self.general_warnings.insert(format!(
                "the scheduler {scheduler} was removed from pods with GPUs, and with it any queues and gangs"
            ));
        }
        if asked.contains(remnants::GPU_TAINT) && remnants::tolerate(pod) {
            self.general_warnings.insert(format!(
                "pods that asked for {} now tolerate the taint of that name, as many clusters did for them",
                remnants::GPU_TAINT
            ));
        }
        if let Some(claim) = claim {
            let stem = format!("{}-gpu", object.name().trim_end_matches('-'));
            let template = template_for(object, &stem, json!({"spec": claim}));
            if let Some(entry) = items_mut(pod["spec"].get_mut("resourceClaims")).last_mut() {
                entry[Kind::Template.field()] = template["metadata"]["name"].clone();
            }
            self.needs.push(template);
        }
        Ok(warnings)
    }

    /// Replaces the pod's limits with a last entry of `resourceClaims`, and returns that claim's spec.
    fn translate(&mut self, pod: &mut Value) -> Outcome<Option<Value>> {
        let options = self.options;
        let Some((name, translation)) = translate(pod, options)? else {
            if let Some(name) = fitting(pod, options)?.first() {
                let rest = options.dialects.without_limits(pod, Some(name));
                *pod = rest.map_err(|refusal| Remark::new("", refusal))?;
            }
            return Ok(None);
        };
        if !translation.losses.is_empty() {
            let losses = translation.losses.join("; ");
            return refuse("", format!("{losses}; remove that to convert the rest"));
        }
        self.general_warnings
            .extend(guessed_unit(pod, name, options));
        let replicas = resource_names(pod).into_iter();
        let replicas = replicas.filter(|name| name.contains("/mig-") && name.ends_with(".shared"));
        self.general_warnings.extend(replicas.map(|name| {
            format!("{name} was a replica of a MIG instance, and is now an instance for each pod")
        }));
        *pod = translation.pod;
        let dialect = options.dialects.get(name).into_iter();
        for annotation in dialect.flat_map(Dialect::annotations) {
            remnants::remove_annotation(pod, annotation);
        }
        Ok(Some(translation.claim))
    }
}

/// The entry of `resourceClaims` by which a pod will name its new claim, without the template's
/// name.
fn reference(pod: &Value) -> Value {
    let entries = items(&pod["spec"]["resourceClaims"]);
    let is_taken = entries.iter().any(|entry| entry["name"] == "gpu");
    json!({"name": if is_taken { "aliquot-gpu" } else { "gpu" }})
}

/// Reads the pod in the dialect that has all its GPU resource names.
fn translate<'a>(pod: &Value, options: &'a Options) -> Outcome<Option<(&'a str, Translation)>> {
    let mut fitting = fitting(pod, options)?;
    let label = pod["metadata"]["labels"][LABEL].as_str();
    if let Some(label) = label
        .filter(|label| fitting.iter().any(|name| *name != SHORT_FORM) && !fitting.contains(label))
    {
        let problem = format!(
            "{label:?} is not a dialect that has this pod's limits; write {}",
            fitting.join(" or ")
        );
        return refuse(format!("metadata.labels.{LABEL}"), problem);
    }
    for preferred in [label, options.dialect.as_deref()] {
        if fitting.iter().any(|name| Some(*name) == preferred) {
            fitting.retain(|name| Some(*name) == preferred);
        }
    }
    let reference = reference(pod);
    let mut readings = Vec::new();
    for name in &fitting {
        let reading = options.dialects.translate(pod, Some(name), &reference);
        let reading =
            reading.map_err(|refusal| Remark::new("", format!("as {name}: {refusal}")))?;
        readings.extend(reading.map(|translation| (*name, translation)));
    }

    // A pod that names a dialect's scheduler is in that dialect.
    let scheduler = |pod: &Value| pod["spec"].get("schedulerName").cloned();
    let owner = readings
        .iter()
        .position(|(_, own)| scheduler(&own.pod) != scheduler(pod));
    let agree = |pair: &[(&str, Translation)]| {
        let (one, other) = (&pair[0].1, &pair[1].1);
        one.claim == other.claim && one.losses == other.losses
    };
    if owner.is_none() && !readings.windows(2).all(agree) {
        let (names, flags) = (fitting.join(" and "), fitting.join(" or --dialect "));
        return refuse(
            "",
            format!("{names} read this pod differently; pass --dialect {flags}"),
        );
    }
    Ok(readings.into_iter().nth(owner.unwrap_or(0)))
}

fn fitting<'a>(pod: &Value, options: &'a Options) -> Outcome<Vec<&'a str>> {
    let others = || {
        options
            .dialects
            .iter()
            .filter(|(name, _)| *name != SHORT_FORM)
    };
    let mut used = resource_names(pod);
    used.retain(|resource| others().any(|(_, dialect)| dialect.has_name(resource)));
    if used.is_empty() {
        // The short form runs as it is, so it is converted only on request. Beside it, any other
        // extended resource may name its class, which only the cluster can tell.
        let is_short =
            |name: &String| (options.dialects.get(SHORT_FORM)).is_some_and(|it| it.has_name(name));
        let is_alone = extended_resources(pod).iter().all(is_short);
        let chosen = options.dialect.as_deref().filter(|_| is_alone);
        return Ok(Vec::from_iter(chosen.filter(|name| *name == SHORT_FORM)));
    }
    let fitting = others().filter(|(_, dialect)| used.iter().all(|name| dialect.has_name(name)));
    let fitting: Vec<_> = fitting.map(|(name, _)| name).collect();
    if fitting.is_empty() {
        let used = Vec::from_iter(used).join(", ");
        return refuse(
            "",
            format!("no one dialect has all of {used}; use one system's names"),
        );
    }
    Ok(fitting)
}

pub fn resource_names(pod: &Value) -> BTreeSet<&str> {
    let containers = CONTAINER_LISTS
        .iter()
        .flat_map(|list| items(&pod["spec"][list]));
    let amounts = containers.flat_map(|container| leftovers::amounts(&container["resources"]));
    amounts.map(|(_, name)| name).collect()
}

/// A warning, if the pod's memory is in a unit that depends on the other system's settings.
fn guessed_unit(pod: &Value, name: &str, options: &Options) -> Option<String> {
    let (resource, unit) = options.dialects.get(name)?.memory_unit()?;
    let is_known = options.known_units.iter().any(|known| known == name);
    let warning = format!(
        "{resource} was read in units of {unit}; if your cluster has another, \
         pass --set {name}.memoryUnit=SIZE"
    );
    (!is_known && resource_names(pod).contains(resource)).then_some(warning)
}
