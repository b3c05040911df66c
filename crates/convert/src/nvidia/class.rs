//! DeviceClasses: NVIDIA's own, which stay NVIDIA's, and an admin's, which become Aliquot's.

use std::collections::BTreeMap;

use aliquot_api::DRIVER;
use aliquot_dialect::is_other_systems;
use k8s_openapi::api::resource::v1::DeviceClassSpec;
use serde_json::Value;

use super::config::{self, Entry};
use super::selection::Selection;
use super::{NO_IMEX, NVIDIA};
use crate::cel;
use crate::claim::{NO_SUITABLE_NODES, V1};
use crate::config::{Config, Device};
use crate::object::{Object, items, remove, text};
use crate::report::{Outcome, Remark, Report, Under, refuse, typed};

pub const NO_VFIO: &str = "Aliquot does not pass GPUs through with VFIO; \
    keep this workload on NVIDIA's driver";
const NO_HAMI_DRA: &str = "claims for HAMi's DRA driver are not converted; \
    write their memory and cores as a GpuConfig's memory and compute";

pub enum Class {
    Nvidias(Box<Nvidias>),
    Aliquots,
    /// The class belongs to another driver.
    Foreign,
    /// Aliquot has no equivalent of the class, for the reason given.
    Impossible(&'static str),
    /// The class is invalid, and its problem has already been reported.
    Broken,
}

#[derive(Default)]
pub struct Nvidias {
    pub selection: Selection,
    pub configs: Vec<Entry>,
    /// What the class fixes now that it is Aliquot's. `None` if it stays NVIDIA's.
    pub converted: Option<Config>,
}

pub struct Classes(BTreeMap<String, Class>);

impl Default for Classes {
    fn default() -> Self {
        let stock = |device| {
            Class::Nvidias(Box::new(Nvidias {
                selection: Selection::of_kind(device),
                ..Nvidias::default()
            }))
        };
        let known = [
            (DRIVER, Class::Aliquots),
            (NVIDIA, stock(Device::Gpu)),
            ("mig.nvidia.com", stock(Device::Mig)),
            ("vfio.gpu.nvidia.com", Class::Impossible(NO_VFIO)),
            ("imex.nvidia.com", Class::Impossible(NO_IMEX)),
            (
                "compute-domain-daemon.nvidia.com",
                Class::Impossible(NO_IMEX),
            ),
            (
                "compute-domain-default-channel.nvidia.com",
                Class::Impossible(NO_IMEX),
            ),
            (
                "hami-core-gpu.project-hami.io",
                Class::Impossible(NO_HAMI_DRA),
            ),
        ];
        Self(known.map(|(name, class)| (name.into(), class)).into())
    }
}

impl Classes {
    pub fn get(&self, name: &str) -> Option<&Class> {
        self.0.get(name)
    }

    pub fn convert(&mut self, object: &mut Object, report: &mut Report) {
        let is_stock = match self.get(object.name()) {
            Some(Class::Impossible(_) | Class::Aliquots) => return,
            Some(Class::Nvidias(class)) => class.converted.is_none(),
            _ => false,
        };
        let class = read(object, is_stock).under("spec");
        let class = report.check(object, class).unwrap_or(Class::Broken);
        if matches!(&class, Class::Nvidias(class) if class.converted.is_some()) {
            let message = "applying this class moves every claim that names it to Aliquot, \
                in all namespaces";
            report.warn(object, &Remark::new("metadata.name", message));
        }
        self.0.insert(object.name().into(), class);
    }
}

/// Whether any selector in a class's spec has the driver's name.
pub fn mentions(spec: &Value, driver: &str) -> bool {
    let mut selectors = items(&spec["selectors"]).iter();
    selectors.any(|selector| text(&selector["cel"]["expression"]).contains(driver))
}

fn read(object: &mut Object, is_stock: bool) -> Outcome<Class> {
    let spec = &object.value["spec"];
    // Another driver's selectors may use functions that Aliquot's parser lacks.
    let selection = mentions(spec, NVIDIA).then(|| Selection::read(&spec["selectors"]));
    let Some(selection) = selection.transpose()?.filter(Selection::is_nvidias) else {
        return Ok(if mentions(spec, DRIVER) {
            Class::Aliquots
        } else {
            Class::Foreign
        });
    };
    typed::<DeviceClassSpec>(spec)?;
    let mut class = Nvidias {
        selection,
        configs: config::read(&spec["config"])?,
        converted: None,
    };
    if !is_stock {
        let (spec, config) = convert(spec, &class)?;
        let mut value = object.value.clone();
        (value["apiVersion"], value["spec"]) = (V1.into(), spec);
        object.change_to(value);
        class.converted = Some(config);
    }
    Ok(Class::Nvidias(Box::new(class)))
}

fn convert(spec: &Value, class: &Nvidias) -> Outcome<(Value, Config)> {
    if is_other_systems(text(&spec["extendedResourceName"])) {
        return refuse(
            "extendedResourceName",
            "pods that ask for this name are converted as a dialect, which would leave the class out; \
             give the class and its pods a name in a domain of your own",
        );
    }
    if !spec["suitableNodes"].is_null() {
        return refuse("suitableNodes", NO_SUITABLE_NODES);
    }
    if let Some(driver) = class.selection.other_driver() {
        let problem = format!(
            "they name the driver {driver:?} too, whose devices the class would lose; \
             make a class for each driver"
        );
        return refuse("selectors", problem);
    }
    let device = class.selection.device()?;
    let Ok([profile]) = <[_; 1]>::try_from(class.selection.profiles()?) else {
        return refuse(
            "selectors",
            "a class can fix only one MIG profile; make a class for each",
        );
    };
    let (mut selectors, memory) = class.selection.translate(device)?;
    selectors.insert(0, cel::selector(&format!("device.driver == {DRIVER:?}"))?);
    let chosen = config::choose(&class.configs, "", device)?;
    let sharing = chosen.and_then(|entry| entry.sharing.clone());
    let config = Config {
        device,
        profile,
        memory,
        sharing,
    };
    config
        .check_for_class()
        .under(chosen.map_or("selectors", |entry| &entry.field))?;

    let mut spec = spec.clone();
    spec["selectors"] = selectors.into();
    replace_configs(&mut spec, crate::config::entries(&[("", &config)]));
    Ok((spec, config))
}

/// Puts `entries` in the place of NVIDIA's in the `config` of a class's spec or a claim's devices.
pub fn replace_configs(owner: &mut Value, entries: Vec<Value>) {
    let others = items(&owner["config"])
        .iter()
        .filter(|entry| !config::is_nvidias(entry));
    let all: Vec<_> = others.cloned().chain(entries).collect();
    if all.is_empty() {
        remove(owner, "", "config");
    } else {
        owner["config"] = all.into();
    }
}
