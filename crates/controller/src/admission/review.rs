//! The webhook's HTTP side. The chart says which objects go to which path.

use std::future::ready;
use std::sync::Arc;

use aliquot_dialect::Dialects;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::routing::post;
use axum::{Json, Router};
use futures::FutureExt;
use json_patch::Patch;
use kube::Client;
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::{budgets, claims, extended, gated, joiners, pods};

/// The API server takes objects of 3 MiB, and the review of an update holds two.
const MAX_BODY_BYTES: usize = 7 << 20;

type Review = Json<AdmissionReview<DynamicObject>>;

type Shared = State<(Arc<Cluster>, Arc<Dialects>)>;

/// What is under review.
pub struct Subject {
    pub namespace: String,
    pub object: Value,
    /// Null, unless this is an update.
    pub old: Value,
}

/// An object is let in, with these changes.
#[derive(Default)]
pub struct Admitted {
    pub patch: Patch,
    pub warnings: Vec<String>,
}

impl Admitted {
    pub fn changed(before: &Value, after: &Value) -> Self {
        Self {
            patch: json_patch::diff(before, after),
            warnings: Vec::new(),
        }
    }
}

pub fn routes(client: Client, cluster: Cluster, dialects: Arc<Dialects>) -> Router {
    let cluster = Arc::new(cluster);
    let route = |judge: fn(&Cluster, &Subject) -> anyhow::Result<Admitted>| {
        let cluster = cluster.clone();
        post(async move |review| answer(review, |subject| judge(&cluster, subject)))
    };
    let (known, reader) = (cluster.clone(), joiners::Reader::new(client));
    let joiners = async move |review: Review| {
        let pod = review.request.as_ref().and_then(|it| it.object.as_ref());
        let allocated = reader.charge(pod.filter(|_| known.has_maximums())).await;
        answer(review, |_| joiners::check(&known, &allocated?))
    };
    let router = Router::new()
        .route("/joiners", post(joiners))
        .route("/reapplied-pods", route(|_, pod| Ok(pods::reapply(pod))))
        .route("/capacity", route(gated::keep_capacity))
        .route("/gated-claims", route(gated::review_claim))
        .route("/budgets", route(budgets::check))
        .route("/claims", route(claims::check_claim))
        .route("/classes", route(|_, class| claims::check_class(class)));
    let in_dialect =
        |judge: fn(&Cluster, &Dialects, &str, &Subject) -> anyhow::Result<Admitted>| {
            let (cluster, dialects) = (cluster.clone(), dialects.clone());
            post(async move |Path(dialect): Path<String>, review| {
                answer(review, |subject| {
                    judge(&cluster, &dialects, &dialect, subject)
                })
            })
        };
    let router = router
        .route("/limit-ranges/{dialect}", in_dialect(pods::move_bounds))
        .route(
            "/late-limits/{dialect}",
            in_dialect(|_, dialects, dialect, pod| {
                pods::refuse_late_limits(dialects, dialect, pod)
            }),
        );
    router
        .route("/gated-classes", post(gated_class))
        .route("/kueue-workloads", post(kueue_workload))
        .route("/pods/{dialect}", post(pod_in_dialect))
        .route("/class-names", post(pod_with_class_name))
        .route("/extended-resources", post(pod_with_extended_resource))
        .with_state((cluster, dialects))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn gated_class(State((cluster, dialects)): Shared, review: Review) -> Review {
    answer(review, |class| {
        gated::keep_extended_name(&cluster, &dialects, class)
    })
}

async fn kueue_workload(State((_, dialects)): Shared, review: Review) -> Review {
    answer(review, |workload| {
        let counted = dialects.with_recorded_limits(&workload.object);
        Ok(Admitted::changed(&workload.object, &counted))
    })
}

async fn pod_in_dialect(
    State((cluster, dialects)): Shared,
    Path(dialect): Path<String>,
    review: Review,
) -> Review {
    answer_later(review, |pod| {
        extended::admit_in_dialect(&cluster, &dialects, &dialect, pod)
    })
    .await
}

async fn pod_with_class_name(State((cluster, dialects)): Shared, review: Review) -> Review {
    answer_later(review, |pod| {
        extended::admit_by_class_name(&cluster, &dialects, pod)
    })
    .await
}

async fn pod_with_extended_resource(State((cluster, dialects)): Shared, review: Review) -> Review {
    answer_later(review, |pod| {
        extended::admit_by_extended_name(&cluster, &dialects, pod)
    })
    .await
}

fn answer(review: Review, judge: impl FnOnce(&Subject) -> anyhow::Result<Admitted>) -> Review {
    let answer = answer_later(review, |subject| ready(judge(&subject)));
    answer.now_or_never().expect("it waits for nothing")
}

async fn answer_later<F: Future<Output = anyhow::Result<Admitted>>>(
    Json(review): Review,
    judge: impl FnOnce(Subject) -> F,
) -> Review {
    let request: AdmissionRequest<_> = match review.try_into() {
        Ok(request) => request,
        Err(error) => return Json(AdmissionResponse::invalid(error).into_review()),
    };
    let mut response = AdmissionResponse::from(&request);
    let subject = Subject {
        namespace: request.namespace.unwrap_or_default(),
        object: json!(request.object),
        old: json!(request.old_object),
    };
    match judge(subject).await {
        Err(refusal) => response = response.deny(format!("{refusal:#}")),
        Ok(Admitted { patch, warnings }) => {
            response.warnings = Some(warnings);
            // A validating webhook may not even send an empty one.
            if !patch.is_empty() {
                response = response.with_patch(patch).expect("a patch is JSON");
            }
        }
    }
    Json(response.into_review())
}
