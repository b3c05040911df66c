//! Which GPUs a DeviceTaintRule taints.

use aliquot_api::{CelSelector, DRIVER, Driver, Gpu, Taint, TaintRule};
use aliquot_selector::Selector;

/// A rule that can keep requests off some of Aliquot's GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompiledRule {
    pub taint: Taint,
    /// `None` for every node.
    pub node: Option<String>,
    device: Option<String>,
    selectors: Vec<Selector>,
}

impl CompiledRule {
    /// `None` for a rule that cannot affect Aliquot's GPUs. `class` gives a DeviceClass's selectors,
    /// if the class has any GPUs.
    pub fn new(
        rule: &TaintRule,
        class: impl FnOnce(&str) -> Option<Vec<Selector>>,
    ) -> Option<Self> {
        let selector = rule.device_selector.as_ref()?;
        let is_ours = selector.driver.as_ref().is_none_or(|name| name == DRIVER);
        if !is_ours || !rule.taint.has_effect() {
            return None;
        }
        let mut selectors = match &selector.device_class_name {
            Some(name) => class(name)?,
            None => Vec::new(),
        };
        for CelSelector::Cel { expression } in &selector.selectors {
            selectors.push(Selector::compile(expression).ok()?);
        }
        Some(Self {
            taint: rule.taint.clone(),
            node: selector.pool.clone(),
            device: selector.device.clone(),
            selectors,
        })
    }

    pub fn reaches(&self, node: &str) -> bool {
        self.node.as_ref().is_none_or(|name| name == node)
    }

    /// Whether the rule taints a GPU of a node that it [reaches](Self::reaches). As in Kubernetes, a
    /// selector that fails does not match.
    pub fn selects(&self, driver: Option<&Driver>, gpu: &Gpu) -> bool {
        let matches = |it: &Selector| driver.is_some_and(|d| it.matches(d, gpu) == Ok(true));
        (self.device.as_ref()).is_none_or(|name| *name == gpu.device_name())
            && self.selectors.iter().all(matches)
    }
}
