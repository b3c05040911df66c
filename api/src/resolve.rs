//! From a combined [`GpuConfig`] to the [`Demand`] that it makes: defaults filled in, and the rules
//! that span several fields checked.

use std::collections::BTreeMap;

use crate::config::{MpsConfig, StrategyName};
use crate::{Bytes, GpuConfig, GpuUuid, Interval, InvalidConfig, Memory, Percent, Policies, Scope};

/// What one request asks of each of its GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Demand {
    /// `None` is the whole GPU.
    pub share: Option<Share>,
    pub strategy: Strategy,
    pub placement: Policies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    pub memory: Memory,
    /// `None` books no compute.
    pub compute: Option<Percent>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Strategy {
    TimeSlicing(Interval),
    Mps(MpsSettings),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MpsSettings {
    pub thread_percentage: Option<Percent>,
    pub memory_limit: Option<Bytes>,
    /// Keyed by position among the request's GPUs, sorted by UUID.
    pub memory_limit_by_index: BTreeMap<usize, Bytes>,
    /// The request gets each GPU that is named here.
    pub memory_limit_by_uuid: BTreeMap<GpuUuid, Bytes>,
    pub multi_user: bool,
    pub shm_size: Option<Bytes>,
    pub scope: Scope,
}

impl MpsSettings {
    /// The memory limit that was written for one of the request's GPUs. A UUID beats an index.
    pub fn memory_limit_on(&self, index: usize, uuid: &GpuUuid) -> Option<Bytes> {
        let by_uuid = self.memory_limit_by_uuid.get(uuid);
        let own = by_uuid.or(self.memory_limit_by_index.get(&index));
        own.copied().or(self.memory_limit)
    }
}

impl GpuConfig {
    /// What this config demands of each GPU, in a request for `count` of them.
    pub fn resolve(&self, count: usize) -> Result<Demand, InvalidConfig> {
        let memory = self.memory.or(self.compute.map(Memory::from));
        let share = memory.map(|memory| Share {
            memory,
            compute: self.compute,
        });

        let sharing = self.sharing.clone().unwrap_or_default();
        let strategy = match sharing.strategy.unwrap_or_default() {
            StrategyName::TimeSlicing if sharing.mps_config.is_some() => {
                let problem = "needs sharing.strategy: MPS";
                return Err(InvalidConfig::field("sharing.mpsConfig", problem));
            }
            StrategyName::Mps if sharing.time_slicing_config.is_some() => {
                let problem = "needs sharing.strategy: TimeSlicing";
                return Err(InvalidConfig::field("sharing.timeSlicingConfig", problem));
            }
            StrategyName::TimeSlicing => {
                let interval = sharing.time_slicing_config.and_then(|c| c.interval);
                Strategy::TimeSlicing(interval.unwrap_or_default())
            }
            StrategyName::Mps => {
                let config = sharing.mps_config.unwrap_or_default();
                Strategy::Mps(resolve_mps(config, share, count)?)
            }
        };
        let placement = self.placement.unwrap_or_default();
        Ok(Demand {
            share,
            strategy,
            placement,
        })
    }
}

fn resolve_mps(
    config: MpsConfig,
    share: Option<Share>,
    count: usize,
) -> Result<MpsSettings, InvalidConfig> {
    let invalid = |field: &str, problem: String| {
        InvalidConfig::field(format!("sharing.mpsConfig.{field}"), problem)
    };
    // A share given as a percentage has no size until the allocator tries it on a GPU.
    let within_share = |field: &str, limit: Bytes| match share.map(|share| share.memory) {
        Some(Memory::Size(size)) if limit > size => Err(invalid(
            field,
            format!("{limit} is more than the claim's memory, {size}"),
        )),
        _ => Ok(limit),
    };

    let threads = config.default_active_thread_percentage;
    if let Some((threads, compute)) = threads.zip(share.and_then(|share| share.compute))
        && threads > compute
    {
        let problem = format!("{threads} is more than the claim's compute, {compute}");
        return Err(invalid("defaultActiveThreadPercentage", problem));
    }

    let mut settings = MpsSettings {
        thread_percentage: threads,
        memory_limit: (config.default_pinned_device_memory_limit)
            .map(|limit| within_share("defaultPinnedDeviceMemoryLimit", limit))
            .transpose()?,
        multi_user: config.multi_user.unwrap_or(false),
        shm_size: config.shm_size,
        scope: config.scope.unwrap_or_default(),
        ..MpsSettings::default()
    };

    const PER_DEVICE: &str = "defaultPerDevicePinnedMemoryLimit";
    for (key, limit) in config
        .default_per_device_pinned_memory_limit
        .unwrap_or_default()
    {
        let limit = within_share(PER_DEVICE, limit)?;
        let lowercase = key.trim().to_ascii_lowercase();
        if let Some(uuid) = lowercase.strip_prefix("gpu-") {
            let uuid = GpuUuid::new(format!("GPU-{uuid}"));
            settings.memory_limit_by_uuid.insert(uuid, limit);
        } else if let Some(index) = lowercase.parse().ok().filter(|index| *index < count) {
            settings.memory_limit_by_index.insert(index, limit);
        } else {
            let problem = format!(
                "{key:?} is neither a GPU's UUID nor an index below the request's count, {count}"
            );
            return Err(invalid(PER_DEVICE, problem));
        }
    }
    let named = settings.memory_limit_by_uuid.len();
    if named > count {
        let problem = format!("names {named} GPUs by UUID, but the request's count is {count}");
        return Err(invalid(PER_DEVICE, problem));
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::config;

    fn mps(fields: &str) -> GpuConfig {
        let sharing = format!("sharing: {{strategy: MPS, mpsConfig: {{{fields}}}}}");
        config(&format!("memory: 4Gi\ncompute: 50\n{sharing}"))
    }

    #[test]
    fn an_empty_config_is_a_whole_gpu_left_as_it_is() {
        let whole = Demand {
            share: None,
            strategy: Strategy::TimeSlicing(Interval::Default),
            placement: Policies::default(),
        };
        assert_eq!(config("").resolve(1).unwrap(), whole);
        let empty_blocks = config("sharing: {timeSlicingConfig: {}}");
        assert_eq!(empty_blocks.resolve(1).unwrap(), whole);
    }

    #[test]
    fn compute_alone_implies_as_much_memory() {
        let share = config("compute: 30").resolve(1).unwrap().share.unwrap();
        assert_eq!(share.memory.to_string(), "30%");
    }

    #[test]
    fn memory_alone_books_no_compute() {
        let share = config("memory: 30%").resolve(1).unwrap().share.unwrap();
        assert_eq!(share.compute, None);
    }

    #[test]
    fn a_uuid_beats_an_index_which_beats_the_default() {
        let config = mps("defaultPinnedDeviceMemoryLimit: 1Gi, \
             defaultPerDevicePinnedMemoryLimit: {'1': 2Gi, gpu-AB: 3Gi}");
        let Strategy::Mps(settings) = config.resolve(2).unwrap().strategy else {
            panic!("not MPS");
        };
        let limit = |index, uuid: &str| settings.memory_limit_on(index, &GpuUuid::new(uuid));
        assert_eq!(limit(0, "GPU-00"), Some(Bytes::gib(1)));
        assert_eq!(limit(1, "GPU-00"), Some(Bytes::gib(2)));
        assert_eq!(limit(1, "GPU-ab"), Some(Bytes::gib(3)));
    }

    #[test]
    fn fields_that_disagree_are_refused() {
        let per_device = |map: &str| mps(&format!("defaultPerDevicePinnedMemoryLimit: {map}"));
        for (config, reason) in [
            (
                config("sharing: {mpsConfig: {}}"),
                "needs sharing.strategy: MPS",
            ),
            (
                config("sharing: {strategy: MPS, timeSlicingConfig: {}}"),
                "needs sharing.strategy: TimeSlicing",
            ),
            (
                mps("defaultActiveThreadPercentage: 51"),
                "more than the claim's compute, 50%",
            ),
            (
                mps("defaultPinnedDeviceMemoryLimit: 5Gi"),
                "more than the claim's memory, 4Gi",
            ),
            (
                per_device("{'0': 5Gi}"),
                "more than the claim's memory, 4Gi",
            ),
            (
                per_device("{'1': 1Gi}"),
                "index below the request's count, 1",
            ),
            (
                per_device("{GPU-a: 1Gi, GPU-b: 1Gi}"),
                "the request's count is 1",
            ),
        ] {
            let error = config.resolve(1).unwrap_err().to_string();
            assert!(error.ends_with(reason), "{error}");
        }
    }
}
