//! A machine that only keeps notes, and on which the plugin can die at any step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aliquot_api::{
    Bytes, ClaimRef, ClaimUid, GpuUuid, Grant, GrantId, Interval, Inventory, MigPlacement,
};
use aliquot_shim::ResizeError;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::checkpoint::{OriginalSettings, Setup, SetupSpec};
use crate::cluster::events::Event;
use crate::driver::{InventoryCache, Refusal};
use crate::error::Error;
use crate::node::Machine;

#[derive(Default)]
pub struct Notes {
    pub ledger: BTreeMap<GrantId, Grant>,
    pub no_driver: bool,
    pub daemons_fail: bool,
    pub daemons_hang: bool,
    /// The setups in force, each with the size of its `/dev/shm`.
    pub applied: BTreeMap<String, (SetupSpec, Bytes)>,
    /// The daemons that have been reset.
    pub resets: Vec<String>,
    pub resets_fail: bool,
    pub published: BTreeSet<ClaimUid>,
    /// The memory limit of each share. Like a share's files, it outlives a second publication.
    pub limits: BTreeMap<(ClaimUid, GpuUuid), Bytes>,
    /// What each share uses of a GPU.
    pub used: BTreeMap<GpuUuid, Bytes>,
    /// The GPUs refuse when MIG or an interval is to be set up, or undone.
    pub refuses_to_make: bool,
    pub refuses_to_undo: bool,
    pub cache: InventoryCache,
    pub outsider: Option<u32>,
    /// How many more steps the plugin lives for. There is one before and one after each change.
    pub steps_left: Option<usize>,
    pub is_dead: bool,
    pub recorded: Vec<(Vec<String>, Event)>,
}

#[derive(Clone, Default)]
pub struct Fake(Arc<Mutex<Notes>>);

impl Fake {
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap()
    }

    async fn step(&self) {
        let is_dead = {
            let mut notes = self.notes();
            notes.is_dead |= notes.steps_left == Some(0);
            notes.steps_left = notes.steps_left.map(|left| left.saturating_sub(1));
            notes.is_dead
        };
        if is_dead {
            std::future::pending().await
        }
    }

    async fn change(&self, change: impl FnOnce(&mut Notes)) -> Result<(), Error> {
        self.step().await;
        change(&mut self.notes());
        self.step().await;
        Ok(())
    }
}

fn refuse(spec: &SetupSpec, refuses: bool) -> Result<(), Error> {
    match spec {
        SetupSpec::MigMode { gpu } | SetupSpec::Instance { gpu, .. } if refuses => {
            Err(Error::MigRefused {
                gpu: gpu.clone(),
                why: "it is in use".into(),
                is_busy: true,
            })
        }
        SetupSpec::TimeSlicing { gpu, interval } if refuses && *interval != Interval::Default => {
            Err(Error::IntervalRefused {
                gpu: gpu.clone(),
                why: "it is not supported".into(),
            })
        }
        _ => Ok(()),
    }
}

impl Machine for Fake {
    async fn live_grant(&self, claim: &ClaimUid) -> Result<(GrantId, Grant), Error> {
        let mut grants = self.notes().ledger.clone().into_iter();
        grants
            .find(|(_, g)| g.claim.uid == *claim && !g.releasing)
            .ok_or(Error::NoGrant)
    }

    fn inventory(&self) -> Result<Inventory, Error> {
        if self.notes().no_driver {
            return Err(Error::NoDriver("no driver".into()));
        }
        let gpus = [0, 1].map(|index| {
            json!({"uuid": format!("GPU-{index}"), "index": index, "productName": "", "brand": "",
                "architecture": "", "cudaComputeCapability": "9.0", "pciBusId": "",
                "memory": "81Gi", "bookableMemory": "80Gi", "mig": {"mode": "OnDemand"}})
        });
        let profile = |name, size, starts: &[u8]| json!({"name": name, "memory": "1Gi", "compute": 14, "size": size, "starts": starts, "most": 2});
        let profiles = json!({"": [profile("1g", 1, &[0, 1]), profile("2g", 2, &[0])]});
        let scan = json!({"gpus": gpus, "migProfiles": profiles});
        let cache = self.notes().cache.clone();
        cache.set_scan(serde_json::from_value(scan).unwrap());
        Ok(cache.inventory().borrow().clone())
    }

    fn set_refusals(&self, refusals: BTreeMap<GpuUuid, Refusal>) {
        self.notes().cache.set_refusals(refusals);
    }

    async fn check_vacant(&self, mut gpus: Vec<GpuUuid>) -> Result<(), Error> {
        let gpu = gpus.remove(0);
        self.notes()
            .outsider
            .map_or(Ok(()), |pid| Err(Error::UsedFromOutside { gpu, pid }))
    }

    async fn failure(&self, id: &str) -> String {
        while self.notes().applied.contains_key(id) {
            sleep(Duration::from_secs(1)).await;
        }
        "it is gone".into()
    }

    fn record_event(&self, claims: &[ClaimRef], event: Event) {
        let names = claims.iter().map(|claim| claim.name.clone());
        self.notes().recorded.push((names.collect(), event));
    }

    async fn instances(&self, gpu: &GpuUuid) -> Result<Vec<MigPlacement>, Error> {
        let applied = self.notes().applied.clone().into_values();
        let instances = applied.filter_map(|(spec, _)| match spec {
            SetupSpec::Instance { gpu: on, at, .. } if on == *gpu => Some(at),
            _ => None,
        });
        Ok(instances.collect())
    }

    async fn observe(
        &self,
        spec: &SetupSpec,
    ) -> Result<BTreeMap<GpuUuid, OriginalSettings>, Error> {
        self.step().await;
        let is_long =
            matches!(spec, SetupSpec::TimeSlicing { interval, .. } if *interval == Interval::Long);
        let is_met = (self.notes().applied.values()).any(|(other, _)| other == spec);
        assert!(
            !is_met,
            "a setup has lost its record, and would be taken for the admin's"
        );
        let original = OriginalSettings {
            interval: is_long.then_some(Interval::Default),
            mig_mode: matches!(spec, SetupSpec::MigMode { .. }).then_some(false),
            no_instance: matches!(spec, SetupSpec::Instance { .. }),
            ..OriginalSettings::default()
        };
        Ok(spec
            .gpus()
            .into_iter()
            .map(|gpu| (gpu.clone(), original))
            .collect())
    }

    async fn apply(&self, id: &str, spec: &SetupSpec, shm_size: Bytes) -> Result<(), Error> {
        refuse(spec, self.notes().refuses_to_make)?;
        self.change(|Notes { applied, .. }| {
            for (other, (other_spec, _)) in applied.iter() {
                assert!(
                    other == id || !other_spec.overlaps(spec),
                    "two setups on a GPU"
                );
            }
            applied.insert(id.into(), (spec.clone(), shm_size));
        })
        .await
    }

    async fn wait_until_ready(&self, id: &str, _: Instant) -> Result<(), Error> {
        while self.notes().daemons_hang {
            sleep(Duration::from_secs(1)).await;
        }
        let failure = Error::Daemon {
            name: id.into(),
            reason: "it crashed".into(),
        };
        if self.notes().daemons_fail {
            Err(failure)
        } else {
            Ok(())
        }
    }

    async fn reset(&self, id: &str) -> bool {
        let reset = self.change(|notes| notes.resets.push(id.into()));
        reset.await.is_ok() && !self.notes().resets_fail
    }

    async fn shrink(&self, id: &str, shm_size: Bytes) {
        self.notes()
            .applied
            .entry(id.into())
            .and_modify(|(_, size)| *size = shm_size);
    }

    async fn undo(&self, id: &str, setup: &Setup) -> Result<(), Error> {
        self.inventory()?;
        refuse(&setup.spec, self.notes().refuses_to_undo)?;
        self.change(|Notes { applied, .. }| {
            if let Some((spec, _)) = applied.remove(id) {
                assert!(
                    !applied.values().any(|(other, _)| other.depends_on(&spec)),
                    "undone too soon"
                );
            }
        })
        .await
    }

    async fn publish(&self, grant: &Grant, _: &[Option<String>]) -> Result<(), Error> {
        self.change(|notes| {
            notes.published.insert(grant.claim.uid.clone());
            for (gpu, booking) in grant.bookings() {
                let share = (grant.claim.uid.clone(), gpu.clone());
                notes.limits.entry(share).or_insert(booking.memory);
            }
        })
        .await
    }

    async fn resize(&self, grant: &Grant) -> Result<(), Error> {
        for (gpu, booking) in grant.bookings() {
            let used = self.notes().used.get(gpu).copied().unwrap_or_default();
            if used > booking.memory {
                let bytes = used.as_mib() << 20;
                return Err(ResizeError::InUse { bytes }.into());
            }
            let share = (grant.claim.uid.clone(), gpu.clone());
            let change = self.change(|notes| {
                (notes.limits.entry(share)).and_modify(|limit| *limit = booking.memory);
            });
            change.await?;
        }
        Ok(())
    }

    async fn unpublish(&self, claim: &ClaimUid) -> Result<(), Error> {
        self.change(|notes| {
            notes.published.remove(claim);
            notes.limits.retain(|(other, _), _| other != claim);
        })
        .await
    }
}
