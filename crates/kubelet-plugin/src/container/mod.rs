//! What a container is given: its CDI spec, the CDI hook, and the shim with its limits.

pub mod cdi;
pub mod hook;
pub mod limits;
