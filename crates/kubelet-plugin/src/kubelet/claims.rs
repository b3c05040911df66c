//! The kubelet's calls to prepare and unprepare claims.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use aliquot_api::ClaimUid;
use futures::future::join_all;
use tonic::{Request, Response, Status};
use tracing::warn;

use super::proto::dra;
use super::proto::dra::dra_plugin_server::DraPlugin;
use crate::container::cdi;
use crate::counters::Counters;
use crate::error::chain;
use crate::host::HostMachine;
use crate::node::Node;

#[derive(Clone)]
pub struct Dra {
    pub node: Arc<Node<HostMachine>>,
    pub pool: String,
    pub counters: Counters,
}

impl Dra {
    /// Answers each claim in a task of its own, which runs to its end even if the kubelet hangs up.
    async fn for_each<F: Future<Output: Send> + Send + 'static>(
        &self,
        claims: Request<dra::Claims>,
        answer: fn(Self, ClaimUid) -> F,
    ) -> Result<HashMap<String, F::Output>, Status> {
        let claims = claims.into_inner().claims;
        let uids: Vec<_> = claims.into_iter().map(|claim| claim.uid).collect();
        let tasks = uids
            .iter()
            .map(|uid| tokio::spawn(answer(self.clone(), ClaimUid::new(uid))));
        let answers: Result<Vec<_>, _> = join_all(tasks).await.into_iter().collect();
        let answers = answers.map_err(|error| Status::internal(error.to_string()))?;
        Ok(uids.into_iter().zip(answers).collect())
    }

    async fn prepare(self, claim: ClaimUid) -> dra::PrepareResult {
        let start = Instant::now();
        let devices = match self.node.claims().prepare(&claim).await {
            Ok(devices) => devices,
            Err(error) => {
                self.counters.prepare_failures.inc();
                let error = chain(&error);
                warn!(%claim, error, "cannot prepare claim");
                return dra::PrepareResult {
                    devices: Vec::new(),
                    error,
                };
            }
        };
        if let Some(grant) = self.node.claims().grant(&claim) {
            self.counters.prepared(&grant, start.elapsed());
        }
        // One CDI device has all of a request's GPUs. The kubelet names a GPU's health after its
        // CDI device, and the API server refuses a pod's status if two have the same name.
        let mut named = HashSet::new();
        let devices = devices.into_iter().map(|device| dra::Device {
            cdi_device_ids: Vec::from_iter(
                named
                    .insert(device.request.clone())
                    .then(|| cdi::device_id(&claim, &device.request)),
            ),
            request_names: vec![device.request],
            pool_name: self.pool.clone(),
            device_name: device.name,
        });
        dra::PrepareResult {
            devices: devices.collect(),
            error: String::new(),
        }
    }

    async fn unprepare(self, claim: ClaimUid) -> dra::UnprepareResult {
        let Err(error) = self.node.claims().unprepare(&claim).await else {
            return dra::UnprepareResult::default();
        };
        let error = chain(&error);
        warn!(%claim, error, "cannot unprepare claim");
        dra::UnprepareResult { error }
    }
}

#[tonic::async_trait]
impl DraPlugin for Dra {
    async fn node_prepare_resources(
        &self,
        claims: Request<dra::Claims>,
    ) -> Result<Response<dra::PrepareResults>, Status> {
        let claims = self.for_each(claims, Self::prepare).await?;
        Ok(Response::new(dra::PrepareResults { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        claims: Request<dra::Claims>,
    ) -> Result<Response<dra::UnprepareResults>, Status> {
        let claims = self.for_each(claims, Self::unprepare).await?;
        Ok(Response::new(dra::UnprepareResults { claims }))
    }
}
