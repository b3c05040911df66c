//! Keeps other drivers' claims from depending on the webhook.
//!
//! A claim with a size is refused while the webhook is down, since the size could be lost. A match
//! condition cannot read a DeviceClass to tell whose the claim is, so one is written that lists them.

use std::collections::BTreeSet;

use aliquot_api::Guarded;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use crate::model::Class;

/// The chart's entry for claims with a size.
const WEBHOOK: &str = "sizes.aliquot.dev";

/// The chart sets no match condition of this name, so neither undoes the other.
const CONDITION: &str = "not-only-other-drivers-classes";

pub struct OtherClasses(BTreeSet<String>);

impl OtherClasses {
    pub async fn read(api: &Api<Guarded<DeviceClass>>) -> kube::Result<Self> {
        let classes = api.list(&ListParams::default()).await?.into_iter();
        let names = classes.filter_map(|class| {
            let class = class.0.ok()?;
            let name = class.name_any();
            (!Class::from(class).is_ours()).then_some(name)
        });
        Ok(Self(names.collect()))
    }

    /// The match condition that an entry of a webhook configuration lacks, or has out of date.
    pub fn missing_from(&self, webhook: &Value) -> Option<Value> {
        if webhook["name"] != WEBHOOK {
            return None;
        }
        let expression = format!(
            "[object.spec.?spec.orValue(object.spec).?devices.?requests.orValue([])].exists(all, \
             dyn(all) != null && all.exists(r, \
             [dyn([r.?exactly.orValue(r)]), dyn(r.?firstAvailable.orValue([]))].exists(wants, \
             wants.exists(want, has(want.deviceClassName) && !(want.deviceClassName in {})))))",
            json!(self.0)
        );
        let wanted = json!({"name": CONDITION, "expression": expression});
        let mut present = webhook["matchConditions"].as_array().into_iter().flatten();
        (!present.any(|condition| *condition == wanted)).then_some(wanted)
    }
}
