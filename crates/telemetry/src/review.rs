//! Asks the API server which user a token belongs to, and whether that user may get a path.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use tracing::warn;

use crate::guard::Denial;

/// This is less than the CLI waits for a plugin, so that the CLI can show the reason.
const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub token: &'a str,
    /// What the token must have been issued for. `None` is the API server.
    pub audience: Option<&'static str>,
    pub path: &'a str,
}

pub async fn review(client: &Client, question: Question<'_>) -> Result<(), Denial> {
    let error = match tokio::time::timeout(PATIENCE, ask(client, question)).await {
        Ok(Ok(verdict)) => return verdict,
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    warn!(%error, "cannot have a caller's token reviewed");
    Err(Denial::Unanswered)
}

async fn ask(client: &Client, question: Question<'_>) -> kube::Result<Result<(), Denial>> {
    let params = PostParams::default();
    let review = TokenReview {
        spec: TokenReviewSpec {
            token: question.token.into(),
            audiences: question.audience.map(|audience| vec![audience.into()]),
        },
        ..TokenReview::default()
    };
    let review = Api::all(client.clone()).create(&params, &review).await?;
    let status = review.status.unwrap_or_default();
    // An authenticator that knows nothing of audiences names none.
    let audiences = status.audiences.unwrap_or_default();
    let is_for_us = (question.audience).is_none_or(|ours| audiences.iter().any(|it| it == ours));
    let is_valid = status.authenticated == Some(true) && is_for_us;
    let Some(user) = status.user.filter(|_| is_valid) else {
        return Ok(Err(Denial::BadToken));
    };

    let review = SubjectAccessReview {
        spec: SubjectAccessReviewSpec {
            user: user.username.clone(),
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes {
                verb: Some("get".into()),
                path: Some(question.path.into()),
            }),
            resource_attributes: None,
        },
        ..SubjectAccessReview::default()
    };
    let review = Api::all(client.clone()).create(&params, &review).await?;
    Ok(match review.status {
        Some(status) if status.allowed => Ok(()),
        _ => Err(Denial::Forbidden(user.username.unwrap_or_default())),
    })
}
