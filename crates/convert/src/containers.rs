//! Finds the containers that Aliquot would refuse, because of which converted requests they name.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{DRIVER, request_of};
use serde_json::Value;

use crate::claim::{Key, Kind};
use crate::object::{Fate, Object, items, text};
use crate::pod::{self, CONTAINER_LISTS};
use crate::report::{Outcome, Report, refuse};

struct Request {
    name: String,
    is_mps: bool,
    /// The indexes of the constraints that put it on the same GPU as other requests.
    ties: Vec<usize>,
}

pub fn check(objects: &mut [Object], report: &mut Report) {
    let changed = || objects.iter().filter(|object| object.fate == Fate::Changed);
    let classes = changed().filter(|object| object.kind() == "DeviceClass");
    let classes = classes
        .map(|class| (class.name(), &class.value["spec"]))
        .collect();
    let read = |object| {
        let key = Key::of(object)?;
        let requests = requests(&key.kind.spec(&object.value)["devices"], &classes);
        Some((key, requests))
    };
    let mut claims: BTreeMap<_, _> = changed().filter_map(read).collect();
    for object in changed() {
        for template in &object.needs {
            let key = Key {
                namespace: object.namespace.clone(),
                kind: Kind::Template,
                name: text(&template["metadata"]["name"]).into(),
            };
            let devices = &Kind::Template.spec(template)["devices"];
            claims.insert(key, requests(devices, &classes));
        }
    }
    for object in objects {
        pod::edit_each(object, report, |pod, object| {
            check_pod(&pod["spec"], &object.namespace, &claims)
        });
    }
}

fn requests(devices: &Value, classes: &BTreeMap<&str, &Value>) -> Vec<Request> {
    let read = |request: &Value| {
        let name = text(&request["name"]);
        let applies = |entry: &Value| {
            let listed = items(&entry["requests"]);
            listed.is_empty() || listed.iter().any(|own| request_of(text(own)) == name)
        };
        let class = classes.get(text(&request["exactly"]["deviceClassName"]));
        let owners = [devices].into_iter().chain(class.copied());
        let mut configs = owners.flat_map(|owner| items(&owner["config"]));
        let is_mps = |entry: &Value| entry["opaque"]["parameters"]["sharing"]["strategy"] == "MPS";
        let is_tie = |entry: &Value| entry["matchAttribute"] == format!("{DRIVER}/uuid");
        let constraints = items(&devices["constraints"]).iter().enumerate();
        let ties = constraints.filter(|(_, entry)| applies(entry) && is_tie(entry));
        Request {
            name: name.into(),
            is_mps: configs.any(|entry| applies(entry) && is_mps(entry)),
            ties: ties.map(|(index, _)| index).collect(),
        }
    };
    items(&devices["requests"]).iter().map(read).collect()
}

fn check_pod(spec: &Value, namespace: &str, claims: &BTreeMap<Key, Vec<Request>>) -> Outcome {
    let claim = |entry| {
        Some((
            text(Value::get(entry, "name")?),
            claims.get(&Key::named_by(entry, namespace)?)?,
        ))
    };
    let claims: BTreeMap<_, _> = items(&spec["resourceClaims"])
        .iter()
        .filter_map(claim)
        .collect();
    for list in CONTAINER_LISTS {
        for (index, container) in items(&spec[list]).iter().enumerate() {
            let mut named = BTreeMap::new();
            for entry in items(&container["resources"]["claims"]) {
                let (claim, only) = (text(&entry["name"]), text(&entry["request"]));
                let requests = claims.get(claim).into_iter().copied().flatten();
                let requests = requests.filter(|request| only.is_empty() || only == request.name);
                named.extend(requests.map(|request| ((claim, &request.name), request)));
            }
            let field = format!("spec.{list}[{index}].resources.claims");
            if named.len() > 1 && named.values().any(|request| request.is_mps) {
                return refuse(
                    field,
                    "a container that names an MPS request may name no other GPU request; \
                     use one request with a count, or a container for each",
                );
            }
            let mut ties = BTreeSet::new();
            for ((claim, _), request) in named {
                if !request.ties.iter().all(|tie| ties.insert((claim, tie))) {
                    return refuse(
                        field,
                        "a container may not name two shares of one GPU, and CUDA would use only \
                         one of them; name one request in each container",
                    );
                }
            }
        }
    }
    Ok(())
}
