//! Keeps the [`Certificates`] in their Secret, in the webhook's configurations and in the server.
//! The same pass keeps the [`OtherClasses`] in those configurations.
//!
//! Every replica does the same from the same Secret. Each write tests the version that it read, and
//! every change starts another pass, so they converge.

use std::future::ready;
use std::time::{Duration, SystemTime};

use aliquot_api::Guarded;
use anyhow::Context;
use axum_server::tls_rustls::RustlsConfig;
use futures::StreamExt;
use futures::stream::select_all;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watch_object, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::certificates::{Certificates, NAME};
use super::other_classes::OtherClasses;

const KEY: &str = "certificates.json";

/// The mutating configuration that runs after other systems' webhooks.
const LAST: &str = "zz-aliquot-webhook";

/// How often the certificates' age is looked at.
const PERIOD: Duration = Duration::from_secs(600);

const RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct Identity {
    host: String,
    secrets: Api<DynamicObject>,
    classes: Api<Guarded<DeviceClass>>,
    configurations: [(Api<DynamicObject>, &'static str); 3],
}

impl Identity {
    pub fn new(client: Client, namespace: String) -> Self {
        let mutating = ApiResource::erase::<MutatingWebhookConfiguration>(&());
        let validating = ApiResource::erase::<ValidatingWebhookConfiguration>(&());
        let configurations = [(&mutating, NAME), (&mutating, LAST), (&validating, NAME)];
        Self {
            host: format!("{NAME}.{namespace}.svc"),
            configurations: configurations
                .map(|(kind, name)| (Api::all_with(client.clone(), kind), name)),
            classes: Api::all(client.clone()),
            secrets: Api::namespaced_with(client, &namespace, &ApiResource::erase::<Secret>(&())),
        }
    }

    /// Tries until there is a certificate that the API server has been told to trust.
    pub async fn establish(&self) -> RustlsConfig {
        loop {
            let error = match self.pass().await {
                Ok(tls) => return tls,
                Err(error) => format!("{error:#}"),
            };
            warn!(error, "cannot set up the certificate");
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Renews what `tls` serves, and repairs what others change. Runs until its watches end.
    pub async fn maintain(&self, tls: RustlsConfig) {
        let secret = (self.secrets.clone(), NAME);
        let objects = self.configurations.iter().cloned().chain([secret]);
        let watches = objects.map(|(api, name)| watch_object(api, name).default_backoff());
        let classes = watcher(self.classes.clone(), watcher::Config::default())
            .default_backoff()
            .filter(|event| ready(!matches!(event, Ok(Event::Init | Event::InitApply(_)))));
        let mut changes = select_all(watches.map(|watch| watch.map(drop).boxed()));
        changes.push(classes.map(drop).boxed());
        while !matches!(tokio::time::timeout(PERIOD, changes.next()).await, Ok(None)) {
            tls.reload_from_config(self.establish().await.get_inner());
        }
    }

    async fn pass(&self) -> anyhow::Result<RustlsConfig> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let certificates = self.renewed(now).await.context("Secret")?;
        let bundle = json!(ByteString(certificates.bundle().into()));
        let others = (OtherClasses::read(&self.classes).await).context("DeviceClasses")?;
        for (api, name) in &self.configurations {
            let completed = complete(api, name, &bundle, &others).await;
            completed.context("webhook configuration")?;
        }
        let served = certificates.served(now).context("none is valid")?;
        let (certificate, key) = (served.certificate.clone(), served.key.clone());
        Ok(RustlsConfig::from_pem(certificate.into(), key.into()).await?)
    }

    /// What cannot be read is replaced, since nothing else depends on these keys.
    async fn renewed(&self, now: u64) -> anyhow::Result<Certificates> {
        let secret = self.secrets.get_opt(NAME).await?;
        let mut certificates = secret.as_ref().and_then(read).unwrap_or_default();
        if certificates.renew(&self.host, now)? {
            let version = secret.and_then(|secret| secret.resource_version());
            let patch = Patch::Apply(json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": NAME, "resourceVersion": version},
                "data": {KEY: ByteString(serde_json::to_vec(&certificates)?)},
            }));
            let params = PatchParams::apply(NAME).force();
            self.secrets.patch(NAME, &params, &patch).await?;
            info!("renewed the webhook's certificates");
        }
        Ok(certificates)
    }
}

fn read(secret: &DynamicObject) -> Option<Certificates> {
    let ByteString(json) = serde_json::from_value(secret.data["data"][KEY].clone()).ok()?;
    serde_json::from_slice(&json).ok()
}

/// Sets `caBundle` and one match condition. The chart leaves those out, so neither undoes the other.
async fn complete(
    api: &Api<DynamicObject>,
    name: &str,
    bundle: &Value,
    others: &OtherClasses,
) -> kube::Result<()> {
    let Some(configuration) = api.get_opt(name).await? else {
        return Ok(());
    };
    let webhooks = configuration.data["webhooks"].as_array();
    let updated = Vec::from_iter(webhooks.into_iter().flatten().filter_map(|webhook| {
        let mut update = json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}});
        match others.missing_from(webhook) {
            Some(condition) => update["matchConditions"] = json!([condition]),
            None if webhook["clientConfig"]["caBundle"] == *bundle => return None,
            None => {}
        }
        Some(update)
    }));
    if !updated.is_empty() {
        let metadata = json!({"resourceVersion": configuration.resource_version()});
        let patch = Patch::Strategic(json!({"metadata": metadata, "webhooks": updated}));
        api.patch(name, &PatchParams::default(), &patch).await?;
    }
    Ok(())
}
