//! The checks that concern the whole cluster.

use std::collections::BTreeSet;

use aliquot_api::{Check, DRIVER, GpuBudget, Version};
use anyhow::Context;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::unreadable;
use crate::installation::{CONTROLLER, Installation};
use crate::proxy::Proxy;
use crate::{cluster, failure, lists, pods};

/// The first release with `resource.k8s.io/v1`.
const OLDEST_KUBERNETES: [u64; 3] = [1, 34, 0];

/// The name of both the webhook configuration and its Service.
const WEBHOOK: &str = "aliquot-webhook";

/// The webhook configuration that runs last, and so sees what other webhooks have added.
const LAST_WEBHOOK: &str = "zz-aliquot-webhook";

/// An error means that there is no cluster to check.
pub async fn kubernetes(client: &Client) -> anyhow::Result<Check> {
    let info = client
        .apiserver_version()
        .await
        .context("cannot check the cluster")?;
    Ok(version(&info.git_version))
}

pub fn version(version: &str) -> Check {
    match Version::new(version.trim_start_matches('v')).parts() >= OLDEST_KUBERNETES {
        true => Check::passed("Kubernetes", version),
        false => Check::failed(
            "Kubernetes",
            format!("{version} is too old"),
            "upgrade to 1.34 or later",
        ),
    }
}

pub async fn all(installation: &Installation, proxy: &Proxy) -> Vec<Check> {
    let namespace = &installation.namespace;
    let (controller, webhook, budgets) = tokio::join!(
        controller(installation),
        webhook(installation, proxy),
        budgets(&installation.client)
    );
    let mut checks = vec![
        Check::passed(
            "Installation",
            format!("DeviceClass {DRIVER}, namespace {namespace}"),
        ),
        controller.unwrap_or_else(|error| unreadable("Controller", &error)),
        webhook.unwrap_or_else(|error| unreadable("Webhook", &error)),
    ];
    checks.extend(budgets.unwrap_or_else(|error| vec![unreadable("Budgets", &error)]));
    checks
}

/// A warning for each cause that keeps GPUs from the namespaces under some budget.
async fn budgets(client: &Client) -> anyhow::Result<Vec<Check>> {
    let budgets = lists::whole::<GpuBudget>(client, None, ListParams::default()).await?;
    let problems = budgets.into_iter().filter_map(|b| b.status?.problem);
    let fix = "put that right; until then the namespaces below it get no more GPUs";
    let warn = |problem| Check::warning("Budgets", problem, fix);
    Ok(BTreeSet::from_iter(problems)
        .into_iter()
        .map(warn)
        .collect())
}

async fn controller(installation: &Installation) -> anyhow::Result<Check> {
    const NAME: &str = "Controller";
    let namespace = &installation.namespace;
    let replicas = installation.pods(Installation::selecting(CONTROLLER));
    let (leader, replicas) = tokio::join!(installation.leader(), replicas);
    let leader = leader?;
    let replicas = match replicas {
        // Anyone may read the Lease, which is enough to know that something is wrong.
        Err(error) if cluster::is_forbidden(&error) && leader.is_none() => {
            let fix = format!("have an admin look at its pods, in namespace {namespace}");
            return Ok(Check::failed(NAME, "no replica renews the Lease", fix));
        }
        replicas => replicas?,
    };
    let troubled = replicas
        .iter()
        .find_map(|pod| Some((pod.name_any(), pods::trouble(pod)?)));
    let describe =
        |pod: &str| format!("see kubectl describe -n {namespace} pod/{pod}, and its logs");
    Ok(match (leader, troubled) {
        (Some(leader), None) => Check::passed(NAME, format!("{leader} leads")),
        (Some(leader), Some((pod, trouble))) => Check::warning(
            NAME,
            format!("{leader} leads, but {pod} does not run: {trouble}"),
            describe(&pod),
        ),
        (None, Some((pod, trouble))) => Check::failed(
            NAME,
            format!("{pod} does not run: {trouble}"),
            describe(&pod),
        ),
        (None, None) => match replicas.first() {
            Some(pod) => Check::failed(
                NAME,
                "it runs, but no replica renews the Lease",
                describe(&pod.name_any()),
            ),
            None => Check::failed(
                NAME,
                "it has no pod, so no claim is allocated",
                format!(
                    "scale deployment/aliquot-controller in {namespace} to 1 or more; if it is, its ReplicaSet's events say why no pod is made"
                ),
            ),
        },
    })
}

async fn webhook(installation: &Installation, proxy: &Proxy) -> anyhow::Result<Check> {
    const NAME: &str = "Webhook";
    let configs = Api::<MutatingWebhookConfiguration>::all(installation.client.clone());
    let mut found = Vec::new();
    for name in [WEBHOOK, LAST_WEBHOOK] {
        let config = configs.get_opt(name).await;
        found.extend(config.context("cannot read its configuration")?);
    }
    if found.is_empty() {
        return Ok(Check::passed(
            NAME,
            "turned off, so pods ask for GPUs only by claims",
        ));
    }
    let mut entries = found
        .iter()
        .flat_map(|config| config.webhooks.iter().flatten());
    if entries.any(|entry| entry.client_config.ca_bundle.is_none()) {
        let fix = "get the controller running, which fills in the caBundle";
        return Ok(Check::failed(
            NAME,
            "the API server has no certificate to trust it by",
            fix,
        ));
    }
    Ok(match proxy.knock(WEBHOOK).await {
        Ok(()) => Check::passed(NAME, "the API server reaches it"),
        Err(error) if cluster::is_forbidden(&error) => return Err(error),
        Err(error) => Check::failed(
            NAME,
            format!(
                "pods with GPU limits are refused, since it cannot be reached: {}",
                failure::describe(&error)
            ),
            "get the controller running, and let the API server reach its port named webhook, through any firewall or NetworkPolicy",
        ),
    })
}
