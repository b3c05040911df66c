//! What a request asks of a MIG instance, and which profiles satisfy it.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::units::from_scalar;
use crate::{InvalidValue, Memory, MigProfile, Percent};

/// A MIG instance on each GPU: of the profile that is named, or else of the smallest that will do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MigSettings {
    pub profile: Option<ProfileName>,
    pub memory: Option<Memory>,
    pub compute: Option<Percent>,
}

impl MigSettings {
    /// Whether `profile` is the one that is named. If none is, any will do that has no suffix:
    /// one such as `+me` has engines that others lack, or lacks some that they have.
    #[inline]
    pub fn admits(&self, profile: &MigProfile) -> bool {
        match &self.profile {
            Some(ProfileName(name)) => *name == profile.name,
            None => profile.name.ends_with("gb"),
        }
    }

    /// Whether `profile` is large enough, on a GPU with this many memory `slices`.
    ///
    /// A percentage is compared with the profile's slices, not its memory, since an instance cannot
    /// use all the memory of its slices. Four requests for `25%` then fit, as they do without MIG.
    #[inline]
    pub fn is_covered_by(&self, profile: &MigProfile, slices: u8) -> bool {
        let has_memory = self.memory.is_none_or(|memory| match memory {
            Memory::Size(size) => size <= profile.memory,
            Memory::Part(part) => {
                u32::from(part) * u32::from(slices)
                    <= u32::from(Memory::WHOLE) * u32::from(profile.size)
            }
        });
        has_memory && self.compute <= Some(profile.compute)
    }
}

/// Such as `1g.10gb` or `1g.10gb+me`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ProfileName(String);

from_scalar!(ProfileName);

impl ProfileName {
    /// The number before the `g`.
    pub fn compute_slices(&self) -> Option<u8> {
        self.0.split_once("g.")?.0.parse().ok()
    }
}

impl FromStr for ProfileName {
    type Err = InvalidValue;

    /// NVML writes `MIG 1g.10gb`, and NVIDIA's device plugin `mig-1g.10gb`.
    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        const LONGEST: usize = 32;
        let lowercase = text.to_ascii_lowercase();
        let bare = lowercase.strip_prefix("mig").unwrap_or(&lowercase);
        let name = Self(bare.trim_start_matches([' ', '-']).to_owned());
        let is_word = name.0.len() <= LONGEST && name.0.chars().all(|c| c.is_ascii_graphic());
        if is_word && name.0.contains("gb") && name.compute_slices().is_some() {
            return Ok(name);
        }
        let problem = "is not a MIG profile's name, such as 1g.10gb";
        Err(InvalidValue::new(text, problem))
    }
}

impl fmt::Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
