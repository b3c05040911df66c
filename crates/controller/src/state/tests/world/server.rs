//! What the API server does with the controller's writes.

use aliquot_api::{GpuAllowance, GpuCatalog, NodeAllocationState};
use k8s_openapi::api::resource::v1 as resource;
use serde_json::{Value, json};

use super::{World, convert, name};
use crate::objects::{Key, PodRef};
use crate::writes::{Edit, Evicted, Failure, Notice, Outcome, Write};

impl World {
    pub fn carry_out(&mut self, write: Write) -> Outcome {
        let ledger = |world: &Self, node| {
            Box::new(convert::<NodeAllocationState, _>(world.get("ledger", node)))
        };
        match write {
            Write::CreateLedger {
                node,
                node_uid,
                fence,
            } => {
                let owner =
                    json!([{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid}]);
                self.put(
                    "ledger",
                    &node,
                    json!({"metadata": {"ownerReferences": owner}, "spec": {"grants": {}, "fence": fence}}),
                );
                Outcome::Ledger(node.clone(), Ok(ledger(self, &node)))
            }
            Write::EditLedger {
                node,
                generation,
                edits,
                ..
            } => {
                if self.get("ledger", &node)["metadata"]["generation"] != generation {
                    self.announce("ledger", &node);
                    return Outcome::Ledger(node, Err(Failure::Conflict));
                }
                self.edit("ledger", &node, |ledger| {
                    for edit in edits {
                        let grants = ledger["spec"]["grants"].as_object_mut().unwrap();
                        match edit {
                            Edit::Close(closure) => ledger["spec"]["closed"] = json!(closure),
                            Edit::Fence(mark) => ledger["spec"]["fence"] = json!(mark),
                            Edit::Add(id, grant) => {
                                drop(grants.insert(id.to_string(), json!(grant)))
                            }
                            Edit::MarkReleasing(id) => {
                                grants[id.as_str()]["releasing"] = json!(true)
                            }
                            Edit::Remove(id) => drop(grants.remove(id.as_str()).unwrap()),
                        }
                    }
                });
                Outcome::Ledger(node.clone(), Ok(ledger(self, &node)))
            }
            Write::Allocate(write) => {
                if write.nominates {
                    let node = write.allocation.node.clone();
                    self.carry_out(Write::Nominate(write.pod.clone(), Some(node)));
                }
                let status = json!({
                    "allocation": write.allocation.to_json(&write.devices, Value::Null),
                    "reservedFor": [{"resource": "pods", "name": write.pod.key.name, "uid": write.pod.uid}],
                });
                self.edit_claim(write.claim, write.version, |claim| claim["status"] = status)
            }
            Write::Deallocate { claim, version } => {
                self.edit_claim(claim, version, |claim| claim["status"] = json!({}))
            }
            Write::Void {
                claim,
                version,
                grant,
            } => self.edit_claim(claim, version, |claim| {
                claim["metadata"]["annotations"][crate::objects::VOID_GRANT] = json!(grant)
            }),
            Write::Report { pod, verdict, .. } => {
                self.verdicts.insert(name(&pod.key), verdict.clone());
                Outcome::Report(pod, Ok(verdict))
            }
            Write::Post(notice, content) => {
                let (kind, name) = match &notice {
                    Notice::Catalog => ("catalog", GpuCatalog::NAME.into()),
                    Notice::Budget(key) => ("budget", name(key)),
                    Notice::Allowance(of) => ("allowance", format!("{of}/{}", GpuAllowance::NAME)),
                };
                match content {
                    Some(spec) if kind != "budget" => self.put(kind, &name, json!({"spec": spec})),
                    Some(status) if self.has(kind, &name) => {
                        self.edit(kind, &name, |budget| budget["status"] = status)
                    }
                    _ => self.delete(kind, &name),
                }
                Outcome::Posted(notice, Ok(()))
            }
            Write::Evict(eviction) => {
                let pod = name(&eviction.pod.key);
                if std::mem::take(&mut self.fails_next_eviction) {
                    return Outcome::Eviction(eviction, Err(Failure::Error("timed out".into())));
                }
                if self.protected.contains(&pod) {
                    return Outcome::Eviction(eviction, Ok(Evicted::Protected("no".into())));
                }
                if !self.is_there(&eviction.pod) {
                    return Outcome::Eviction(eviction, Err(Failure::Conflict));
                }
                if self.get("pod", &pod)["spec"]["terminationGracePeriodSeconds"].is_null() {
                    self.delete("pod", &pod);
                } else {
                    self.edit("pod", &pod, |pod| {
                        pod["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
                    });
                }
                self.evicted.push(pod);
                Outcome::Eviction(eviction, Ok(Evicted::Yes))
            }
            Write::Nominate(pod, node) => {
                if self.is_there(&pod) {
                    self.edit("pod", &name(&pod.key), |pod| {
                        pod["status"]["nominatedNodeName"] = json!(node);
                    });
                }
                Outcome::Told
            }
            Write::NameClaims(..) => unreachable!("no pod here has a template"),
            Write::Tell(news) => {
                self.news.push(*news);
                Outcome::Told
            }
            Write::ConfirmLead => Outcome::Leads(self.leads),
        }
    }

    fn is_there(&self, pod: &PodRef) -> bool {
        let stored = self.objects.get(&("pod", name(&pod.key)));
        stored.is_some_and(|stored| stored["metadata"]["uid"] == *pod.uid)
    }

    fn edit_claim(&mut self, key: Key, version: u64, edit: impl FnOnce(&mut Value)) -> Outcome {
        let stored = self.objects.get(&("claim", name(&key)));
        if stored
            .is_none_or(|claim| claim["metadata"]["resourceVersion"] != json!(version.to_string()))
        {
            self.announce("claim", &name(&key));
            return Outcome::Claim(key, Err(Failure::Conflict));
        }
        // The reply comes first here, and the watch's event first for a ledger: either may.
        self.edit_unseen("claim", &name(&key), edit);
        let claim = convert::<resource::ResourceClaim, _>(self.get("claim", &name(&key)));
        Outcome::Claim(key, Ok(Box::new(claim)))
    }
}
