use aliquot_api::{DRIVER, GpuConfig, Listing};
use aliquot_selector::Selector;
use k8s_openapi::api::resource::v1::DeviceClass;

use super::gpu_config;

#[derive(Clone, Debug, PartialEq)]
pub enum Class {
    /// Or why it cannot be used.
    Ours(Result<Box<OwnClass>, String>),
    Foreign,
}

/// What a class fixes for the requests that name it.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnClass {
    pub selectors: Vec<Selector>,
    pub config: GpuConfig,
    pub listing: Listing,
}

impl Class {
    pub fn is_ours(&self) -> bool {
        matches!(self, Self::Ours(_))
    }
}

impl From<DeviceClass> for Class {
    fn from(class: DeviceClass) -> Self {
        let spec = class.spec.unwrap_or_default();
        let expressions: Vec<_> = spec
            .selectors
            .into_iter()
            .flatten()
            .filter_map(|s| s.cel)
            .collect();
        let selectors: Vec<_> = expressions
            .iter()
            .map(|cel| Selector::compile(&cel.expression))
            .collect();
        let is_ours = selectors
            .iter()
            .zip(&expressions)
            .any(|(selector, cel)| match selector {
                Ok(selector) => selector.targets_aliquot(),
                Err(_) => cel.expression.contains(DRIVER),
            });
        if !is_ours {
            return Self::Foreign;
        }

        let entries = spec.config.iter().flatten();
        let config = entries
            .filter_map(|entry| gpu_config(entry.opaque.as_ref()?))
            .try_fold(GpuConfig::default(), |earlier, later| {
                later.map(|later| earlier.overridden_by(&later))
            });
        let listing = Listing::of(&class.metadata.annotations.unwrap_or_default());
        Self::Ours(match (selectors.into_iter().collect(), config, listing) {
            (Ok(selectors), Ok(config), Ok(listing)) => Ok(Box::new(OwnClass {
                selectors,
                config,
                listing,
            })),
            (Err(error), ..) => Err(format!("selector: {error}")),
            (_, Err(error), _) | (.., Err(error)) => Err(error.to_string()),
        })
    }
}
