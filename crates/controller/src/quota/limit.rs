//! The limits on what one pod may take, and how each is explained.

use aliquot_api::{Broken, ENTITLEMENT_PREFIX, Measure};
use aliquot_dialect::Counts;

use crate::model::{Key, Reason};
use crate::request::OverMaximum;

/// The entitlement to admin access. Kubernetes' own label for that is for all drivers, so other
/// operators must be free to set it, and on some platforms tenants can too.
pub(super) const ADMIN_ACCESS: &str = "admin-access";

/// Why a pod may take nothing, whatever it costs.
pub enum Barred {
    /// Its namespace has not been seen or is being deleted, or the ledgers are being fenced.
    ForNow,
    Broken(Broken),
    /// It asks for admin access without the entitlement.
    NotAdmin,
}

impl Barred {
    /// The reason and the message for the pod's owner. `None` if it will soon pass.
    pub fn explain(&self) -> Option<(Reason, String)> {
        match self {
            Self::ForNow => None,
            Self::Broken(broken) => Some((Reason::InvalidBudget, broken.to_string())),
            Self::NotAdmin => Some(not_entitled("adminAccess", ADMIN_ACCESS)),
        }
    }
}

fn not_entitled(to: &str, entitlement: &str) -> (Reason, String) {
    let message = format!(
        "{to} is for namespaces that are entitled to it: an admin must label this one and each of \
         its ancestors {ENTITLEMENT_PREFIX}{entitlement}=true"
    );
    (Reason::NotEntitled, message)
}

/// One amount in a budget or a ResourceQuota, and how much of it is in use.
pub struct Ceiling {
    pub object: Key,
    pub measure: Measure,
    pub most: u64,
    pub used: u64,
}

impl Ceiling {
    pub fn left(&self) -> u64 {
        self.most.saturating_sub(self.used)
    }
}

pub enum Limit {
    /// The namespace lacks the entitlement that this class needs.
    Entitlement {
        class: String,
        entitlement: String,
    },
    PerPod {
        class: String,
        most: u64,
        used: u64,
    },
    Budget(Ceiling),
    /// `exempt` is the part of the pod's requests that this quota does not count. `beside` is the part
    /// that it counts in another measure than the ceiling's.
    ResourceQuota {
        ceiling: Ceiling,
        key: String,
        counts: Counts,
        exempt: u64,
        beside: u64,
    },
}

impl Limit {
    /// Whether other pods' grants count against it.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Budget(_) | Self::ResourceQuota { .. })
    }

    pub fn left(&self) -> (Measure, u64) {
        match self {
            Self::Entitlement { class, .. } => (Measure::Class(class.clone()), 0),
            Self::PerPod { class, most, used } => {
                (Measure::Class(class.clone()), most.saturating_sub(*used))
            }
            Self::Budget(ceiling) => (ceiling.measure.clone(), ceiling.left()),
            Self::ResourceQuota {
                ceiling,
                exempt,
                beside,
                ..
            } => {
                let left = ceiling.left().saturating_sub(*beside);
                (ceiling.measure.clone(), left.saturating_add(*exempt))
            }
        }
    }

    pub fn stops(&self, measure: &Measure, needed: u64) -> bool {
        let (bounded, left) = self.left();
        bounded == *measure && left < needed
    }

    /// The reason and the message for a pod that it stops, which needs `needed` more.
    pub fn explain(&self, needed: u64) -> (Reason, String) {
        match self {
            Self::Entitlement { class, entitlement } => {
                not_entitled(&format!("DeviceClass {class}"), entitlement)
            }
            Self::PerPod { class, most, used } => {
                let (class, most, units) = (class.clone(), *most, used + needed);
                let over = OverMaximum { class, most, units };
                (Reason::OverClassMaximum, over.to_string())
            }
            Self::Budget(ceiling) => {
                let (object, measure) = (&ceiling.object, &ceiling.measure);
                let amounts = [ceiling.most, ceiling.used, needed];
                let [most, used, needed] = amounts.map(|amount| measure.show(amount));
                let message = format!(
                    "GpuBudget {object} limits {measure} to {most}, with {used} in use; \
                     the pod needs {needed}"
                );
                (Reason::OverBudget, message)
            }
            Self::ResourceQuota {
                ceiling,
                key,
                counts,
                exempt,
                beside,
            } => {
                let needed = needed.saturating_sub(*exempt) + beside;
                let amounts = [ceiling.most, ceiling.used, needed];
                let [most, used, needed] = amounts.map(|amount| counts.show(amount));
                let message = format!(
                    "ResourceQuota {} limits {key} to {most}, with {used} in use; \
                     the pod needs {needed}",
                    ceiling.object.name
                );
                (Reason::OverQuota, message)
            }
        }
    }
}
