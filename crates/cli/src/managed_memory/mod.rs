//! `kubectl aliquot managed-memory`: reads and sets the cluster's default.

mod claims;
mod rollout;
mod workload;

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::{API_VERSION, AliquotConfig, ManagedMemory};
use anyhow::Context;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use self::claims::{Difference, Remedy};
use crate::cluster::Connection;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    action: Action,
    /// Roll the Deployments, StatefulSets and DaemonSets whose claims differ from the setting
    #[arg(long)]
    restart: bool,
    /// How long to wait for them
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 600,
        requires = "restart"
    )]
    timeout: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show the setting, and the running claims that differ from it
    Status,
    /// Give new time-sliced shares managed memory, unless they say otherwise
    On,
    /// Give it only to claims that ask for it
    Off,
}

pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    anyhow::ensure!(
        !(args.restart && args.action == Action::Status),
        "status changes nothing; use --restart with on or off"
    );
    let client = connection.client().await?;
    let config = match args.action {
        Action::Status => read(&client).await?,
        action => set(&client, action == Action::On).await?,
    };
    let setting = config.spec.managed_memory;
    let mut differences = claims::differing(&client, setting.enabled).await?;
    if args.restart {
        let workloads = differences.iter().filter_map(|claim| match &claim.remedy {
            Remedy::Roll(workload) => Some(workload),
            _ => None,
        });
        let (workloads, timeout) = (
            BTreeSet::from_iter(workloads),
            Duration::from_secs(args.timeout),
        );
        rollout::roll(&client, &workloads, &stamp(&config), timeout).await?;
        differences = claims::differing(&client, setting.enabled).await?;
    }
    output::print(&report(setting, &differences))
}

async fn read(client: &Client) -> anyhow::Result<AliquotConfig> {
    let configs = Api::<AliquotConfig>::all(client.clone());
    let config = configs.get_opt(AliquotConfig::NAME).await;
    let config = config.context("cannot read the AliquotConfig")?;
    Ok(config.unwrap_or_else(|| AliquotConfig::new(AliquotConfig::NAME, Default::default())))
}

/// Applies only this field, so that the object's other fields and concurrent edits are kept.
async fn set(client: &Client, enabled: bool) -> anyhow::Result<AliquotConfig> {
    let patch = Patch::Apply(json!({
        "apiVersion": API_VERSION,
        "kind": "AliquotConfig",
        "metadata": {"name": AliquotConfig::NAME},
        "spec": {"managedMemory": {"enabled": enabled}},
    }));
    let params = PatchParams::apply("kubectl-aliquot").force();
    let configs = Api::<AliquotConfig>::all(client.clone());
    let config = configs.patch(AliquotConfig::NAME, &params, &patch).await;
    config.context("cannot write the AliquotConfig")
}

/// Identifies this version of the config. Running the same command again gives the same stamp.
fn stamp(config: &AliquotConfig) -> String {
    let setting = word(config.spec.managed_memory.enabled);
    let uid = config.metadata.uid.as_deref().unwrap_or_default();
    format!(
        "{setting}/{uid}/{}",
        config.metadata.generation.unwrap_or(0)
    )
}

fn word(enabled: bool) -> &'static str {
    if enabled { "on" } else { "off" }
}

fn report(setting: ManagedMemory, differences: &[Difference]) -> String {
    let mut text = format!(
        "Managed memory is {} by default (ratio {}, quantum {} s).\n",
        word(setting.enabled),
        f64::from(setting.ratio),
        setting.quantum_seconds
    );
    if differences.is_empty() {
        return text + "No running claim differs.";
    }
    let claims = differences.iter().map(|difference| difference.claim.len());
    let width = claims.max().unwrap_or(0);
    let other = word(!setting.enabled);
    text += &format!(
        "These running claims still have it {other}:\n\n{:width$}  TO CHANGE IT",
        "CLAIM"
    );
    for Difference { claim, remedy } in differences {
        text += &format!("\n{claim:width$}  {remedy}");
    }
    text
}
