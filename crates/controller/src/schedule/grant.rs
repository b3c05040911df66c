//! Turns a placement into grants, and counts them from this moment on.

use aliquot_allocator::Placement;
use aliquot_api::{Grant, GrantId};
use aliquot_dialect::gpu_annotations;

use crate::cluster::Cluster;
use crate::model::{Allocate, Allocation, Device, Event, Key, Pod, PodClaim};
use crate::request::Requests;
use crate::snapshot::Snapshot;

/// All of the pod's grants go into one write of the node's ledger.
pub fn assume(
    pod: &Pod,
    requests: Requests,
    placement: Placement,
    mut nominates: bool,
    cluster: &mut Cluster,
    snapshot: &mut Snapshot,
) {
    let node = snapshot.nodes.name(placement.node).to_owned();
    let gpus = snapshot.allocator.gpus(placement.node);
    let mut granted = placement.claims.iter().flatten();
    let first = granted.find_map(|it| it.gpus.keys().next());
    let described = first.filter(|_| pod.reads_gpu).and_then(|it| gpus.gpu(it));
    let annotations = described.map(gpu_annotations);
    let lineage = cluster.quotas.tenants().lineage(&pod.key.namespace);
    for (wanted, requests) in requests.pod.claims.into_iter().zip(placement.claims) {
        let devices = requests.iter().flat_map(|request| {
            let mut subrequests = wanted.requests.iter().flatten();
            let subrequest = subrequests.find(|it| it.name == request.name);
            let booked = request.gpus.keys().filter_map(|uuid| gpus.gpu(uuid));
            booked.map(move |gpu| Device {
                request: request.name.clone(),
                name: gpu.device_name(),
                admin: request.admin,
                tolerations: subrequest.map_or(Vec::new(), |it| it.tolerations.clone()),
            })
        });
        let (devices, key) = (devices.collect(), Key::from(&wanted.claim));
        let claim = cluster.cache.claim(&key).expect("it was just resolved");
        let grant = Grant {
            claim: wanted.claim,
            requests,
            ancestors: lineage[1..].iter().map(|name| (*name).into()).collect(),
            releasing: false,
            release_by: None,
            resize: None,
        };
        let id = GrantId::new(uuid::Uuid::new_v4().to_string());
        let allocate = Allocate {
            claim: key,
            version: claim.version,
            generated: claim.generated,
            missing_finalizers: claim.missing_finalizers.clone(),
            allocation: Allocation::new(node.clone(), id, &grant),
            devices,
            pod: pod.reference(),
            nominates: std::mem::take(&mut nominates),
            annotations: annotations.clone(),
            is_bound: pod.node.is_some(),
        };
        cluster.ledgers.assume(grant, allocate, &mut cluster.work);
    }
    let Cluster { cache, work, .. } = cluster;
    cache.assume(pod, &node, work);
    cluster.ledgers.count(&node, cache, &mut cluster.quotas);
    snapshot.sync_gpus(&node, cluster);
    snapshot.sync_pods(cluster);

    // Kubernetes runs a pod whose containers name none of its claims, and says nothing.
    if let (Some(PodClaim { alias, .. }), []) = (pod.claims.first(), &*pod.containers) {
        let message = format!(
            "the pod holds GPUs, but no container sees them; \
             give one resources.claims: [{{name: {alias}}}]"
        );
        (cluster.work).record(Event::warning(pod.reference(), "ClaimUnused", message));
    }
}
