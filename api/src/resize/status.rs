//! A claim's record of its size. An allocation cannot be changed, so the record is beside it, as the
//! `data` of an entry in `status.devices`. The claim's owner can read that, but cannot write it.

use k8s_openapi::api::resource::v1::AllocatedDeviceStatus;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ResizeRequest, ShareSize};
use crate::{DRIVER, Grant, GrantId};

/// The reason of the event that a claim's pods get when a resize is refused.
pub const RESIZE_REFUSED: &str = "ResizeRefused";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeStatus {
    /// The record says nothing of the claim's other allocations.
    pub grant: GrantId,
    /// The last size that the node has confirmed.
    pub size: ShareSize,
    /// The last request that the controller has taken up.
    pub request: ResizeRequest,
    #[serde(flatten)]
    pub state: ResizeState,
}

/// What has become of a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state")]
pub enum ResizeState {
    /// The room is booked, and the node has yet to answer this attempt.
    InProgress {
        attempt: u64,
    },
    Done,
    Refused {
        message: String,
    },
}

impl ResizeStatus {
    pub fn read(devices: &[AllocatedDeviceStatus], grant: &GrantId) -> Option<Self> {
        let ours = devices.iter().filter(|device| device.driver == DRIVER);
        let mut records = ours.filter_map(|it| Self::deserialize(&it.data.as_ref()?.0).ok());
        records.find(|record| record.grant == *grant)
    }

    /// As a claim's `status.devices`. `device` is any of the claim's on `node`.
    pub fn to_json(&self, node: &str, device: &str) -> Value {
        json!([{"driver": DRIVER, "pool": node, "device": device, "data": self}])
    }

    /// What the ledger is to have of a grant that was `allocated` so.
    pub fn apply(&self, allocated: &Grant) -> Grant {
        let held = allocated.resized(self.size);
        let held = held.unwrap_or_else(|_| allocated.clone());
        let target = || allocated.resized(self.request.size().ok()?).ok();
        match (&self.state, target()) {
            (ResizeState::InProgress { attempt }, Some(target)) => {
                held.resizing_to(&target, Some(*attempt))
            }
            _ => held,
        }
    }
}
