//! `gpuClaimName`, which ties MIG claims to another claim's GPU.
//!
//! A constraint reaches only within one claim. So the tied claims become the requests of one, and
//! the pods' references change with them.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::DRIVER;
use serde_json::{Value, json};

use super::Claim;
use crate::claim::{Key, Kind, MOST, request_name, template_for};
use crate::object::{Fate, Object, items, items_mut, text};
use crate::pod::{self, CONTAINER_LISTS};
use crate::report::{Outcome, Remark, Report, refuse};

/// A request's name is a DNS label. A claim's may be longer.
const LONGEST_REQUEST_NAME: usize = 63;

struct Ties<'a> {
    claims: &'a BTreeMap<Key, Claim>,
    /// The templates' specs, which the merged ones start from.
    templates: BTreeMap<&'a Key, Value>,
    merged: BTreeSet<Key>,
}

/// A pod's entries in `resourceClaims` that become one.
#[derive(Default)]
struct Group {
    /// Each MIG claim's entry, and the claim.
    members: Vec<(String, Key)>,
    parent: Option<(String, Key)>,
}

pub fn merge(objects: &mut [Object], claims: &BTreeMap<Key, Claim>, report: &mut Report) {
    let templates = claims.iter().filter(|(key, _)| key.kind == Kind::Template);
    let templates = templates.map(|(key, claim)| (key, objects[claim.index].value["spec"].clone()));
    let mut ties = Ties {
        claims,
        templates: templates.collect(),
        merged: BTreeSet::new(),
    };
    ties.merge_named_claims(objects, report);

    let mut is_complete = true;
    for object in objects.iter_mut() {
        let mut needs = Vec::new();
        is_complete &= pod::edit_each(object, report, |pod, object| {
            ties.convert_pod(&mut pod["spec"], object, &mut needs)
        });
        object.needs.extend(needs);
    }
    for (key, claim) in claims.iter().filter(|_| is_complete) {
        if objects[claim.index].fate == Fate::Absorbed && !ties.merged.contains(key) {
            let problem = match &claim.parameters.parent {
                Some(name) => format!(
                    "its gpuClaimName ties it to {name:?}; add that claim, \
                     and the workloads that use both, with -f"
                ),
                None => NOT_A_PARENT.into(),
            };
            let field = format!("{}.parametersRef", key.kind.path());
            report.problem(&objects[claim.index], &Remark::new(field, problem));
        }
    }
}

const NOT_A_PARENT: &str = "it asks for a GPU in MIG mode, but no MIG claim is tied to it; \
    add the workloads that tie one with -f, or remove migEnabled";

impl Ties<'_> {
    /// Merges tied ResourceClaims into the GPU's claim. They are tied whichever pods use them.
    fn merge_named_claims(&mut self, objects: &mut [Object], report: &mut Report) {
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for (key, claim) in self.claims {
            if let (Kind::Claim, Some(name)) = (key.kind, &claim.parameters.parent) {
                let mut parent = key.clone();
                parent.name.clone_from(name);
                let member = (request_name(&key.name), key.clone());
                families.entry(parent).or_default().push(member);
            }
        }
        for (parent, members) in families {
            let Some(claim) = self.claims.get(&parent) else {
                continue;
            };
            let object = &mut objects[claim.index];
            let spec = self
                .spec(&parent, &members)
                .map_err(|e| Remark::new("spec.parametersRef", e));
            if let Some(spec) = report.check(object, spec) {
                object.change_to(Kind::Claim.with_spec(&object.value, spec));
            }
        }
    }

    /// The spec of one claim for all the `members`, each under its request's name.
    fn spec(&mut self, parent: &Key, members: &[(String, Key)]) -> Result<Value, String> {
        self.merged
            .extend(members.iter().map(|(_, key)| key).chain([parent]).cloned());
        let gpu = &self.claims[parent].parameters;
        let Some(selectors) = gpu.as_parent.as_ref().filter(|_| gpu.count == 1) else {
            return Err(format!(
                "MIG claims are tied to {:?}, which must then be for one GPU that may be in MIG mode",
                parent.name
            ));
        };
        if members.len() > MOST {
            return Err(format!(
                "more than {MOST} claims are tied to {:?}",
                parent.name
            ));
        }
        let mut names = BTreeSet::new();
        for (name, key) in members {
            if name.len() > LONGEST_REQUEST_NAME || !names.insert(name) {
                return Err(format!(
                    "{:?} cannot be a request's name: as {name:?} it is taken, or longer than \
                     {LONGEST_REQUEST_NAME} characters; rename that claim",
                    key.name
                ));
            }
        }
        let members = members
            .iter()
            .map(|(name, key)| (name.as_str(), &self.claims[key].parameters));
        let requests = members
            .clone()
            .map(|(name, own)| own.request(name, selectors));
        let configs: Vec<_> = members.map(|(name, own)| (name, &own.config)).collect();
        let mut spec = super::spec(requests.collect(), &configs);
        spec["devices"]["constraints"] = json!([{"matchAttribute": format!("{DRIVER}/uuid")}]);
        Ok(spec)
    }

    fn convert_pod(
        &mut self,
        spec: &mut Value,
        object: &Object,
        needs: &mut Vec<Value>,
    ) -> Outcome {
        const FIELD: &str = "spec.resourceClaims";
        let at_field = |problem: String| Remark::new(FIELD, problem);
        for (tie, group) in self.groups(spec, &object.namespace).map_err(at_field)? {
            let entries = || group.members.iter().chain(&group.parent);
            let is_all = |kind| entries().all(|(_, key)| key.kind == kind);
            let (kind, name) = match &group.parent {
                _ if is_all(Kind::Claim) => (Kind::Claim, tie),
                Some((_, parent)) if is_all(Kind::Template) => {
                    let claim = self.spec(parent, &group.members).map_err(at_field)?;
                    let mut contents = self.templates[parent].clone();
                    contents["spec"] = claim;
                    let template = template_for(object, &parent.name, contents);
                    let name = text(&template["metadata"]["name"]).into();
                    needs.push(template);
                    (Kind::Template, name)
                }
                _ => {
                    let problem = format!(
                        "MIG claims are tied to {tie:?} by gpuClaimName; that claim and they must \
                         be in the input, and be all this pod's templates or all ResourceClaims"
                    );
                    return refuse(FIELD, problem);
                }
            };
            group.replace(spec, kind, &name)?;
        }
        Ok(())
    }

    /// The pod's tied claims, by their `gpuClaimName`.
    fn groups(&self, spec: &Value, namespace: &str) -> Result<BTreeMap<String, Group>, String> {
        let known = |entry: &Value| {
            let (key, claim) = self
                .claims
                .get_key_value(&Key::named_by(entry, namespace)?)?;
            Some((
                text(&entry["name"]).to_owned(),
                key.clone(),
                &claim.parameters,
            ))
        };
        let entries = items(&spec["resourceClaims"]).iter().filter_map(known);
        let (tied, others): (Vec<_>, Vec<_>) = entries.partition(|(.., own)| own.parent.is_some());
        let mut groups = BTreeMap::<String, Group>::new();
        for (entry, key, parameters) in tied {
            let tie = parameters.parent.clone().unwrap_or_default();
            groups.entry(tie).or_default().members.push((entry, key));
        }
        for (entry, key, parameters) in others {
            // A claim from a template is referred to by the pod's alias for it.
            let name = if key.kind == Kind::Template {
                &entry
            } else {
                &key.name
            };
            let has_members = key.kind == Kind::Claim && self.merged.contains(&key);
            match groups.get_mut(name) {
                Some(group) => group.parent = Some((entry, key)),
                None if parameters.as_whole.is_none() || has_members => {
                    return Err(format!(
                        "{entry:?} is a GPU for MIG instances, and the pod names none of them"
                    ));
                }
                None => {}
            }
        }
        Ok(groups)
    }
}

impl Group {
    /// Gives the pod one entry for the merged claim, and its containers their requests in it.
    fn replace(&self, spec: &mut Value, kind: Kind, claim: &str) -> Outcome {
        let (kept, _) = self.parent.as_ref().unwrap_or(&self.members[0]);
        let member = |entry: &Value| self.members.iter().find(|(name, _)| entry["name"] == *name);
        for list in CONTAINER_LISTS {
            for (index, container) in items_mut(spec.get_mut(list)).iter_mut().enumerate() {
                for entry in items_mut(container.pointer_mut("/resources/claims")) {
                    if let Some((name, key)) = member(entry) {
                        let request =
                            request_name(if kind == Kind::Claim { &key.name } else { name });
                        *entry = json!({"name": kept, "request": request});
                    } else if entry["name"] == *kept {
                        return refuse(
                            format!("spec.{list}[{index}].resources.claims"),
                            format!(
                                "{kept:?} is the GPU under MIG instances, which Aliquot gives to no container"
                            ),
                        );
                    }
                }
            }
        }
        let entries = items(&spec["resourceClaims"]).iter().filter_map(|entry| {
            if entry["name"] == *kept {
                return Some(json!({"name": kept, kind.field(): claim}));
            }
            member(entry).is_none().then(|| entry.clone())
        });
        spec["resourceClaims"] = entries.collect();
        Ok(())
    }
}
