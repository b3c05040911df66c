//! The copy of a grant that its claim's allocation carries.

use k8s_openapi::api::resource::v1::{DeviceAllocationResult, ResourceClaimStatus};
use serde::Deserialize;

use crate::{DRIVER, Grant, GrantId, ResizeStatus};

/// What a claim holds, and where.
#[derive(Debug)]
pub struct Allocated {
    pub node: String,
    pub id: GrantId,
    pub grant: Grant,
}

impl Allocated {
    /// What a claim holds now, which differs from its allocation if it has been resized.
    pub fn current(status: &ResourceClaimStatus) -> Option<(Self, Option<ResizeStatus>)> {
        let mut held = Self::read(status.allocation.clone()?.devices?)?;
        let resize = ResizeStatus::read(status.devices.as_deref().unwrap_or_default(), &held.id);
        if let Some(resize) = &resize {
            held.grant = resize.apply(&held.grant);
        }
        Some((held, resize))
    }

    /// `None` for an allocation that Aliquot's controller did not make.
    pub fn read(devices: DeviceAllocationResult) -> Option<Self> {
        #[derive(Deserialize)]
        struct Parameters {
            id: GrantId,
            grant: Grant,
        }

        let first = devices.results?.into_iter().next();
        let node = first.filter(|result| result.driver == DRIVER)?.pool;
        // A tenant can write a claim's config, but not one that comes from a class.
        let mut configs = devices.config?.into_iter();
        let config = configs.find(|config| config.source == "FromClass")?;
        let Parameters { id, grant } = serde_json::from_value(config.opaque?.parameters.0).ok()?;
        Some(Self { node, id, grant })
    }
}
