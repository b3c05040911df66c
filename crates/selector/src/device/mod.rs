//! The variable `device`, which records what a selector reads of it.

mod map;

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use aliquot_api::{Attribute, AttributeValue, DRIVER, Driver, Gpu, Quantity};
use cel::common::types::{CelBool, CelInt, CelMap, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use crate::library::{Args, CelQuantity, Outcome, Semver};

pub(crate) const DEVICE: &str = "device";
pub(crate) const FIELDS: [&str; 4] = [
    "driver",
    "allowMultipleAllocations",
    "attributes",
    "capacity",
];

/// `@onlyCompared(attributes)` promises that the UUID read from them is only compared with literals.
pub(crate) const ONLY_COMPARED: &str = "@onlyCompared";

/// A set of things that can be read of a GPU: its attributes, and the two constants here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reads(u16);

impl Reads {
    pub const NONE: Self = Self(0);
    pub const MEMORY: Self = Self(1 << Attribute::ALL.len());
    /// Which, if any, of the selector's own literals the UUID equals.
    pub const NAMED_UUID: Self = Self(2 << Attribute::ALL.len());

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn contains(self, other: Self) -> bool {
        self.with(other) == self
    }

    pub fn attributes(self) -> impl Iterator<Item = Attribute> {
        let all = Attribute::ALL.into_iter();
        all.filter(move |attribute| self.contains((*attribute).into()))
    }
}

impl From<Attribute> for Reads {
    fn from(attribute: Attribute) -> Self {
        Self(1 << attribute as u16)
    }
}

/// A device, or one of the maps inside it.
#[derive(Clone, Debug)]
pub(crate) struct Device {
    facts: Arc<Facts>,
    place: Place,
    only_compared: bool,
}

#[derive(Debug)]
struct Facts {
    driver: &'static str,
    /// `None` where every value is unknown.
    gpu: Option<(Driver, Gpu)>,
    reads: AtomicU16,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Device,
    AttributeDomains,
    Attributes(&'static str),
    CapacityDomains,
    Capacity,
}

impl Device {
    pub fn of(driver: &Driver, gpu: &Gpu) -> Self {
        Self::new(DRIVER, Some((driver.clone(), gpu.clone())))
    }

    /// A device of `driver` whose values are all unknown. Reading a value is an error, but `&&` and
    /// `||` absorb errors, so a selector still has an answer if that does not depend on the values.
    pub fn unknown(driver: &'static str) -> Self {
        Self::new(driver, None)
    }

    pub fn reads(&self) -> Reads {
        Reads(self.facts.reads.load(Relaxed))
    }

    fn new(driver: &'static str, gpu: Option<(Driver, Gpu)>) -> Self {
        let reads = AtomicU16::new(0);
        Self {
            facts: Arc::new(Facts { driver, gpu, reads }),
            place: Place::Device,
            only_compared: false,
        }
    }

    /// The names in this map. Unlike [`Self::find`], it leaves out the unknown domains.
    fn keys(&self) -> Vec<&'static str> {
        let is_ours = self.facts.driver == DRIVER;
        let names = Attribute::ALL.map(Attribute::name).into_iter();
        match self.place {
            Place::Device => FIELDS.into(),
            Place::AttributeDomains => {
                let mut domains: Vec<_> = names.map(|(domain, _)| domain).collect();
                domains.dedup();
                domains.retain(|domain| is_ours || *domain != DRIVER);
                domains
            }
            Place::Attributes(domain) => names
                .filter(|name| name.0 == domain)
                .map(|(_, name)| name)
                .filter(|name| !matches!(self.find(name), Ok(None)))
                .collect(),
            Place::CapacityDomains => is_ours.then_some(DRIVER).into_iter().collect(),
            Place::Capacity => vec!["memory", "bookableMemory"],
        }
    }

    fn find(&self, key: &str) -> Result<Option<Box<dyn Val>>, ExecutionError> {
        let at = |place| -> Box<dyn Val> {
            Box::new(Self {
                facts: Arc::clone(&self.facts),
                place,
                only_compared: false,
            })
        };
        let domain = |place: fn(&'static str) -> Place| -> Box<dyn Val> {
            let known = self.keys().into_iter().find(|domain| *domain == key);
            known.map_or_else(|| Box::new(CelMap::default()) as _, |d| at(place(d)))
        };
        Ok(Some(match (self.place, key) {
            (Place::Device, "driver") => Box::new(CelString::from(self.facts.driver)),
            (Place::Device, "allowMultipleAllocations") => Box::new(CelBool::from(true)),
            (Place::Device, "attributes") => at(Place::AttributeDomains),
            (Place::Device, "capacity") => at(Place::CapacityDomains),
            (Place::AttributeDomains, _) => domain(Place::Attributes),
            (Place::CapacityDomains, _) => domain(|_| Place::Capacity),
            (Place::Attributes(domain), _) => return self.attribute((domain, key)),
            (Place::Capacity, "memory" | "bookableMemory") => {
                let (_, gpu) = self.read(Reads::MEMORY)?;
                let size = match key {
                    "memory" => gpu.memory,
                    _ => gpu.bookable_memory,
                };
                let nanos = i128::from(size.as_mib()) * Quantity::from(1 << 20).nanos();
                Box::new(CelQuantity(Quantity::from_nanos(nanos)))
            }
            (Place::Capacity, _) => return self.misspelt(),
            (Place::Device, _) => return Ok(None),
        }))
    }

    fn attribute(&self, name: (&str, &str)) -> Result<Option<Box<dyn Val>>, ExecutionError> {
        let Some(attribute) = Attribute::ALL.into_iter().find(|a| a.name() == name) else {
            return self.misspelt();
        };
        let (driver, gpu) = self.read(match attribute {
            Attribute::Uuid if self.only_compared => Reads::NAMED_UUID,
            _ => attribute.into(),
        })?;
        Ok(attribute.of(driver, gpu).map(|value| match value {
            AttributeValue::String(text) => Box::new(CelString::from(text.to_owned())) as _,
            AttributeValue::Int(number) => Box::new(CelInt::from(number)) as _,
            AttributeValue::Version(parts) => Box::new(Semver::from(parts)) as _,
        }))
    }

    /// The result for a name that GPUs lack. An unknown device may still have it, so that a class
    /// with a typo counts as Aliquot's and gets its error reported.
    fn misspelt(&self) -> Result<Option<Box<dyn Val>>, ExecutionError> {
        if self.facts.gpu.is_none() {
            self.read(Reads::MEMORY)?;
        }
        Ok(None)
    }

    fn read(&self, what: Reads) -> Result<&(Driver, Gpu), ExecutionError> {
        self.facts.reads.fetch_or(what.0, Relaxed);
        let unknown = || ExecutionError::function_error(DEVICE, "the value is unknown");
        self.facts.gpu.as_ref().ok_or_else(unknown)
    }
}

pub(crate) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload(ONLY_COMPARED, ONLY_COMPARED, vec![DYN_TYPE], only_compared)
}

fn only_compared<'b, 'v>(mut args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let value = args.swap_remove(0);
    Ok(match value.downcast_ref::<Device>() {
        Some(device) => CowVal::owned(Device {
            only_compared: true,
            ..device.clone()
        }),
        None => value,
    })
}
