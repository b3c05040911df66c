//! DeviceClasses that a container asks for as extended resources.
//!
//! Such a limit is part of the short form, in which it stands in place of the count. Only the
//! cluster can tell which names are for Aliquot's classes, so the caller says that for each pod.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_api::{GpuConfig, Quantity, Strategy};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::admitted::{names_claim, record};
use crate::booking::strategy_of;
use crate::pod::{self, text};
use crate::{Counts, Dialect, Dialects, SHORT_FORM};

/// Every DeviceClass has an extended resource name, which is this prefix followed by the class's
/// name.
pub const CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

/// By resource name.
pub type Classes = BTreeMap<String, Class>;

/// The facts about a DeviceClass that a pod's bookings depend on. The pod records them, so that its
/// claim comes out the same even if the class is changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Class {
    pub(crate) name: String,
    pub(crate) strategy: Strategy,
    pub(crate) sets_size: bool,
}

impl Class {
    pub fn new(name: &str, config: &GpuConfig) -> Self {
        let fields = json!(config);
        let sizes = [
            &fields["memory"],
            &fields["compute"],
            &fields["mig"]["profile"],
        ];
        Self {
            name: name.into(),
            strategy: strategy_of(|name| fields.get(name)).unwrap_or(Strategy::TimeSlicing),
            sets_size: sizes.iter().any(|size| !size.is_null()),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// The extended resources of which some container requests more than zero.
pub fn extended_resources(pod: &Value) -> BTreeSet<String> {
    let amounts = pod::containers(pod)
        .flat_map(|(_, container)| pod::amounts(container, |name| name.contains('/')));
    let asked = amounts.filter(|(_, amount)| !pod::is_zero(amount));
    asked.map(|(name, _)| name).collect()
}

/// The classes that an admitted pod requested, from its containers' records.
pub fn recorded_classes(pod: &Value) -> Classes {
    let admitted = pod::containers(pod).filter(|(_, container)| names_claim(container));
    let records = admitted.filter_map(|(_, container)| record(container));
    records.flat_map(|taken| taken.classes).collect()
}

impl Dialects {
    /// The same dialects, in which the short form has the names of `classes` too.
    #[must_use]
    pub fn with_classes(&self, mut classes: Classes) -> Self {
        let mut dialects = self.clone();
        if let Some(short) = dialects.get_mut(SHORT_FORM) {
            classes.retain(|resource, _| short.names().all(|own| own != resource));
            short.classes = classes;
        }
        dialects
    }
}

impl Dialect {
    /// The classes of which `amounts` have more than zero.
    pub(crate) fn classes_in(&self, amounts: &Map<String, Value>) -> Classes {
        let mut classes = self.classes.clone();
        classes.retain(|name, _| amounts.get(name).is_some_and(|it| !pod::is_zero(it)));
        classes
    }

    /// Refuses a request that differs from its limit under [`CLASS_PREFIX`]. Kubernetes allows that
    /// and would go by the request, but it is unclear which was meant.
    pub(crate) fn check_class_requests(&self, container: &Value) -> Result<(), String> {
        let quantity = |amount: &Value| text(amount).parse::<Quantity>().ok();
        for name in self.classes.keys() {
            let [request, limit] =
                ["requests", "limits"].map(|key| &container["resources"][key][name]);
            if !request.is_null() && !limit.is_null() && quantity(request) != quantity(limit) {
                return Err(format!(
                    "{name} has a request of {} and a limit of {}; write the limit alone",
                    text(request),
                    text(limit)
                ));
            }
        }
        Ok(())
    }

    /// Whether a container's `own` amounts conflict with a LimitRange's default for `resource`,
    /// because they already have a count, or a class that sets the size.
    pub(crate) fn rules_out_default(&self, own: &Map<String, Value>, resource: &str) -> bool {
        let classes = self.classes_in(own);
        let count = self.count.as_ref().and_then(|name| own.get(name));
        match self
            .counts(resource)
            .filter(|_| !own.contains_key(resource))
        {
            Some(Counts::Devices) => {
                !classes.is_empty() || count.is_some_and(|count| !pod::is_zero(count))
            }
            Some(_) => classes.values().any(|class| class.sets_size),
            None => false,
        }
    }
}
