//! The classic driver's selectors, as CEL.

use aliquot_api::{Quantity, Version};
use serde::Deserialize;
use serde_json::Value;

use crate::cel::{attribute, memory, quote};
use crate::object::written;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    AndExpression(Vec<Selector>),
    OrExpression(Vec<Selector>),
    Index(u32),
    Uuid(String),
    MigEnabled(bool),
    ProductName(String),
    Brand(String),
    Architecture(String),
    Memory(Comparison),
    CudaComputeCapability(Comparison),
    DriverVersion(Comparison),
    #[serde(alias = "cudaRuntimeVersion")]
    CudaDriverVersion(Comparison),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Comparison {
    value: Value,
    operator: Operator,
}

#[derive(Deserialize)]
enum Operator {
    Equals,
    LessThan,
    LessThanOrEqualTo,
    GreaterThan,
    GreaterThanOrEqualTo,
}

pub enum Condition {
    Constant(bool),
    Expression(String),
}

impl Selector {
    /// The selector as a condition. Aliquot switches a GPU's MIG mode itself, so `migEnabled` is
    /// taken to equal `for_mig`.
    pub fn condition(&self, for_mig: bool) -> Result<Condition, String> {
        Ok(Condition::Expression(match self {
            Self::AndExpression(terms) => return join(terms, true, for_mig),
            Self::OrExpression(terms) => return join(terms, false, for_mig),
            Self::MigEnabled(wanted) => return Ok(Condition::Constant(*wanted == for_mig)),
            Self::Index(index) => format!("{} == {index}", attribute("index")),
            Self::Uuid(uuid) => format!("{} == {}", attribute("uuid"), quote(uuid)),
            Self::ProductName(pattern) => glob("productName", pattern),
            Self::Brand(pattern) => glob("brand", pattern),
            Self::Architecture(pattern) => glob("architecture", pattern),
            Self::Memory(size) => size.of_memory()?,
            Self::CudaComputeCapability(version) => version.of_version("cudaComputeCapability")?,
            // YAML has already read an unquoted 550.90 as the number 550.9.
            Self::DriverVersion(version) if version.value.is_f64() => {
                return Err("the driverVersion is a number; put it in quotes".into());
            }
            Self::DriverVersion(version) => version.of_version("driverVersion")?,
            Self::CudaDriverVersion(version) => version.of_version("cudaDriverVersion")?,
        }))
    }
}

fn join(terms: &[Selector], is_and: bool, for_mig: bool) -> Result<Condition, String> {
    let mut expressions = Vec::new();
    for term in terms {
        match term.condition(for_mig)? {
            Condition::Constant(value) if value == is_and => {}
            Condition::Constant(value) => return Ok(Condition::Constant(value)),
            Condition::Expression(expression) => expressions.push(expression),
        }
    }
    Ok(match expressions.len() {
        0 => Condition::Constant(is_and),
        2.. if !is_and => Condition::Expression(format!("({})", expressions.join(" || "))),
        _ => Condition::Expression(expressions.join(" && ")),
    })
}

/// The driver's globs ignore case, and match anywhere in the value.
fn glob(name: &str, pattern: &str) -> String {
    let (value, pattern) = (attribute(name), pattern.trim_matches('*').to_lowercase());
    if !pattern.contains('*') {
        return format!("{value}.lowerAscii().contains({})", quote(&pattern));
    }
    let parts: Vec<_> = pattern.split('*').map(regex_lite::escape).collect();
    format!("{value}.lowerAscii().matches({})", quote(&parts.join(".*")))
}

impl Comparison {
    fn of_memory(&self) -> Result<String, String> {
        let size = written(&self.value);
        match size.parse::<Quantity>() {
            Ok(_) => Ok(self.of(&memory(), &format!("quantity({})", quote(&size)))),
            Err(error) => Err(format!("the memory {size:?} {error}")),
        }
    }

    fn of_version(&self, name: &str) -> Result<String, String> {
        let written = written(&self.value);
        let version = written.strip_prefix('v').unwrap_or(&written);
        let parts: Result<Vec<u64>, _> = version.split('.').map(str::parse).collect();
        if !parts.is_ok_and(|parts| parts.len() <= 3) {
            return Err(format!(
                "the {name} {written:?} is no version, such as \"8.0\""
            ));
        }
        let [major, minor, patch] = Version::new(version).parts();
        Ok(self.of(
            &attribute(name),
            &format!("semver(\"{major}.{minor}.{patch}\")"),
        ))
    }

    fn of(&self, left: &str, right: &str) -> String {
        let operator = match self.operator {
            Operator::Equals => "==",
            Operator::LessThan => "<",
            Operator::LessThanOrEqualTo => "<=",
            Operator::GreaterThan => ">",
            Operator::GreaterThanOrEqualTo => ">=",
        };
        format!("{left}.compareTo({right}) {operator} 0")
    }
}
