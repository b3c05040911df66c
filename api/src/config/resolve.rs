//! Turns a combined [`GpuConfig`] into a [`ResolvedConfig`]. It fills in the defaults, and checks
//! the rules that span several fields.

use std::mem::discriminant;

use super::{GpuConfig, Interval, InvalidConfig, MpsConfig};
use crate::{
    Bytes, GpuUuid, ManagedMemory, Memory, MigSettings, MpsSettings, Paging, Ratio, ResolvedConfig,
    Share, Sharing, Strategy,
};

impl GpuConfig {
    /// What this config requests of each GPU, in a request for `count` of them.
    pub fn resolve(
        &self,
        count: usize,
        managed: ManagedMemory,
    ) -> Result<ResolvedConfig, InvalidConfig> {
        let mig = self.resolve_mig(count)?;
        let memory = (self.memory.or(self.compute.map(Memory::from))).filter(|_| mig.is_none());
        let sharing = self.sharing.clone().unwrap_or_default();
        let is_mps = self.strategy() == Strategy::Mps;
        if is_mps && self.managed_memory == Some(true) {
            return Err(InvalidConfig::field(
                "managedMemory",
                "needs sharing.strategy: TimeSlicing",
            ));
        }
        self.check_max_memory(memory)?;
        // A whole GPU is not shared, so paging gains nothing, and managed memory would break its
        // CUDA IPC.
        let borrows = self.max_memory.is_some();
        let by_default = managed.enabled && memory.is_some() && !is_mps && !borrows;
        let paging = self.managed_memory.unwrap_or(by_default).then_some(Paging {
            ratio: managed.ratio,
            quantum_seconds: managed.quantum_seconds,
        });
        let share = memory.map(|memory| Share {
            memory,
            compute: self.compute,
            ratio: paging.map_or(Ratio::ONE, |paging| paging.ratio),
        });

        let sharing = match is_mps {
            false if sharing.mps_config.is_some() => {
                let problem = "needs sharing.strategy: MPS";
                return Err(InvalidConfig::field("sharing.mpsConfig", problem));
            }
            true if sharing.time_slicing_config.is_some() => {
                let problem = "needs sharing.strategy: TimeSlicing";
                return Err(InvalidConfig::field("sharing.timeSlicingConfig", problem));
            }
            false => Sharing::TimeSlicing {
                interval: self.interval(),
            },
            true => {
                let config = sharing.mps_config.unwrap_or_default();
                Sharing::Mps(resolve_mps(config, share, self.max_memory, count)?)
            }
        };
        let placement = self.placement.unwrap_or_default();
        Ok(ResolvedConfig {
            share,
            max_memory: self.max_memory,
            idle_timeout: self.idle_timeout,
            mig,
            sharing,
            placement,
            paging,
            sets_managed_memory: self.managed_memory.is_some() || borrows,
        })
    }

    /// Refuses a `maxMemory` that a share of `memory` could never borrow up to.
    fn check_max_memory(&self, memory: Option<Memory>) -> Result<(), InvalidConfig> {
        let Some(most) = self.max_memory else {
            return Ok(());
        };
        let problem = match memory {
            _ if self.mig.is_some() => {
                "cannot be set with mig, since a MIG instance's memory is fixed".into()
            }
            _ if self.managed_memory == Some(true) => {
                "cannot be set with managedMemory, which shares a GPU's memory by paging".into()
            }
            None => "needs memory, since a claim without it has the whole GPU".into(),
            // A size and a percentage cannot be compared until the GPU is known.
            Some(memory) if discriminant(&memory) == discriminant(&most) && most < memory => {
                format!("{most} is less than the claim's memory, {memory}")
            }
            Some(_) => return Ok(()),
        };
        Err(InvalidConfig::field("maxMemory", problem))
    }

    /// The MIG settings of a request for `count` GPUs. The fields that cannot go with `mig` are
    /// refused.
    fn resolve_mig(&self, count: usize) -> Result<Option<MigSettings>, InvalidConfig> {
        let Some(mig) = &self.mig else {
            return Ok(None);
        };
        if self.interval() != Interval::Default {
            return Err(InvalidConfig::field(
                "sharing.timeSlicingConfig.interval",
                "cannot be set with mig, since a MIG instance's time slice is not adjustable",
            ));
        }
        if self.managed_memory == Some(true) {
            return Err(InvalidConfig::field(
                "managedMemory",
                "cannot be set with mig, since no other claim can use an instance's memory",
            ));
        }
        if self.strategy() == Strategy::Mps && count > 1 {
            return Err(InvalidConfig::field(
                "sharing.strategy",
                "MPS with mig needs a count of 1, since its daemon serves one MIG instance",
            ));
        }
        Ok(Some(MigSettings {
            profile: mig.profile.clone(),
            memory: self.memory,
            compute: self.compute,
        }))
    }
}

fn resolve_mps(
    config: MpsConfig,
    share: Option<Share>,
    max_memory: Option<Memory>,
    count: usize,
) -> Result<MpsSettings, InvalidConfig> {
    let invalid = |field: &str, problem: String| {
        InvalidConfig::field(format!("sharing.mpsConfig.{field}"), problem)
    };
    // A share given as a percentage has no size until the allocator tries it on a GPU.
    let memory = share.map(|share| ("memory", share.memory));
    let most = max_memory.map(|most| ("maxMemory", most)).or(memory);
    let within_share = |field: &str, limit: Bytes| match most {
        Some((name, Memory::Size(size))) if limit > size => Err(invalid(
            field,
            format!("{limit} is more than the claim's {name}, {size}"),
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
        multi_user: config.multi_user,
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
    use crate::Policies;
    use crate::config::tests::config;

    fn resolve(config: &GpuConfig, count: usize) -> Result<ResolvedConfig, InvalidConfig> {
        config.resolve(count, ManagedMemory::default())
    }

    fn mps(fields: &str) -> GpuConfig {
        let sharing = format!("sharing: {{strategy: MPS, mpsConfig: {{{fields}}}}}");
        config(&format!("memory: 4Gi\ncompute: 50\n{sharing}"))
    }

    #[test]
    fn an_empty_config_is_a_whole_gpu_left_as_it_is() {
        let whole = ResolvedConfig {
            share: None,
            max_memory: None,
            idle_timeout: None,
            mig: None,
            sharing: Sharing::TimeSlicing {
                interval: Interval::Default,
            },
            placement: Policies::default(),
            paging: None,
            sets_managed_memory: false,
        };
        assert_eq!(resolve(&config(""), 1).unwrap(), whole);
        let empty_blocks = config("sharing: {timeSlicingConfig: {}}");
        assert_eq!(resolve(&empty_blocks, 1).unwrap(), whole);
    }

    #[test]
    fn compute_alone_implies_as_much_memory() {
        let share = resolve(&config("compute: 30"), 1).unwrap().share.unwrap();
        assert_eq!(share.memory.to_string(), "30%");
    }

    #[test]
    fn memory_alone_books_no_compute() {
        let share = resolve(&config("memory: 30%"), 1).unwrap().share.unwrap();
        assert_eq!(share.compute, None);
    }

    #[test]
    fn the_clusters_managed_memory_reaches_only_time_sliced_shares_that_do_not_say() {
        for (fields, when_off, when_on) in [
            ("memory: 1Gi", false, true),
            ("memory: 1Gi\nmanagedMemory: false", false, false),
            ("memory: 1Gi\nmanagedMemory: true", true, true),
            ("memory: 1Gi\nsharing: {strategy: MPS}", false, false),
            ("memory: 1Gi\nmig: {}", false, false),
            ("memory: 1Gi\nmaxMemory: 2Gi", false, false),
            ("", false, false),
            ("managedMemory: true", true, true),
        ] {
            let is_managed = [false, true].map(|enabled| {
                let setting = ManagedMemory {
                    enabled,
                    ..ManagedMemory::default()
                };
                config(fields).resolve(1, setting).unwrap().paging.is_some()
            });
            assert_eq!(is_managed, [when_off, when_on], "{fields}");
        }
    }

    #[test]
    fn a_share_borrows_up_to_its_max_memory_or_the_whole_gpu() {
        for (max_memory, on_80) in [
            ("30Gi", Some(30)),
            ("50%", Some(40)),
            ("100Gi", Some(80)),
            ("8Gi", None),
            ("5%", None),
        ] {
            let config = resolve(&config(&format!("memory: 8Gi\nmaxMemory: {max_memory}")), 1);
            let most = (config.unwrap()).max_memory_above(Bytes::gib(8), Bytes::gib(80));
            assert_eq!(most, on_80.map(Bytes::gib), "{max_memory}");
        }
    }

    #[test]
    fn a_max_memory_that_cannot_be_used_is_refused() {
        for (fields, problem) in [
            ("memory: 8Gi\nmaxMemory: 4Gi", "4Gi is less than"),
            ("compute: 30\nmaxMemory: 20%", "20% is less than"),
            ("maxMemory: 4Gi", "needs memory"),
            (
                "memory: 1Gi\nmaxMemory: 4Gi\nmig: {}",
                "cannot be set with mig",
            ),
            (
                "memory: 1Gi\nmaxMemory: 4Gi\nmanagedMemory: true",
                "cannot be set with managedMemory",
            ),
        ] {
            let error = resolve(&config(fields), 1).unwrap_err().to_string();
            assert!(
                error.starts_with(&format!("maxMemory: {problem}")),
                "{error}"
            );
        }
    }

    #[test]
    fn a_uuid_beats_an_index_which_beats_the_default() {
        let config = mps("defaultPinnedDeviceMemoryLimit: 1Gi, \
             defaultPerDevicePinnedMemoryLimit: {'1': 2Gi, gpu-AB: 3Gi}");
        let Sharing::Mps(settings) = resolve(&config, 2).unwrap().sharing else {
            panic!("not MPS");
        };
        let limit = |index, uuid: &str| settings.memory_limit_on(index, &GpuUuid::new(uuid));
        assert_eq!(limit(0, "GPU-00"), Some(Bytes::gib(1)));
        assert_eq!(limit(1, "GPU-00"), Some(Bytes::gib(2)));
        assert_eq!(limit(1, "GPU-ab"), Some(Bytes::gib(3)));
    }

    #[test]
    fn mps_serves_one_mig_instance() {
        let config = config("mig: {}\nsharing: {strategy: MPS}");
        assert!(resolve(&config, 1).is_ok());
        let error = resolve(&config, 2).unwrap_err();
        assert!(error.to_string().contains("needs a count of 1"), "{error}");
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
                config("managedMemory: true\nsharing: {strategy: MPS}"),
                "managedMemory: needs sharing.strategy: TimeSlicing",
            ),
            (
                config("mig: {}\nsharing: {timeSlicingConfig: {interval: Long}}"),
                "a MIG instance's time slice is not adjustable",
            ),
            (
                config("mig: {}\nmanagedMemory: true"),
                "no other claim can use an instance's memory",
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
            let error = resolve(&config, 1).unwrap_err().to_string();
            assert!(error.ends_with(reason), "{error}");
        }
    }
}
