//! Stands in for the kubelet plugins of nodes that do not exist.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::thread;

use aliquot_api::{Check, HTTP_PORT, NodeAllocationState, NodeUsage};
use aliquot_e2e::{FakeNode, block_on, client};
use aliquot_telemetry::{Denial, Guard};
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use futures::TryStreamExt;
use kube::api::{ListParams, Patch, PatchParams, WatchEvent, WatchParams};
use kube::{Api, Config, ResourceExt};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::etcd::{self, admit};

/// Acknowledges each grant that is released from now on.
pub fn let_go() -> impl Future<Output = ()> {
    let ledgers = Api::<NodeAllocationState>::all(client());
    let first = block_on(ledgers.list_metadata(&ListParams::default().limit(1)));
    let now = first
        .expect("ledgers can be listed")
        .metadata
        .resource_version;
    async move {
        let (params, now) = (WatchParams::default(), now.unwrap_or_default());
        let changes = ledgers.watch(&params, &now).await;
        let mut changes = pin!(changes.expect("ledgers can be watched"));
        while let Some(change) = changes.try_next().await.expect("the watch holds") {
            if let WatchEvent::Modified(ledger) = change {
                acknowledge(&ledgers, &ledger).await;
            }
        }
    }
}

async fn acknowledge(ledgers: &Api<NodeAllocationState>, ledger: &NodeAllocationState) {
    let ids = |releasing| {
        let grants = ledger.spec.grants.iter();
        Vec::from_iter(grants.filter_map(|(id, g)| (g.releasing == releasing).then_some(id)))
    };
    let (released, prepared) = (ids(true), ids(false));
    let known = ledger.status.iter().flat_map(|status| &status.released);
    if !known.eq(released.iter().copied()) {
        let status = json!({"status": {"released": released, "prepared": prepared}});
        let (name, params) = (ledger.name_any(), PatchParams::default());
        let written = (ledgers.patch_status(&name, &params, &Patch::Merge(status))).await;
        written.expect("the status can be written");
    }
}

/// Gives each plugin's pod an address, and answers for them all until this program ends.
/// They share the API server's address, which is local to the control plane.
pub fn answer(ledgers: &[NodeAllocationState]) {
    let config = block_on(Config::infer()).expect("KUBECONFIG is valid");
    let address = config.cluster_url.host().expect("the API server has one");
    etcd::store(ledgers.iter().map(|ledger| pod(ledger, address)));

    let usage = ledgers.iter().map(|l| (l.name_any(), usage(l).to_string()));
    let usage = Arc::new(HashMap::<_, _>::from_iter(usage));
    let usage = async move |headers: HeaderMap| {
        let pod = asked_pod(&headers).expect("the API server's proxy names the pod");
        usage[pod].clone()
    };
    let checks = ["Registration", "CDI", "Default runtime"].map(|name| Check::passed(name, "fine"));
    let checks_path = format!("{}/{{runtime}}/{{version}}", Check::PATH);
    let routes = Router::new()
        .route(NodeUsage::PATH, get(usage))
        .route(&checks_path, get(Json(checks)))
        .route_layer(from_fn(review));
    let listener = block_on(TcpListener::bind((address, HTTP_PORT))).expect("the port is free");
    thread::spawn(|| block_on(async { aliquot_telemetry::serve(listener, routes).await }));
}

/// No real plugin has seen a command's token before, so each has it reviewed.
async fn review(request: Request, next: Next) -> Result<Response, Denial> {
    let (head, body) = request.into_parts();
    Guard::new(client()).check(&head).await?;
    Ok(next.run(Request::from_parts(head, body)).await)
}

fn asked_pod(headers: &HeaderMap) -> Option<&str> {
    let path = headers.get("x-forwarded-uri")?.to_str().ok()?;
    Some(path.split_once("/pods/https:")?.1.split_once(':')?.0)
}

fn pod(ledger: &NodeAllocationState, address: &str) -> Value {
    let mut pod = FakeNode::new(&ledger.name_any(), &[]).plugin(&ledger.owner_references()[0].uid);
    let container = json!({"name": "plugin", "ready": true, "state": {"running": {}}});
    pod["status"]["containerStatuses"] = json!([container]);
    pod["status"]["podIP"] = json!(address);
    admit(&mut pod);
    pod
}

/// Each share uses half of its memory.
fn usage(ledger: &NodeAllocationState) -> Value {
    let (mut gpus, mut shares) = (json!({}), Vec::new());
    for grant in ledger.spec.grants.values() {
        for (gpu, booking) in grant.requests.iter().flat_map(|request| &request.gpus) {
            let [granted, used] = [20, 19].map(|shift| {
                json!({"memoryBytes": booking.memory.as_mib() << shift, "computePercent": 10})
            });
            gpus[gpu.as_str()] = used.clone();
            shares.push(
                json!({"claim": grant.claim, "request": "gpu", "pods": [grant.claim.name],
                "gpu": gpu, "granted": granted, "used": used, "idleSeconds": 0}),
            );
        }
    }
    json!({"gpus": gpus, "shares": shares})
}
