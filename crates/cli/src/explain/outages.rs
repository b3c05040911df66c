//! The parts of Aliquot that are down, as far as the user may see them.

use aliquot_api::NodeAllocationState;
use kube::Client;

use crate::installation::{Installation, Plugins};
use crate::output::{count, some_of};
use crate::{cluster, failure, lists, pods};

pub const NO_LEADER: &str = "Aliquot's controller has no leader, so no claim is allocated or \
    freed, and what follows may be out of date";

/// `node` is where the pod is, or is going. Without one, every node's plugin matters.
pub async fn find(client: &Client, node: Option<&str>) -> Vec<String> {
    let installation = match Installation::find(client).await {
        Ok(installation) => installation,
        Err(error) if cluster::is_forbidden(&error) => return Vec::new(),
        Err(error) => return vec![failure::describe(&error)],
    };
    let (leader, plugins) = tokio::join!(installation.leader(), installation.plugins(node));
    let mut outages = Vec::new();
    if let Ok(None) = leader {
        outages.push(NO_LEADER.into());
    }
    match (plugins, node) {
        (Ok(plugins), Some(node)) => outages.extend(fault(&plugins, node).map(|fault| {
            format!("on {node}, {fault}, so no pod with a claim can start or end there")
        })),
        (Ok(plugins), None) => {
            let served = lists::names::<NodeAllocationState>(client, None).await;
            let mut dead = served.unwrap_or_default();
            dead.retain(|node| fault(&plugins, node).is_some());
            if !dead.is_empty() {
                let (nodes, names) = (count(dead.len(), "node"), some_of(&dead));
                outages.push(format!(
                    "the kubelet plugin is down on {nodes} ({names}), where no GPU comes free"
                ));
            }
        }
        (Err(_), _) => {}
    }
    outages
}

fn fault(plugins: &Plugins, node: &str) -> Option<String> {
    match plugins.running_on(node) {
        Ok(pod) => pods::unmet(pod, "Ready").map(|_| "the kubelet plugin is not ready".into()),
        Err(error) => Some(error.to_string()),
    }
}
