//! What `inspect` finds. `-o json` prints this as it is.

use std::collections::BTreeMap;

use aliquot_api::{Closure, ENABLED_LABEL, Restrictions, Strategies, Version};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;

use super::gpu::Gpu;
use super::holders::Holder;
use super::loans::Loans;
use super::nodes::{NodeState, Nodes};
use super::taints::Rules;
use crate::ledgers::Ledger;
use crate::pods;
use crate::share::{Share, bytes};

#[derive(Serialize)]
pub struct Report {
    /// Why no node takes new claims.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outage: Option<&'static str>,
    pub nodes: Vec<Node>,
    /// The claims that their node has yet to prepare or to unprepare.
    pub unsettled: Vec<Unsettled>,
    pub waiting: Vec<Waiting>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holders: Option<Vec<Holder>>,
    pub totals: Totals,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub driver_version: Option<Version>,
    /// What keeps all claims, or some kinds of claim, off the node.
    pub notes: Vec<String>,
    pub gpus: Vec<Gpu>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unsettled {
    pub namespace: String,
    pub claim: String,
    pub node: String,
    pub state: ClaimState,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClaimState {
    NotPrepared,
    Releasing,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Waiting {
    pub namespace: String,
    pub pod: String,
    pub reason: String,
    pub message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub gpus: usize,
    pub idle_gpus: usize,
    /// How many GPUs take no new claims.
    pub closed_gpus: usize,
    pub claims: usize,
    pub bookable_memory_bytes: u64,
    pub booked_memory_bytes: u64,
    pub borrowed_memory_bytes: u64,
    /// The claims that have been idle for their timeout, and what they book.
    pub idle_claims: usize,
    pub idle_memory_bytes: u64,
}

impl Report {
    /// With `node`, a pod that is bound to another does not count as waiting.
    pub fn new(
        ledgers: &[Ledger],
        states: &Nodes,
        rules: &Rules,
        outage: Option<&'static str>,
        pending: &[Pod],
        node: Option<&str>,
        namespace: Option<&str>,
    ) -> Self {
        let nodes = ledgers
            .iter()
            .map(|ledger| Node::new(ledger, states.get(ledger.node()), rules, outage.is_some()));
        let nodes: Vec<_> = nodes.collect();
        let mut unsettled: Vec<_> = ledgers.iter().flat_map(unsettled).collect();
        unsettled.retain(|claim| namespace.is_none_or(|only| only == claim.namespace));
        unsettled.sort();
        let could_come = |pod: &&Pod| node.zip(pods::node(pod)).is_none_or(|(a, b)| a == b);
        let mut waiting: Vec<_> = pending
            .iter()
            .filter(could_come)
            .filter_map(waiting)
            .collect();
        waiting.sort();

        let gpus = || nodes.iter().flat_map(|node| &node.gpus);
        let idle = ledgers.iter().flat_map(|ledger| {
            (ledger.status.idle.keys()).filter_map(|id| ledger.spec.grants.get(id))
        });
        let idle_requests = idle.clone().flat_map(|grant| &grant.requests);
        let idle_bookings = idle_requests.flat_map(|request| request.gpus.values());
        let totals = Totals {
            gpus: gpus().count(),
            idle_gpus: gpus()
                .filter(|gpu| gpu.requests == 0 && !gpu.is_closed())
                .count(),
            closed_gpus: gpus().filter(|gpu| gpu.is_closed()).count(),
            claims: ledgers.iter().map(|ledger| ledger.spec.grants.len()).sum(),
            bookable_memory_bytes: gpus().map(|gpu| gpu.bookable_memory_bytes).sum(),
            booked_memory_bytes: gpus().map(|gpu| gpu.booked_memory_bytes).sum(),
            borrowed_memory_bytes: 0,
            idle_claims: idle.count(),
            idle_memory_bytes: idle_bookings.map(|booking| bytes(booking.memory)).sum(),
        };
        Self {
            outage,
            nodes,
            unsettled,
            waiting,
            holders: None,
            totals,
        }
    }

    pub fn add_loans(&mut self, loans: &Loans) {
        let sums = loans.by_gpu();
        for gpu in self.nodes.iter_mut().flat_map(|node| &mut node.gpus) {
            gpu.borrowed_memory_bytes = sums.get(&gpu.uuid).copied();
        }
        self.totals.borrowed_memory_bytes = sums.into_values().fold(0, u64::saturating_add);
    }
}

fn unsettled(ledger: &Ledger) -> impl Iterator<Item = Unsettled> {
    ledger.spec.grants.iter().filter_map(|(id, grant)| {
        let state = match grant.releasing {
            true => ClaimState::Releasing,
            false if ledger.status.prepared.contains(id) => return None,
            false => ClaimState::NotPrepared,
        };
        Some(Unsettled {
            namespace: grant.claim.namespace.clone(),
            claim: grant.claim.name.clone(),
            node: ledger.node().into(),
            state,
        })
    })
}

fn waiting(pod: &Pod) -> Option<Waiting> {
    let refusal = pods::refusal(pod)?.clone();
    Some(Waiting {
        namespace: pod.namespace()?,
        pod: pod.name_any(),
        reason: refusal.reason.unwrap_or_default(),
        message: refusal.message.unwrap_or_default(),
    })
}

impl Node {
    fn new(ledger: &Ledger, state: Option<&NodeState>, rules: &Rules, has_outage: bool) -> Self {
        let inventory = &ledger.status.inventory;
        let mut notes = Vec::new();
        if state.is_some_and(|state| !state.is_ready) {
            notes.push("it is not ready, so its figures may be old".into());
        }
        if state.is_some_and(|state| !state.is_enabled) {
            notes.push(format!(
                "it takes no new claims without the label {ENABLED_LABEL}=true"
            ));
        }
        if state.is_some_and(|state| state.is_cordoned) {
            notes.push("it is cordoned, so it takes no new pods".into());
        }
        if let Some(Closure { cause, .. }) = &ledger.spec.closed {
            notes.push(format!("it takes no new claims, because {cause}"));
        }
        let restrictions = state
            .map(|state| Restrictions::of(&state.annotations))
            .transpose();
        let restrictions = restrictions
            .inspect_err(|error| notes.push(format!("it takes no new claims: {error}")));
        let Restrictions { cordon, strategies } = restrictions.ok().flatten().unwrap_or_default();
        // Each note so far is a reason why the node is closed.
        let is_closed = has_outage || !notes.is_empty();
        notes.extend(inventory.problem.clone());
        if inventory.driver.is_none() && inventory.problem.is_none() {
            notes.push("its kubelet plugin has not reported".into());
        }
        if strategies != Strategies::default() {
            notes.push(format!("it allows only {strategies}"));
        }

        let mut shares = BTreeMap::<_, Vec<_>>::new();
        let requests = ledger
            .spec
            .grants
            .values()
            .flat_map(|grant| &grant.requests);
        for request in requests.filter(|request| !request.admin) {
            for (uuid, booking) in &request.gpus {
                shares
                    .entry(uuid)
                    .or_default()
                    .push(Share::new(request, booking));
            }
        }
        let gpus = inventory.gpus.iter().map(|gpu| {
            Gpu::new(
                gpu,
                &shares.remove(&gpu.uuid).unwrap_or_default(),
                cordon.covers(gpu),
                rules.on(ledger, gpu),
                is_closed,
            )
        });
        let mut gpus: Vec<_> = gpus.collect();
        gpus.sort_by_key(|gpu| gpu.index);
        notes.extend(
            shares
                .keys()
                .map(|uuid| format!("{uuid} is booked, but is not there")),
        );
        Self {
            name: ledger.node().into(),
            driver_version: inventory
                .driver
                .as_ref()
                .map(|driver| driver.version.clone()),
            notes,
            gpus,
        }
    }
}
