//! The webhook, as the API server calls it.

mod claims;
mod dialects;
mod extended;
mod other_webhooks;
mod policies;
mod serving;
mod short_form;

use aliquot_e2e::{Namespace, Pod, PodBuilder};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;

const DIALECT: &str = "aliquot.dev/dialect";

fn limited<'a>(namespace: &'a Namespace<'_>, name: &str, limits: &str) -> PodBuilder<'a> {
    let limits = format!("resources: {{limits: {{{limits}}}}}");
    namespace.pod(name).main(&limits)
}

/// The memory that CUDA finds on each of the container's GPUs, in MiB.
#[track_caller]
fn sizes(pod: &Pod) -> Vec<u64> {
    pod.wait_until_running();
    pod.probe().iter().map(|gpu| gpu.total_mib).collect()
}

fn claim_count(namespace: &Namespace<'_>) -> usize {
    let claims = namespace.api::<ResourceClaim>();
    let claims = aliquot_e2e::block_on(claims.list(&ListParams::default()));
    claims.expect("claims can be listed").items.len()
}
