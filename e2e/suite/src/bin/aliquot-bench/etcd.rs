//! Stores a benchmark's starting state straight in etcd, in seconds instead of many minutes.
//! Nothing that is measured goes this way.

use aliquot_e2e::block_on;
use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, Config};
use serde_json::{Value, json};

/// The most operations that etcd takes in one transaction.
const BATCH: usize = 128;

/// Gives an object what the API server adds when it creates one. Returns its UID.
pub fn admit(object: &mut Value) -> String {
    let uid = uuid::Uuid::new_v4().to_string();
    let metadata = &mut object["metadata"];
    metadata["uid"] = json!(uid);
    metadata["generation"] = json!(1);
    metadata["creationTimestamp"] = json!(Time(Timestamp::now()));
    uid
}

pub fn store(objects: impl Iterator<Item = Value>) {
    let config = Config::new(http::Uri::from_static("http://127.0.0.1:2379"));
    let etcd = block_on(async { Client::try_from(config) }).expect("a client starts");
    let mut puts = objects.map(|object| {
        let [key, value] = [key(&object), object.to_string()].map(|text| ByteString(text.into()));
        json!({"requestPut": {"key": key, "value": value}})
    });
    loop {
        let batch: Vec<_> = puts.by_ref().take(BATCH).collect();
        if batch.is_empty() {
            return;
        }
        let body = json!({"success": batch}).to_string().into_bytes();
        let request = http::Request::post("/v3/kv/txn").body(body);
        block_on(etcd.request_text(request.expect("it is a request"))).expect("etcd stores it");
    }
}

fn key(object: &Value) -> String {
    let resource = match object["kind"].as_str() {
        Some("Node") => "minions",
        Some("NodeAllocationState") => "aliquot.dev/nodeallocationstates",
        Some("Pod") => "pods",
        Some("ResourceClaim") => "resourceclaims",
        Some("ResourceSlice") => "resourceslices",
        kind => panic!("the key of a {kind:?} is not known"),
    };
    let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
    let parts = [Some("/registry"), Some(resource), namespace, name];
    Vec::from_iter(parts.into_iter().flatten()).join("/")
}
