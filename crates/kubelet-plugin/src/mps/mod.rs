//! MPS daemons. Each is a Deployment whose pod runs the [`supervisor`], and a directory on the host
//! through which the plugin instructs it.

mod daemons;
mod deployments;
mod devices;
mod dir;
mod hidden_volumes;
mod mounts;
mod protocol;
mod strays;
pub mod supervisor;
mod template;
mod termination;

pub use daemons::Daemons;
pub use dir::Devices;
pub use hidden_volumes::warn_of_hidden_volumes;
pub use protocol::Clients;
pub use strays::sweep_strays;
pub use template::Template;
pub use termination::{daemons_of, terminate_clients};
