//! A pod's claims, and what they hold.

use std::collections::BTreeSet;

use aliquot_api::{Allocated, GpuUuid, Grant, Interval, Percent, ResizeState, Sharing};
use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{
    DeviceRequestAllocationResult, ResourceClaim, ResourceClaimSpec, ResourceClaimTemplate,
};
use kube::{Api, Client};
use serde::Serialize;

use super::hints;
use crate::output::{age, size};
use crate::pods;
use crate::share::{Share, bytes};

#[derive(Default)]
pub struct Claims {
    /// A sentence for each claim that does not exist.
    pub missing: Vec<String>,
    /// The DeviceClasses that the unallocated claims name.
    pub unallocated_classes: Vec<String>,
    pub hints: Vec<String>,
    pub granted: Vec<GrantedShare>,
}

#[derive(Serialize)]
pub struct GrantedShare {
    pub claim: String,
    pub node: String,
    /// Such as `gpu-3`.
    pub device: Option<String>,
    pub uuid: GpuUuid,
    #[serde(flatten)]
    pub share: Share,
    /// How it shares the GPU, and its limits besides memory and compute.
    pub terms: Vec<String>,
}

pub async fn read(client: &Client, pod: &Pod) -> anyhow::Result<Claims> {
    let api = Api::<ResourceClaim>::default_namespaced(client.clone());
    let mut claims = Claims::default();
    for entry in pods::claims(pod) {
        let Some(name) = pods::claim_name(pod, entry) else {
            let template = entry
                .resource_claim_template_name
                .as_deref()
                .unwrap_or_default();
            claims.missing.push(format!(
                "Kubernetes has made no claim from ResourceClaimTemplate {template}; \
                 it may not exist, or a quota may be spent"
            ));
            continue;
        };
        let claim = api.get_opt(name).await;
        let Some(claim) = claim.with_context(|| format!("cannot read ResourceClaim {name}"))?
        else {
            claims.missing.push(absence(client, name).await);
            continue;
        };
        let status = claim.status.unwrap_or_default();
        let held = Allocated::current(&status);
        let Some(devices) = status.allocation.and_then(|allocation| allocation.devices) else {
            claims.unallocated_classes.extend(classes(claim.spec));
            continue;
        };
        let results = devices.results.unwrap_or_default();
        if let Some((Allocated { node, grant, .. }, resize)) = held {
            let grant = grant.before_resize();
            claims.hints.extend(resize.and_then(|it| match it.state {
                ResizeState::InProgress { .. } => Some(format!("Claim {name} is being resized")),
                ResizeState::Refused { message } => {
                    Some(format!("Claim {name} was not resized: {message}"))
                }
                ResizeState::Done => None,
            }));
            claims
                .granted
                .extend(GrantedShare::all(&node, &grant, &results));
            claims.hints.extend(hints::unused_claim(pod, &entry.name));
            if let pods @ 2.. = status.reserved_for.map_or(0, |pods| pods.len()) {
                claims.hints.push(format!(
                    "{pods} pods share claim {name}, and its limits; a ResourceClaimTemplate \
                     would give each its own"
                ));
            }
        }
    }
    Ok(claims)
}

async fn absence(client: &Client, name: &str) -> String {
    let templates = Api::<ResourceClaimTemplate>::default_namespaced(client.clone());
    let advice = templates.get_metadata(name).await.map_or(
        "",
        |_| ". A ResourceClaimTemplate of that name does; name it as resourceClaimTemplateName",
    );
    format!("ResourceClaim {name} does not exist{advice}")
}

fn classes(spec: Option<ResourceClaimSpec>) -> BTreeSet<String> {
    let requests = spec.and_then(|spec| spec.devices?.requests);
    let classes = requests.into_iter().flatten().flat_map(|request| {
        let alternatives = request.first_available.into_iter().flatten();
        let exact = request.exactly.map(|exact| exact.device_class_name);
        alternatives.map(|one| one.device_class_name).chain(exact)
    });
    classes.collect()
}

impl GrantedShare {
    /// Lists each GPU of each request. `results` name a request's GPUs in the grant's order.
    pub fn all(node: &str, grant: &Grant, results: &[DeviceRequestAllocationResult]) -> Vec<Self> {
        let mut all = Vec::new();
        for request in &grant.requests {
            let mut results = results
                .iter()
                .filter(|result| result.request == request.name);
            for (uuid, booking) in &request.gpus {
                let mut terms = Vec::new();
                match &request.sharing {
                    _ if request.admin => terms.push("admin access, without limits".into()),
                    Sharing::Mps(client) => {
                        terms.push(format!("under the MPS daemon of {}", client.audience.scope));
                        let threads = client.thread_percentage.filter(|part| *part < Percent::ALL);
                        terms.extend(
                            threads.map(|part| format!("a process gets {part} of the threads")),
                        );
                    }
                    Sharing::TimeSlicing {
                        interval: Interval::Default,
                    } => {}
                    Sharing::TimeSlicing { interval } => {
                        terms.push(format!("{interval:?} time slices"))
                    }
                }
                let per_process = booking
                    .process_memory_limit
                    .filter(|limit| *limit < booking.memory);
                terms.extend(
                    per_process.map(|limit| format!("a process gets {}", size(bytes(limit)))),
                );
                let most = booking.max_memory.map(|most| size(bytes(most)));
                terms.extend(most.map(|most| format!("may borrow up to {most}")));
                let timeout = request.idle_timeout_seconds.map(|it| age(it.into()));
                terms.extend(timeout.map(|it| format!("gives way once idle for {it}")));
                terms.extend(booking.managed.map(|managed| {
                    format!(
                        "its memory pages to the host, in turns of {} s",
                        managed.quantum_seconds
                    )
                }));
                terms.extend(
                    booking
                        .mig
                        .as_ref()
                        .map(|mig| format!("MIG instance {mig}")),
                );
                all.push(Self {
                    claim: grant.claim.name.clone(),
                    node: node.into(),
                    device: results.next().map(|result| result.device.clone()),
                    uuid: uuid.clone(),
                    share: Share::new(request, booking),
                    terms,
                });
            }
        }
        all
    }
}
