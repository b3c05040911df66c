//! What the watches report.

use std::collections::HashSet;

use aliquot_api::{AliquotConfig, GpuAllowance, GpuCatalog, TaintRule};
use k8s_openapi::api::core::v1 as core;

use super::{
    Budget, Claim, DisruptionBudget, Key, Ledger, NamedClass, Node, Pod, ResourceQuota, Slice,
    Volume, VolumeClaim,
};

pub enum Change {
    Pod(Delta<Pod>),
    Claim(Delta<Claim>),
    Class(Delta<NamedClass>),
    Node(Delta<Node>),
    Ledger(Delta<Ledger>),
    Config(Delta<AliquotConfig>),
    Namespace(Delta<core::Namespace>),
    Volume(Delta<Volume>),
    VolumeClaim(Delta<VolumeClaim>),
    Budget(Delta<Budget>),
    ResourceQuota(Delta<ResourceQuota>),
    Allowance(Delta<GpuAllowance>),
    Catalog(Delta<GpuCatalog>),
    Disruption(Delta<DisruptionBudget>),
    TaintRule(Delta<TaintRule>),
    Slice(Delta<Slice>),
}

/// How many kinds of object are watched.
pub const KINDS: usize = 16;

pub enum Delta<T> {
    Put(Key, Box<T>),
    /// This has the object's last state, if that can be read.
    Gone(Key, Option<Box<T>>),
    /// It exists, but cannot be decoded, for this reason.
    Unreadable(Key, String),
    /// A full list has ended. Whatever it did not name is gone.
    Listed(HashSet<Key>),
}

/// The objects that one [`Delta`] changes.
pub enum Objects<T> {
    One(Key, Option<Box<T>>),
    /// These were missing from a full list.
    Unlisted(Vec<Key>),
}

impl<T> Delta<T> {
    /// `known` gives the keys of this kind that the caller has. An unreadable object counts as gone.
    pub fn objects<I: IntoIterator<Item = Key>>(self, known: impl FnOnce() -> I) -> Objects<T> {
        match self {
            Self::Put(key, object) => Objects::One(key, Some(object)),
            Self::Gone(key, _) | Self::Unreadable(key, _) => Objects::One(key, None),
            Self::Listed(keys) => {
                let known = known().into_iter();
                Objects::Unlisted(known.filter(|key| !keys.contains(key)).collect())
            }
        }
    }
}

impl<T> Objects<T> {
    /// Calls `put` with each object, or with `None` if it has gone. Returns whether a list has ended.
    pub fn each(self, mut put: impl FnMut(Key, Option<T>)) -> bool {
        let is_list = matches!(self, Self::Unlisted(_));
        match self {
            Self::One(key, object) => put(key, object.map(|object| *object)),
            Self::Unlisted(keys) => keys.into_iter().for_each(|key| put(key, None)),
        }
        is_list
    }
}
