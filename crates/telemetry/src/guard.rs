//! Lets a request through only if its token's user may `get` its path, as a non-resource URL.

use std::sync::{Arc, Mutex, MutexGuard};

use aliquot_api::{DRIVER, TOKEN_HEADER};
use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use kube::Client;
use tokio::time::Instant;

use crate::limiter::Limiter;
use crate::passes::{Key, Passes, Standing};
use crate::review::{Question, review};
use crate::server::Peer;

#[derive(Debug, thiserror::Error)]
pub enum Denial {
    #[error("this path needs a bearer token, over HTTPS")]
    NoToken,
    #[error("a token is taken only over HTTPS")]
    NoTls,
    #[error("the token is not valid")]
    BadToken,
    #[error("user {0} may not get this non-resource URL")]
    Forbidden(String),
    #[error("too many tokens from this address have failed")]
    TooMany,
    #[error("the API server did not review the token; the pod's log says why")]
    Unanswered,
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let status = match self {
            Self::NoToken | Self::BadToken => StatusCode::UNAUTHORIZED,
            Self::NoTls | Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Self::Unanswered => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, self.to_string()).into_response()
    }
}

pub struct Guard {
    client: Client,
    passes: Mutex<Passes>,
    limiter: Mutex<Limiter>,
}

impl Guard {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            passes: Mutex::default(),
            limiter: Mutex::default(),
        }
    }

    pub(crate) fn protect(self, routes: Router) -> Router {
        let guard = Arc::new(self);
        routes.route_layer(from_fn(move |request: Request, next: Next| {
            let guard = guard.clone();
            async move {
                let (head, body) = request.into_parts();
                guard.check(&head).await?;
                Ok::<_, Denial>(next.run(Request::from_parts(head, body)).await)
            }
        }))
    }

    /// The request must have come through [`serve`](crate::serve).
    pub async fn check(&self, request: &Parts) -> Result<(), Denial> {
        let question = question(request).ok_or(Denial::NoToken)?;
        let peer = request.extensions.get::<Peer>();
        let peer = peer.filter(|peer| peer.uses_tls).ok_or(Denial::NoTls)?;
        let (key, now) = (Key::from(question), || Instant::now().into_std());

        let standing = lock(&self.passes).standing(key, now());
        match standing {
            Standing::Valid => return Ok(()),
            Standing::Lapsed => {}
            Standing::Unknown if lock(&self.limiter).charge(peer.address, now()) => {}
            Standing::Unknown => return Err(Denial::TooMany),
        }
        let verdict = review(&self.client, question).await;
        if verdict.is_ok() && standing == Standing::Unknown {
            lock(&self.limiter).refund(peer.address);
        }
        let mut passes = lock(&self.passes);
        match verdict {
            Ok(()) => passes.allow(key, now()),
            Err(Denial::Unanswered) if passes.extend(key, now()) => return Ok(()),
            Err(_) => passes.revoke(key),
        }
        verdict
    }
}

/// A token in Aliquot's own header must have Aliquot as its audience, so it is good for nothing else.
fn question(request: &Parts) -> Option<Question<'_>> {
    let header = |name: &str| request.headers.get(name)?.to_str().ok();
    let (token, audience) = match header(TOKEN_HEADER) {
        Some(token) => (token, Some(DRIVER)),
        None => {
            let (scheme, token) = header(AUTHORIZATION.as_str())?.split_once(' ')?;
            (
                scheme.eq_ignore_ascii_case("bearer").then_some(token)?,
                None,
            )
        }
    };
    let (token, path) = (token.trim(), request.uri.path());
    (!token.is_empty()).then_some(Question {
        token,
        audience,
        path,
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under this lock")
}
