//! NVIDIA's classic DRA driver, in `resource.k8s.io/v1alpha2`.
//!
//! Its classes and parameters are absorbed into the claims that refer to them.

mod parameters;
mod selector;
mod ties;

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use self::parameters::Parameters;
use crate::claim::{GROUP, Key, NO_SUITABLE_NODES};
use crate::config::{self, Config};
use crate::nvidia::NVIDIA;
use crate::object::{Fate, Object, items_mut, remove, text};
use crate::pod;
use crate::report::{Outcome, Remark, Report, Under, refuse, typed};

/// The driver's name, and its parameters' group.
const CLASSIC: &str = "gpu.resource.nvidia.com";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ClaimSpec {
    resource_class_name: String,
    parameters_ref: Option<Reference>,
    allocation_mode: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    #[serde(default)]
    api_group: String,
    kind: String,
    name: String,
}

struct Claim {
    /// Its index in the list of objects.
    index: usize,
    parameters: Parameters,
}

/// A parameters object. `parameters` is `None` if it has a problem.
struct Stored {
    index: usize,
    parameters: Option<Parameters>,
    is_used: bool,
}

#[derive(Default)]
struct Catalog {
    /// By namespace, kind and name.
    parameters: BTreeMap<[String; 3], Stored>,
    classes: BTreeSet<String>,
}

pub fn convert(objects: &mut [Object], report: &mut Report) {
    let problems = report.problems.len();
    let mut catalog = Catalog::default();
    for (index, object) in objects.iter_mut().enumerate() {
        if object.version_in(CLASSIC).is_some() {
            catalog.add_parameters(index, object, report);
            object.fate = Fate::Absorbed;
        }
    }
    for object in objects.iter_mut() {
        if is_classic(object) && object.kind() == "ResourceClass" {
            report.check(object, catalog.add_class(&object.value));
            object.fate = Fate::Absorbed;
        }
    }

    let mut claims = BTreeMap::new();
    for (index, object) in objects.iter_mut().enumerate() {
        if let Some(key) = Key::of(object).filter(|_| is_classic(object)) {
            let parameters = catalog
                .parameters_of(object, &key, report)
                .under(key.kind.path());
            if let Some(Some(parameters)) = report.check(object, parameters) {
                convert_claim(object, &key, &parameters);
                claims.insert(key, Claim { index, parameters });
            }
        }
        pod::edit_each(object, report, |pod, _| {
            items_mut(pod["spec"].get_mut("resourceClaims"))
                .iter_mut()
                .for_each(flatten_source);
            Ok(())
        });
    }
    for stored in catalog.parameters.values().filter(|stored| !stored.is_used) {
        let message = "left out, since nothing in the input refers to it";
        report.warn(
            &objects[stored.index],
            &Remark::new("metadata.name", message),
        );
    }
    // References are followed only if every claim was read. An unreadable one would look missing.
    if report.problems.len() == problems {
        ties::merge(objects, &claims, report);
    }
}

fn is_classic(object: &Object) -> bool {
    matches!(object.version_in(GROUP), Some("v1alpha2" | "v1alpha1"))
}

impl Catalog {
    fn add_parameters(&mut self, index: usize, object: &Object, report: &mut Report) {
        let is_global = object.kind() == "DeviceClassParameters";
        let namespace = if is_global { "" } else { &object.namespace };
        let stored = Stored {
            index,
            parameters: report.check(object, Parameters::read(object)),
            is_used: false,
        };
        let key = [namespace, object.kind(), object.name()].map(String::from);
        if self.parameters.insert(key, stored).is_some() {
            report.problem(
                object,
                &Remark::new("metadata.name", "it is in the input twice"),
            );
        }
    }

    fn add_class(&mut self, class: &Value) -> Outcome {
        self.classes.insert(text(&class["metadata"]["name"]).into());
        if class["driverName"] != CLASSIC {
            let problem =
                format!("only {CLASSIC} is converted, and Kubernetes has dropped this kind");
            return refuse("driverName", problem);
        }
        if !class["suitableNodes"].is_null() {
            return refuse("suitableNodes", NO_SUITABLE_NODES);
        }
        let reference: Option<Reference> = typed(&class["parametersRef"]).under("parametersRef")?;
        reference.map_or(Ok(()), |reference| self.find(&reference, "").map(drop))
    }

    fn find(&mut self, reference: &Reference, namespace: &str) -> Outcome<Option<Parameters>> {
        let Reference {
            api_group,
            kind,
            name,
        } = reference;
        if api_group != CLASSIC {
            return refuse(
                "parametersRef.apiGroup",
                format!("{api_group:?} is not {CLASSIC}"),
            );
        }
        let Some(stored) = self
            .parameters
            .get_mut(&[namespace, kind, name].map(String::from))
        else {
            let place = match namespace {
                "" => String::new(),
                _ => format!(" in the namespace {namespace:?}"),
            };
            let problem = format!("the input has no {kind} {name:?}{place}; add its file with -f");
            return refuse("parametersRef", problem);
        };
        stored.is_used = true;
        Ok(stored.parameters.clone())
    }

    fn parameters_of(
        &mut self,
        claim: &Object,
        key: &Key,
        report: &mut Report,
    ) -> Outcome<Option<Parameters>> {
        let spec: ClaimSpec = typed(key.kind.spec(&claim.value))?;
        let class = &spec.resource_class_name;
        if class != NVIDIA && !self.classes.contains(class) {
            let problem = format!("the input has no ResourceClass {class:?}; add its file with -f");
            return refuse("resourceClassName", problem);
        }
        if spec.allocation_mode.as_deref() == Some("Immediate") {
            let message = "the claim now holds nothing until a pod uses it";
            report.warn(
                claim,
                &Remark::new("allocationMode", message).under(key.kind.path()),
            );
        }
        match &spec.parameters_ref {
            Some(reference) => self.find(reference, &key.namespace),
            None => Ok(Some(Parameters::default())),
        }
    }
}

/// Converts one claim. A claim that only makes sense with others is marked as absorbed, and [`ties`]
/// merges it later.
fn convert_claim(object: &mut Object, key: &Key, parameters: &Parameters) {
    const REQUEST: &str = "gpu";
    match parameters
        .as_whole
        .as_ref()
        .filter(|_| parameters.parent.is_none())
    {
        Some(selectors) => {
            let requests = vec![parameters.request(REQUEST, selectors)];
            let spec = spec(requests, &[(REQUEST, &parameters.config)]);
            object.change_to(key.kind.with_spec(&object.value, spec));
        }
        None => object.fate = Fate::Absorbed,
    }
}

fn spec(requests: Vec<Value>, configs: &[(&str, &Config)]) -> Value {
    let mut spec = json!({"devices": {}});
    spec["devices"]["requests"] = requests.into();
    let entries = config::entries(configs);
    if !entries.is_empty() {
        spec["devices"]["config"] = entries.into();
    }
    spec
}

fn flatten_source(entry: &mut Value) {
    if let Some(Value::Object(source)) = remove(entry, "", "source") {
        for (field, name) in source {
            entry[field] = name;
        }
    }
}
