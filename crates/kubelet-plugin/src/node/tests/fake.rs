//! A machine that only keeps notes, and on which the plugin can die at any step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aliquot_api::{
    Bytes, ClaimRef, ClaimUid, GpuUuid, Grant, GrantId, Interval, Inventory, MigPlacement,
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::checkpoint::{Found, Setup};
use crate::error::Error;
use crate::events::News;
use crate::findings::{Findings, Refusal};
use crate::need::Need;
use crate::node::Machine;

#[derive(Default)]
pub struct Notes {
    pub ledger: BTreeMap<GrantId, Grant>,
    pub no_driver: bool,
    pub daemons_fail: bool,
    pub daemons_hang: bool,
    /// The setups in force, each with the size of its `/dev/shm`.
    pub applied: BTreeMap<String, (Need, Bytes)>,
    /// The daemons that have been told to start afresh.
    pub resets: Vec<String>,
    pub resets_fail: bool,
    pub published: BTreeSet<ClaimUid>,
    /// The GPUs refuse when MIG or an interval is to be set up, or undone.
    pub refuses_to_make: bool,
    pub refuses_to_undo: bool,
    pub findings: Findings,
    pub outsider: Option<u32>,
    /// How many more steps the plugin lives for. There is one before and one after each change.
    pub steps_left: Option<usize>,
    pub is_dead: bool,
    pub told: Vec<(Vec<String>, News)>,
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

fn refuse(need: &Need, refuses: bool) -> Result<(), Error> {
    match need {
        Need::MigMode { gpu } | Need::Instance { gpu, .. } if refuses => Err(Error::MigRefused {
            gpu: gpu.clone(),
            why: "it is in use".into(),
            is_busy: true,
        }),
        Need::TimeSlicing { gpu, interval } if refuses && *interval != Interval::Default => {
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
        let survey = json!({"gpus": gpus, "migProfiles": profiles});
        let findings = self.notes().findings.clone();
        findings.surveyed(serde_json::from_value(survey).unwrap());
        Ok(findings.inventory().borrow().clone())
    }

    fn set_refusals(&self, refusals: BTreeMap<GpuUuid, Refusal>) {
        self.notes().findings.set_refusals(refusals);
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

    fn tell(&self, claims: &[ClaimRef], news: News) {
        let names = claims.iter().map(|claim| claim.name.clone());
        self.notes().told.push((names.collect(), news));
    }

    async fn instances(&self, gpu: &GpuUuid) -> Result<Vec<MigPlacement>, Error> {
        let applied = self.notes().applied.clone().into_values();
        let instances = applied.filter_map(|(need, _)| match need {
            Need::Instance { gpu: on, at, .. } if on == *gpu => Some(at),
            _ => None,
        });
        Ok(instances.collect())
    }

    async fn observe(&self, need: &Need) -> Result<BTreeMap<GpuUuid, Found>, Error> {
        self.step().await;
        let is_long =
            matches!(need, Need::TimeSlicing { interval, .. } if *interval == Interval::Long);
        let is_met = (self.notes().applied.values()).any(|(other, _)| other == need);
        assert!(
            !is_met,
            "a setup has lost its record, and would be taken for the admin's"
        );
        let found = Found {
            interval: is_long.then_some(Interval::Default),
            mig_mode: matches!(need, Need::MigMode { .. }).then_some(false),
            no_instance: matches!(need, Need::Instance { .. }),
            ..Found::default()
        };
        Ok(need
            .gpus()
            .into_iter()
            .map(|gpu| (gpu.clone(), found))
            .collect())
    }

    async fn apply(&self, id: &str, need: &Need, shm_size: Bytes) -> Result<(), Error> {
        refuse(need, self.notes().refuses_to_make)?;
        self.change(|Notes { applied, .. }| {
            for (other, (other_need, _)) in applied.iter() {
                assert!(
                    other == id || !other_need.overlaps(need),
                    "two setups on a GPU"
                );
            }
            applied.insert(id.into(), (need.clone(), shm_size));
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
        refuse(&setup.need, self.notes().refuses_to_undo)?;
        self.change(|Notes { applied, .. }| {
            if let Some((need, _)) = applied.remove(id) {
                assert!(
                    !applied.values().any(|(other, _)| other.rests_on(&need)),
                    "undone too soon"
                );
            }
        })
        .await
    }

    async fn publish(&self, grant: &Grant, _: &[Option<String>]) -> Result<(), Error> {
        self.change(|notes| notes.published.extend([grant.claim.uid.clone()]))
            .await
    }

    async fn unpublish(&self, claim: &ClaimUid) -> Result<(), Error> {
        self.change(|notes| notes.published.retain(|other| other != claim))
            .await
    }
}
