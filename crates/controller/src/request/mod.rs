//! Resolves a pod's claims, under their classes, into what the allocator is asked for.

mod ahead;
mod claim;
mod classes;
mod containers;
mod invalid;
mod named;
mod pod;

pub use self::ahead::{check_class_config, check_config_selectors};
pub use self::claim::units;
pub use self::classes::{Classes, OverMaximum, allocated, class_names};
pub use self::named::NamedClaim;
pub use self::pod::Requests;
