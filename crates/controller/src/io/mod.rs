//! The engine's connection to the API server: watches, writes and the leader's Lease.

mod leader;
pub mod watch;
mod write;

pub use self::leader::{Candidate, Term};
pub use self::write::{Writer, record, recorder, set_daemon_budget};
