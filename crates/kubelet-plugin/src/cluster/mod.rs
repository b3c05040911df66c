//! What the plugin reads from the API server, and writes to it.

pub mod driver_manager;
pub mod events;
pub mod ledger;
pub mod pods;
