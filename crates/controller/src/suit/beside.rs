//! What a pod needs of its node that the allocator does not count, and that other pods may have.

use super::{Profile, Unsuited};
use crate::objects::Node;

/// Extended resources, huge pages and ephemeral storage, by name. None has an amount of 0.
pub type OtherResources = Box<[(Box<str>, u64)]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub number: i32,
    pub protocol: String,
    /// `None` stands for all of the node's.
    pub address: Option<String>,
}

impl HostPort {
    fn clashes_with(&self, other: &Self) -> bool {
        let addresses = self.address.as_ref().zip(other.address.as_ref());
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && addresses.is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl Profile {
    /// Whether `others` leave this pod its host ports on `node`, and enough of `wanted`, which are
    /// among its own other resources.
    pub fn fits_beside<'a>(
        &self,
        others: impl Iterator<Item = &'a Self> + Clone,
        node: &Node,
        wanted: &[(Box<str>, u64)],
    ) -> Result<(), Unsuited> {
        let taken = others.clone().flat_map(|other| &other.host_ports);
        let is_taken = |port: &HostPort| taken.clone().any(|other| port.clashes_with(other));
        if self.host_ports.iter().any(is_taken) {
            return Err(Unsuited::HostPort);
        }
        for (name, needed) in wanted {
            let used = (others.clone()).map(|other| amount_of(&other.other_resources, name));
            if used.fold(*needed, u64::saturating_add) > amount_of(&node.other_allocatable, name) {
                return Err(Unsuited::OtherResource);
            }
        }
        Ok(())
    }
}

impl Node {
    /// Whether it has any of a resource other than CPU and memory.
    pub fn offers(&self, resource: &str) -> bool {
        amount_of(&self.other_allocatable, resource) > 0
    }
}

pub(super) fn amount_of(resources: &OtherResources, name: &str) -> u64 {
    let entry = resources.iter().find(|(other, _)| **other == *name);
    entry.map_or(0, |(_, amount)| *amount)
}
