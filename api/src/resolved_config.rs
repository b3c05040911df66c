//! What a request asks of its GPUs, once its config has been checked and its defaults filled in.

use std::collections::BTreeMap;

use crate::{
    Bytes, GpuUuid, IdleTimeout, Memory, MigSettings, Paging, Percent, Policies, Ratio, Scope,
    Sharing,
};

/// A CUDA context cannot page, so a share with managed memory keeps this much real memory for it.
const LEAST_REAL_MEMORY: Bytes = Bytes::gib(1);

/// What one request asks of each of its GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ResolvedConfig {
    /// A request with neither this nor `mig` gets whole GPUs.
    pub share: Option<Share>,
    /// The most that a share may use while its GPU has room. It is not part of `share`, because it
    /// plays no part in where the share fits.
    pub max_memory: Option<Memory>,
    pub idle_timeout: Option<IdleTimeout>,
    pub mig: Option<MigSettings>,
    pub sharing: Sharing<MpsSettings>,
    pub placement: Policies,
    /// `Some` with managed memory.
    pub paging: Option<Paging>,
    /// Whether the config chose `paging`, rather than the cluster's default.
    pub sets_managed_memory: bool,
}

impl ResolvedConfig {
    pub fn is_whole(&self) -> bool {
        self.share.is_none() && self.mig.is_none()
    }

    /// What a share that books `memory` may borrow up to, on a GPU with `bookable` memory. `None` if
    /// that is no more than it books.
    #[inline]
    pub fn max_memory_above(&self, memory: Bytes, bookable: Bytes) -> Option<Bytes> {
        let most = self.max_memory?.on(bookable).min(bookable);
        (most > memory).then_some(most)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    pub memory: Memory,
    /// `None` books no compute.
    pub compute: Option<Percent>,
    /// `memory` divided by the real memory that is booked. It is above one only with managed memory.
    pub ratio: Ratio,
}

impl Share {
    /// What it books of a GPU with `bookable` memory.
    #[inline]
    pub fn real_memory(self, bookable: Bytes) -> Bytes {
        let size = self.memory.on(bookable);
        let real = match self.memory {
            _ if self.ratio == Ratio::ONE => return size,
            Memory::Size(_) => self.ratio.divide_rounding_up(size),
            // A percentage is rounded down, so that percentages which add up to the ratio fit
            // together.
            Memory::Part(_) => self.ratio.divide(size),
        };
        real.max(size.min(LEAST_REAL_MEMORY))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MpsSettings {
    pub thread_percentage: Option<Percent>,
    pub memory_limit: Option<Bytes>,
    /// Keyed by position among the request's GPUs, sorted by UUID.
    pub memory_limit_by_index: BTreeMap<usize, Bytes>,
    /// The request gets each GPU that is named here.
    pub memory_limit_by_uuid: BTreeMap<GpuUuid, Bytes>,
    pub multi_user: Option<bool>,
    pub shm_size: Option<Bytes>,
    pub scope: Scope,
}

impl MpsSettings {
    /// The user whose daemon serves containers that run as `stated`, which defaults to root. `None`
    /// for a multi-user daemon.
    pub fn served_user(&self, stated: Option<u32>) -> Option<u32> {
        (self.multi_user != Some(true)).then_some(stated.unwrap_or(0))
    }

    /// The memory limit that was written for one of the request's GPUs. A UUID beats an index.
    pub fn memory_limit_on(&self, index: usize, uuid: &GpuUuid) -> Option<Bytes> {
        let by_uuid = self.memory_limit_by_uuid.get(uuid);
        let own = by_uuid.or(self.memory_limit_by_index.get(&index));
        own.copied().or(self.memory_limit)
    }
}
