//! Rolls workloads, each by its own update strategy, and reports on standard error as they go.
//!
//! All of the state is in the workloads, so a run can be interrupted and made again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use kube::Client;
use kube::api::{DynamicObject, Patch, PatchParams};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::workload::{Progress, Workload};
use crate::{failure, output};

/// On the pod template: the version of the setting that it was last rolled for.
const ANNOTATION: &str = "aliquot.dev/restarted-for-managed-memory";
const POLL: Duration = Duration::from_secs(1);

/// Rolls each workload once for `stamp`, and waits for them all.
pub async fn roll(
    client: &Client,
    workloads: &BTreeSet<&Workload>,
    stamp: &str,
    timeout: Duration,
) -> anyhow::Result<()> {
    // A workload that cannot be rolled does not hold up the others.
    let mut failures = 0;
    let mut rolling = BTreeMap::new();
    for workload in workloads {
        match start(client, workload, stamp).await {
            Ok(()) => drop(rolling.insert(*workload, String::new())),
            Err(error) => {
                output::complain(&workload.to_string(), &failure::describe(&error));
                failures += 1;
            }
        }
    }

    let deadline = Instant::now() + timeout;
    while !rolling.is_empty() {
        for (workload, shown) in std::mem::take(&mut rolling) {
            let progress = get(client, workload).await?.map(|o| workload.progress(&o));
            let line = describe(progress.as_ref());
            if line != shown {
                output::complain(&workload.to_string(), &line);
            }
            if let Some(Progress::Rolling { .. }) = progress {
                rolling.insert(workload, line);
            }
        }
        if !rolling.is_empty() {
            ensure!(
                Instant::now() < deadline,
                "{} still rolling; their pods' events say why, and this command can be run again",
                rolling.len()
            );
            sleep(POLL).await;
        }
    }
    ensure!(failures == 0, "{failures} could not be restarted");
    Ok(())
}

async fn get(client: &Client, workload: &Workload) -> anyhow::Result<Option<DynamicObject>> {
    let object = workload.api(client).get_opt(&workload.name).await;
    object.with_context(|| format!("cannot read {workload}"))
}

/// Patches one annotation, so that concurrent edits stay. The same stamp again changes nothing.
async fn start(client: &Client, workload: &Workload, stamp: &str) -> anyhow::Result<()> {
    let Some(object) = get(client, workload).await? else {
        return Ok(());
    };
    if matches!(workload.progress(&object), Progress::Held(_)) {
        return Ok(());
    }
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {ANNOTATION: stamp}}}}});
    let api = workload.api(client);
    let patched = api
        .patch(
            &workload.name,
            &PatchParams::default(),
            &Patch::Merge(patch),
        )
        .await;
    patched.map(drop).context("cannot restart it")
}

fn describe(progress: Option<&Progress>) -> String {
    match progress {
        None => "deleted".into(),
        Some(Progress::Done) => "done".into(),
        Some(Progress::Held(reason)) => format!("left alone, because {reason}"),
        Some(Progress::Rolling {
            updated,
            available,
            wanted,
        }) => {
            format!("{updated} of {wanted} pods updated, {available} available")
        }
    }
}
