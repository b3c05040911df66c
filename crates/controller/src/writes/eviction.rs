use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::runtime::events::EventType;
use kube::{Api, Client, Config};

use super::{Failure, News, Subject, Writer};
use crate::objects::PodRef;

#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod: PodRef,
    /// These two make the event that the pod gets if it is evicted.
    pub reason: &'static str,
    pub message: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Evicted {
    Yes,
    /// A PodDisruptionBudget does not allow it now, as the API server words it.
    Protected(String),
}

/// A client for evictions. A PodDisruptionBudget refuses with a 429, which any other would retry.
pub async fn evictor() -> anyhow::Result<Client> {
    let mut config = Config::infer().await?;
    config.default_retry = false;
    Ok(config.try_into()?)
}

impl Writer {
    pub(super) async fn evict(&self, eviction: &Eviction) -> Result<Evicted, Failure> {
        let pod = &eviction.pod;
        let evicted = self.attempt(&pod.key, self.ask_to_evict(pod)).await?;
        if evicted == Evicted::Yes {
            let news = News {
                about: Subject::Pod(pod.clone()),
                type_: EventType::Warning,
                reason: eviction.reason.into(),
                message: eviction.message.clone(),
            };
            self.tell(news).await;
        }
        Ok(evicted)
    }

    async fn ask_to_evict(&self, pod: &PodRef) -> kube::Result<Evicted> {
        let same_pod = Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: None,
        };
        let params = EvictParams {
            delete_options: Some(DeleteParams::default().preconditions(same_pod)),
            ..EvictParams::default()
        };
        let pods = Api::<Pod>::namespaced(self.evictor.clone(), &pod.key.namespace);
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
}
