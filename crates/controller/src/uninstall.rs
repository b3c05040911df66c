//! The chart's pre-delete hook. Pods with claims cannot end without the plugin, and only the plugin
//! puts GPUs back, so the chart must stay until both have happened. The hook then takes Aliquot's
//! annotations off the nodes.

use std::time::Duration;

use aliquot_api::{Grant, MPS_DAEMON_LABEL, NodeAllocationState};
use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use crate::io::set_daemon_budget;
use crate::model::{KeptFrom, ScaleDownAnnotations};

/// This is well within the 5 minutes that Helm gives a hook.
const PATIENCE: Duration = Duration::from_secs(120);

/// Kubernetes takes a moment to deallocate the claim of a pod that has just gone.
const GRACE: Duration = Duration::from_secs(3);

const POLL: Duration = Duration::from_millis(500);

const MOST_NAMED: usize = 20;

const PATCHES_IN_FLIGHT: usize = 16;

/// Fails soon if a claim is live. Otherwise waits until the nodes have let go of the last ones.
pub async fn check(client: Client, namespace: &str) -> anyhow::Result<()> {
    let ledgers = Api::<NodeAllocationState>::all(client.clone());
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let start = Instant::now();
    loop {
        let listed = ledgers.list(&ListParams::default()).await;
        let listed = listed.context("cannot list the NodeAllocationStates")?;
        let claims = |is_chosen: fn(&Grant) -> bool| {
            let mut claims = Vec::new();
            for ledger in &listed {
                let grants = ledger.spec.grants.values().filter(|g| is_chosen(g));
                claims.extend(grants.map(|g| format!("{} on {}", g.claim, ledger.name_any())));
            }
            claims
        };
        let live = claims(|grant| !grant.releasing);
        if !live.is_empty() && start.elapsed() > GRACE {
            let count = match live.len() {
                1 => "1 claim still holds".into(),
                count => format!("{count} claims still hold"),
            };
            bail!(
                "{count} GPUs, so nothing was removed. Delete the pods that use these, and uninstall again:{}",
                lines(&live)
            );
        }

        let labelled = ListParams::default().labels(MPS_DAEMON_LABEL);
        let daemons = pods.list_metadata(&labelled).await;
        let daemons = daemons.context("cannot list the MPS daemons' pods")?;
        let mut left = claims(|_| true);
        left.extend(daemons.iter().map(|pod| format!("pod {}", pod.name_any())));
        if left.is_empty() {
            // The controller may be removed before it gets to this.
            let deleted = set_daemon_budget(client.clone(), namespace, false).await;
            deleted.context("cannot delete the MPS daemons' disruption budget")?;
            return clear_nodes(&Api::all(client), start).await;
        }
        if start.elapsed() > PATIENCE {
            bail!(
                "nothing was removed, because the nodes have yet to let go of these. If their nodes are gone for good, uninstall with --no-hooks:{}",
                lines(&left)
            );
        }
        sleep(POLL).await;
    }
}

/// Left behind, the annotations would keep autoscalers from those nodes for ever.
async fn clear_nodes(nodes: &Api<Node>, start: Instant) -> anyhow::Result<()> {
    let params = PatchParams::default();
    loop {
        let listed = nodes.list_metadata(&ListParams::default()).await;
        let listed = listed.context("cannot list the Nodes")?;
        let patches = listed.into_iter().filter_map(|node| {
            let patch = ScaleDownAnnotations::of(&node.metadata).patch(KeptFrom::default())?;
            Some((node.name_any(), Patch::Merge(patch)))
        });
        let failures = stream::iter(patches).map(async |(name, patch)| {
            let error = nodes.patch_metadata(&name, &params, &patch).await.err()?;
            Some(format!("{name}: {error}"))
        });
        let failures = failures.buffer_unordered(PATCHES_IN_FLIGHT);
        let failures: Vec<_> = failures.filter_map(std::future::ready).collect().await;
        if failures.is_empty() {
            return Ok(());
        }
        if start.elapsed() > PATIENCE {
            bail!(
                "nothing was removed, because Aliquot's annotations cannot be taken off these nodes:{}",
                lines(&failures)
            );
        }
        sleep(POLL).await;
    }
}

fn lines(items: &[String]) -> String {
    let more = items.len().saturating_sub(MOST_NAMED);
    let named = items.iter().take(MOST_NAMED).cloned();
    let lines = named.chain((more > 0).then(|| format!("and {more} more")));
    lines.map(|line| format!("\n  {line}")).collect()
}
