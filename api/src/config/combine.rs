//! How several configs for one request, and those of its class, become one.

use serde_json::{Map, Value};

use super::{GpuConfig, Interval, InvalidConfig, MpsConfig};
use crate::Strategy;

impl GpuConfig {
    /// This config, with each field that `later` sets taken from there. Their selectors add up.
    #[must_use]
    pub fn overridden_by(&self, later: &Self) -> Self {
        let mut fields = self.fields();
        merge(&mut fields, later.fields(), "", &mut |_, _, _| {});
        let selectors = [&self.selectors, &later.selectors].into_iter().flatten();
        Self {
            selectors: (selectors.cloned()).reduce(|all, more| [all, more].concat()),
            first_available: (later.first_available.clone())
                .or_else(|| self.first_available.clone()),
            ..Self::from_fields(fields).expect("fields of two configs make a config")
        }
    }

    /// This claim's config together with its class's, whose fields it may not contradict.
    pub fn under_class(&self, class: &Self) -> Result<Self, InvalidConfig> {
        class.check_as_class()?;
        let (own, fixed) = (self.mps(), class.mps());
        if own.scope.is_some() {
            return Err(InvalidConfig::field(
                "sharing.mpsConfig.scope",
                "only a DeviceClass may set this",
            ));
        }
        // A limit for one GPU would override the class's default, and a limit by UUID the class's by
        // index.
        let per_device = &own.default_per_device_pinned_memory_limit;
        if (fixed.default_pinned_device_memory_limit.is_some()
            || fixed.default_per_device_pinned_memory_limit.is_some())
            && per_device.is_some()
            && *per_device != fixed.default_per_device_pinned_memory_limit
        {
            return Err(InvalidConfig::field(
                "sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit",
                "the DeviceClass fixes the memory limits",
            ));
        }

        let mut fields = class.fields();
        let mut contradiction = None;
        merge(&mut fields, self.fields(), "", &mut |field, fixed, own| {
            let problem = format!("the DeviceClass fixes it at {fixed}, so it cannot be {own}");
            contradiction.get_or_insert(InvalidConfig::field(field, problem));
        });
        let together = contradiction.map_or_else(|| Self::from_fields(fields), Err)?;
        match together.addition_to_size(class) {
            Some(field) => Err(InvalidConfig::field(
                field,
                "the DeviceClass sets the size, so only it may set this",
            )),
            None => Ok(together),
        }
    }

    /// The first field by which this config would take more, or less, than a unit of its `class`.
    ///
    /// The way of sharing counts as part of the size. MPS limits each process and not the claim, a
    /// longer interval gets longer turns, and managed memory changes what is booked. Each of them
    /// also keeps the class's other claims off the GPU. Nothing inside a MIG instance has those
    /// effects.
    fn addition_to_size(&self, class: &Self) -> Option<&'static str> {
        let profile = class.mig.as_ref().and_then(|mig| mig.profile.as_ref());
        if class.memory.is_none() && class.compute.is_none() && profile.is_none() {
            return None;
        }
        let is_share = class.mig.is_none();
        let is_time_sliced = is_share && self.strategy() == Strategy::TimeSlicing;
        // A class that has settings for MPS expects it, even if it does not say so.
        let expects_mps = (class.sharing.as_ref()).is_some_and(|it| it.mps_config.is_some());
        let differences = [
            ("memory", self.memory != class.memory),
            ("maxMemory", self.max_memory != class.max_memory),
            ("compute", self.compute != class.compute),
            ("mig", self.mig != class.mig),
            (
                "sharing.strategy",
                is_share && !expects_mps && self.strategy() != class.strategy(),
            ),
            (
                "sharing.timeSlicingConfig.interval",
                is_time_sliced && self.interval() != class.interval(),
            ),
            (
                "managedMemory",
                is_time_sliced && self.managed_memory != class.managed_memory,
            ),
        ];
        (differences.into_iter()).find_map(|(field, differs)| differs.then_some(field))
    }

    pub(super) fn strategy(&self) -> Strategy {
        let sharing = self.sharing.as_ref();
        sharing
            .and_then(|it| it.strategy)
            .unwrap_or(Strategy::TimeSlicing)
    }

    pub(super) fn interval(&self) -> Interval {
        let config = (self.sharing.as_ref()).and_then(|it| it.time_slicing_config.as_ref());
        config.and_then(|it| it.interval).unwrap_or_default()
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
                 the DeviceClass fixes the memory limits",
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
    fn a_class_that_sets_a_size_sets_all_of_it() {
        const MPS: &str = "sharing: {strategy: MPS}";
        const LONG: &str = "sharing: {timeSlicingConfig: {interval: Long}}";
        for (class, claim, refused) in [
            ("memory: 4Gi", "compute: 100", Some("compute")),
            ("compute: 10", "memory: 79Gi", Some("memory")),
            ("memory: 4Gi", "memory: 100%", Some("memory")),
            ("memory: 4Gi", "mig: {}", Some("mig")),
            ("memory: 4Gi\nmig: {}", "compute: 100", Some("compute")),
            (
                "compute: 14\nmig: {}",
                "mig: {profile: 7g.80gb}",
                Some("mig"),
            ),
            ("mig: {profile: 1g.10gb}", "memory: 40Gi", Some("memory")),
            (
                "mig: {profile: 1g.10gb}",
                "mig: {profile: 7g.80gb}",
                Some("mig.profile"),
            ),
            ("compute: 10", MPS, Some("sharing.strategy")),
            (
                "memory: 4Gi",
                LONG,
                Some("sharing.timeSlicingConfig.interval"),
            ),
            ("memory: 4Gi", "managedMemory: true", Some("managedMemory")),
            ("memory: 4Gi", "managedMemory: false", Some("managedMemory")),
            (
                "memory: 4Gi",
                "sharing: {strategy: TimeSlicing, timeSlicingConfig: {interval: Default}}",
                None,
            ),
            ("memory: 4Gi", "placement: {gpu: Spread}", None),
            (
                "memory: 4Gi\nsharing: {mpsConfig: {scope: Claim}}",
                MPS,
                None,
            ),
            ("compute: 14\nmig: {}", "mig: {}", None),
            ("mig: {profile: 1g.10gb}", MPS, None),
            ("mig: {}", "mig: {profile: 7g.80gb}", None),
            (MPS, "memory: 4Gi\ncompute: 100", None),
        ] {
            let error = config(claim).under_class(&config(class)).err();
            let error = error.map(|error| error.to_string());
            let field = error.as_ref().and_then(|error| error.split(':').next());
            assert_eq!(field, refused, "{claim} under {class}");
        }
    }

    #[test]
    fn a_limit_by_uuid_may_not_replace_the_classs_limit_by_index() {
        let limits = |map| {
            config(&format!(
                "sharing: {{mpsConfig: {{defaultPerDevicePinnedMemoryLimit: {map}}}}}"
            ))
        };
        let class = limits("{'0': 1Gi}");
        assert!(class.under_class(&class).is_ok());
        assert!(limits("{GPU-a: 9Gi}").under_class(&class).is_err());
    }
}
