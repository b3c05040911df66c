//! Reviews of pods that name several claims.
//!
//! If other pods have had those allocated, the pod starts without the allocator, which would have
//! held it to its classes' maximums.
//!
//! Anyone who can reach the port can forge a review, so what one costs the API server is bounded.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use aliquot_api::{Charge, Guarded, Measure};
use anyhow::ensure;
use futures::{StreamExt, stream};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::cluster::Cluster;
use super::review::{Admitted, Subject, Verdict};
use crate::model::Claim;
use crate::request;

/// Kubernetes sets no limit, but a pod's claims must all be met by one node. A pod with more is
/// refused, since it could hide a claim among those that were not read.
const MAX_CLAIMS: usize = 256;

/// For all reviews together. One review may have half.
const MAX_READS_AT_ONCE: usize = 16;

/// The API server waits 5 s, and then admits the pod unjudged.
const DEADLINE: Duration = Duration::from_secs(4);

/// Reads claims from the API server.
#[derive(Clone)]
pub struct Reader {
    client: Client,
    reads: Arc<Semaphore>,
}

impl Reader {
    pub fn new(client: Client) -> Self {
        let reads = Arc::new(Semaphore::new(MAX_READS_AT_ONCE));
        Self { client, reads }
    }

    /// What the claims that the pod names hold. One that is missing, or is not read in time, counts
    /// as nothing.
    async fn charge(&self, pod: &Value) -> anyhow::Result<Charge> {
        let namespace = pod["metadata"]["namespace"].as_str();
        let Some(namespace) = namespace.filter(|name| is_name(name)) else {
            return Ok(Charge::default());
        };
        let entries = pod["spec"]["resourceClaims"].as_array();
        let names =
            (entries.into_iter().flatten()).filter_map(|it| it["resourceClaimName"].as_str());
        let names = BTreeSet::from_iter(names.filter(|name| is_name(name)));
        ensure!(
            names.len() <= MAX_CLAIMS,
            "the pod names {} ResourceClaims, but at most {MAX_CLAIMS} can be checked against \
             their classes' maximums",
            names.len()
        );
        let reads = Vec::from_iter(names.into_iter().map(|name| self.read(namespace, name)));
        let reads = stream::iter(reads).buffer_unordered(MAX_READS_AT_ONCE / 2);
        let claims: Vec<_> = reads.take_until(sleep(DEADLINE)).collect().await;
        Ok(request::allocated(claims.iter().flatten()))
    }

    async fn read(&self, namespace: &str, name: &str) -> Option<Claim> {
        let _permit = self.reads.acquire().await.ok()?;
        let api = Api::<Guarded<ResourceClaim>>::namespaced(self.client.clone(), namespace);
        api.get(name).await.ok()?.0.ok().map(Claim::from)
    }
}

/// Whether an object could have this name. Any other text could change the path that is read.
fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 253
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '-' || c == '.')
}

pub async fn check(reader: Reader, cluster: Arc<Cluster>, pod: Subject) -> Verdict {
    if cluster.has_maximums() {
        let allocated = reader.charge(&pod.object).await?;
        let names = Vec::from_iter(allocated.iter().filter_map(|(measure, _)| match measure {
            Measure::Class(name) => Some(name),
            _ => None,
        }));
        cluster.classes(&names).check_maximums(&allocated)?;
    }
    Ok(Admitted::default())
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use aliquot_dialect::Dialects;
    use axum::http::{Request, StatusCode, Uri};
    use axum::{Json, Router};
    use futures::future::join_all;
    use serde_json::json;
    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::admission::routes::routes;

    /// A reader whose API server has no claims, and how many requests that has had.
    fn reader(hangs: bool) -> (Reader, impl Fn() -> usize) {
        let requests = Arc::new(AtomicUsize::new(0));
        let counter = requests.clone();
        let answer = move || {
            counter.fetch_add(1, Ordering::Relaxed);
            async move {
                if hangs {
                    pending::<()>().await;
                }
                StatusCode::NOT_FOUND
            }
        };
        let client = Client::new(Router::new().fallback(answer), "");
        let count = move || requests.load(Ordering::Relaxed);
        (Reader::new(client), count)
    }

    fn naming(prefix: &str, count: usize) -> Value {
        let claims = (0..count).map(|at| json!({"resourceClaimName": format!("{prefix}{at}")}));
        let spec = json!({"resourceClaims": Vec::from_iter(claims)});
        json!({"metadata": {"namespace": "web"}, "spec": spec})
    }

    #[tokio::test(start_paused = true)]
    async fn only_claims_that_a_pod_could_have_are_read() {
        let (reader, requests) = reader(false);
        let refusal = reader.charge(&naming("a", MAX_CLAIMS + 1)).await.err();
        assert!(refusal.unwrap().to_string().contains("at most 256"));
        reader.charge(&naming("a/../", 2)).await.unwrap();
        assert_eq!(requests(), 0);
        reader.charge(&naming("a", MAX_CLAIMS)).await.unwrap();
        assert_eq!(requests(), MAX_CLAIMS);
    }

    /// Whether a pod with too many claims to read is admitted, beside a class with these annotations.
    async fn is_admitted_unread(annotations: Value) -> bool {
        let class = json!({"metadata": {"name": "a", "annotations": annotations}});
        let answer = async move |uri: Uri| {
            if uri.query().is_some_and(|query| query.contains("watch=")) {
                pending::<()>().await;
            }
            let items = Vec::from_iter(uri.path().ends_with("deviceclasses").then_some(class));
            Json(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
        };
        let client = Client::new(Router::new().fallback(answer), "");
        let (cluster, watches) = Cluster::watch(&client, Dialects::built_in().into());
        tokio::spawn(watches);
        cluster.listed().await.unwrap();
        let webhook = Client::new(routes(client, cluster), "");
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
            "uid": "1", "name": "a", "operation": "CREATE", "userInfo": {},
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "resource": {"group": "", "version": "v1", "resource": "pods"},
            "object": naming("a", MAX_CLAIMS + 1),
        }});
        let post = Request::post("/joiners").header("content-type", "application/json");
        let reply = webhook.request::<Value>(post.body(review.to_string().into()).unwrap());
        reply.await.unwrap()["response"]["allowed"] == true
    }

    #[tokio::test]
    async fn no_pod_is_refused_while_no_class_has_a_maximum() {
        assert!(is_admitted_unread(json!({})).await);
        assert!(!is_admitted_unread(json!({"aliquot.dev/max-per-pod": "1"})).await);
    }

    #[tokio::test(start_paused = true)]
    async fn reviews_share_a_few_reads_and_end_in_time() {
        let (reader, requests) = reader(true);
        let (pod, start) = (naming("a", 100), Instant::now());
        let reviews = join_all((0..10).map(|_| reader.charge(&pod)));
        let midway = async {
            sleep(DEADLINE / 2).await;
            requests()
        };
        let (reviews, midway) = tokio::join!(timeout(2 * DEADLINE, reviews), midway);
        assert!(reviews.unwrap().iter().all(Result::is_ok));
        assert_eq!((midway, start.elapsed()), (MAX_READS_AT_ONCE, DEADLINE));
    }
}
