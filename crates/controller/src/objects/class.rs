use aliquot_api::{DRIVER, GpuConfig};
use k8s_openapi::api::resource::v1::DeviceClass;

#[derive(Clone, Debug, PartialEq)]
pub enum Class {
    /// With the fields that it fixes, or why it cannot be used.
    Ours(Result<GpuConfig, String>),
    Foreign,
}

impl From<DeviceClass> for Class {
    fn from(class: DeviceClass) -> Self {
        let spec = class.spec.unwrap_or_default();
        let selectors = spec.selectors.into_iter().flatten();
        let selectors: Vec<String> = (selectors.filter_map(|selector| selector.cel))
            .map(|cel| {
                cel.expression
                    .replace('\'', "\"")
                    .split_whitespace()
                    .collect()
            })
            .collect();
        let our_driver = format!("device.driver==\"{DRIVER}\"");
        if !selectors
            .iter()
            .any(|selector| selector.contains(&our_driver))
        {
            return Self::Foreign;
        }
        if selectors.iter().any(|selector| *selector != our_driver) {
            let problem = format!("the only selector that Aliquot supports is {our_driver}");
            return Self::Ours(Err(problem));
        }

        let configs = spec
            .config
            .into_iter()
            .flatten()
            .filter_map(|config| config.opaque);
        let config = (configs.filter(|opaque| opaque.driver == DRIVER)).try_fold(
            GpuConfig::default(),
            |earlier, opaque| {
                GpuConfig::parse(&opaque.parameters.0).map(|later| earlier.overridden_by(&later))
            },
        );
        Self::Ours(config.map_err(|error| error.to_string()))
    }
}
