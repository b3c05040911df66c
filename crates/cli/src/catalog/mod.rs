//! `catalog`: what a tenant can order, read from the GpuCatalog and the namespace's GpuAllowance.

mod report;
#[cfg(test)]
mod tests;
mod text;

use aliquot_api::{GpuAllowance, GpuCatalog};
use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use self::report::Report;
use crate::cluster::Connection;
use crate::lists;
use crate::output::{self, Output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let client = connection.client().await?;
    let namespace = client.default_namespace();
    let (allowances, namespaces) = (
        Api::<GpuAllowance>::default_namespaced(client.clone()),
        Api::<Namespace>::all(client.clone()),
    );
    let (catalogs, allowance, found) = tokio::join!(
        lists::whole::<GpuCatalog>(&client, None, ListParams::default()),
        allowances.get_opt(GpuAllowance::NAME),
        namespaces.get_metadata_opt(namespace),
    );
    let catalog = (catalogs?.into_iter())
        .find(|catalog| catalog.name_any() == GpuCatalog::NAME)
        .context("Aliquot's controller has not published a catalog; is it running?")?;
    // A namespace that does not exist has no allowance either, which would read as no limit.
    ensure!(
        !matches!(found, Ok(None)),
        "namespace {namespace} does not exist"
    );
    let allowance = match allowance {
        Ok(allowance) => Some(allowance.map(|a| a.spec).unwrap_or_default()),
        Err(kube::Error::Api(status)) if status.is_forbidden() => {
            let advice = "ask for the role view there, or name your own namespace with -n";
            let warning = format!("you may not read the budget of namespace {namespace}; {advice}");
            output::complain("warning", &warning);
            None
        }
        Err(error) => return Err(error).context("cannot read the namespace's allowance"),
    };
    let report = Report::new(namespace, catalog.spec, allowance)?;
    args.output.show(&report, text::draw)
}
