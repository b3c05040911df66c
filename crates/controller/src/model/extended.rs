//! Which DeviceClass an extended resource stands for, by Kubernetes' rules.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use aliquot_dialect::CLASS_PREFIX;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::ResourceExt;

use super::Class;

/// Keeps a class's `extendedResourceName` on an API server that drops the field.
pub const EXTENDED_NAME: &str = "aliquot.dev/extended-resource-name";

/// A DeviceClass, and the extended resource that it has named for itself.
pub struct NamedClass {
    pub class: Class,
    pub extended: Option<ExtendedName>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExtendedName {
    pub resource: String,
    /// When its class was made, in seconds since the epoch.
    created: i64,
    /// It is in the class's spec, where Kubernetes reads it too.
    pub is_in_spec: bool,
}

/// The extended resources of all drivers' classes, by class.
#[derive(Clone, Debug, Default)]
pub struct ExtendedNames(BTreeMap<String, ExtendedName>);

impl From<DeviceClass> for NamedClass {
    fn from(class: DeviceClass) -> Self {
        let (extended, class) = (ExtendedName::of(&class), class.into());
        Self { class, extended }
    }
}

impl ExtendedName {
    pub fn of(class: &DeviceClass) -> Option<Self> {
        let field = (class.spec.as_ref()).and_then(|spec| spec.extended_resource_name.as_ref());
        let resource = field.or(class.annotations().get(EXTENDED_NAME))?;
        is_extended_resource(resource).then(|| Self {
            resource: resource.clone(),
            created: (class.creation_timestamp()).map_or(0, |time| time.0.as_second()),
            is_in_spec: field.is_some(),
        })
    }
}

/// Whether Kubernetes would take `name` as an `extendedResourceName`.
pub fn is_extended_resource(name: &str) -> bool {
    let is_word = |word: &str, longest, inner: &[char]| {
        let is_edge = |c: char| c.is_ascii_alphanumeric();
        (word.len() <= longest && word.starts_with(is_edge) && word.ends_with(is_edge))
            && word.chars().all(|c| is_edge(c) || inner.contains(&c))
    };
    // The domain must leave room for this in a ResourceQuota's key.
    const QUOTA_PREFIX: &str = "requests.";
    name.split_once('/').is_some_and(|(domain, rest)| {
        domain.split('.').all(|label| is_word(label, 253, &['-']))
            && domain == domain.to_ascii_lowercase()
            && domain.len() + QUOTA_PREFIX.len() <= 253
            && !domain.starts_with(QUOTA_PREFIX)
            && !domain.ends_with("kubernetes.io")
            && is_word(rest, 63, &['-', '_', '.'])
    })
}

impl ExtendedNames {
    /// Returns whether that changed anything.
    pub fn put(&mut self, class: &str, name: Option<ExtendedName>) -> bool {
        let has_changed = self.0.remove(class) != name;
        self.0.extend(name.map(|name| (class.to_owned(), name)));
        has_changed
    }

    pub fn of_class(&self, class: &str) -> Option<&ExtendedName> {
        self.0.get(class)
    }

    pub fn resources(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(|name| &*name.resource)
    }

    /// The class that a pod gets for `resource`, which need not exist if the name has the
    /// [`CLASS_PREFIX`]. Of several with one name, it is the newest, and then the first by name.
    pub fn class_for<'a>(&'a self, resource: &'a str) -> Option<&'a str> {
        resource.strip_prefix(CLASS_PREFIX).or_else(|| {
            let named = self.0.iter().filter(|(_, name)| name.resource == resource);
            let newest = named.min_by_key(|(_, name)| Reverse(name.created));
            newest.map(|(class, _)| class.as_str())
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn named(metadata: Value, field: Option<&str>) -> Option<ExtendedName> {
        let class = json!({"metadata": metadata, "spec": {"extendedResourceName": field}});
        ExtendedName::of(&from_value(class).unwrap())
    }

    #[test]
    fn the_newest_class_has_a_shared_name_and_the_next_takes_over_from_it() {
        let mut names = ExtendedNames::default();
        for (class, day) in [("a", 1), ("c", 2), ("b", 2)] {
            let made = json!({"creationTimestamp": format!("2026-01-0{day}T00:00:00Z")});
            names.put(class, named(made, Some("example.com/gpu")));
        }
        for class in ["b", "c", "a"] {
            assert_eq!(names.class_for("example.com/gpu"), Some(class));
            names.put(class, None);
        }
        assert_eq!(names.class_for("example.com/gpu"), None);
    }

    #[test]
    fn the_annotation_stands_in_for_the_field_if_kubernetes_would_take_its_name() {
        let read = |noted: &str, field| {
            named(json!({"annotations": {EXTENDED_NAME: noted}}), field).map(|name| name.resource)
        };
        assert_eq!(read("a.com/gpu", None).unwrap(), "a.com/gpu");
        assert_eq!(read("a.com/gpu", Some("b.com/gpu")).unwrap(), "b.com/gpu");
        for wrong in [
            "cpu",
            "a.com/",
            "A.com/gpu",
            "a.com/b/c",
            "requests.a.com/gpu",
            "x.kubernetes.io/gpu",
        ] {
            assert_eq!(read(wrong, None), None, "{wrong}");
        }
    }
}
