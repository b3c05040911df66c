//! Who holds what. The ledgers name claims, and each claim names its pods.

use std::collections::BTreeMap;

use aliquot_api::{ClaimRef, ClaimUid, GpuUuid, Grant, GrantId};
use futures::future::try_join_all;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimConsumerReference};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::loans::Loans;
use crate::ledgers::Ledger;
use crate::lists;
use crate::share::Share;

/// Up to this many claims are asked for by name, which is quicker than a list of a large cluster's.
const FEW: usize = 64;

pub type Pods = BTreeMap<ClaimUid, Vec<String>>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub namespace: String,
    pub pods: Vec<String>,
    pub claim: String,
    pub node: String,
    /// `None` if the node no longer has it.
    pub gpu: Option<u32>,
    pub uuid: GpuUuid,
    #[serde(flatten)]
    pub share: Share,
    pub borrowed_memory_bytes: Option<u64>,
    /// When its claim last worked, if that has been idle for its timeout.
    pub idle_since: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Claim {
    metadata: Identity,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Identity {
    uid: ClaimUid,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    reserved_for: Vec<ResourceClaimConsumerReference>,
}

fn grants<'a>(
    ledgers: &'a [Ledger],
    namespace: Option<&'a str>,
) -> impl Iterator<Item = (&'a Ledger, &'a GrantId, &'a Grant)> {
    let all = ledgers.iter().flat_map(|ledger| {
        ledger
            .spec
            .grants
            .iter()
            .map(move |(id, grant)| (ledger, id, grant))
    });
    all.filter(move |(.., grant)| namespace.is_none_or(|only| only == grant.claim.namespace))
}

pub async fn pods(
    client: &Client,
    ledgers: &[Ledger],
    namespace: Option<&str>,
) -> anyhow::Result<Pods> {
    let wanted: Vec<_> = grants(ledgers, namespace)
        .map(|(.., grant)| &grant.claim)
        .collect();
    let list = |namespace, params| lists::partly::<ResourceClaim, Claim>(client, namespace, params);
    let lists = match wanted.len() {
        ..=FEW => Vec::from_iter(wanted.into_iter().map(
            |ClaimRef {
                 namespace, name, ..
             }| { list(Some(namespace.as_str()), lists::named(Some(name))) },
        )),
        _ => vec![list(namespace, ListParams::default())],
    };
    let claims = try_join_all(lists).await?.into_iter().flatten();
    let pods = claims.map(|claim| {
        let pods = claim.status.reserved_for.into_iter().map(|pod| pod.name);
        let mut pods: Vec<_> = pods.collect();
        pods.sort();
        (claim.metadata.uid, pods)
    });
    Ok(pods.collect())
}

/// One for each GPU of each request, by namespace and pod.
pub fn list(
    ledgers: &[Ledger],
    namespace: Option<&str>,
    pods: &Pods,
    loans: &Loans,
) -> Vec<Holder> {
    let mut holders = Vec::new();
    for (ledger, id, grant) in grants(ledgers, namespace) {
        // A releasing grant's claim may already be in use by new pods elsewhere, so those are not
        // shown.
        let pods = pods.get(&grant.claim.uid).filter(|_| !grant.releasing);
        for request in &grant.requests {
            holders.extend(request.gpus.iter().map(|(uuid, booking)| Holder {
                namespace: grant.claim.namespace.clone(),
                pods: pods.cloned().unwrap_or_default(),
                claim: grant.claim.name.clone(),
                node: ledger.node().into(),
                gpu: ledger.gpu(uuid).map(|gpu| gpu.index),
                uuid: uuid.clone(),
                share: Share::new(request, booking),
                borrowed_memory_bytes: loans.of(&grant.claim.uid, request.request_name(), uuid),
                idle_since:
                    (ledger.status.idle.get(id)).and_then(|at| Timestamp::from_second(*at).ok()),
            }));
        }
    }
    holders.sort_by(|a, b| a.order().cmp(&b.order()));
    holders
}

impl Holder {
    fn order(&self) -> impl Ord + '_ {
        (
            &self.namespace,
            &self.pods,
            &self.claim,
            &self.node,
            self.gpu,
        )
    }
}
