//! The webhook's HTTP side. The chart says which objects go to which path.

use std::future::ready;
use std::sync::Arc;

use aliquot_dialect::SHORT_FORM;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use serde_json::json;

use super::cluster::Cluster;
use super::review::{Admitted, Subject, Verdict};
use super::{claims, gated, joiners, limits, pods, resizes};

/// The API server takes objects of 3 MiB, and the review of an update holds two.
const MAX_BODY_BYTES: usize = 7 << 20;

type Review = Json<AdmissionReview<DynamicObject>>;

pub fn routes(client: kube::Client, cluster: Cluster) -> Router {
    let reader = joiners::Reader::new(client);
    let joiners = move |cluster, pod| joiners::check(reader.clone(), cluster, pod);
    Router::new()
        .route("/pods/{dialect}", waiting(pods::admit_in_dialect))
        .route("/class-names", waiting(pods::admit_by_class_name))
        .route("/extended-resources", waiting(pods::admit_by_extended_name))
        .route("/late-limits/{dialect}", at_once(pods::refuse_late_limits))
        .route("/reapplied-pods", at_once(pods::reapply))
        .route("/joiners", waiting(joiners))
        .route("/kueue-workloads", at_once(limits::count_for_kueue))
        .route("/limit-ranges/{dialect}", at_once(limits::move_bounds))
        .route("/budgets", at_once(limits::check_budget))
        .route("/capacity", at_once(gated::keep_capacity))
        .route("/gated-claims", at_once(gated::review_claim))
        .route("/gated-classes", at_once(gated::keep_extended_name))
        .route("/claims", at_once(claims::check_claim))
        .route("/resizes", at_once(resizes::check))
        .route("/classes", at_once(claims::check_class))
        .with_state(Arc::new(cluster))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

fn at_once(judge: fn(&Cluster, &Subject) -> Verdict) -> MethodRouter<Arc<Cluster>> {
    waiting(move |cluster, subject| ready(judge(&cluster, &subject)))
}

/// Serves a review that may have to wait for a watch or a read.
fn waiting<F: Future<Output = Verdict> + Send + 'static>(
    judge: impl Fn(Arc<Cluster>, Subject) -> F + Clone + Send + Sync + 'static,
) -> MethodRouter<Arc<Cluster>> {
    post(move |State(cluster), dialect, review| {
        answer(review, dialect, move |subject| judge(cluster, subject))
    })
}

async fn answer<F: Future<Output = Verdict>>(
    Json(review): Review,
    dialect: Option<Path<String>>,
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
        dialect: dialect.map_or(SHORT_FORM.into(), |Path(name)| name),
    };
    match judge(subject).await {
        Err(refusal) => response = response.deny(format!("{refusal:#}")),
        Ok(Admitted { patch, warnings }) => {
            response.warnings = Some(warnings);
            // A validating webhook may not send a patch, even an empty one.
            if !patch.is_empty() {
                response = response.with_patch(patch).expect("a patch is JSON");
            }
        }
    }
    Json(response.into_review())
}
