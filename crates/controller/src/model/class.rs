//! DeviceClasses, and the configs in them and in claims.

use aliquot_api::{API_VERSION, DRIVER, GpuConfig, InvalidConfig, Listing};
use aliquot_selector::Selector;
use k8s_openapi::api::resource::v1::{DeviceClass, OpaqueDeviceConfiguration};

#[derive(Clone, Debug, PartialEq)]
pub enum Class {
    /// The error says why the class cannot be used.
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
        let (mut selectors, mut is_ours) = (Vec::new(), false);
        for cel in spec.selectors.into_iter().flatten().filter_map(|it| it.cel) {
            let selector = Selector::compile(&cel.expression);
            is_ours |= match &selector {
                Ok(selector) => selector.targets_aliquot(),
                Err(_) => cel.expression.contains(DRIVER),
            };
            selectors.push(selector);
        }
        if !is_ours {
            return Self::Foreign;
        }

        let entries = spec.config.iter().flatten();
        let mut configs = entries.filter_map(|entry| gpu_config(entry.opaque.as_ref()?));
        let config = configs.try_fold(GpuConfig::default(), |earlier, later| {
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

/// The config in one entry of a claim or a class. `None` if it is meant for another driver.
pub fn gpu_config(opaque: &OpaqueDeviceConfiguration) -> Option<Result<GpuConfig, InvalidConfig>> {
    let OpaqueDeviceConfiguration { driver, parameters } = opaque;
    if driver == DRIVER {
        return Some(GpuConfig::parse(&parameters.0));
    }
    // Passing over a misspelt driver would turn a share into a whole GPU.
    (parameters.0["apiVersion"] == API_VERSION).then(|| {
        Err(InvalidConfig::Field {
            field: "driver".into(),
            problem: format!("a GpuConfig is for {DRIVER}, not {driver:?}"),
        })
    })
}
