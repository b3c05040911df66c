//! A harness for tests and benchmarks on the cluster that `KUBECONFIG` names. It needs Aliquot and
//! the simulated driver installed, two or more idle nodes, and `kubectl` and `helm` on the `PATH`.
//!
//! ```no_run
//! use aliquot_e2e::Node;
//!
//! let node = Node::lease();
//! let namespace = node.namespace();
//! let pod = namespace.pod("a").gpu("{memory: 1Gi, sharing: {strategy: MPS}}").start();
//! assert_eq!(pod.fill()[0].limit_mib(), 1024);
//! ```
//!
//! Calls block, and panic on failure, so that `Drop` can clean up however a test ends. A
//! [`Namespace`] [audits](Node::audit) its nodes, or prints its events if the test failed, and deletes
//! its pods. A [`Node`] then checks that it is as it was found. Async code runs through [`block_on`].
#![forbid(unsafe_code)]

mod audit;
mod claim;
mod cluster;
pub mod controller;
mod fake;
mod hardware;
mod host_driver;
mod kubectl;
mod lease;
mod local;
mod manifest;
mod namespace;
mod node;
mod pod;
mod pod_builder;
mod probe;
mod skip;
mod storage;
mod token;
mod undo;
mod wait;

pub use claim::{Claim, DeviceClass, Request, gpu, opaque};
pub use cluster::{
    SYSTEM_NAMESPACE, block_on, client, concurrently, create_all, create_global, dry_run,
};
pub use fake::{FakeNode, Fleet};
pub use kubectl::{Ran, aliquot, kubectl, kubectl_line, output_of, run};
pub use local::Local;
pub use manifest::yaml;
pub use namespace::Namespace;
pub use node::{Daemon, Node};
pub use pod::{Pod, allocation_condition, is_running};
pub use pod_builder::{IMAGE, PodBuilder};
pub use probe::CudaGpu;
pub use skip::skip;
pub use storage::SlowStorage;
pub use token::token;
pub use undo::Undo;
pub use wait::{eventually, until, within};
