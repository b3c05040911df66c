//! Gets one pod its GPUs, and takes them back if the scheduler will not put it on their node.

use std::time::{Duration, Instant};

use aliquot_allocator::{NoFit, Placement, Want, place};
use aliquot_api::{Grant, GrantId, GrantedRequest};
use tracing::info;

use super::{NodeEntry, PodEntry, State, claim_keys};
use crate::objects::{Allocation, Key, Pod};
use crate::wants::{Named, Needs, Refusal, is_ours, needs};
use crate::writes::{Allocate, PodRef};

/// How long a scheduler that is keeping up gets to bind a pod whose claims are allocated.
const BIND_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a pod has to wait.
enum Wait {
    NoFit(NoFit),
    /// Only a node that refused it not long ago has room.
    Refused {
        until: Instant,
    },
}

impl State {
    pub(super) fn serve(&mut self, key: &Key, now: Instant) {
        self.waiting.remove(key);
        let unbound_since = self.unbound.remove(key);
        let Some(entry) = self.pods.get(key).filter(|entry| !entry.pod.dormant) else {
            return;
        };
        let Some(claims) = self.our_claims(key, &entry.pod) else {
            return;
        };
        let needs = needs(&entry.pod, &claims, &self.classes).and_then(|needs| {
            match (&needs.node, &entry.pod.node) {
                (Some(held), Some(bound)) if held != bound => Err(Refusal::TwoNodes),
                _ => Ok(needs),
            }
        });

        match needs {
            Err(refusal) => {
                self.report_waiting(key, "InvalidClaim", refusal.to_string());
                self.take_back_own_claims(key);
            }
            Ok(needs) if needs.wants.is_empty() => {
                if entry.pod.node.is_none() {
                    self.unbound
                        .insert(key.clone(), unbound_since.unwrap_or(now));
                }
                self.report_allocated(key);
            }
            Ok(Needs { wants, node }) => {
                let wants = aliquot_allocator::Pod { wants };
                match self.find_room(entry, &wants, node.as_ref(), now) {
                    Ok(placement) => {
                        let node = placement.node.clone();
                        self.grant(
                            key,
                            &node,
                            wants.wants.into_iter().zip(placement.requests).collect(),
                        );
                    }
                    Err(wait) => self.wait(key, wait),
                }
            }
        }
    }

    /// The scheduler clears an allocation only if some other node would take the pod. Otherwise
    /// the pod would hold its GPUs for as long as it cannot run.
    pub(super) fn give_up_on_unbound(&mut self, now: Instant) {
        // A scheduler that is still binding pods from before this one has yet to get to it.
        let had_its_turn = |since: Instant| {
            self.last_binding
                .is_none_or(|(at, latest)| latest > since || at + BIND_TIMEOUT <= now)
        };
        let overdue = (self.unbound.iter())
            .filter(|(_, since)| **since + BIND_TIMEOUT <= now && had_its_turn(**since))
            .filter_map(|(key, _)| Some((key, &self.pods.get(key)?.pod)))
            .filter(|(_, pod)| pod.unschedulable);
        let claims: Vec<_> = overdue
            .flat_map(|(key, pod)| claim_keys(key, pod))
            .collect();
        claims.iter().for_each(|claim| self.deallocate(claim));
    }

    /// `None` if the pod has no claim of ours, or if its claims are not all there and at rest.
    fn our_claims<'a>(&'a self, key: &Key, pod: &'a Pod) -> Option<Vec<Named<'a>>> {
        let mut claims: Vec<Named<'a>> = Vec::new();
        for entry in &pod.claims {
            let key = Key::new(&key.namespace, entry.name.as_deref()?);
            let claim = self
                .claims
                .get(&key)
                .filter(|_| !self.busy.contains_key(&key))?;
            if claim.deleting && !claim.reserved_for.contains(&pod.uid) {
                return None;
            }
            match claims.iter_mut().find(|named| named.key == key) {
                Some(named) => named.aliases.push(&entry.alias),
                None => claims.push(Named {
                    key,
                    claim,
                    aliases: vec![&entry.alias],
                }),
            }
        }
        claims.retain(|named| is_ours(named.claim, &self.classes));
        (!claims.is_empty()).then_some(claims)
    }

    /// A node that has refused the pod comes last, or two such could hide a third for ever.
    fn find_room(
        &self,
        PodEntry { pod, refusals, .. }: &PodEntry,
        wants: &aliquot_allocator::Pod,
        pinned: Option<&String>,
        now: Instant,
    ) -> Result<Placement<&String>, Wait> {
        let open = self.nodes.iter().filter(|(name, entry)| {
            entry.takes(name, pod) && pinned.is_none_or(|pinned| pinned == *name)
        });
        let among = |allowed: &dyn Fn(Option<Instant>) -> bool| {
            let nodes = open
                .clone()
                .filter(|(name, _)| allowed(refusals.until(name)));
            place(nodes.map(|(name, entry)| (name, entry.book.view())), wants)
        };
        let untried = among(&|until| until.is_none());
        if untried.is_ok() || refusals.is_empty() {
            return untried.map_err(Wait::NoFit);
        }
        among(&|until| until.is_some_and(|until| until <= now)).or_else(|_| {
            let refused = among(&|_| true).map_err(Wait::NoFit)?;
            Err(Wait::Refused {
                until: refusals.until(refused.node).unwrap_or(now),
            })
        })
    }

    /// Queues all of a pod's grants for one ledger write. The claims follow once that is stored.
    fn grant(&mut self, key: &Key, node: &str, placed: Vec<(Want, GrantedRequest)>) {
        let (Some(entry), Some(PodEntry { pod, .. })) =
            (self.nodes.get_mut(node), self.pods.get(key))
        else {
            return;
        };
        for requests in placed.chunk_by(|(a, _), (b, _)| a.claim == b.claim) {
            let grant = Grant {
                claim: requests[0].0.claim.clone(),
                requests: requests
                    .iter()
                    .map(|(_, request)| request.clone())
                    .collect(),
                releasing: false,
            };
            let id = GrantId::new(uuid::Uuid::new_v4().to_string());
            entry
                .book
                .add(id.clone(), grant.clone())
                .expect("a placement fits the view it was made on");

            let claim_key = Key::new(&key.namespace, &grant.claim.name);
            let claim = &self.claims[&claim_key];
            info!(claim = %claim_key, node, grant = %id, "allocating");
            match pod.node {
                None => self.never_bound.insert(claim_key.clone(), id.clone()),
                Some(_) => self.never_bound.remove(&claim_key),
            };
            let allocate = Allocate {
                claim: claim_key.clone(),
                version: claim.version,
                missing_finalizers: claim.missing_finalizers.clone(),
                devices: entry.device_names(&grant),
                allocation: Allocation {
                    node: node.into(),
                    id,
                    grant,
                },
                pod: PodRef {
                    key: key.clone(),
                    uid: pod.uid.clone(),
                },
                wake_kubelet: pod.node.is_some(),
            };
            self.busy.insert(claim_key, Some(Box::new(allocate)));
        }
        self.stale_nodes.insert(node.into());
    }

    fn wait(&mut self, key: &Key, wait: Wait) {
        self.waiting.insert(key.clone());
        self.take_back_own_claims(key);
        match wait {
            Wait::NoFit(no_fit) => self.report_waiting(key, "NoRoom", no_fit.to_string()),
            Wait::Refused { until } => {
                self.timers.insert((until, key.clone()));
                let cause = self.pods[key].refusals.last_cause();
                let message = format!(
                    "every node with GPUs to spare has been tried, and will be again: {cause}"
                );
                self.report_waiting(key, "NodeRejected", message);
            }
        }
    }

    /// A pod holds all its claims or none. One that only it has would tie it to a node for nothing.
    fn take_back_own_claims(&mut self, key: &Key) {
        let pod = &self.pods[key].pod;
        let mut own = claim_keys(key, pod);
        own.retain(|claim| self.claims[claim].reserved_for == [pod.uid.as_str()]);
        own.iter().for_each(|claim| self.deallocate(claim));
    }
}

impl NodeEntry {
    fn takes(&self, name: &str, pod: &Pod) -> bool {
        let Some((node, ledger)) = self.node.as_ref().zip(self.book.stored()) else {
            return false;
        };
        // A ledger that belongs to an earlier node of this name is about to be collected.
        node.is_served()
            && ledger.owner.as_ref() == Some(&node.uid)
            && pod
                .node
                .as_ref()
                .map_or_else(|| node.suits(pod), |bound| bound == name)
    }

    fn device_names(&self, grant: &Grant) -> Vec<(String, String)> {
        let devices = grant.requests.iter().flat_map(|request| {
            let gpus = request
                .gpus
                .keys()
                .filter_map(|uuid| self.book.view().gpu(uuid));
            gpus.map(|gpu| (request.name.clone(), gpu.device_name()))
        });
        devices.collect()
    }
}
