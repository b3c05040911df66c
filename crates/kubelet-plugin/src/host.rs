//! The real [`Machine`]: the driver, the MPS daemons, the shim, the CDI directory and the ledger.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use aliquot_api::{
    Bytes, ClaimUid, GpuUuid, Grant, GrantId, GrantedRequest, Interval, Inventory, Sharing,
};
use aliquot_gpu::{ComputeMode, ContainerFiles, Programs};
use aliquot_shim::Shim;
use tokio::time::Instant;

use crate::checkpoint::{Found, Setup, write_json};
use crate::driver::Driver;
use crate::error::{Error, already_gone};
use crate::ledger::Ledger;
use crate::mps::Daemons;
use crate::need::{Need, client_plan};
use crate::node::Machine;
use crate::{cdi, limits};

pub struct Host {
    pub driver: Driver,
    pub daemons: Daemons,
    pub ledger: Ledger,
    pub shim: Arc<Shim>,
    pub cdi_dir: PathBuf,
}

impl Machine for Host {
    async fn live_grant(&self, claim: &ClaimUid) -> Result<(GrantId, Grant), Error> {
        self.ledger.live_grant(claim).await
    }

    fn inventory(&self) -> Result<Inventory, Error> {
        match self.driver.inventory().borrow().clone() {
            Inventory {
                gpus,
                problem: Some(problem),
                ..
            } if gpus.is_empty() => Err(Error::NoDriver(problem)),
            inventory => Ok(inventory),
        }
    }

    async fn observe(&self, need: &Need) -> Result<BTreeMap<GpuUuid, Found>, Error> {
        let interval = match need {
            Need::TimeSlicing { gpu, interval } if *interval != Interval::Default => Some(
                self.programs()
                    .await?
                    .time_slice(gpu)
                    .await?
                    .unwrap_or_default(),
            ),
            _ => None,
        };
        let gpus: Vec<_> = need.gpus().into_iter().cloned().collect();
        let found = self.driver.call(move |_, nvml| {
            let found = gpus.into_iter().map(|gpu| {
                let compute_mode = nvml.compute_mode(&gpu)?;
                Ok((
                    gpu,
                    Found {
                        compute_mode,
                        interval,
                    },
                ))
            });
            found.collect()
        });
        found.await
    }

    async fn apply(&self, id: &str, need: &Need, shm_size: Bytes) -> Result<(), Error> {
        match need {
            Need::TimeSlicing { gpu, interval } => {
                self.set_compute_mode(gpu, ComputeMode::Default).await?;
                if *interval != Interval::Default {
                    self.set_time_slice(gpu, *interval).await?;
                }
                Ok(())
            }
            Need::Mps { scope, plan } => {
                for gpu in plan.gpus.keys() {
                    self.set_compute_mode(gpu, ComputeMode::ExclusiveProcess)
                        .await?;
                }
                self.daemons.start(id, scope, plan, shm_size).await
            }
        }
    }

    async fn wait_until_ready(&self, id: &str, deadline: Instant) -> Result<(), Error> {
        self.daemons.wait_until_ready(id, deadline).await
    }

    async fn shrink(&self, id: &str, shm_size: Bytes) {
        self.daemons.shrink(id, shm_size).await;
    }

    async fn undo(&self, id: &str, setup: &Setup) -> Result<(), Error> {
        if let Need::Mps { .. } = setup.need {
            self.daemons.stop(id).await?;
        }
        let inventory = self.driver.inventory().borrow().clone();
        // A GPU that has left the node has no settings to put back.
        let is_gone = |gpu: &GpuUuid| {
            inventory.problem.is_none() && inventory.gpus.iter().all(|other| other.uuid != *gpu)
        };
        for (gpu, found) in setup.found.iter().filter(|(gpu, _)| !is_gone(gpu)) {
            self.set_compute_mode(gpu, found.compute_mode).await?;
            if let Some(interval) = found.interval {
                self.set_time_slice(gpu, interval).await?;
            }
        }
        Ok(())
    }

    async fn publish(&self, grant: &Grant, daemons: &[Option<String>]) -> Result<(), Error> {
        let owned = grant.clone();
        let mounts = self
            .with_shim(move |shim| limits::mounts(shim, &owned))
            .await?;
        let mut requests = Vec::new();
        for ((request, daemon), mounts) in grant.requests.iter().zip(daemons).zip(mounts) {
            let mut files = self.driver_files(request).await?;
            files.mounts.extend(mounts);
            if let (Sharing::Mps(client), Some(id)) = (&request.sharing, daemon) {
                self.daemons
                    .dir(id)
                    .add_client(&client_plan(request, client), &mut files);
            }
            requests.push((request.request_name(), files));
        }
        let path = cdi::spec_path(&self.cdi_dir, &grant.claim.uid);
        let spec = cdi::spec(&grant.claim.uid, &requests);
        let write = tokio::task::spawn_blocking(move || write_json(&path, &spec));
        write.await.expect("writing does not panic")
    }

    async fn unpublish(&self, claim: &ClaimUid) -> Result<(), Error> {
        let path = cdi::spec_path(&self.cdi_dir, claim);
        let removed = tokio::fs::remove_file(&path).await.or_else(already_gone);
        removed.map_err(Error::io("remove", path))?;
        let claim = claim.clone();
        self.with_shim(move |shim| shim.remove_claim(claim.as_str()))
            .await
    }
}

impl Host {
    async fn with_shim<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Shim) -> Result<T, aliquot_shim::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let shim = self.shim.clone();
        let call = tokio::task::spawn_blocking(move || call(&shim));
        Ok(call.await.expect("the shim's calls do not panic")?)
    }

    async fn programs(&self) -> Result<Programs, Error> {
        self.driver
            .call(|driver, _| Programs::new(driver.installation()?))
            .await
    }

    async fn driver_files(&self, request: &GrantedRequest) -> Result<ContainerFiles, Error> {
        let gpus: Vec<_> = request.gpus.keys().cloned().collect();
        let files = self.driver.call(move |driver, nvml| {
            ContainerFiles::for_gpus(driver.host(), &driver.installation()?, nvml, &gpus)
        });
        files.await
    }

    async fn set_compute_mode(&self, gpu: &GpuUuid, mode: ComputeMode) -> Result<(), Error> {
        let gpu = gpu.clone();
        self.driver
            .call(move |_, nvml| nvml.set_compute_mode(&gpu, mode))
            .await
    }

    /// Reads first, so that undoing a change that the GPU refused does not fail in the same way.
    async fn set_time_slice(&self, gpu: &GpuUuid, interval: Interval) -> Result<(), Error> {
        let programs = self.programs().await?;
        if programs.time_slice(gpu).await? != Some(interval) {
            programs.set_time_slice(gpu, interval).await?;
        }
        Ok(())
    }
}
