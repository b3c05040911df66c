//! How several configs for one request, and those of its class, become one.

use serde_json::{Map, Value};

use super::{GpuConfig, InvalidConfig, MpsConfig};

impl GpuConfig {
    /// This config, with each field that `later` sets taken from there.
    #[must_use]
    pub fn overridden_by(&self, later: &Self) -> Self {
        let mut fields = self.fields();
        merge(&mut fields, later.fields(), "", &mut |_, _, _| {});
        Self::from_fields(fields).expect("fields of two configs make a config")
    }

    /// This claim's config together with its class's, whose fields it may not contradict.
    pub fn under_class(&self, class: &Self) -> Result<Self, InvalidConfig> {
        let (own, fixed) = (self.mps(), class.mps());
        if own.scope.is_some() {
            return Err(InvalidConfig::field(
                "sharing.mpsConfig.scope",
                "only a DeviceClass may set this",
            ));
        }
        if let Some(limit) = fixed.default_pinned_device_memory_limit
            && own.default_per_device_pinned_memory_limit.is_some()
            && own.default_per_device_pinned_memory_limit
                != fixed.default_per_device_pinned_memory_limit
        {
            return Err(InvalidConfig::field(
                "sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit",
                format!("the DeviceClass fixes the limit at {limit} on every GPU"),
            ));
        }
        // A profile can be larger than `memory` and `compute`, so it would undo the class's size.
        let profile = |config: &Self| config.mig.as_ref().map(|mig| mig.profile.is_some());
        if (class.memory.is_some() || class.compute.is_some()) && profile(self) > profile(class) {
            let problem = "the DeviceClass fixes the size, so only it may choose a MIG profile";
            return Err(InvalidConfig::field("mig", problem));
        }

        let mut fields = class.fields();
        let mut contradiction = None;
        merge(&mut fields, self.fields(), "", &mut |field, fixed, own| {
            let problem = format!("the DeviceClass fixes it at {fixed}, so it cannot be {own}");
            contradiction.get_or_insert(InvalidConfig::field(field, problem));
        });
        contradiction.map_or_else(|| Self::from_fields(fields), Err)
    }

    fn mps(&self) -> MpsConfig {
        let sharing = self.sharing.clone().unwrap_or_default();
        sharing.mps_config.unwrap_or_default()
    }

    /// The fields in their one normal spelling, so that `1Gi` equals `1024Mi`.
    fn fields(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(fields)) => fields,
            _ => unreachable!("a config is a map with string keys"),
        }
    }
}

/// Copies the fields that `from` sets into `into`, telling `replaced` of each value it changes.
fn merge(
    into: &mut Map<String, Value>,
    from: Map<String, Value>,
    prefix: &str,
    replaced: &mut impl FnMut(&str, &Value, &Value),
) {
    for (name, new) in from {
        let field = format!("{prefix}{name}");
        match (into.entry(name).or_insert(Value::Null), new) {
            (_, Value::Null) => {}
            (Value::Object(old), Value::Object(new)) => {
                merge(old, new, &format!("{field}."), replaced);
            }
            (old, new) => {
                if !old.is_null() && *old != new {
                    replaced(&field, old, &new);
                }
                *old = new;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::config;

    #[test]
    fn a_later_config_overrides_field_by_field() {
        let merged = config("memory: 1Gi\ncompute: 10").overridden_by(&config("memory: 2Gi"));
        assert_eq!(merged, config("memory: 2Gi\ncompute: 10"));
    }

    #[test]
    fn a_claim_may_repeat_and_add_to_its_class() {
        let class = config("memory: 1Gi\nsharing: {strategy: MPS}");
        let claim = config("memory: 1024Mi\nsharing: {mpsConfig: {shmSize: 1Gi}}");
        assert_eq!(
            claim.under_class(&class).unwrap(),
            config("memory: 1Gi\nsharing: {strategy: MPS, mpsConfig: {shmSize: 1Gi}}")
        );
    }

    #[test]
    fn a_claim_may_not_undo_what_its_class_fixes() {
        let class =
            config("sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 1Gi}}");
        for (claim, expected) in [
            (
                "sharing: {strategy: TimeSlicing}",
                r#"sharing.strategy: the DeviceClass fixes it at "MPS", so it cannot be "TimeSlicing""#,
            ),
            (
                "sharing: {mpsConfig: {defaultPerDevicePinnedMemoryLimit: {'0': 9Gi}}}",
                "sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit: \
                 the DeviceClass fixes the limit at 1Gi on every GPU",
            ),
            (
                "sharing: {mpsConfig: {scope: Cluster}}",
                "sharing.mpsConfig.scope: only a DeviceClass may set this",
            ),
        ] {
            let error = config(claim).under_class(&class).unwrap_err();
            assert_eq!(error.to_string(), expected);
        }
    }

    #[test]
    fn a_claim_may_not_outgrow_its_class_through_mig() {
        for (class, claim, is_allowed) in [
            ("memory: 1Gi", "mig: {}", false),
            ("compute: 14\nmig: {}", "mig: {profile: 7g.80gb}", false),
            ("compute: 14\nmig: {}", "mig: {}", true),
            ("mig: {}", "mig: {profile: 7g.80gb}", true),
            ("mig: {profile: 1g.10gb}", "mig: {profile: 7g.80gb}", false),
        ] {
            let combined = config(claim).under_class(&config(class));
            assert_eq!(combined.is_ok(), is_allowed, "{claim} under {class}");
        }
    }
}
