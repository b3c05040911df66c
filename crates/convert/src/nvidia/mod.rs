//! NVIDIA's current DRA driver, in `resource.k8s.io/v1` and the versions that led to it.

mod claim;
mod class;
mod config;
mod constraint;
mod request;
mod selection;

use self::class::Classes;
pub use self::class::mentions;
use crate::claim::{GROUP, Kind};
use crate::object::Object;
use crate::report::{Remark, Report, Under};

/// NVIDIA's name for its driver, for its attributes' domain, and for its class of whole GPUs.
pub const NVIDIA: &str = "gpu.nvidia.com";

const NO_IMEX: &str = "Aliquot has no IMEX channels or compute domains; \
    keep this workload on NVIDIA's driver";

pub fn convert(objects: &mut [Object], report: &mut Report) {
    let mut classes = Classes::default();
    for object in objects.iter_mut() {
        if is_current(object) && object.kind() == "DeviceClass" {
            classes.convert(object, report);
        }
    }
    for object in objects {
        if object.version_in("resource.nvidia.com").is_some() && object.kind() == "ComputeDomain" {
            report.problem(object, &Remark::new("kind", NO_IMEX));
        }
        let Some(kind) = Kind::of(object).filter(|_| is_current(object)) else {
            continue;
        };
        let mut warnings = Vec::new();
        let spec = claim::convert(kind.spec(&object.value), &classes, &mut warnings);
        for warning in warnings {
            report.warn(object, &warning.under(kind.path()));
        }
        if let Some(Some(spec)) = report.check(object, spec.under(kind.path())) {
            let converted = kind.with_spec(&object.value, spec);
            if converted != object.value {
                object.change_to(converted);
            }
        }
    }
}

fn is_current(object: &Object) -> bool {
    let version = object.version_in(GROUP);
    matches!(version, Some("v1" | "v1beta2" | "v1beta1" | "v1alpha3"))
}
