//! What admins forbid on one node, through its annotations.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::{Bytes, Gpu, InvalidValue, Memory, Strategy};

/// The GPUs that take no new claims: UUIDs or indexes, separated by commas.
pub const CORDONED_ANNOTATION: &str = "aliquot.dev/cordoned-gpus";

/// The only ways in which the node's GPUs may be handed out, separated by commas.
pub const STRATEGIES_ANNOTATION: &str = "aliquot.dev/strategies";

/// The memory that is kept for processes that have no claim: `2Gi` on each GPU, or `0=2Gi` on one.
pub const RESERVED_ANNOTATION: &str = "aliquot.dev/reserved-memory";

/// The annotations that the allocator obeys. One that is absent or empty forbids nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restrictions {
    pub cordon: Cordon,
    pub strategies: Strategies,
}

/// An annotation that is not understood. Its node takes no new claims.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("annotation {annotation}: {problem}")]
pub struct InvalidRestriction {
    annotation: &'static str,
    problem: String,
}

impl Restrictions {
    pub fn of(annotations: &BTreeMap<String, String>) -> Result<Self, InvalidRestriction> {
        // The plugin applies reservations, but a mistake in them closes the node, as in the other
        // annotations.
        Reservations::of(annotations)?;
        Ok(Self {
            cordon: read(annotations, CORDONED_ANNOTATION)?,
            strategies: read(annotations, STRATEGIES_ANNOTATION)?,
        })
    }
}

fn read<T: FromStr<Err = InvalidValue>>(
    annotations: &BTreeMap<String, String>,
    annotation: &'static str,
) -> Result<T, InvalidRestriction> {
    let parsed = annotations.get(annotation).map_or("", |text| text).parse();
    parsed.map_err(|problem: InvalidValue| InvalidRestriction {
        annotation,
        problem: problem.to_string(),
    })
}

/// The entries of a list, whether it is written with commas, on lines or as JSON.
fn words(list: &str) -> impl Iterator<Item = &str> {
    let words = list.split(|c: char| c.is_whitespace() || ",;|[]\"'\u{feff}".contains(c));
    words.filter(|word| !word.is_empty())
}

/// The value of [`CORDONED_ANNOTATION`]. It displays in the annotation's format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cordon(BTreeSet<GpuName>);

impl Cordon {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, gpu: &Gpu) -> bool {
        self.0.iter().any(|name| name.is(gpu))
    }

    /// Lists `gpu` by its UUID, since a reboot can change its index.
    pub fn add(&mut self, gpu: &Gpu) {
        self.remove(gpu);
        self.0.insert(GpuName::Uuid(gpu.uuid.to_string()));
    }

    /// Takes `gpu` off the list, however it was written.
    pub fn remove(&mut self, gpu: &Gpu) {
        self.0.retain(|name| !name.is(gpu));
    }

    /// Takes one entry off the list by name, which also works for a GPU that the node no longer has.
    pub fn forget(&mut self, name: &GpuName) {
        self.0.remove(name);
    }
}

impl FromStr for Cordon {
    type Err = InvalidValue;

    fn from_str(list: &str) -> Result<Self, InvalidValue> {
        let names: Result<_, _> = words(list).map(str::parse).collect();
        names.map(Self)
    }
}

impl fmt::Display for Cordon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(GpuName::to_string).collect();
        f.write_str(&names.join(","))
    }
}

/// One of a node's GPUs, as people name it: `3`, `gpu-3` or its UUID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuName {
    Index(u32),
    Uuid(String),
}

impl GpuName {
    pub fn is(&self, gpu: &Gpu) -> bool {
        match self {
            Self::Index(index) => *index == gpu.index,
            Self::Uuid(uuid) => uuid.eq_ignore_ascii_case(gpu.uuid.as_str()),
        }
    }
}

impl FromStr for GpuName {
    type Err = InvalidValue;

    /// A truncated UUID is refused, since it would silently cordon nothing.
    fn from_str(word: &str) -> Result<Self, InvalidValue> {
        let lowercase = word.to_ascii_lowercase();
        let name = lowercase.strip_prefix("gpu-").unwrap_or(&lowercase);
        let is_uuid = name.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && name.chars().all(|c| c == '-' || c.is_ascii_hexdigit());
        if is_uuid {
            return Ok(Self::Uuid(format!("GPU-{name}")));
        }
        let invalid = |_| InvalidValue::new(word, "is neither a GPU's index nor its full UUID");
        name.parse().map(Self::Index).map_err(invalid)
    }
}

impl fmt::Display for GpuName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

/// The value of [`RESERVED_ANNOTATION`]. An entry that names no GPU applies to the GPUs without an
/// entry of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations(BTreeMap<Option<GpuName>, Memory>);

impl Reservations {
    pub fn of(annotations: &BTreeMap<String, String>) -> Result<Self, InvalidRestriction> {
        read(annotations, RESERVED_ANNOTATION)
    }

    /// Subtracts the GPU's reservation from its bookable memory. At least 1 MiB is left, since a
    /// ledger cannot show a size of zero.
    pub fn apply(&self, gpu: &mut Gpu) {
        // In reverse order, a UUID comes before an index, and an index before the entry for all
        // GPUs.
        let mut entries = self.0.iter().rev();
        let own = entries.find(|(name, _)| name.as_ref().is_none_or(|name| name.is(gpu)));
        let most = gpu.bookable_memory.saturating_sub(Bytes::mib(1));
        let reserved = own.map_or(Bytes::ZERO, |(_, size)| {
            size.on(gpu.bookable_memory).min(most)
        });
        gpu.bookable_memory = gpu.bookable_memory.saturating_sub(reserved);
        gpu.reserved_memory = Some(reserved).filter(|size| *size > Bytes::ZERO);
    }
}

impl FromStr for Reservations {
    type Err = InvalidValue;

    fn from_str(list: &str) -> Result<Self, InvalidValue> {
        let mut entries = BTreeMap::new();
        for word in words(list) {
            let (name, size) = match word.split_once('=') {
                Some((name, size)) => (Some(name.parse()?), size),
                None => (None, word),
            };
            let size = match size {
                "0" => Memory::Size(Bytes::ZERO),
                _ => size.parse()?,
            };
            if entries.insert(name, size).is_some() {
                return Err(InvalidValue::new(
                    word,
                    "is a second size for the same GPUs",
                ));
            }
        }
        Ok(Self(entries))
    }
}

/// A set of [`Strategy`] values, such as those that [`STRATEGIES_ANNOTATION`] allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Strategies(u8);

impl Strategies {
    #[must_use]
    pub fn with(self, strategy: Strategy) -> Self {
        Self(self.0 | Self::from(strategy).0)
    }

    #[inline]
    pub fn include(self, other: Self) -> bool {
        self.0 | other.0 == self.0
    }
}

impl From<Strategy> for Strategies {
    fn from(strategy: Strategy) -> Self {
        Self(1 << strategy as u8)
    }
}

/// The default allows every strategy.
impl Default for Strategies {
    fn default() -> Self {
        Strategy::ALL.into_iter().fold(Self(0), Self::with)
    }
}

impl FromStr for Strategies {
    type Err = InvalidValue;

    fn from_str(list: &str) -> Result<Self, InvalidValue> {
        let named = words(list).map(|word| {
            let plain = word.replace(['-', '_'], "");
            let found =
                (Strategy::ALL.into_iter()).find(|it| it.name().eq_ignore_ascii_case(&plain));
            let unknown = || InvalidValue::new(word, format!("is not one of {}", Self::default()));
            found.ok_or_else(unknown)
        });
        let named: Vec<_> = named.collect::<Result<_, _>>()?;
        Ok(match named.is_empty() {
            true => Self::default(),
            false => named.into_iter().fold(Self(0), Self::with),
        })
    }
}

impl fmt::Display for Strategies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let included = (Strategy::ALL.into_iter()).filter(|it| self.include((*it).into()));
        let names: Vec<_> = included.map(Strategy::name).collect();
        f.write_str(&names.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "GPU-0b73e4cb-90d9-720a-3eca-3f07b617a410";

    fn gpu() -> Gpu {
        let gpu = serde_json::json!({
            "uuid": UUID, "index": 3, "productName": "", "brand": "", "architecture": "",
            "cudaComputeCapability": "9.0", "pciBusId": "", "memory": "1Gi", "bookableMemory": "1Gi",
        });
        serde_json::from_value(gpu).unwrap()
    }

    fn annotated(annotation: &str, value: &str) -> Result<Restrictions, InvalidRestriction> {
        Restrictions::of(&[(annotation.into(), value.into())].into())
    }

    #[test]
    fn a_gpu_is_cordoned_by_any_of_its_names_and_by_no_other() {
        let covers = |list: &str| list.parse::<Cordon>().unwrap().covers(&gpu());
        let names = ["3", "1; GPU-3\r\n", "[1, 3]", UUID, &UUID[4..]];
        assert_eq!(names.map(covers), [true; 5]);
        assert!(covers(&UUID.to_uppercase()));
        assert!(!covers("") && !covers("30,") && !covers(&UUID.replace("10", "11")));
    }

    #[test]
    fn editing_a_cordon_keeps_the_other_gpus() {
        let mut cordon: Cordon = "3 5".parse().unwrap();
        cordon.add(&gpu());
        assert_eq!(cordon.to_string(), format!("5,{UUID}"));
        cordon.remove(&gpu());
        assert_eq!(cordon.to_string(), "5");
    }

    #[test]
    fn a_gpu_has_the_reservation_that_names_it_most_closely() {
        let split = |list: &str| {
            let mut gpu = gpu();
            list.parse::<Reservations>().unwrap().apply(&mut gpu);
            (
                gpu.reserved_memory.map(Bytes::as_mib),
                gpu.bookable_memory.as_mib(),
            )
        };
        assert_eq!(split(""), (None, 1024));
        assert_eq!(split("25%, 1=512Mi"), (Some(256), 768));
        assert_eq!(split("gpu-3=0 256Mi"), (None, 1024));
        assert_eq!(split(&format!("{UUID}=24Mi,3=1Mi")), (Some(24), 1000));
        assert_eq!(split("2Gi"), (Some(1023), 1));
    }

    #[test]
    fn strategies_are_read_in_any_spelling() {
        let allowed = |list| annotated(STRATEGIES_ANNOTATION, list).unwrap().strategies;
        assert_eq!(allowed("mig; time-slicing").to_string(), "TimeSlicing, MIG");
        assert_eq!(allowed(r#"["MPS"]"#), Strategy::Mps.into());
        assert_eq!(allowed(" "), Strategies::default());
    }

    #[test]
    fn a_word_that_is_not_understood_is_named() {
        let error = |annotation, value| annotated(annotation, value).unwrap_err().to_string();
        assert_eq!(
            error(STRATEGIES_ANNOTATION, "MPS,MSP"),
            r#"annotation aliquot.dev/strategies: "MSP" is not one of Whole, TimeSlicing, MPS, MIG"#
        );
        for (list, word) in [("2048", "2048"), ("x=1Gi", "x"), ("1Gi,2Gi", "2Gi")] {
            assert!(error(RESERVED_ANNOTATION, list).contains(&format!("{word:?}")));
        }
        for word in ["0-3", "all", &UUID[..12]] {
            assert!(error(CORDONED_ANNOTATION, word).contains(word));
        }
    }
}
