//! MPS daemons. Each is a Deployment whose pod runs the [`supervisor`], and a directory on the host
//! through which the plugin instructs it.

mod daemons;
mod departures;
mod deployments;
mod devices;
mod dir;
mod hidden_volumes;
mod mounts;
mod protocol;
mod strays;
pub mod supervisor;
mod template;

pub use daemons::Daemons;
pub use departures::see_clients_off;
pub use devices::Devices;
pub use hidden_volumes::warn_of_hidden_volumes;
pub use strays::sweep_strays;
pub use template::Template;
