use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::{Api, Client, Config};

use crate::model::{Evicted, Eviction};

/// A client for evictions. A PodDisruptionBudget refuses with a 429, which the usual client would retry.
pub async fn client() -> anyhow::Result<Client> {
    let mut config = Config::infer().await?;
    config.default_retry = false;
    Ok(config.try_into()?)
}

pub async fn evict(client: &Client, eviction: &Eviction) -> kube::Result<Evicted> {
    if eviction.is_cancelled() {
        return Ok(Evicted::Cancelled);
    }
    let pod = &eviction.pod;
    let same_pod = Preconditions {
        uid: Some(pod.uid.clone()),
        resource_version: None,
    };
    let params = EvictParams {
        delete_options: Some(DeleteParams::default().preconditions(same_pod)),
        ..EvictParams::default()
    };
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.key.namespace);
    match pods.evict(&pod.key.name, &params).await {
        Err(kube::Error::Api(status)) => {
            let mut causes = status.details.iter().flat_map(|details| &details.causes);
            match causes.find(|cause| cause.reason == "DisruptionBudget") {
                Some(cause) => Ok(Evicted::Protected(cause.message.clone())),
                None => Err(kube::Error::Api(status)),
            }
        }
        result => result.map(|_| Evicted::Yes),
    }
}
