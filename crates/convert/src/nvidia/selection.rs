//! What several selectors, a class's and a request's, say together.

use aliquot_api::{Bytes, DRIVER};
use serde_json::Value;

use super::NVIDIA;
use crate::cel::{self, Terms};
use crate::config::Device;
use crate::object::{items, text};
use crate::report::{Outcome, Remark, Under, refuse};

/// Each selector, with its field.
#[derive(Clone, Default)]
pub struct Selection(Vec<(String, Terms)>);

impl Selection {
    pub fn read(selectors: &Value) -> Outcome<Self> {
        let mut selection = Self::default();
        for (index, selector) in items(selectors).iter().enumerate() {
            let field = format!("selectors[{index}].cel.expression");
            selection.push(field, text(&selector["cel"]["expression"]))?;
        }
        Ok(selection)
    }

    pub fn of_kind(device: Device) -> Self {
        let mut terms = Terms::default();
        terms.devices.push(device);
        Self(vec![(String::new(), terms)])
    }

    pub fn push(&mut self, field: String, expression: &str) -> Outcome {
        let terms = Terms::parse(expression).map_err(|error| Remark::new(&field, error))?;
        self.0.push((field, terms));
        Ok(())
    }

    /// A class's selectors, followed by a request's `own`.
    pub fn and(&self, own: &Self) -> Self {
        let inherited = self
            .0
            .iter()
            .map(|(_, terms)| ("deviceClassName".into(), terms.clone()));
        Self(inherited.chain(own.0.iter().cloned()).collect())
    }

    pub fn is_nvidias(&self) -> bool {
        self.0.iter().any(|(_, terms)| terms.is_nvidias)
    }

    /// A driver other than NVIDIA's and Aliquot that the selectors name.
    pub fn other_driver(&self) -> Option<&str> {
        let drivers = self.0.iter().flat_map(|(_, terms)| &terms.drivers);
        let mut drivers = drivers.map(String::as_str);
        drivers.find(|driver| ![NVIDIA, DRIVER].contains(driver))
    }

    /// The kind of device that the selectors require. The default is whole GPUs.
    pub fn device(&self) -> Outcome<Device> {
        let mut found = None;
        for (field, terms) in &self.0 {
            if terms
                .devices
                .iter()
                .any(|device| found.get_or_insert(device) != &device)
            {
                return refuse(field, "no device is both a whole GPU and a MIG instance");
            }
        }
        Ok(found.copied().unwrap_or_default())
    }

    /// The MIG profiles that they all allow, or `[None]` if they allow any.
    pub fn profiles(&self) -> Outcome<Vec<Option<String>>> {
        let lists = || self.0.iter().flat_map(|(_, terms)| &terms.profiles);
        let Some(first) = lists().next() else {
            return Ok(vec![None]);
        };
        let mut allowed = Vec::new();
        for profile in first
            .iter()
            .filter(|p| lists().all(|list| list.contains(p)))
        {
            if !allowed.contains(&Some(profile.clone())) {
                allowed.push(Some(profile.clone()));
            }
        }
        if allowed.is_empty() {
            return refuse("selectors", "they have no MIG profile in common");
        }
        Ok(allowed)
    }

    /// Aliquot's selectors, and the least memory of a MIG instance.
    pub fn translate(&self, device: Device) -> Outcome<(Vec<Value>, Option<Bytes>)> {
        let (mut selectors, mut memory) = (Vec::new(), None);
        for (field, terms) in &self.0 {
            let translation = terms.translate(device).map_err(|e| Remark::new(field, e))?;
            if let Some(expression) = translation.expression {
                selectors.push(cel::selector(&expression).under(field)?);
            }
            memory = memory.max(translation.memory);
        }
        Ok((selectors, memory))
    }
}
