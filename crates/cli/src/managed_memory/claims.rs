//! Finds the running claims that were granted under the opposite default, and how to reallocate
//! each.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};

use aliquot_api::Grant;
use anyhow::Context;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::ListParams;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::workload::Workload;
use crate::cluster::controller;
use crate::ledgers;

pub struct Difference {
    /// The claim's namespace and name.
    pub claim: String,
    pub remedy: Remedy,
}

/// What gets a claim allocated anew.
#[derive(Debug, PartialEq)]
pub enum Remedy {
    Roll(Workload),
    RecreatePod(String),
    /// A shared claim stays allocated while any pod uses it, so rolling its pods would change
    /// nothing.
    StopAllPods,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Roll(workload) => write!(f, "restart {workload}"),
            Self::RecreatePod(pod) => write!(f, "recreate pod {pod}"),
            Self::StopAllPods => f.write_str("stop all of its pods at once"),
        }
    }
}

/// By UID.
type Objects = BTreeMap<String, ObjectMeta>;

pub async fn differing(client: &Client, enabled: bool) -> anyhow::Result<Vec<Difference>> {
    let ledgers = ledgers::read(client, None).await?;
    let grants = ledgers
        .into_iter()
        .flat_map(|ledger| ledger.spec.grants.into_values());
    let grants: Vec<_> = grants.filter(|grant| differs(grant, enabled)).collect();
    if grants.is_empty() {
        return Ok(Vec::new());
    }

    let (claims, pods, sets) = tokio::try_join!(
        list::<ResourceClaim>(client),
        list::<Pod>(client),
        list::<ReplicaSet>(client)
    )?;
    let objects = Objects::from_iter(claims.into_iter().chain(pods).chain(sets));
    let differences = grants.iter().filter_map(|grant| {
        Some(Difference {
            claim: grant.claim.to_string(),
            remedy: remedy(objects.get(grant.claim.uid.as_str())?, &objects)?,
        })
    });
    let mut differences: Vec<_> = differences.collect();
    differences.sort_by(|a, b| a.claim.cmp(&b.claim));
    Ok(differences)
}

fn differs(grant: &Grant, enabled: bool) -> bool {
    let mut requests = grant.requests.iter();
    !grant.releasing
        && requests
            .any(|request| request.follows_managed_default() && request.is_managed() != enabled)
}

async fn list<K>(client: &Client) -> anyhow::Result<Objects>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let objects = Api::<K>::all(client.clone());
    let objects = objects.list_metadata(&ListParams::default()).await;
    let objects = objects.with_context(|| format!("cannot list the {}", K::plural(&())))?;
    let by_uid = objects
        .into_iter()
        .filter_map(|o| Some((o.metadata.uid.clone()?, o.metadata)));
    Ok(by_uid.collect())
}

/// `None` if the claim is about to be released anyway.
fn remedy(claim: &ObjectMeta, objects: &Objects) -> Option<Remedy> {
    let Some(owner) = controller(claim).filter(|owner| owner.kind == "Pod") else {
        return Some(Remedy::StopAllPods);
    };
    let pod = (objects.get(&owner.uid)).filter(|pod| pod.deletion_timestamp.is_none())?;
    let top = controller(pod).and_then(|owner| match owner.kind.as_str() {
        "ReplicaSet" => controller(objects.get(&owner.uid)?),
        _ => Some(owner),
    });
    let workload = top.and_then(|owner| Workload::new(pod.namespace.as_deref()?, owner));
    Some(workload.map_or_else(|| Remedy::RecreatePod(owner.name.clone()), Remedy::Roll))
}
