//! The first container of the GPU Operator's driver pod, which may unload the driver.

use k8s_openapi::api::core::v1 as core;

const CONTAINER: &str = "k8s-driver-manager";

#[derive(Clone, Debug, PartialEq)]
pub struct DriverManager {
    /// The digest of the one driver that it would leave loaded, if there is such a driver.
    pub digest: Option<String>,
    pub has_succeeded: bool,
}

impl DriverManager {
    /// Only a privileged container counts: no other can unload a driver, and any tenant can use the
    /// name.
    pub fn of(pod: &core::Pod) -> Option<Self> {
        let mut containers = pod.spec.as_ref()?.init_containers.iter().flatten();
        let container = containers.find(|container| container.name == CONTAINER)?;
        if container.security_context.as_ref()?.privileged != Some(true) {
            return None;
        }
        let variable = |name| {
            let mut variables = container.env.iter().flatten();
            variables.rfind(|it| it.name == name)?.value.as_deref()
        };
        let is_forced = matches!(
            variable("FORCE_REINSTALL"),
            Some("1" | "t" | "T" | "true" | "True" | "TRUE")
        );
        let digest = variable("DRIVER_CONFIG_DIGEST").filter(|_| !is_forced);
        let statuses = pod.status.iter().flat_map(|it| &it.init_container_statuses);
        let mut ends = (statuses.flatten().filter(|it| it.name == CONTAINER))
            .filter_map(|status| status.state.as_ref()?.terminated.as_ref());
        Some(Self {
            digest: digest.map(String::from),
            has_succeeded: ends.any(|end| end.exit_code == 0),
        })
    }
}
