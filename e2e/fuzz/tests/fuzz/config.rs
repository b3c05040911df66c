use aliquot_api::{GpuConfig, ManagedMemory};
use aliquot_fuzz::{fuzz, json};
use serde_json::Value;

use crate::builders::with_config;
use crate::inventory::{cluster, place};
use crate::yaml;

pub const CONFIGS: [&str; 6] = [
    "{}",
    "{memory: 25%, compute: 25, placement: {node: Spread, gpu: Binpack}}",
    "{memory: 60Gi, managedMemory: true, sharing: {strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}}",
    "{sharing: {strategy: MPS, mpsConfig: {defaultActiveThreadPercentage: 50, multiUser: true, shmSize: 1Gi,
        defaultPinnedDeviceMemoryLimit: 2Gi, defaultPerDevicePinnedMemoryLimit: {'0': 1Gi}}}}",
    "{mig: {profile: 1g.10gb}, sharing: {strategy: MPS}}",
    "{mig: {}, memory: 12Gi, compute: 20}",
];

fn parse(fields: &Value) -> Option<GpuConfig> {
    GpuConfig::parse(&GpuConfig::parameters(fields.as_object()?.clone())).ok()
}

#[test]
fn fuzzed_configs_are_refused_or_can_be_booked() {
    let (seeds, inventory) = (CONFIGS.map(yaml), crate::inventory());
    let inventory = serde_json::from_value(inventory).unwrap();
    let check = |(class, own, count): &(Value, Value, usize)| {
        let (Some(class), Some(own)) = (parse(class), parse(own)) else {
            return false;
        };
        assert_eq!(own.overridden_by(&own), own);
        let configs = [
            Some(class.overridden_by(&own)),
            own.under_class(&class).ok(),
        ];
        let resolve = |config: GpuConfig| config.resolve(*count, ManagedMemory::default()).ok();
        let all = configs.into_iter().flatten().filter_map(resolve);
        let placed = all.filter(|resolved| {
            place(
                &mut cluster([&inventory]),
                with_config(*count, resolved.clone()),
            )
            .is_some()
        });
        placed.count() > 0
    };
    let input = |rng: &mut aliquot_fuzz::Rng| {
        let class = seeds[rng.usize(..seeds.len())].clone();
        (class, json(rng, &seeds), rng.usize(1..=2))
    };
    fuzz(2000, input, check);
}
