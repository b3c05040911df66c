//! `cordon` and `uncordon`: edit a node's list of the GPUs that take no new claims.

use aliquot_api::{CORDONED_ANNOTATION, Cordon, GpuName};
use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cluster::{self, Connection};
use crate::completion;
use crate::ledgers::{self, Ledger};
use crate::output::{self, count};

/// Each conflict means that another writer succeeded, so this many commands can run at once.
const ATTEMPTS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The node that has the GPU
    #[arg(value_parser = cluster::name, add = completion::nodes())]
    node: String,
    /// Its index, such as 3 or gpu-3, or its UUID
    #[arg(required = true, value_name = "GPU", add = completion::gpus())]
    gpus: Vec<GpuName>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Cordon,
    Uncordon,
}

pub async fn run(action: Action, args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let client = connection.client().await?;
    let name = &args.node;
    let ledger = ledgers::read(&client, Some(name)).await?.remove(0);
    let nodes = Api::<Node>::all(client);
    for _ in 0..ATTEMPTS {
        let node = nodes.get_metadata(name).await;
        let node = node.with_context(|| format!("cannot read node {name}"))?;
        let before = node
            .annotations()
            .get(CORDONED_ANNOTATION)
            .map_or("", |list| list);
        let before: Cordon = before.parse().with_context(|| {
            format!("put the annotation {CORDONED_ANNOTATION} of node {name} right first")
        })?;
        let mut cordon = before.clone();
        let lines = args
            .gpus
            .iter()
            .map(|gpu| edit(&mut cordon, action, gpu, &ledger));
        let lines = lines.collect::<anyhow::Result<Vec<_>>>()?;
        if cordon != before {
            let list = (!cordon.is_empty()).then(|| cordon.to_string());
            // The resource version makes the write fail, rather than undo another writer's change.
            let patch = Patch::Merge(json!({"metadata": {
                "resourceVersion": node.resource_version(),
                "annotations": {CORDONED_ANNOTATION: list},
            }}));
            match nodes
                .patch_metadata(name, &PatchParams::default(), &patch)
                .await
            {
                Err(kube::Error::Api(status)) if status.is_conflict() => continue,
                written => written.with_context(|| format!("cannot annotate node {name}"))?,
            };
        }
        return output::print(&lines.join("\n"));
    }
    bail!("node {name} keeps changing; try again")
}

/// Returns what to tell the user.
fn edit(
    cordon: &mut Cordon,
    action: Action,
    name: &GpuName,
    ledger: &Ledger,
) -> anyhow::Result<String> {
    let (node, before) = (ledger.node(), cordon.clone());
    let Some(gpu) = ledger.gpus().iter().find(|gpu| name.is(gpu)) else {
        // A GPU that has been removed from the node can still be uncordoned.
        if action == Action::Uncordon {
            cordon.forget(name);
        }
        anyhow::ensure!(
            *cordon != before,
            "{node} has no GPU {name}; see kubectl aliquot inspect {node} -o wide"
        );
        return Ok(format!("{node} GPU {name} uncordoned"));
    };
    let requests = ledger.spec.grants.values().map(|grant| &grant.requests);
    let holders = requests.filter(|all| {
        all.iter()
            .any(|request| request.gpus.contains_key(&gpu.uuid))
    });
    let outcome = match (action, before.covers(gpu), holders.count()) {
        (Action::Cordon, true, _) => "already cordoned".into(),
        (Action::Cordon, false, 0) => "cordoned".into(),
        (Action::Cordon, false, claims) => {
            format!("cordoned; it keeps its {}", count(claims, "claim"))
        }
        (Action::Uncordon, true, _) => "uncordoned".into(),
        (Action::Uncordon, false, _) => "already uncordoned".into(),
    };
    match action {
        Action::Cordon => cordon.add(gpu),
        Action::Uncordon => cordon.remove(gpu),
    }
    Ok(format!("{node} GPU {} {outcome}", gpu.index))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_the_node_lacks_can_only_come_off_the_list() {
        let ledger = &ledgers::fixture::ledgers()[0];
        let mut cordon: Cordon = "9".parse().unwrap();
        let mut edit = |action, index| {
            edit(&mut cordon, action, &GpuName::Index(index), ledger).map_err(|e| e.to_string())
        };
        assert!(
            edit(Action::Cordon, 9)
                .unwrap_err()
                .contains("has no GPU 9")
        );
        assert_eq!(
            edit(Action::Uncordon, 9).unwrap(),
            "node-1 GPU 9 uncordoned"
        );
        assert!(edit(Action::Uncordon, 9).is_err());
        assert_eq!(
            edit(Action::Cordon, 1).unwrap(),
            "node-1 GPU 1 cordoned; it keeps its 2 claims"
        );
        assert_eq!(cordon.to_string(), "GPU-1");
    }
}
