//! Small sets of positions in a list.

use std::ops::{BitAnd, BitOr, Sub};

/// Some of one node's GPUs, by their position in its inventory.
pub(crate) type GpuSet = Positions;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Positions(u64);

impl Positions {
    /// The longest list that a set can index. The largest machines have a third as many GPUs.
    pub const CAPACITY: usize = u64::BITS as usize;
    pub const EMPTY: Self = Self(0);

    pub fn of(at: usize) -> Self {
        Self(1 << at)
    }

    /// The first `count` positions.
    pub fn below(count: usize) -> Self {
        Self(if count < Self::CAPACITY {
            (1 << count) - 1
        } else {
            u64::MAX
        })
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether it has at least `count`. Most requests are for one, which needs no counting.
    pub fn has(self, count: usize) -> bool {
        if count == 1 {
            !self.is_empty()
        } else {
            self.len() >= count
        }
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn contains(self, at: usize) -> bool {
        self.0 >> at & 1 == 1
    }

    pub fn first(self) -> Option<usize> {
        (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> + Clone {
        std::iter::from_fn(move || {
            let at = self.first()?;
            self.0 &= self.0 - 1;
            Some(at)
        })
    }

    pub fn filter(self, mut keep: impl FnMut(usize) -> bool) -> Self {
        self.iter().filter(|at| keep(*at)).collect()
    }
}

impl FromIterator<usize> for Positions {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        positions.into_iter().map(Self::of).collect()
    }
}

impl FromIterator<Self> for Positions {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::EMPTY, Self::bitor)
    }
}

impl BitOr for Positions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Positions {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Positions {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
