//! The NVIDIA driver, which may come and go while the plugin runs.

mod inventory;
pub mod settings;

use std::path::PathBuf;
use std::pin::pin;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aliquot_api::{Gpu, Inventory, MigMode};
use aliquot_gpu::{ContainerFiles, Installation, Nvml, Root};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use self::inventory::without_driver;
pub use self::inventory::{InventoryCache, MigRefusal, Outsiders, Refusal};
use crate::args::Args;
use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::error::{Error, chain};
use crate::system::calls::blocking;

/// Nothing announces a driver's arrival or departure, so it is looked for this often.
const SCAN_WHILE_ABSENT: Duration = Duration::from_secs(1);
const SCAN_WHILE_PRESENT: Duration = Duration::from_secs(5);

/// A scan is given this long because it may wait behind MIG changes, which take seconds.
const SCAN_OVERDUE: Duration = Duration::from_secs(20);

const LOST: &str = "it does not answer, and may have fallen off the bus";
const RELEASED: &str = "the plugin has let go of the NVIDIA driver, so that it can be replaced";

#[derive(Clone)]
pub struct Driver {
    host: Root,
    root: Option<PathBuf>,
    /// Why the plugin cannot start MPS daemons, whatever the driver offers.
    no_mps: Option<String>,
    nvml: watch::Sender<Option<Arc<Nvml>>>,
    cache: InventoryCache,
    store: CheckpointStore,
    hurry: Arc<Notify>,
    is_released: Arc<AtomicBool>,
}

impl Driver {
    /// The driver counts as absent until [`watch`](Self::watch) has scanned for it.
    pub fn new(args: &Args, no_mps: Option<String>, store: CheckpointStore) -> Self {
        Self {
            host: Root::new(&args.host_root, "/"),
            root: args.driver_root.clone(),
            no_mps,
            nvml: watch::Sender::default(),
            cache: InventoryCache::default(),
            store,
            hurry: Arc::default(),
            is_released: Arc::default(),
        }
    }

    /// Keeps the inventory current. Never returns.
    pub async fn watch(&self) {
        loop {
            let mut scan = pin!(self.scan());
            if timeout(SCAN_OVERDUE, &mut scan).await.is_err() {
                self.cache.mark_stale();
                scan.await;
            }
            let pause = match *self.nvml.borrow() {
                Some(_) => SCAN_WHILE_PRESENT,
                None => SCAN_WHILE_ABSENT,
            };
            let _ = timeout(pause, self.hurry.notified()).await;
        }
    }

    /// Brings the next scan forward.
    pub fn scan_soon(&self) {
        self.hurry.notify_one();
    }

    /// While it is released the driver counts as absent, so that every user of NVML closes it.
    pub fn set_released(&self, is_released: bool) {
        if self.is_released.swap(is_released, Ordering::Relaxed) != is_released {
            self.scan_soon();
        }
    }

    pub fn cache(&self) -> &InventoryCache {
        &self.cache
    }

    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.cache.inventory()
    }

    /// The host's root directory.
    pub fn host(&self) -> &Root {
        &self.host
    }

    /// The driver's files as they are now. They are not cached, so a missing file is found once it
    /// is back.
    pub fn installation(&self) -> Result<Installation, aliquot_gpu::Error> {
        Installation::discover(&self.host, self.root.as_deref())
    }

    /// Fails with the reason while the driver is absent.
    pub fn nvml(&self) -> Result<Arc<Nvml>, Error> {
        let problem = || self.inventory().borrow().problem.clone();
        let nvml = self.nvml.borrow().clone();
        nvml.ok_or_else(|| Error::NoDriver(problem().unwrap_or_default()))
    }

    /// Runs blocking calls to the driver on a thread of their own.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Self, &Nvml) -> Result<T, aliquot_gpu::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (driver, nvml) = (self.clone(), self.nvml()?);
        Ok(blocking(move || call(&driver, &nvml)).await?)
    }

    async fn scan(&self) {
        let driver = self.clone();
        blocking(move || {
            let found = match driver.is_released.load(Ordering::Relaxed) {
                true => Err(RELEASED.into()),
                false => driver.discover().map_err(|error| chain(&error)),
            };
            let (nvml, inventory) = match found {
                Ok((nvml, inventory)) => (Some(nvml), inventory),
                Err(problem) => (None, without_driver(problem)),
            };
            driver.nvml.send_replace(nvml);
            driver.cache.set_scan(inventory);
        })
        .await;
    }

    fn discover(&self) -> Result<(Arc<Nvml>, Inventory), aliquot_gpu::Error> {
        let installation = self.installation()?;
        let nvml = match self.nvml() {
            Ok(nvml) => nvml,
            Err(_) => Arc::new(Nvml::open(&installation)?),
        };
        // The checkpoint is read twice, because an instance may come or go while NVML is asked.
        let before = self.store.read(Checkpoint::clone);
        let mut inventory = nvml.inventory(&installation)?;
        self.store
            .read(|after| keep_admins_instances(&mut inventory.gpus, [&before, after]));

        let answered: Vec<_> = inventory.gpus.iter().map(|gpu| gpu.index).collect();
        let mut last = self.cache.last_scan();
        last.gpus
            .retain(|gpu| inventory.problem.is_some() && !answered.contains(&gpu.index));

        // A pod stays on the node where its claim fails, so a GPU that would fail is not offered.
        let check = |gpus: &[Gpu]| {
            let uuids = gpus.iter().map(|gpu| &gpu.uuid);
            ContainerFiles::for_gpus(&self.host, &installation, &nvml, uuids)
        };
        if let Err(error) = check(&inventory.gpus) {
            inventory.problem = Some(chain(&error));
            inventory.gpus.retain(|gpu| {
                let checked = check(slice::from_ref(gpu));
                if let Err(aliquot_gpu::Error::Nvml { .. }) = checked {
                    last.gpus.push(gpu.clone());
                }
                checked.is_ok()
            });
        }
        // A GPU that stops answering stays listed, so that its pods are told.
        for gpu in last.gpus {
            inventory
                .mig_profiles
                .extend(last.mig_profiles.remove_entry(&gpu.product_name));
            inventory.gpus.push(Gpu {
                unhealthy: Some(LOST.into()),
                ..gpu
            });
        }
        inventory.gpus.sort_by_key(|gpu| gpu.index);
        if let Some((driver, problem)) = inventory.driver.as_mut().zip(self.no_mps.clone()) {
            driver.mps = false;
            inventory.problem.get_or_insert(problem);
        }
        Ok((nvml, inventory))
    }
}

/// Leaves out the MIG instances that were made for claims. Those of an admin keep their GPU in MIG
/// mode.
fn keep_admins_instances(gpus: &mut [Gpu], records: [&Checkpoint; 2]) {
    for Gpu { uuid, mig, .. } in gpus {
        let Some(mig) = mig else { continue };
        for instances in [&mut mig.instances, &mut mig.unusable_instances] {
            instances.retain(|at| !records.iter().any(|record| record.created(uuid, at)));
            if !instances.is_empty() {
                mig.mode = MigMode::On;
            }
        }
    }
}
