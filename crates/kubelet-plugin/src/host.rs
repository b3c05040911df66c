//! The real [`Machine`]: the driver, the MPS daemons, the shim, the CDI directory and the ledger.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use aliquot_api::{
    Bytes, ClaimRef, ClaimUid, GpuUuid, Grant, GrantId, GrantedRequest, Inventory, MigPlacement,
    Sharing,
};
use aliquot_gpu::{ContainerFiles, ShmPart};
use aliquot_shim::Shim;
use tokio::time::Instant;

use crate::checkpoint::{Daemon, OriginalSettings, Setup, SetupSpec, client_plan};
use crate::cluster::events::{Event, Events};
use crate::cluster::ledger::LedgerClient;
use crate::container::{cdi, limits};
use crate::driver::{Driver, Refusal, settings};
use crate::error::{Error, already_gone};
use crate::monitor::Sampler;
use crate::mps::{Daemons, Devices};
use crate::node::Machine;
use crate::reclaims::Reclaims;
use crate::system::calls::blocking;
use crate::system::files::write_json;

pub struct HostMachine {
    pub driver: Driver,
    pub daemons: Arc<Daemons>,
    pub events: Events,
    pub sampler: Sampler,
    pub ledger: LedgerClient,
    pub shim: Arc<Shim>,
    pub reclaims: Reclaims,
    pub cdi_dir: PathBuf,
    pub cdi_hook: PathBuf,
}

impl Machine for HostMachine {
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

    async fn check_vacant(&self, gpus: Vec<GpuUuid>) -> Result<(), Error> {
        for gpu in gpus {
            if let Some(pid) = self.sampler.outsider(&gpu).await? {
                return Err(Error::UsedFromOutside { gpu, pid });
            }
        }
        Ok(())
    }

    async fn instances(&self, gpu: &GpuUuid) -> Result<Vec<MigPlacement>, Error> {
        let gpu = gpu.clone();
        self.driver.call(move |_, nvml| nvml.instances(&gpu)).await
    }

    fn set_refusals(&self, refusals: BTreeMap<GpuUuid, Refusal>) {
        self.driver.cache().set_refusals(refusals);
    }

    async fn observe(
        &self,
        spec: &SetupSpec,
    ) -> Result<BTreeMap<GpuUuid, OriginalSettings>, Error> {
        settings::observe(&self.driver, spec).await
    }

    async fn apply(&self, id: &str, spec: &SetupSpec, shm_size: Bytes) -> Result<(), Error> {
        settings::apply(&self.driver, spec).await?;
        let Some(Daemon { scope, mut plan }) = spec.daemon().cloned() else {
            return Ok(());
        };
        let mut instance = None;
        if let SetupSpec::Instance { gpu, at, .. } = spec.clone() {
            let limit = plan.gpus.remove(&gpu).flatten();
            instance = Some((gpu.clone(), at.clone()));
            let uuid = (self.driver).call(move |_, nvml| nvml.instance_uuid(&gpu, &at));
            plan.gpus.insert(uuid.await?, limit);
        }
        // The daemon's pod is launched first, so that the rest is done while it starts.
        let installation = self.driver.call(|driver, _| driver.installation()).await?;
        let root = installation.root().host();
        self.daemons.launch(id, &scope, &plan, root).await?;

        let gpus = Vec::from_iter(spec.gpus().into_iter().cloned());
        let devices = self.driver.call(move |driver, nvml| {
            let files = ContainerFiles::for_gpus(driver.host(), &installation, nvml, &gpus)?;
            let mut of_instance = ContainerFiles::default();
            if let Some((gpu, at)) = &instance {
                of_instance.add_instance(driver.host(), &installation, nvml, gpu, at)?;
            }
            Ok(Devices {
                gpus: files.devices,
                capabilities: of_instance.devices,
            })
        });
        (self.daemons.instruct(id, plan, devices.await?, shm_size)).await
    }

    async fn failure(&self, id: &str) -> String {
        self.daemons.failure(id).await
    }

    fn record_event(&self, claims: &[ClaimRef], event: Event) {
        self.events.record_on_pods(claims, &event);
    }

    async fn wait_until_ready(&self, id: &str, deadline: Instant) -> Result<(), Error> {
        self.daemons.wait_until_ready(id, deadline).await
    }

    async fn reset(&self, id: &str) -> bool {
        self.daemons.reset(id).await
    }

    async fn shrink(&self, id: &str, shm_size: Bytes) {
        self.daemons.shrink(id, shm_size).await;
    }

    async fn undo(&self, id: &str, setup: &Setup) -> Result<(), Error> {
        if setup.spec.daemon().is_some() {
            self.daemons.stop(id).await?;
        }
        let inventory = self.driver.inventory().borrow().clone();
        // A GPU that has left the node has no settings to put back.
        let is_gone = |gpu: &GpuUuid| {
            inventory.problem.is_none() && inventory.gpus.iter().all(|other| other.uuid != *gpu)
        };
        for (gpu, original) in setup.original.iter().filter(|(gpu, _)| !is_gone(gpu)) {
            settings::restore(&self.driver, &setup.spec, gpu, *original).await?;
        }
        Ok(())
    }

    async fn publish(&self, grant: &Grant, daemons: &[Option<String>]) -> Result<(), Error> {
        let mut owned = grant.clone();
        for (request, daemon) in owned.requests.iter_mut().zip(daemons) {
            if let (Sharing::Mps(client), Some(id)) = (&mut request.sharing, daemon)
                && client.any_user
                && self.daemons.dir(id).multi_user().exists()
            {
                // The daemon serves every user, so the shim must not turn any away.
                client.audience.user = None;
            }
        }
        let gpus = self.driver.inventory().borrow().gpus.clone();
        let limits = self
            .with_shim(move |shim| limits::files(shim, &owned, &gpus))
            .await?;
        let mut requests = Vec::new();
        for ((request, daemon), limits) in grant.requests.iter().zip(daemons).zip(limits) {
            let mut files = self.driver_files(&grant.claim.uid, request).await?;
            files.mounts.extend(limits.mounts);
            files.hooks.extend(limits.hooks);
            if let (Sharing::Mps(client), Some(id)) = (&request.sharing, daemon) {
                self.daemons
                    .dir(id)
                    .add_client(&client_plan(request, client), &mut files);
            }
            requests.push((request.request_name(), files));
        }
        let path = cdi::spec_path(&self.cdi_dir, &grant.claim.uid);
        let spec = cdi::spec(&grant.claim.uid, &requests);
        blocking(move || write_json(&path, &spec)).await
    }

    async fn resize(&self, grant: &Grant) -> Result<(), Error> {
        let (shim, grant) = (self.shim.clone(), grant.clone());
        let gpus = self.driver.inventory().borrow().gpus.clone();
        Ok(blocking(move || limits::resize(&shim, &grant, &gpus)).await?)
    }

    async fn unpublish(&self, claim: &ClaimUid) -> Result<(), Error> {
        let path = cdi::spec_path(&self.cdi_dir, claim);
        let removed = tokio::fs::remove_file(&path).await.or_else(already_gone);
        removed.map_err(Error::io("remove", path))?;
        // A pod that ended with its borrower is unprepared at once, and its ledger goes with that.
        self.reclaims.report(claim).await;
        let claim = claim.clone();
        self.with_shim(move |shim| shim.remove_claim(claim.as_str()))
            .await
    }
}

impl HostMachine {
    async fn with_shim<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Shim) -> Result<T, aliquot_shim::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let shim = self.shim.clone();
        Ok(blocking(move || call(&shim)).await?)
    }

    async fn driver_files(
        &self,
        claim: &ClaimUid,
        request: &GrantedRequest,
    ) -> Result<ContainerFiles, Error> {
        let (gpus, cdi_hook) = (request.gpus.clone(), self.cdi_hook.clone());
        let shm = match &request.sharing {
            Sharing::Mps(client) => Some(ShmPart {
                request: format!("{claim}/{}", request.name),
                size: client.shm_size,
            }),
            Sharing::TimeSlicing { .. } => None,
        };
        let files = self.driver.call(move |driver, nvml| {
            let (host, installation) = (driver.host(), driver.installation()?);
            let mut files = ContainerFiles::for_gpus(host, &installation, nvml, gpus.keys())?;
            for (gpu, booking) in &gpus {
                if let Some(at) = &booking.mig {
                    files.add_instance(host, &installation, nvml, gpu, at)?;
                }
            }
            files.shm = shm.filter(|_| !installation.version().mps_shares_shm());
            files.add_cdi_hook(host, &installation, &cdi_hook);
            Ok(files)
        });
        files.await
    }
}
