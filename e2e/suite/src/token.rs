//! Tokens of ServiceAccounts.

use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use kube::api::PostParams;

use crate::cluster::{call, client};

/// Without an audience, it is for the API server.
#[track_caller]
pub fn token(namespace: &str, account: &str, audience: Option<&str>) -> String {
    let spec = TokenRequestSpec {
        audiences: audience.map(|audience| vec![audience.into()]),
        ..TokenRequestSpec::default()
    };
    let request = TokenRequest {
        spec: Some(spec),
        ..TokenRequest::default()
    };
    let accounts = Api::<ServiceAccount>::namespaced(client(), namespace);
    let issued = call(accounts.create_token_request(account, &PostParams::default(), &request));
    (issued.status.and_then(|status| status.token)).expect("the answer has a token")
}
