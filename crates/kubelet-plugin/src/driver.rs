//! The NVIDIA driver, which may come and go while the plugin runs.

use std::path::PathBuf;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{Gpu, Inventory};
use aliquot_gpu::{ContainerFiles, Installation, Nvml, Root};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::error::{Error, chain};

/// Nothing announces a driver's arrival or departure, so it is looked for this often.
const PROBE_WHILE_ABSENT: Duration = Duration::from_secs(1);
const PROBE_WHILE_PRESENT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Driver {
    host: Root,
    root: PathBuf,
    /// Why the plugin cannot start MPS daemons, whatever the driver offers.
    no_mps: Option<String>,
    nvml: watch::Sender<Option<Arc<Nvml>>>,
    inventory: watch::Sender<Inventory>,
}

impl Driver {
    /// Looks once for a driver at the host's path `root`. It need not be there.
    pub async fn start(host: Root, root: PathBuf, no_mps: Option<String>) -> Self {
        let (nvml, inventory) = Default::default();
        let driver = Self {
            host,
            root,
            no_mps,
            nvml,
            inventory,
        };
        driver.probe().await;
        driver
    }

    /// Keeps the inventory current. Never returns.
    pub async fn watch(&self) {
        loop {
            let present = self.nvml.borrow().is_some();
            tokio::time::sleep(if present {
                PROBE_WHILE_PRESENT
            } else {
                PROBE_WHILE_ABSENT
            })
            .await;
            self.probe().await;
        }
    }

    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.inventory.subscribe()
    }

    /// The host's root directory.
    pub fn host(&self) -> &Root {
        &self.host
    }

    /// The driver's files as they are now. Nothing is cached, so that no gap in them is either.
    pub fn installation(&self) -> Result<Installation, aliquot_gpu::Error> {
        let absent = || aliquot_gpu::Error::NoDriver(self.root.clone());
        Installation::find(&self.host.resolve(&self.root).ok_or_else(absent)?)
    }

    /// Fails with the reason while the driver is absent.
    pub fn nvml(&self) -> Result<Arc<Nvml>, Error> {
        let problem = || self.inventory.borrow().problem.clone().unwrap_or_default();
        let nvml = self.nvml.borrow().clone();
        nvml.ok_or_else(|| Error::NoDriver(problem()))
    }

    /// Runs blocking calls to the driver on a thread of their own.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Self, &Nvml) -> Result<T, aliquot_gpu::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (driver, nvml) = (self.clone(), self.nvml()?);
        let call = tokio::task::spawn_blocking(move || call(&driver, &nvml));
        Ok(call.await.expect("driver calls do not panic")?)
    }

    async fn probe(&self) {
        let driver = self.clone();
        let probe = tokio::task::spawn_blocking(move || {
            let (nvml, inventory) = match driver.look() {
                Ok((nvml, inventory)) => (Some(nvml), inventory),
                Err(error) => {
                    let problem = Some(chain(&error));
                    (
                        None,
                        Inventory {
                            problem,
                            ..Inventory::default()
                        },
                    )
                }
            };
            driver.nvml.send_replace(nvml);
            if *driver.inventory.borrow() != inventory {
                match &inventory.problem {
                    Some(problem) => warn!(problem, "the node is not fully usable"),
                    None => info!(gpus = inventory.gpus.len(), "found the NVIDIA driver"),
                }
                driver.inventory.send_replace(inventory);
            }
        });
        probe.await.expect("probes do not panic");
    }

    fn look(&self) -> Result<(Arc<Nvml>, Inventory), aliquot_gpu::Error> {
        let installation = self.installation()?;
        let nvml = match self.nvml() {
            Ok(nvml) => nvml,
            Err(_) => Arc::new(Nvml::open(&installation)?),
        };
        let mut inventory = nvml.inventory(&installation)?;

        // A pod stays on the node where its claim fails, so a GPU that would fail is not offered.
        let check = |gpus: &[Gpu]| {
            ContainerFiles::for_gpus(
                &self.host,
                &installation,
                &nvml,
                gpus.iter().map(|gpu| &gpu.uuid),
            )
        };
        if let Err(error) = check(&inventory.gpus) {
            inventory.problem = Some(chain(&error));
            inventory
                .gpus
                .retain(|gpu| check(slice::from_ref(gpu)).is_ok());
        }
        if let Some((driver, problem)) = inventory.driver.as_mut().zip(self.no_mps.clone()) {
            driver.mps = false;
            inventory.problem.get_or_insert(problem);
        }
        Ok((nvml, inventory))
    }
}
