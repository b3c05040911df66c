//! How NVIDIA's GPU Operator marks a node whose driver it is restarting or replacing.

use std::collections::BTreeMap;

/// The upgrade controller keeps each node's state in this label.
const STATE_LABEL: &str = "nvidia.com/gpu-driver-upgrade-state";

/// The driver's pod stops the operator's other pods by putting [`PAUSED`] into these labels.
const OPERAND_LABELS: &str = "nvidia.com/gpu.deploy.";
const PAUSED: &str = "paused-for-driver-upgrade";

/// The operator runs its device plugin on the nodes where this label is `true`.
pub const DEVICE_PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";

/// The operator's validator fails on a node without its device plugin. This fix makes it run, in
/// place of that check, one that does nothing unless it is configured.
pub const SKIP_PLUGIN_VALIDATION: &str = "give the GPU Operator's chart \
    --set 'validator.plugin.env[0].name=COMPONENT,validator.plugin.env[0].value=mofed'";

/// A stage of an upgrade. In each of them the node takes no new claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upgrade {
    /// The operator is waiting for jobs to end, or for an admin.
    Waiting,
    /// The operator removes the pods that it knows to use GPUs, so that the driver can be unloaded.
    Unloading,
    /// The driver's pod is being replaced. If the driver stays the same, this is the first stage.
    Restarting,
    /// The driver's pod has paused the operator's other pods, and may go on to unload the driver.
    Starting,
    /// The operator waits for its validator's pod to be ready.
    Validating,
}

impl Upgrade {
    pub fn of(labels: &BTreeMap<String, String>, is_cordoned: bool) -> Option<Self> {
        let is_paused = (labels.iter())
            .any(|(label, value)| label.starts_with(OPERAND_LABELS) && value.contains(PAUSED));
        match labels.get(STATE_LABEL).map_or("", String::as_str) {
            "pod-deletion-required" | "drain-required" | "post-maintenance-required" => {
                Some(Self::Unloading)
            }
            _ if is_paused => Some(Self::Starting),
            "cordon-required" | "wait-for-jobs-required" => Some(Self::Waiting),
            "pod-restart-required" => Some(Self::Restarting),
            "validation-required" => Some(Self::Validating),
            // The operator leaves a failed node cordoned. An admin who uncordons it wants it used.
            "upgrade-failed" if is_cordoned => Some(Self::Waiting),
            // The other states include upgrade-required, which all nodes get at once while they wait
            // their turn.
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stage(labels: &[(&str, &str)], is_cordoned: bool) -> Option<Upgrade> {
        let labels = labels.iter().map(|&(k, v)| (k.into(), v.into()));
        Upgrade::of(&labels.collect(), is_cordoned)
    }

    #[test]
    fn pods_have_to_go_only_when_the_operator_would_remove_its_own() {
        for (state, expected) in [
            ("upgrade-required", None),
            ("wait-for-jobs-required", Some(Upgrade::Waiting)),
            ("pod-deletion-required", Some(Upgrade::Unloading)),
            ("pod-restart-required", Some(Upgrade::Restarting)),
            ("validation-required", Some(Upgrade::Validating)),
            ("upgrade-failed", Some(Upgrade::Waiting)),
            ("upgrade-done", None),
        ] {
            assert_eq!(stage(&[(STATE_LABEL, state)], true), expected, "{state}");
        }
        assert_eq!(stage(&[(STATE_LABEL, "upgrade-failed")], false), None);
    }

    #[test]
    fn an_operands_label_may_keep_its_own_value_beside_the_pause() {
        let with = |value| stage(&[("nvidia.com/gpu.deploy.dcgm", value)], false);
        assert_eq!(with("true"), None);
        assert_eq!(with(PAUSED), Some(Upgrade::Starting));
        assert_eq!(with("a_paused-for-driver-upgrade"), Some(Upgrade::Starting));
    }
}
