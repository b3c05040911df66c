//! Decodes the objects of a list or a watch one by one, so that none can spoil it for the others.
//!
//! The API server stores JSON that serde_json refuses, such as opaque parameters nested a thousand
//! deep. kube's own `DeserializeGuard` fails on that before it guards anything.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::error_boundary::InvalidObject;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// Deeper than any field that Aliquot reads.
const KEPT_LEVELS: usize = 24;

/// An object, or why it is not a `K`. It can be read only from JSON text.
#[derive(Clone, Debug)]
pub struct Guarded<K>(pub Result<K, InvalidObject>);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Guarded<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(from)?;
        if let Ok(object) = serde_json::from_str(text.get()) {
            return Ok(Self(Ok(object)));
        }
        let object = readable_part(text, KEPT_LEVELS);
        let error = match K::deserialize(&object) {
            Ok(object) => return Ok(Self(Ok(object))),
            Err(error) => error.to_string(),
        };
        let identity = ["namespace", "name", "uid", "resourceVersion"]
            .map(|field| (field, object["metadata"][field].clone()));
        let metadata =
            ObjectMeta::deserialize(Value::from_iter(identity)).map_err(Error::custom)?;
        Ok(Self(Err(InvalidObject { error, metadata })))
    }
}

/// The part of `text` that can be parsed. A value that is nested too deep, or is an invalid number
/// or string, becomes an empty list. That is no valid setting, so a `GpuConfig` is then refused,
/// rather than read as if it had left the field out.
fn readable_part(text: &RawValue, levels: usize) -> Value {
    let inner = |text| readable_part(text, levels - 1);
    let part = match text.get().as_bytes()[0] {
        b'{' | b'[' if levels == 0 => return Value::Array(Vec::new()),
        b'{' => serde_json::from_str::<BTreeMap<String, _>>(text.get())
            .map(|fields| fields.into_iter().map(|(k, v)| (k, inner(v))).collect()),
        b'[' => serde_json::from_str::<Vec<_>>(text.get())
            .map(|items| items.into_iter().map(inner).collect()),
        _ => serde_json::from_str(text.get()),
    };
    part.unwrap_or(Value::Array(Vec::new()))
}

impl<K: Resource> Resource for Guarded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        match &self.0 {
            Ok(object) => object.meta(),
            Err(invalid) => &invalid.metadata,
        }
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        match &mut self.0 {
            Ok(object) => object.meta_mut(),
            Err(invalid) => &mut invalid.metadata,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use k8s_openapi::api::{core::v1 as core, resource::v1 as resource};
    use kube::ResourceExt;
    use kube::api::{ObjectList, WatchEvent};

    use super::*;
    use crate::{AliquotConfig, GpuAllowance, GpuBudget, GpuCatalog, NodeAllocationState};

    fn nested() -> String {
        format!("{}1{}", r#"{"f:a":"#.repeat(9000), "}".repeat(9000))
    }

    fn assert_each_is_named<K: Resource + Clone + Debug + DeserializeOwned>() {
        let deep = format!(r#", "managedFields": [{{"fieldsV1": {}}}]"#, nested());
        let objects =
            [("", "7"), (&*deep, "{}"), (r#", "labels": 1e999"#, "{}")].map(|(more, spec)| {
                format!(r#"{{"metadata": {{"name": "a"{more}}}, "spec": {spec}}}"#)
            });

        let list = format!(r#"{{"metadata": {{}}, "items": [{}]}}"#, objects.join(","));
        let list: ObjectList<Guarded<K>> = serde_json::from_str(&list).unwrap();
        assert_eq!(Vec::from_iter(list.iter().map(|o| o.name_any())), ["a"; 3]);
        assert!(list.items[0].0.is_err());
        for object in objects {
            let event = format!(r#"{{"type": "ADDED", "object": {object}}}"#);
            let event: WatchEvent<Guarded<K>> = serde_json::from_str(&event).unwrap();
            assert!(matches!(event, WatchEvent::Added(o) if o.name_any() == "a"));
        }
    }

    #[test]
    fn no_object_of_a_watched_kind_spoils_a_list_or_a_watch() {
        assert_each_is_named::<core::Pod>();
        assert_each_is_named::<core::Node>();
        assert_each_is_named::<core::Namespace>();
        assert_each_is_named::<core::PersistentVolume>();
        assert_each_is_named::<core::PersistentVolumeClaim>();
        assert_each_is_named::<core::ResourceQuota>();
        assert_each_is_named::<resource::ResourceClaim>();
        assert_each_is_named::<resource::DeviceClass>();
        assert_each_is_named::<NodeAllocationState>();
        assert_each_is_named::<AliquotConfig>();
        assert_each_is_named::<GpuBudget>();
        assert_each_is_named::<GpuAllowance>();
        assert_each_is_named::<GpuCatalog>();
    }

    #[test]
    fn nesting_does_not_hide_the_rest_of_an_object() {
        let text = format!(
            r#"{{"metadata": {{"managedFields": [{{"fieldsV1": {}}}]}}, "spec": {{"nodeName": "n", "containers": []}}}}"#,
            nested()
        );
        let Guarded::<core::Pod>(pod) = serde_json::from_str(&text).unwrap();
        assert_eq!(pod.unwrap().spec.unwrap().node_name.unwrap(), "n");
    }

    #[test]
    fn a_status_that_cannot_be_read_does_not_hide_a_ledgers_grants() {
        let text = r#"{"metadata": {}, "status": {"gpus": [{"index": -1}], "released": ["g"]}, "spec":
            {"grants": {"g": {"claim": {"namespace": "a", "name": "b", "uid": "c"}, "requests": []}}}}"#;
        let ledger: NodeAllocationState = serde_json::from_str(text).unwrap();
        let status = ledger.status.unwrap();
        assert_eq!((ledger.spec.grants.len(), status.released.len()), (1, 1));
        assert!(status.inventory.problem.unwrap().contains("cannot be read"));
    }
}
