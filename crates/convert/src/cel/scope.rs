//! Works out which part of NVIDIA's `device` an expression reads, and what replaces that in Aliquot.

use std::collections::BTreeMap;

use aliquot_api::{Attribute, Bytes, DRIVER, Quantity};
use cel::IdedExpr;
use cel::common::ast::{Expr, LiteralValue, operators as op};

use super::quote;
use super::syntax::{as_call, as_list, as_string};
use crate::config::Device;
use crate::nvidia::NVIDIA;

/// The names that lead from `device` to something in it.
type Path = Vec<String>;

pub fn parts(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}

/// The parts of `device` that `cel.bind` has given names.
#[derive(Clone, Default)]
pub struct Scope(BTreeMap<String, Path>);

impl Scope {
    /// The scope inside a `cel.bind` of `name`, if `value` is a part of `device`.
    pub fn binding(&self, name: &IdedExpr, value: &IdedExpr) -> Option<Self> {
        let Expr::Ident(name) = &name.expr else {
            return None;
        };
        let mut inner = self.clone();
        inner.0.insert(name.clone(), self.path(value)?);
        Some(inner)
    }

    pub fn path(&self, node: &IdedExpr) -> Option<Path> {
        let (operand, name) = match &node.expr {
            Expr::Ident(name) => {
                return (self.0.get(name).cloned()).or((name == "device").then(Vec::new));
            }
            Expr::Select(select) => (&*select.operand, select.field.as_str()),
            Expr::Call(call) if call.func_name == op::INDEX => {
                (&call.args[0], as_string(&call.args[1])?)
            }
            _ => return None,
        };
        Some([self.path(operand)?, vec![name.into()]].concat())
    }

    pub fn comparison(&self, left: &IdedExpr, right: &IdedExpr) -> Option<(Path, Vec<String>)> {
        let sides = |field, value| Some((self.path(field)?, vec![as_string(value)?.into()]));
        sides(left, right).or_else(|| sides(right, left))
    }

    /// Reads a term that lets one field be any of a few strings.
    pub fn choice(&self, node: &IdedExpr) -> Option<(Path, Vec<String>)> {
        let (function, operands) = as_call(node)?;
        match (function, &operands[..]) {
            (op::EQUALS, [left, right]) => self.comparison(left, right),
            (op::IN, [field, list]) => {
                let list = as_list(list).filter(|list| !list.is_empty())?;
                let values = list.iter().map(|v| Some(as_string(v)?.into()));
                Some((self.path(field)?, values.collect::<Option<_>>()?))
            }
            (op::LOGICAL_OR, [left, right]) => {
                let (left, right) = (self.choice(left)?, self.choice(right)?);
                (left.0 == right.0).then(|| (left.0, [left.1, right.1].concat()))
            }
            _ => None,
        }
    }

    /// Reads a term that sets a lower bound on the device's memory.
    pub fn least_memory(&self, node: &IdedExpr) -> Option<Bytes> {
        let is_zero = |node: &IdedExpr| node.expr == Expr::Literal(LiteralValue::Int(0.into()));
        let (function, operands) = as_call(node)?;
        let (comparison, method, beyond) = match (function, &operands[..]) {
            (op::GREATER_EQUALS, [left, right]) if is_zero(right) => (*left, "compareTo", 0),
            (op::GREATER, [left, right]) if is_zero(right) => (*left, "compareTo", 1),
            (op::LOGICAL_NOT, [inner]) => (*inner, "isLessThan", 0),
            _ => (node, "isGreaterThan", 1),
        };
        let (_, operands) = as_call(comparison).filter(|(name, _)| *name == method)?;
        let (_, quantity) = as_call(operands.get(1)?).filter(|(name, _)| *name == "quantity")?;
        let quantity: Quantity = as_string(quantity.first()?)?.parse().ok()?;
        let bytes = quantity.units()?.checked_add(beyond)?;
        let is_memory = self.path(operands[0])? == ["capacity", NVIDIA, "memory"];
        is_memory.then(|| Bytes::mib(bytes.div_ceil(1 << 20).max(1)))
    }

    /// The CEL that replaces `node` in Aliquot, if `node` reads the device.
    pub fn substitute(&self, node: &IdedExpr, device: Device) -> Result<Option<String>, String> {
        let (function, operands) = as_call(node).unwrap_or_default();
        // These forms test whether a field exists. `wrap` rebuilds the form around the replacement.
        let (path, wrap): (_, fn(String) -> String) = match (function, &operands[..]) {
            (op::OPT_SELECT | op::OPT_INDEX, [map, key]) => (self.field(map, key), |value| {
                format!("optional.of({value})")
            }),
            (op::IN, [key, map]) => (self.field(map, key), |_| "true".into()),
            ("has", [field]) => (self.path(field), |_| "true".into()),
            _ => return self.path(node).map(|path| value(&path, device)).transpose(),
        };
        match path.as_deref().map(parts).as_deref() {
            Some(["attributes" | "capacity", NVIDIA]) if function == op::IN => {
                Ok(Some("true".into()))
            }
            Some([_, NVIDIA, _]) => Ok(Some(wrap(value(&path.unwrap_or_default(), device)?))),
            _ => Ok(None),
        }
    }

    fn field(&self, map: &IdedExpr, key: &IdedExpr) -> Option<Path> {
        Some([self.path(map)?, vec![as_string(key)?.into()]].concat())
    }
}

/// The CEL that replaces NVIDIA's value at `path`.
fn value(path: &[String], device: Device) -> Result<String, String> {
    match (&parts(path)[..], device) {
        // Replacing the driver's name with a constant keeps the result of any comparison with it.
        (["driver"], _) => Ok(quote(NVIDIA)),
        (["allowMultipleAllocations"], _) => Ok("false".into()),
        (["attributes", NVIDIA, "type"], Device::Gpu) => Ok(quote("gpu")),
        (["attributes", NVIDIA, "type"], Device::Mig) => Ok(quote("mig")),
        (["attributes", NVIDIA, name], _) => device.attribute(name).map(super::attribute),
        (["capacity", NVIDIA, "memory"], Device::Gpu) => Ok(super::memory()),
        (["capacity", NVIDIA, name], _) => Err(format!(
            "Aliquot cannot select by the capacity {name:?} like this; it takes a GPU's memory, \
             a MIG profile's name, or a lower bound on a MIG instance's memory"
        )),
        (["attributes", domain], _) if is_standard(domain) => {
            Ok(format!("device.attributes[{}]", quote(domain)))
        }
        (["attributes", domain, name], _)
            if is_standard(domain) && Attribute::find(&format!("{domain}/{name}")).is_some() =>
        {
            Ok(format!("device.attributes[{}].{name}", quote(domain)))
        }
        ([_, domain, name, ..], _) => Err(format!("Aliquot's GPUs have no {domain}/{name}")),
        _ => Err(format!(
            "it uses a part of `device` as a whole; name each attribute, \
             as in device.attributes['{NVIDIA}'].productName"
        )),
    }
}

fn is_standard(domain: &str) -> bool {
    domain != DRIVER && Attribute::ALL.iter().any(|a| a.name().0 == domain)
}
