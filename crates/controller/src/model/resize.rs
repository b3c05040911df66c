use aliquot_api::{GrantId, ResizeRequest, ResizeState, ResizeStatus};
use k8s_openapi::api::resource::v1::AllocatedDeviceStatus;

use super::Key;

/// What an allocated claim has to do with resizing. Most have nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Resizing {
    pub request: ResizeRequest,
    pub status: Option<ResizeStatus>,
    /// The device whose entry in the claim's status has the record.
    pub device: String,
}

/// Writes the record of a claim's size, if the claim is still at `version`.
#[derive(Clone, Debug)]
pub struct RecordResize {
    pub claim: Key,
    pub version: u64,
    pub node: String,
    pub device: String,
    pub status: ResizeStatus,
    /// The claim's pods get an event, since its size has changed or has been refused.
    pub is_news: bool,
}

impl Resizing {
    pub fn is_answered(&self) -> bool {
        self.status.as_ref().is_some_and(|status| {
            status.request == self.request
                && !matches!(status.state, ResizeState::InProgress { .. })
        })
    }

    pub(super) fn read(
        request: ResizeRequest,
        devices: &[AllocatedDeviceStatus],
        grant: &GrantId,
        device: String,
    ) -> Option<Box<Self>> {
        let status = ResizeStatus::read(devices, grant);
        (status.is_some() || request != ResizeRequest::default()).then(|| {
            Box::new(Self {
                request,
                status,
                device,
            })
        })
    }
}
