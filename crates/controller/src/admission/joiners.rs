//! Reviews of pods that name several claims.
//!
//! If other pods have had those allocated, the pod starts without the allocator, which would have
//! held it to its classes' maximums.

use std::collections::BTreeSet;

use aliquot_api::{Charge, Guarded, Measure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::core::DynamicObject;
use kube::{Api, Client, ResourceExt};

use super::cluster::Cluster;
use super::review::Admitted;
use crate::objects::Claim;
use crate::wants::{self, Offer};

/// What the claims that the pod names hold. One that is missing holds nothing yet.
pub async fn held(client: Client, pod: Option<&DynamicObject>) -> Charge {
    let Some((pod, namespace)) = pod.and_then(|pod| Some((pod, pod.namespace()?))) else {
        return Charge::default();
    };
    let api = Api::<Guarded<ResourceClaim>>::namespaced(client, &namespace);
    let entries = pod.data["spec"]["resourceClaims"]
        .as_array()
        .into_iter()
        .flatten();
    let names: BTreeSet<_> = entries
        .filter_map(|it| it["resourceClaimName"].as_str())
        .collect();
    let mut claims = Vec::new();
    for name in names {
        if let Ok(Guarded(Ok(claim))) = api.get(name).await {
            claims.push(Claim::from(claim));
        }
    }
    wants::held(&claims)
}

pub fn check(cluster: &Cluster, held: &Charge) -> anyhow::Result<Admitted> {
    let mut offer = Offer::default();
    for (measure, _) in held.iter() {
        if let Measure::Class(name) = measure {
            offer
                .classes
                .extend(cluster.class(&name).map(|class| (name, class)));
        }
    }
    offer.check_maximums(held)?;
    Ok(Admitted::default())
}
