//! What users write ([`GpuConfig`]) and what Aliquot stores in the cluster (the ledger).
//!
//! Values are checked when they are built, so the other crates never see an invalid one.
#![forbid(unsafe_code)]

#[cfg(feature = "crd")]
mod allocated;
mod attribute;
#[cfg(feature = "crd")]
mod autoscaler;
mod budget;
#[cfg(feature = "crd")]
mod catalog;
mod check;
#[cfg(feature = "crd")]
mod cluster_config;
mod config;
mod grant;
#[cfg(feature = "crd")]
mod guarded;
mod ids;
mod inventory;
#[cfg(feature = "crd")]
mod ledger;
mod managed;
mod mig;
mod mig_settings;
mod quantity;
mod resize;
mod resolved_config;
mod restrictions;
mod sharing;
mod taint;
mod units;
mod upgrade;
mod usage;

#[cfg(feature = "crd")]
pub use allocated::Allocated;
pub use attribute::{Attribute, AttributeValue};
#[cfg(feature = "crd")]
pub use autoscaler::{GpuLabel, removing_autoscaler};
pub use budget::{
    Allowance, Amounts, Broken, Charge, ENTITLEMENT_PREFIX, Measure, PARENT_LABEL, Tenant, Tenants,
    lineage,
};
#[cfg(feature = "crd")]
pub use budget::{BudgetSpec, BudgetStatus, BudgetSummary, GpuBudget};
#[cfg(feature = "crd")]
pub use catalog::{
    AllowanceSpec, CatalogEntry, CatalogSpec, CatalogUnit, GpuAllowance, GpuCatalog, Listing,
    OwnRoom,
};
pub use check::{Check, Outcome};
#[cfg(feature = "crd")]
pub use cluster_config::{AliquotConfig, ClusterDefaults};
pub use config::{GpuConfig, IdleTimeout, Interval, InvalidConfig, Policies, Policy, Scope};
pub use grant::{
    Audience, Booking, ClaimRef, Grant, GrantedRequest, ManagedBooking, MpsClient, Resize,
    names_request, request_of,
};
#[cfg(feature = "crd")]
pub use guarded::Guarded;
pub use ids::{ClaimUid, GpuUuid, GrantId};
pub use inventory::{Driver, Gpu, Inventory, Version};
#[cfg(feature = "crd")]
pub use ledger::{ClosedFor, Closure, LedgerSpec, LedgerStatus, NodeAllocationState};
pub use managed::{ManagedMemory, Paging, Ratio};
pub use mig::{Mig, MigMode, MigPlacement, MigProfile};
pub use mig_settings::{MigSettings, ProfileName};
pub use quantity::{InvalidQuantity, Quantity};
pub use resize::{
    COMPUTE_ANNOTATION, InvalidSize, MEMORY_ANNOTATION, ResizeAnswer, ResizeRequest, ShareSize,
    Unresizable,
};
#[cfg(feature = "crd")]
pub use resize::{RESIZE_REFUSED, ResizeState, ResizeStatus};
pub use resolved_config::{MpsSettings, ResolvedConfig, Share};
pub use restrictions::{
    CORDONED_ANNOTATION, Cordon, GpuName, InvalidRestriction, RESERVED_ANNOTATION, Reservations,
    Restrictions, STRATEGIES_ANNOTATION, Strategies,
};
pub use sharing::{Mode, Sharing, Strategy};
pub use taint::{CelSelector, Taint, TaintRule, TaintSelector, Toleration};
pub use units::{Bytes, InvalidValue, Memory, Percent};
pub use upgrade::{DEVICE_PLUGIN_LABEL, SKIP_PLUGIN_VALIDATION, Upgrade};
pub use usage::{CLI_ACCOUNT, HTTP_PORT, NodeUsage, ShareUsage, TOKEN_HEADER, Use};

/// The DRA driver's name, and the default DeviceClass's.
pub const DRIVER: &str = "gpu.aliquot.dev";

/// The group and version of every kind that Aliquot defines.
pub const API_VERSION: &str = "aliquot.dev/v1alpha1";

/// The type of the pod condition that says why a pod has no GPUs.
pub const CONDITION: &str = "aliquot.dev/GPUsAllocated";

/// The reason of the event that a pod gets when it is evicted for being idle.
pub const IDLE_RECLAIMED: &str = "IdleReclaimed";

/// The Lease that the leading controller holds, in Aliquot's namespace.
pub const LEASE: &str = "aliquot-controller";

/// The label on an MPS daemon's pod. Its value is the daemon's ID.
pub const MPS_DAEMON_LABEL: &str = "aliquot.dev/mps-daemon";

/// Aliquot serves the nodes on which this label is `"true"`, and no others.
pub const ENABLED_LABEL: &str = "aliquot.dev/enabled";

/// The most devices that Kubernetes lets one claim hold.
pub const MAX_DEVICES: usize = 32;
