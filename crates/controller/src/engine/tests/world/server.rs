//! What the API server does with the controller's writes.

use aliquot_api::{CONDITION, DRIVER, GpuAllowance, GpuCatalog, NodeAllocationState};
use k8s_openapi::api::resource::v1 as resource;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::scheduler::set_condition;
use super::{World, convert, name};
use crate::model::{
    DRAINABLE_LABEL, Edit, Evicted, Failure, Key, NodeUpdate, Outcome, PodPatch, PodRef,
    Replacement, Status, Write, slice_name,
};

/// A refusal as the API server sends it, read as the controller reads it.
fn answer(code: u16, message: &str, field: Option<&str>) -> Failure {
    let causes = Value::from_iter(field.map(|field| json!({"field": field, "message": message})));
    let status = json!({"code": code, "message": message, "details": {"causes": causes}});
    from_value::<kube::core::Status>(status).unwrap().into()
}

fn patch_pod(pod: &mut Value, patch: PodPatch) {
    match patch {
        PodPatch::Nominate(node) => pod["status"]["nominatedNodeName"] = json!(node),
        PodPatch::Annotate(annotations) => {
            for (key, value) in annotations.as_object().unwrap() {
                pod["metadata"]["annotations"][key] = value.clone();
            }
        }
        PodPatch::NameClaims(_) => unreachable!("no pod here has a template"),
        PodPatch::Drainable(is_so) => {
            let labels = pod["metadata"]["labels"].as_object_mut().unwrap();
            labels.remove(DRAINABLE_LABEL);
            labels.extend(is_so.then(|| (DRAINABLE_LABEL.into(), json!("true"))));
        }
        PodPatch::Wake => {
            pod["metadata"]["annotations"]["aliquot.dev/plugin-returned"] = json!("now")
        }
    }
}

impl World {
    pub fn carry_out(&mut self, write: Write) -> Outcome {
        let ledger = |world: &Self, node| {
            Box::new(convert::<NodeAllocationState, _>(world.get("ledger", node)))
        };
        match write {
            Write::CreateLedger(new) => {
                let node = new.metadata.name.clone().unwrap();
                if self.has("ledger", &node) {
                    self.announce("ledger", &node);
                    return Outcome::Ledger(node, Err(answer(409, "already exists", None)));
                }
                self.put("ledger", &node, json!(new));
                Outcome::Ledger(node.clone(), Ok(ledger(self, &node)))
            }
            Write::EditLedger(node, base, edits) => {
                if let Err(failure) = self.admit_ledger_patch(&node, &base.uid, base.number) {
                    self.announce("ledger", &node);
                    return Outcome::Ledger(node, Err(failure));
                }
                self.edit("ledger", &node, |ledger| {
                    for edit in edits {
                        let grants = ledger["spec"]["grants"].as_object_mut().unwrap();
                        match edit {
                            Edit::Close(closure) => ledger["spec"]["closed"] = json!(closure),
                            Edit::Fence(mark) => ledger["spec"]["fence"] = json!(mark),
                            Edit::Add(id, grant) | Edit::Resize(id, grant) => {
                                drop(grants.insert(id.to_string(), json!(grant)))
                            }
                            Edit::MarkReleasing(id, by) => {
                                grants[id.as_str()]["releasing"] = json!(true);
                                grants[id.as_str()]["releaseBy"] = json!(by);
                            }
                            Edit::Remove(id) => drop(grants.remove(id.as_str()).unwrap()),
                        }
                    }
                });
                Outcome::Ledger(node.clone(), Ok(ledger(self, &node)))
            }
            Write::Allocate(write) => {
                if write.nominates {
                    let patch = PodPatch::Nominate(Some(write.allocation.node.clone()));
                    self.carry_out(Write::PatchPod(write.pod.clone(), patch));
                }
                let status = json!({
                    "allocation": write.allocation.to_json(&write.devices, Value::Null),
                    "reservedFor": [{"resource": "pods", "name": *write.pod.key.name, "uid": write.pod.uid}],
                });
                self.edit_claim(write.claim, write.version, |claim| claim["status"] = status)
            }
            Write::Deallocate(claim, version) => {
                self.edit_claim(claim, version, |claim| claim["status"] = json!({}))
            }
            Write::Void(claim, version, grant) => self.edit_claim(claim, version, |claim| {
                claim["metadata"]["annotations"][crate::model::VOID_GRANT] = json!(grant)
            }),
            Write::RecordResize(it) => {
                let devices = it.status.to_json(&it.node, &it.device);
                let devices = json!(self.keeps_device_status.then_some(devices));
                let edit = |claim: &mut Value| claim["status"]["devices"] = devices;
                match self.edit_claim(it.claim.clone(), it.version, edit) {
                    Outcome::Claim(_, result) => Outcome::Resize(it, result),
                    _ => unreachable!("a claim was edited"),
                }
            }
            Write::SetCondition(pod, condition, _) => {
                if let Err(failure) = self.admit_pod_patch(&pod) {
                    return Outcome::Condition(pod, Err(failure));
                }
                let status = if condition.allocated { "True" } else { "False" };
                let written = json!({"type": CONDITION, "status": status,
                    "reason": condition.reason, "message": condition.message});
                self.edit("pod", &name(&pod.key), |pod| set_condition(pod, written));
                self.conditions.insert(name(&pod.key), condition.clone());
                Outcome::Condition(pod, Ok(condition))
            }
            Write::Publish(object, content) => {
                let (kind, name) = match &object {
                    Status::Catalog => ("catalog", GpuCatalog::NAME.into()),
                    Status::Budget(key) => ("budget", name(key)),
                    Status::Allowance(of) => ("allowance", format!("{of}/{}", GpuAllowance::NAME)),
                };
                match content {
                    Some(spec) if kind != "budget" => self.put(kind, &name, json!({"spec": spec})),
                    Some(status) if self.has(kind, &name) => {
                        self.edit(kind, &name, |budget| budget["status"] = status)
                    }
                    _ => self.delete(kind, &name),
                }
                Outcome::Published(object, Ok(()))
            }
            Write::Evict(eviction) => {
                let pod = name(&eviction.pod.key);
                if eviction.is_cancelled() {
                    return Outcome::Eviction(eviction, Ok(Evicted::Cancelled));
                }
                if std::mem::take(&mut self.fails_next_eviction) {
                    return Outcome::Eviction(eviction, Err(Failure::Error("timed out".into())));
                }
                if self.protected.contains(&pod) {
                    return Outcome::Eviction(eviction, Ok(Evicted::Protected("no".into())));
                }
                if !self.is_there(&eviction.pod) {
                    let failure = answer(409, "precondition failed", None);
                    return Outcome::Eviction(eviction, Err(failure));
                }
                if self.get("pod", &pod)["spec"]["terminationGracePeriodSeconds"].is_null() {
                    self.delete("pod", &pod);
                } else {
                    self.terminate(&pod);
                }
                self.evicted.push(pod);
                self.evictions.push(eviction.clone());
                Outcome::Eviction(eviction, Ok(Evicted::Yes))
            }
            Write::PatchPod(pod, patch) => {
                if self.is_there(&pod) {
                    self.edit("pod", &name(&pod.key), |pod| patch_pod(pod, patch));
                }
                Outcome::Done
            }
            Write::DaemonBudget(exists) => {
                let name = format!("{}/{}", super::OWN_NAMESPACE, crate::model::DAEMON_BUDGET);
                match exists {
                    true => self.put("pdb", &name, json!({})),
                    false => self.delete("pdb", &name),
                }
                Outcome::Done
            }
            Write::ReadReplacement(pod, claims) => {
                let read = self.is_there(&pod).then(|| {
                    let claims = claims.iter().map(|key| self.get("claim", &name(key)));
                    let claims = claims.map(convert::<resource::ResourceClaim, _>).collect();
                    let pod = from_value(self.get("pod", &name(&pod.key)).clone());
                    Box::new(Replacement::new(pod.unwrap(), claims))
                });
                Outcome::Replacement(pod, read)
            }
            Write::Event(event) => {
                self.events.push(*event);
                Outcome::Done
            }
            Write::ConfirmLead => Outcome::Leads(self.leads),
            Write::UpdateNode(update) => {
                self.update_node(&update);
                Outcome::NodeUpdate(update.node)
            }
        }
    }

    fn update_node(&mut self, update: &NodeUpdate) {
        let (node, slice) = (&update.node, slice_name(&update.node));
        let spec = json!({"driver": DRIVER, "nodeName": node});
        match (update.has_slice, self.has("slice", &slice)) {
            (Some(true), false) => self.put("slice", &slice, json!({"spec": spec})),
            (Some(false), true) => self.delete("slice", &slice),
            _ => {}
        }
        let Some(patch) = (update.annotations.as_ref()).filter(|_| self.has("node", node)) else {
            return;
        };
        let version = &patch["metadata"]["resourceVersion"];
        if !version.is_null() && *version != self.get("node", node)["metadata"]["resourceVersion"] {
            return self.announce("node", node);
        }
        self.edit("node", node, |node| {
            let annotations = &mut node["metadata"]["annotations"];
            for (key, value) in patch["metadata"]["annotations"].as_object().unwrap() {
                annotations[key] = value.clone();
            }
            let annotations = annotations.as_object_mut().unwrap();
            annotations.retain(|_, value| !value.is_null());
        });
    }

    /// A JSON patch is applied, and so its tests are made, before admission sees the result.
    fn admit_ledger_patch(&self, node: &str, uid: &str, generation: i64) -> Result<(), Failure> {
        if !self.has("ledger", node) {
            return Err(answer(404, "not found", None));
        }
        let metadata = &self.get("ledger", node)["metadata"];
        if metadata["uid"] != uid || metadata["generation"] != generation {
            let message = "the server rejected our request due to an error in our request";
            return Err(answer(422, message, None));
        }
        if self.refused_ledgers.contains(node) {
            return Err(answer(422, "a policy denied request", Some("")));
        }
        Ok(())
    }

    fn admit_pod_patch(&self, pod: &PodRef) -> Result<(), Failure> {
        match (self.has("pod", &name(&pod.key)), self.is_there(pod)) {
            (false, _) => Err(answer(404, "not found", None)),
            (true, false) => Err(answer(422, "field is immutable", Some("metadata.uid"))),
            (true, true) => Ok(()),
        }
    }

    /// Deletes a pod that has a grace period. It stays until the test removes it.
    pub fn terminate(&mut self, pod: &str) {
        let now = self.time_of_day();
        self.edit("pod", pod, |pod| {
            let grace = pod["spec"]["terminationGracePeriodSeconds"].clone();
            let end = Timestamp::from_second(now + grace.as_i64().unwrap()).unwrap();
            pod["metadata"]["deletionTimestamp"] = json!(end.to_string());
            pod["metadata"]["deletionGracePeriodSeconds"] = grace;
        });
    }

    fn is_there(&self, pod: &PodRef) -> bool {
        let stored = self.objects.get(&("pod", name(&pod.key)));
        stored.is_some_and(|stored| stored["metadata"]["uid"] == *pod.uid)
    }

    fn edit_claim(&mut self, key: Key, version: u64, edit: impl FnOnce(&mut Value)) -> Outcome {
        let stored = self.objects.get(&("claim", name(&key)));
        let version = version.to_string();
        if stored.is_none_or(|claim| claim["metadata"]["resourceVersion"] != version) {
            self.announce("claim", &name(&key));
            return Outcome::Claim(key, Err(answer(409, "the object has been modified", None)));
        }
        // The reply comes first here, and the watch's event first for a ledger: either may.
        self.edit_unseen("claim", &name(&key), edit);
        let claim = convert::<resource::ResourceClaim, _>(self.get("claim", &name(&key)));
        Outcome::Claim(key, Ok(Box::new(claim)))
    }
}
