//! Looks for the node on which making room for a pod does the least harm.

use std::mem::take;
use std::time::Instant;

use aliquot_allocator::NodeId;

use super::Plan;
use super::departures::Departure;
use super::scene::Scope;
use super::victims::{Miss, Trials};
use crate::objects::Key;
use crate::state::fleet::Site;
use crate::state::{PodEntry, State};
use crate::wants::Needs;

/// How many nodes' plans are compared.
const SHORTLIST: usize = 16;

/// What a hunt costs even if it asks about no node.
pub const LEAST_WORK: usize = 20;

/// A hunt that has done this much tries no further node. It covers 5,000 with ordinary claims.
const MOST_WORK: usize = 20_000;

/// One pass over the cluster costs a unit of work for this many nodes.
const NODES_PER_UNIT: usize = 50;

/// A node, after the lowest priority of its pods with claims. `None` if room may come free anyway.
type Lead = (Option<i32>, NodeId);

impl State {
    /// Notes in the pod's prospects how it went.
    pub(super) fn hunt(&mut self, key: &Key, needs: &Needs, now: Instant) -> Option<Plan> {
        self.preemption.debt += LEAST_WORK + self.fleet.names.len() / NODES_PER_UNIT;
        let has_hope = self.may_preempt(key)
            && (self.search(key, needs)).is_some_and(|mut search| search.could_ever_fit());
        let found = if has_hope {
            let leads = self.leads(needs.ask.priority);
            self.plan_among(key, needs, leads, now)
        } else {
            Err(Miss::NoRoom)
        };

        let epoch = self.epoch();
        let node = found.as_ref().ok().map(|plan| plan.placement.node);
        let PodEntry {
            prospects,
            refusals,
            ..
        } = &mut **self.pods.get_mut(key)?;
        let alarms = self.preemption.alarm.into_iter();
        self.preemption.alarm = alarms.chain(refusals.next_lapse(now)).min();
        prospects.node = node.map(|id| self.fleet.names[id.index()].clone());
        prospects.failed_at = found.is_err().then_some(epoch);
        prospects.miss = found.as_ref().err().copied().unwrap_or_default();
        found.ok()
    }

    pub(super) fn hunt_on(
        &mut self,
        key: &Key,
        needs: &Needs,
        node: &str,
        now: Instant,
    ) -> Option<Plan> {
        let lead = (None, self.fleet.id(node)?);
        self.plan_among(key, needs, vec![lead], now).ok()
    }

    /// The nodes that have a pod below `priority`, or where room may come free. The likeliest come first.
    fn leads(&mut self, priority: i32) -> Vec<Lead> {
        self.preemption.debt += self.fleet.names.len() / 10;
        let lead = |(node, site): (&String, &Site)| {
            let (mut has_lower, mut lowest) = (false, Some(i32::MAX));
            for (_, resident) in self.around.residents.on(node) {
                let profile = &resident.profile;
                has_lower |= profile.terminating || profile.yields_to(priority);
                if profile.has_claims {
                    let departure = self.preemption.departures.of_pod(profile);
                    let stays = departure != Some(Departure::Awaited);
                    lowest = lowest.min(stays.then_some(profile.priority));
                }
            }
            // Room may be on its way whose pod has gone, or that is more than another was promised.
            let is_in_flux = !site.book.is_idle()
                || self.awaits_release(node)
                || self.promises_on(node).next().is_some();
            let lead = (lowest.filter(|_| !is_in_flux), self.fleet.id(node)?);
            (has_lower || is_in_flux).then_some(lead)
        };
        let mut leads: Vec<_> = self.fleet.sites.iter().filter_map(lead).collect();
        leads.sort_unstable();
        leads
    }

    fn plan_among(
        &mut self,
        key: &Key,
        needs: &Needs,
        mut leads: Vec<Lead>,
        now: Instant,
    ) -> Result<Plan, Miss> {
        let search = self.search(key, needs).ok_or(Miss::NoRoom)?;
        leads.retain(|(_, id)| search.would_run_on(*id, now));
        let usual = self.best_plan(key, needs, &leads, Scope::Usual, now);
        if usual.as_ref().is_ok_and(|plan| !plan.has_slow_victim) {
            return usual;
        }
        // A victim that may take long is no better than a slow pod that is on its way already.
        let departing = &self.preemption.departures.nodes;
        let mut slow = leads.clone();
        slow.retain(|(_, id)| departing.contains(&self.fleet.names[id.index()]));
        let Ok(mut patient) = self.best_plan(key, needs, &slow, Scope::Patient, now) else {
            return usual;
        };
        patient.is_doubtful = true;
        let quick = usual.and_then(|_| self.best_plan(key, needs, &leads, Scope::Quick, now));
        Ok(quick.unwrap_or(patient))
    }

    fn best_plan(
        &mut self,
        key: &Key,
        needs: &Needs,
        leads: &[Lead],
        scope: Scope,
        now: Instant,
    ) -> Result<Plan, Miss> {
        // It is taken out because the scenes borrow all the rest.
        let mut cluster = take(&mut self.fleet.cluster);
        let mut trials = Trials::new(&mut cluster, &needs.ask);
        let (mut plans, mut miss) = (Vec::<Plan>::new(), Miss::NoRoom);
        for &(lowest, id) in leads {
            let is_unbeatable =
                |plan: &Plan| !plan.is_doubtful && plan.harm.1 <= 1 && plan.harm.0 <= lowest;
            if plans.len() == SHORTLIST
                || trials.work > MOST_WORK
                || plans.iter().any(is_unbeatable)
            {
                break;
            }
            // In a busy cluster, nodes that pods are leaving would fill the list by themselves.
            if lowest.is_none() && plans.len() >= SHORTLIST / 2 {
                continue;
            }
            match trials.plan(&self.scene(key, needs, id, scope, now)) {
                Ok(plan) => plans.push(plan),
                Err(here) => miss = miss.max(here),
            }
        }
        self.preemption.debt += trials.work;
        self.fleet.cluster = cluster;
        let best =
            (plans.into_iter()).min_by_key(|plan| (plan.is_doubtful, plan.harm, !plan.is_ready));
        best.ok_or(miss)
    }
}
