use aliquot_api::{API_VERSION, DRIVER, GpuConfig, InvalidConfig};
use k8s_openapi::api::resource::v1::OpaqueDeviceConfiguration;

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
