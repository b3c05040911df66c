//! What ResourceClaims and their templates have in common, in every version.

use std::hash::Hasher;

use serde_json::{Value, json};

use crate::kueue;
use crate::object::{Object, text};

pub const GROUP: &str = "resource.k8s.io";
pub const V1: &str = "resource.k8s.io/v1";

/// The API's limit on a claim's requests, constraints and configs, and on an allocation's devices.
pub const MOST: usize = 32;

pub const NO_SUITABLE_NODES: &str = "a class has none now; give the pods a node selector";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Claim,
    Template,
}

impl Kind {
    pub fn of(object: &Object) -> Option<Self> {
        match object.kind() {
            "ResourceClaim" => Some(Self::Claim),
            "ResourceClaimTemplate" => Some(Self::Template),
            _ => None,
        }
    }

    /// Where the claim's spec is, as messages write it.
    pub fn path(self) -> &'static str {
        match self {
            Self::Claim => "spec",
            Self::Template => "spec.spec",
        }
    }

    pub fn spec(self, object: &Value) -> &Value {
        self.path()
            .split('.')
            .fold(object, |value, key| &value[key])
    }

    /// `object` as `resource.k8s.io/v1`, with its spec replaced. `object` must have a spec.
    pub fn with_spec(self, object: &Value, spec: Value) -> Value {
        let mut object = object.clone();
        object["apiVersion"] = V1.into();
        *self
            .path()
            .split('.')
            .fold(&mut object, |value, key| &mut value[key]) = spec;
        object
    }

    /// The field of `resourceClaims` by which a pod names an object of this kind.
    pub fn field(self) -> &'static str {
        match self {
            Self::Claim => "resourceClaimName",
            Self::Template => "resourceClaimTemplateName",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub kind: Kind,
    pub name: String,
}

impl Key {
    pub fn of(object: &Object) -> Option<Self> {
        Some(Self {
            namespace: object.namespace.clone(),
            kind: Kind::of(object)?,
            name: object.name().into(),
        })
    }

    /// What an entry of a pod's `resourceClaims` refers to.
    pub fn named_by(entry: &Value, namespace: &str) -> Option<Self> {
        let mut kinds = [Kind::Claim, Kind::Template].into_iter();
        let kind = kinds.find(|kind| entry[kind.field()].is_string())?;
        Some(Self {
            namespace: namespace.into(),
            kind,
            name: text(&entry[kind.field()]).into(),
        })
    }
}

/// `name` with only the characters that a request's name may have.
pub fn request_name(name: &str) -> String {
    name.to_ascii_lowercase()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

/// A new template for `object`'s pods. A template cannot be edited, so its name includes a hash of
/// its contents. A changed template is then applied beside the old one, and templates from different
/// files never collide.
pub fn template_for(object: &Object, stem: &str, mut spec: Value) -> Value {
    if kueue::may_queue(object) {
        kueue::move_to_configs(&mut spec["spec"]);
    }
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(spec.to_string().as_bytes());
    let stem = request_name(&stem[..stem.floor_char_boundary(200)]);
    let name = format!("{}-{:08x}", stem.trim_matches('-'), hasher.finish() >> 32);
    let mut metadata = json!({"name": name});
    if let Some(namespace) = object.value["metadata"].get("namespace") {
        metadata["namespace"] = namespace.clone();
    }
    json!({"apiVersion": V1, "kind": "ResourceClaimTemplate", "metadata": metadata, "spec": spec})
}
