//! Turns GPU resource names in a pod's limits, ours or another system's, into a claim.
//!
//! A system's vocabulary is a [`Dialect`], which is data. Pods are JSON values, so that fields we do
//! not know, and the order of keys, are kept. There is no I/O.
#![forbid(unsafe_code)]

mod admitted;
mod annotations;
mod booking;
mod cel;
mod classes;
mod data;
mod gpu_request;
mod invalid_pod;
mod kueue;
mod pod;
mod quotas;
mod ranges;
mod requests;
mod translate;
mod variables;

pub use admitted::{ADMITTED_LABEL, CLAIM_ALIAS, Owed, reapply};
pub use cel::{any_model, attribute, literal};
pub use classes::{CLASS_PREFIX, Class, Classes, extended_resources, recorded_classes};
pub use data::{Dialect, Dialects, InvalidDialect, SHORT_FORM, is_other_systems};
pub use invalid_pod::InvalidPod;
pub use kueue::POD_SET;
pub use quotas::Counts;
pub use ranges::LimitRanges;
pub use requests::CONTAINER_LIMITS;
pub use translate::Translation;
pub use variables::{gpu_annotations, reads_gpu_annotation};
