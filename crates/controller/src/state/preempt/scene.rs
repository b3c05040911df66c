//! One node as a preemptor finds it: what stays, what is leaving anyway, and who could be evicted.

use std::time::Instant;

use aliquot_allocator::{Node, NodeId, Resources, Supposed};
use aliquot_api::{GpuUuid, Grant, GrantedRequest};

use super::departures::{Departure, has_long_grace};
use super::protection::Cover;
use crate::objects::{self, Claim, Key, Pod};
use crate::state::State;
use crate::state::book::daemons;
use crate::suit::{Filter, Profile, Resident};
use crate::wants::Needs;

pub struct Scene<'a> {
    pub id: NodeId,
    /// In the order of their keys.
    pub candidates: Vec<Candidate<'a>>,
    /// The node has yet to let go of an earlier grant of one of the preemptor's own claims.
    pub has_own_grant: bool,
    /// A pod or a grant here is overdue, so a victim may not end either.
    pub has_overdue: bool,
    grants: Vec<(&'a Grant, Tenure)>,
    /// To other pods, at the preemptor's priority or above.
    promised: Vec<&'a [GrantedRequest]>,
    /// Those of pods that have no promise.
    holds: Vec<(GpuUuid, i32)>,
    node: &'a objects::Node,
    preemptor: &'a Profile,
    /// The pods that stay whatever happens.
    staying: Vec<&'a Profile>,
    /// What they leave of the node.
    room: Resources,
    /// In the order of their keys.
    leaving: Vec<(&'a Key, &'a Profile)>,
}

/// What a plan may count on, where grace periods are long.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// It may have any victim, and does without the pods that are slow to end.
    Usual,
    /// The same, but no victim has a long grace period.
    Quick,
    /// It has no victim, and waits for the pods that are slow to end.
    Patient,
}

/// A pod of lower priority.
pub struct Candidate<'a> {
    pub key: &'a Key,
    pub pod: &'a Resident,
    pub cover: Cover<'a>,
    /// Each GPU that it keeps booked, with the MiB that it books there.
    pub gpus: Vec<(&'a GpuUuid, u64)>,
}

/// How long a grant lasts.
enum Tenure {
    Stays,
    /// Until all of these candidates have gone. With none, it is on its way out.
    Until(Vec<usize>),
}

/// Who has gone from a scene.
#[derive(Clone, Copy)]
pub enum Gone<'a> {
    Nobody,
    /// Those that are leaving, and the candidates that are marked here.
    LeaversAnd(&'a [bool]),
}

impl Gone<'_> {
    fn includes(self, candidate: usize) -> bool {
        matches!(self, Self::LeaversAnd(evicted) if evicted[candidate])
    }
}

impl State {
    pub(super) fn scene(
        &self,
        key: &Key,
        needs: &Needs,
        id: NodeId,
        scope: Scope,
        now: Instant,
    ) -> Scene<'_> {
        let (name, entry) = (&self.fleet.names[id.index()], &self.pods[key]);
        let (site, priority) = (&self.fleet.sites[name], entry.pod.priority);
        let node = &self.around.nodes[name];
        let (protection, residents) = (&self.preemption.protection, &self.around.residents);
        let promises = &self.preemption.promises;
        let holds = site.holds.iter();
        let holds = holds.filter(|(pod, _)| !promises.contains_key(*pod));
        let promised = self.promises_on(name).map(|(_, promise)| promise);
        let promised = promised.filter(|promise| promise.priority >= priority);
        let mut scene = Scene {
            id,
            candidates: Vec::new(),
            has_own_grant: (needs.ask.claims.iter()).any(|own| site.book.has(&own.claim.uid)),
            has_overdue: false,
            grants: Vec::new(),
            promised: promised.map(|promise| &promise.requests[..]).collect(),
            holds: holds.flat_map(|(_, held)| held).cloned().collect(),
            node,
            preemptor: &entry.pod.profile,
            staying: Vec::new(),
            room: node.allocatable,
            leaving: Vec::new(),
        };

        // The room would be of no use on a node whose ledger does not take the pod's grant.
        let may_evict = scope != Scope::Patient
            && entry.refusals.may_evict(now)
            && site.book.failures().is_none();
        let departures = &self.preemption.departures;
        let filter = (entry.pod.rules.as_ref())
            .map(|rules| Filter::new(rules, &entry.pod.profile, Vec::new(), &self.around));
        for (other, pod) in residents.on(name) {
            let is_bound = (self.pods.get(other)).is_none_or(|entry| entry.pod.node.is_some());
            let is_outranked = promises.get(other).is_some_and(|p| p.priority < priority);
            let departure = departures.of_pod(&pod.profile);
            scene.has_overdue |= departure == Some(Departure::Overdue);
            let is_leaving = match departure {
                Some(Departure::Slow) => scope == Scope::Patient,
                Some(Departure::Overdue) => false,
                Some(Departure::Awaited) | None => protection.is_leaving(other, pod),
            };
            if is_leaving {
                scene.leaving.push((other, &pod.profile));
            } else if may_evict
                && is_bound
                && departure.is_none()
                && pod.profile.yields_to(priority)
                && !(scope == Scope::Quick && has_long_grace(&pod.profile))
                && !protection.is_refused(other, pod)
                && !filter.as_ref().is_some_and(|f| f.is_drawn_to(&pod.profile))
            {
                scene.candidates.push(Candidate {
                    key: other,
                    pod,
                    cover: protection.cover(pod, residents),
                    gpus: Vec::new(),
                });
            } else if is_bound || !is_outranked {
                scene.room = scene.room.saturating_sub(pod.profile.resources());
                scene
                    .staying
                    .extend((other != key).then_some(&*pod.profile));
            }
        }
        for grant in site.book.grants() {
            let tenure = match self.pods_keeping(grant, name).as_deref() {
                None => Tenure::Stays,
                Some([]) if departures.is_overdue(site.book.deadline(grant)) => {
                    scene.has_overdue = true;
                    Tenure::Stays
                }
                Some(holders) => scene.tenure(holders),
            };
            scene.add(grant, tenure);
        }
        scene
    }
}

impl<'a> Scene<'a> {
    fn tenure(&self, holders: &[(&Key, &Pod, &Claim)]) -> Tenure {
        let mut until = Vec::new();
        for (key, pod, claim) in holders {
            if (self.leaving.binary_search_by_key(key, |(key, _)| *key)).is_ok() {
                continue;
            }
            // The pod's replacement would join the claim before the pod had left it.
            let is_handed_on = !claim.generated && pod.owner.is_some();
            match (self.candidates).binary_search_by_key(key, |candidate| candidate.key) {
                Ok(at) if !is_handed_on => until.push(at),
                _ => return Tenure::Stays,
            }
        }
        Tenure::Until(until)
    }

    fn add(&mut self, grant: &'a Grant, tenure: Tenure) {
        if let Tenure::Until(holders) = &tenure {
            let booked = grant.requests.iter().filter(|request| !request.admin);
            let gpus = booked.flat_map(|request| &request.gpus);
            let gpus = gpus.map(|(gpu, booking)| (gpu, booking.memory.as_mib()));
            for at in holders {
                self.candidates[*at].gpus.extend(gpus.clone());
            }
        }
        self.grants.push((grant, tenure));
    }

    /// Whether the preemptor would find its host ports and its other resources free.
    pub fn has_the_rest(&self, gone: Gone<'_>) -> bool {
        let others = self.staying.iter().copied().chain(self.not_yet(gone));
        let wanted = &self.preemptor.other_resources;
        self.preemptor
            .fits_beside(others, self.node, wanted)
            .is_ok()
    }

    /// The candidates and the leavers that are still there.
    fn not_yet(&self, gone: Gone<'_>) -> impl Iterator<Item = &'a Profile> + Clone {
        let candidates = self.candidates.iter().enumerate();
        let spared = candidates.filter(move |(at, _)| !gone.includes(*at));
        let leaving = (self.leaving.iter()).filter(move |_| matches!(gone, Gone::Nobody));
        (spared.map(|(_, spared)| &*spared.pod.profile)).chain(leaving.map(|(_, pod)| *pod))
    }

    /// What the node would be like, whose GPUs are `now`.
    pub fn suppose(&self, now: &Node, gone: Gone<'_>) -> Supposed {
        let kept = self
            .grants
            .iter()
            .filter(|(_, tenure)| match (tenure, gone) {
                (Tenure::Stays, _) | (_, Gone::Nobody) => true,
                (Tenure::Until(holders), _) => holders.iter().any(|at| !gone.includes(*at)),
            });
        let kept = kept.flat_map(|(grant, _)| &grant.requests);

        let (mut gpus, mut holds) = (now.with_only(kept.clone()), self.holds.clone());
        for requests in &self.promised {
            // Where the promised room is not free yet, no one else may take any that is.
            if gpus.book(requests).is_err() {
                let promised = requests.iter().flat_map(|request| request.gpus.keys());
                holds.extend(promised.map(|gpu| (gpu.clone(), i32::MAX)));
            }
        }

        let taken = self.not_yet(gone).map(Profile::resources);
        let mut free = taken.fold(self.room, Resources::saturating_sub);
        let promised = self.promised.iter().copied().flatten();
        free.pods = free.pods.saturating_sub(daemons(kept.chain(promised)));
        Supposed { gpus, free, holds }
    }
}
