//! Asks Aliquot's pods, through the API server's proxy.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use aliquot_api::{CLI_ACCOUNT, DRIVER, HTTP_PORT, TOKEN_HEADER};
use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, Service, ServiceAccount};
use kube::api::{PostParams, Request};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::cluster::Connection;
use crate::installation::Plugins;

/// How long a plugin has to answer, and how many are asked at a time.
const PATIENCE: Duration = Duration::from_secs(5);
const CALLS: usize = 128;

/// The shortest lifetime that Kubernetes allows a token.
const TOKEN_SECONDS: u32 = 600;

/// The token that the plugins get in place of the user's own credentials, which a node could misuse.
/// It gives access only to their usage and their checks, and the API server does not accept it.
pub struct Token {
    text: String,
    issued: SystemTime,
}

impl Token {
    /// This uses the wall clock, which keeps running while a laptop sleeps.
    pub fn is_half_spent(&self) -> bool {
        let age = self.issued.elapsed().unwrap_or(Duration::MAX);
        age.as_secs() >= (TOKEN_SECONDS / 2).into()
    }
}

/// A plugin has answered, but does not take the token.
#[derive(Debug, thiserror::Error)]
#[error("it refuses: {0}")]
pub struct Refused(String);

pub struct Proxy {
    client: Client,
    /// The namespace that Aliquot is installed in.
    namespace: String,
}

impl Proxy {
    pub async fn new(connection: &Connection, namespace: &str) -> anyhow::Result<Self> {
        let mut config = connection.config().await?;
        // An unreachable pod gives a 503. The client would retry that until the timeout hid the
        // reason.
        config.default_retry = false;
        Ok(Self {
            client: config.try_into()?,
            namespace: namespace.into(),
        })
    }

    pub async fn token(&self) -> anyhow::Result<Token> {
        let request = TokenRequest {
            spec: Some(TokenRequestSpec {
                audiences: Some(vec![DRIVER.into()]),
                expiration_seconds: Some(TOKEN_SECONDS.into()),
                ..TokenRequestSpec::default()
            }),
            ..TokenRequest::default()
        };
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.namespace);
        let (issued, params) = (SystemTime::now(), PostParams::default());
        let answer = accounts.create_token_request(CLI_ACCOUNT, &params, &request);
        let answer = answer.await.context("cannot get a token for the plugins")?;
        let text = answer.status.and_then(|status| status.token);
        let text = text.context("the API server has issued no token")?;
        Ok(Token { text, issued })
    }

    /// Asks each node's plugin for a path. The answers are in that order.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        plugins: &Plugins,
        token: &Token,
        questions: impl IntoIterator<Item = (&str, String)>,
    ) -> Vec<anyhow::Result<T>> {
        let ask = async |(at, (node, path)): (usize, (&str, String))| {
            let answer = async { self.get(plugins.running_on(node)?, &path, token).await };
            (at, answer.await)
        };
        // The answers are awaited in any order, so that a silent node does not hold up the others.
        let answers = stream::iter(questions)
            .enumerate()
            .map(ask)
            .buffer_unordered(CALLS);
        let answers: BTreeMap<_, _> = answers.collect().await;
        answers.into_values().collect()
    }

    /// Whether anything answers on a Service's HTTPS port, if only to say that it has no such page.
    pub async fn knock(&self, service: &str) -> anyhow::Result<()> {
        let services = Request::new(Service::url_path(&(), Some(&self.namespace)));
        let request = services.get_subresource("proxy/", &format!("https:{service}:443"))?;
        let answer = timeout(PATIENCE, self.client.request_text(request)).await;
        match answer.context("no answer")? {
            // A 404 without details is the Service's own answer. The API server's would name the
            // Service.
            Err(kube::Error::Api(status)) if status.code == 404 && status.details.is_none() => {
                Ok(())
            }
            answer => Ok(answer.map(drop)?),
        }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        pod: &Pod,
        path: &str,
        token: &Token,
    ) -> anyhow::Result<T> {
        let pods = Request::new(Pod::url_path(&(), Some(&self.namespace)));
        let port = format!("https:{}:{HTTP_PORT}", pod.name_any());
        let mut request = pods.get_subresource(&format!("proxy{path}"), &port)?;
        (request.headers_mut()).insert(TOKEN_HEADER, token.text.parse()?);
        let answer = match timeout(PATIENCE, self.client.request(request)).await {
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => {
                Err(anyhow!("it has no {path}; is it of another release?"))
            }
            // A refusal without details is the plugin's own. The API server's would name the pod.
            Ok(Err(kube::Error::Api(status)))
                if matches!(status.code, 401 | 403 | 429) && status.details.is_none() =>
            {
                Err(Refused(status.message).into())
            }
            Ok(answer) => answer.map_err(Into::into),
            Err(_) => Err(anyhow!("no answer in {PATIENCE:?}")),
        };
        answer.context("cannot ask the kubelet plugin")
    }
}
