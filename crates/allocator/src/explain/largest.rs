//! The most that a request which does not fit could get instead.
//!
//! A node's free room only suggests a size. The size is offered only after it has been resolved as a
//! claim's config would be, and the whole pod has been placed with it.

use std::cmp::Reverse;
use std::fmt;

use aliquot_api::{Bytes, MAX_DEVICES, Memory, MigSettings, Percent, ProfileName, Share};

use crate::gpu_state::GpuState;
use crate::{Count, Subrequest};

/// A request that would fit now in place of another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Largest {
    pub count: usize,
    pub size: Size,
    /// The count that the original request has.
    asked: Count,
}

/// What to ask of each GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    Share {
        memory: Bytes,
        compute: Option<Percent>,
    },
    Profile(ProfileName),
    Unchanged,
}

/// Whether the pod can be placed with its request changed to this.
pub(super) type Trial<'a> = dyn FnMut(&Largest) -> bool + 'a;

impl Largest {
    fn new(subrequest: &Subrequest, count: usize, size: Size) -> Self {
        let asked = subrequest.count;
        Self { count, size, asked }
    }

    /// The same request with the highest count that fits, up to `most`.
    pub(super) fn fewer(
        subrequest: &Subrequest,
        most: usize,
        fits: &mut Trial<'_>,
    ) -> Option<Self> {
        let counts = (1..=most).rev();
        let mut all = counts.map(|count| Self::new(subrequest, count, Size::Unchanged));
        all.find(|one| fits(one))
    }

    /// The largest share or profile on each of `count` of one node's `states`. `least` is from
    /// [`Subrequest::least`].
    pub(super) fn smaller(
        subrequest: &Subrequest,
        least: &Subrequest,
        (states, count): (&[&GpuState], usize),
        fits: &mut Trial<'_>,
    ) -> Option<Self> {
        let sized = |size| Self::new(subrequest, count, size);
        match least.config.share {
            Some(share) => {
                let fits = |memory, compute| fits(&sized(Size::Share { memory, compute }));
                largest_share(least, share, states, count, fits).map(sized)
            }
            None => {
                let profiles = free_profiles(states, count).into_iter();
                let mut all = profiles.filter_map(|(_, name)| name.parse().ok());
                all.find(|name: &ProfileName| fits(&sized(Size::Profile(name.clone()))))
                    .map(|name| sized(Size::Profile(name)))
            }
        }
    }
}

/// The most memory that `count` of `states` each have free for a request like `least`. Nodes are
/// ranked by this.
pub(super) fn most_memory(least: &Subrequest, states: &[&GpuState], count: usize) -> Option<Bytes> {
    match least.config.share {
        Some(_) => Some(roomiest(states, count)?.last()?.free.memory),
        None => free_profiles(states, count).first().map(|(size, _)| *size),
    }
}

fn roomiest<'a>(states: &[&'a GpuState], count: usize) -> Option<Vec<&'a GpuState>> {
    let mut states = states.to_vec();
    states.sort_unstable_by_key(|state| Reverse(state.free));
    states.get(..count).map(<[_]>::to_vec)
}

/// The largest share that fits: the most memory first, and then the most compute that can go with
/// it.
fn largest_share(
    least: &Subrequest,
    share: Share,
    states: &[&GpuState],
    count: usize,
    mut fits: impl FnMut(Bytes, Option<Percent>) -> bool,
) -> Option<Size> {
    let states = roomiest(states, count)?;
    let most = share.ratio.times(states.last()?.free.memory);
    let memory = greatest(share.memory.on(most).as_mib(), most.as_mib(), |mib| {
        fits(Bytes::mib(mib), None)
    });
    let memory = Bytes::mib(memory?);

    // Only a request that has the GPU to itself can get 100% of the compute.
    let free = states.iter().map(|state| match state.is_idle() {
        true => state.free.compute,
        false => state.free.compute.min(Percent::ALL.get() - 1),
    });
    let threads = least.mps().and_then(|mps| mps.thread_percentage);
    let percent = |number: u64| Percent::new(number.try_into().ok()?);
    let compute = greatest(
        threads.map_or(1, Percent::get).into(),
        free.min()?.into(),
        |number| fits(memory, percent(number)),
    );
    let compute = compute.and_then(percent);
    Some(Size::Share { memory, compute })
}

/// The profiles that are free on `count` of `states`, largest first, each paired with its memory.
fn free_profiles<'a>(states: &[&'a GpuState], count: usize) -> Vec<(Bytes, &'a str)> {
    let free = states.iter().flat_map(|state| {
        let open = state.layout().unwrap_or_default().open;
        let profiles = state.geometry.iter().flat_map(|all| &all.profiles);
        profiles.filter(move |profile| {
            MigSettings::default().admits(&profile.about) && !(profile.spots() & open).is_empty()
        })
    });
    let mut free: Vec<_> = free.map(|p| (p.room(), p.about.name.as_str())).collect();
    free.sort_unstable_by(|a, b| b.cmp(a));
    let alike = free.chunk_by(|a, b| a == b);
    let enough = alike.filter(|same| same.len() >= count);
    enough.map(|same| (same[0].0.memory, same[0].1)).collect()
}

/// The greatest number from `low` to `high` for which `holds` is true. That is usually `high`, which
/// is tried first.
fn greatest(mut low: u64, mut high: u64, mut holds: impl FnMut(u64) -> bool) -> Option<u64> {
    if low > high {
        return None;
    }
    if holds(high) {
        return Some(high);
    }
    if !holds(low) {
        return None;
    }
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if holds(middle) { &mut low } else { &mut high }) = middle;
    }
    Some(low)
}

impl Subrequest {
    /// The smallest version of the request that is shared in the same way. `None` if its class fixes
    /// its size.
    pub(super) fn least(&self) -> Option<Self> {
        if self.admin {
            return None;
        }
        if self.config.mig.is_some() {
            let mut least = self.clone();
            least.config.mig = Some(MigSettings::default());
            return Some(least);
        }
        let limits = self.mps().into_iter().flat_map(|mps| {
            let own = (mps.memory_limit_by_index.values()).chain(mps.memory_limit_by_uuid.values());
            own.chain(&mps.memory_limit)
        });
        let memory = limits.max().copied().unwrap_or(Bytes::mib(1));
        let count = match self.count {
            Count::Exactly(count) => count,
            Count::All => MAX_DEVICES,
        };
        let compute = None;
        self.resized(count, &Size::Share { memory, compute })
    }

    /// The request as it would be resolved with this count and size in its claim. `None` if it would
    /// be refused.
    pub(super) fn resized(&self, count: usize, size: &Size) -> Option<Self> {
        let mut sources = self.sources.as_deref()?.clone();
        sources.config = match size {
            Size::Share { memory, compute } => {
                (sources.config).with_share(Memory::Size(*memory), *compute)
            }
            Size::Profile(name) => sources.config.with_profile(name.clone()),
            Size::Unchanged => sources.config,
        };
        Some(Self {
            count: Count::Exactly(count),
            config: sources.resolve(count).ok()?,
            ..self.clone()
        })
    }
}

impl fmt::Display for Largest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.count;
        match &self.size {
            Size::Unchanged => return write!(f, "A count of {count} would fit now"),
            Size::Share { memory, compute } => {
                write!(f, "The largest share that would fit now is memory {memory}")?;
                match compute {
                    Some(compute) => write!(f, ", compute {}", compute.get())?,
                    None => f.write_str(", without compute")?,
                }
            }
            Size::Profile(name) => write!(f, "The largest profile that would fit now is {name}")?,
        }
        match (count, self.asked) {
            (1, Count::Exactly(1)) => Ok(()),
            (1, _) => f.write_str(", on 1 GPU"),
            _ => write!(f, ", on each of {count} GPUs"),
        }
    }
}
