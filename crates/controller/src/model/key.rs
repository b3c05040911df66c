use std::fmt;
use std::sync::Arc;

use aliquot_api::ClaimRef;
use kube::api::ObjectMeta;

/// An object's name. The namespace is empty for a cluster-scoped one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

/// One pod, and no later one of its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    pub key: Key,
    pub uid: String,
}

impl PodRef {
    pub fn new(key: &Key, uid: &str) -> Self {
        let (key, uid) = (key.clone(), uid.into());
        Self { key, uid }
    }
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        let (namespace, name) = (namespace.into(), name.into());
        Self { namespace, name }
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        let [namespace, name] = [&metadata.namespace, &metadata.name].map(Option::as_deref);
        Self::new(namespace.unwrap_or_default(), name.unwrap_or_default())
    }

    /// The key of another object in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        let (namespace, name) = (self.namespace.clone(), name.into());
        Self { namespace, name }
    }
}

impl From<&ClaimRef> for Key {
    fn from(claim: &ClaimRef) -> Self {
        Self::new(&claim.namespace, &claim.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// An object's resourceVersion, which orders a write's reply among the watch's events.
pub(super) fn version(metadata: &ObjectMeta) -> u64 {
    let version = metadata.resource_version.as_deref();
    version.and_then(|text| text.parse().ok()).unwrap_or(0)
}
