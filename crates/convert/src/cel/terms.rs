//! A selector for NVIDIA's devices, taken apart at its outermost `&&`.
//!
//! To NVIDIA a MIG instance is a device that selectors pick. To Aliquot it is a share of a GPU, so
//! what a selector says of the instance becomes a config, and the rest is about the GPU.

use aliquot_api::Bytes;
use cel::IdedExpr;
use cel::common::ast::operators as op;

use super::scope::{Scope, parts};
use super::syntax::{self, ANYWHERE, IN_CONJUNCTION, Printer, as_call};
use crate::config::Device;
use crate::nvidia::NVIDIA;

#[derive(Clone, Default)]
pub struct Terms {
    /// Each kind of device that some term requires.
    pub devices: Vec<Device>,
    /// For each term on `profile`, the ones that it allows.
    pub profiles: Vec<Vec<String>>,
    /// Whether it names NVIDIA's driver or reads its attributes.
    pub is_nvidias: bool,
    /// The drivers that its other terms compare `device.driver` with.
    pub drivers: Vec<String>,
    rest: Vec<(Scope, IdedExpr)>,
}

pub struct Translation {
    /// The remaining terms, which are about the GPU itself.
    pub expression: Option<String>,
    /// The least memory that a MIG instance must have.
    pub memory: Option<Bytes>,
}

impl Terms {
    pub fn parse(expression: &str) -> Result<Self, String> {
        let mut terms = Self::default();
        terms.add(&syntax::parse(expression)?, &Scope::default())?;
        Ok(terms)
    }

    fn add(&mut self, node: &IdedExpr, scope: &Scope) -> Result<(), String> {
        let (function, operands) = as_call(node).unwrap_or_default();
        match (function, &operands[..]) {
            (op::LOGICAL_AND, both) => return both.iter().try_for_each(|t| self.add(t, scope)),
            ("bind", [_, name, value, body]) => {
                if let Some(inner) = scope.binding(name, value) {
                    return self.add(body, &inner);
                }
            }
            _ => {}
        }
        let is_negated = function == op::NOT_EQUALS;
        let (path, values) = match (function, &operands[..]) {
            (op::NOT_EQUALS, [left, right]) => scope.comparison(left, right),
            ("has", [field]) => scope.path(field).map(|path| (path, Vec::new())),
            _ => scope.choice(node),
        }
        .unwrap_or_default();
        match (&parts(&path)[..], &parts(&values)[..], is_negated) {
            (["driver"], [NVIDIA], false) => {}
            (["attributes", NVIDIA, "type"], ["gpu"], false)
            | (["attributes", NVIDIA, "type"], ["mig"], true) => self.devices.push(Device::Gpu),
            (["attributes", NVIDIA, "type"], ["mig"], false)
            | (["attributes", NVIDIA, "type"], ["gpu"], true)
            | (["attributes", NVIDIA, "profile"], [], false) => self.devices.push(Device::Mig),
            (["attributes", NVIDIA, "type"], [other], false) => {
                return Err(format!("Aliquot has no devices of type {other:?}"));
            }
            (["attributes", NVIDIA, "profile"], _, false) => {
                self.devices.push(Device::Mig);
                self.profiles.push(values);
            }
            _ => {
                self.note_drivers(node, scope);
                self.rest.push((scope.clone(), node.clone()));
                return Ok(());
            }
        }
        self.is_nvidias = true;
        Ok(())
    }

    fn note_drivers(&mut self, term: &IdedExpr, scope: &Scope) {
        let in_domain = |path: Vec<String>| path.get(1).is_some_and(|domain| domain == NVIDIA);
        self.is_nvidias |= scope.path(term).is_some_and(in_domain);
        if let Some((_, drivers)) = scope.choice(term).filter(|(path, _)| *path == ["driver"]) {
            self.is_nvidias |= parts(&drivers).contains(&NVIDIA);
            self.drivers.extend(drivers);
        }
        for part in syntax::children(term) {
            self.note_drivers(part, scope);
        }
    }

    /// The remaining terms, for a request that is known to be for this kind of device.
    pub fn translate(&self, device: Device) -> Result<Translation, String> {
        let mut memory = None;
        let mut kept = Vec::new();
        for (scope, term) in &self.rest {
            match scope.least_memory(term).filter(|_| device == Device::Mig) {
                Some(least) => memory = memory.max(Some(least)),
                None => kept.push((scope, term)),
            }
        }
        let level = if kept.len() > 1 {
            IN_CONJUNCTION
        } else {
            ANYWHERE
        };
        let printed = kept.into_iter().map(|(scope, term)| {
            Printer(&|node| scope.substitute(node, device)).print(term, level)
        });
        let printed = printed.collect::<Result<Vec<_>, _>>()?;
        let expression = (!printed.is_empty()).then(|| printed.join(" && "));
        Ok(Translation { expression, memory })
    }
}
