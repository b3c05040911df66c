//! The cluster's DeviceTaintRules. They bear on new allocations only: eviction is Kubernetes' job.

use std::collections::{BTreeMap, HashMap};

use aliquot_allocator::CompiledRule;
use aliquot_api::TaintRule;

use super::groups::edit_group;
use crate::model::Key;
use crate::request::Classes;

#[derive(Default)]
pub struct TaintRules {
    written: BTreeMap<Key, TaintRule>,
    /// The rules that can taint a GPU, by the one node that they reach, or by `None` if they reach all.
    compiled: HashMap<Option<String>, BTreeMap<Key, CompiledRule>>,
}

impl TaintRules {
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.written.keys().cloned()
    }

    pub fn reaching(&self, node: &str) -> impl Iterator<Item = &CompiledRule> {
        let groups = [None, Some(node.to_owned())].map(|node| self.compiled.get(&node));
        groups.into_iter().flatten().flat_map(BTreeMap::values)
    }

    /// Returns the rule's earlier and new forms, if they differ.
    pub fn put(
        &mut self,
        key: Key,
        rule: Option<TaintRule>,
        classes: &Classes,
    ) -> Vec<CompiledRule> {
        let selectors = |class: &str| Some(classes.valid(class)?.selectors.clone());
        let new = (rule.as_ref()).and_then(|rule| CompiledRule::new(rule, selectors));
        let group = (self.written.remove(&key)).and_then(|old| old.device_selector);
        let old =
            group.and_then(|it| edit_group(&mut self.compiled, it.pool, |all| all.remove(&key)));
        if let Some(new) = &new {
            let group = self.compiled.entry(new.node.clone()).or_default();
            group.insert(key.clone(), new.clone());
        }
        self.written.extend(rule.map(|rule| (key, rule)));
        if old == new {
            return Vec::new();
        }
        old.into_iter().chain(new).collect()
    }

    pub fn naming_class(&self, class: &str) -> Vec<(Key, TaintRule)> {
        let naming = self.written.iter().filter(|(_, rule)| {
            let selector = rule.device_selector.as_ref();
            selector.is_some_and(|it| it.device_class_name.as_deref() == Some(class))
        });
        (naming.map(|(key, rule)| (key.clone(), rule.clone()))).collect()
    }
}
