//! `doctor`: checks the installation and each node, and gives a fix for each failure.

mod cluster_checks;
mod node_checks;
mod plugin_check;

use aliquot_api::{Check, Outcome};
use serde::Serialize;

use crate::cluster::{self, Connection};
use crate::installation::{Installation, Proxy};
use crate::output::{Output, Screen, Tone, count, some_of};
use crate::{completion, failure};

#[derive(clap::Args)]
pub struct Args {
    /// Of the nodes, only this one
    #[arg(value_parser = cluster::name, add = completion::nodes())]
    node: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
struct Report {
    installation: Vec<Check>,
    nodes: Vec<NodeReport>,
}

#[derive(Serialize)]
struct NodeReport {
    name: String,
    checks: Vec<Check>,
}

/// Fails if a check does.
pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let client = connection.client().await?;
    let mut report = Report::default();
    report
        .installation
        .push(cluster_checks::kubernetes(&client).await?);
    match Installation::find(&client).await {
        Ok(installation) => {
            let proxy = Proxy::new(connection).await?;
            let (checks, nodes) = tokio::join!(
                cluster_checks::all(&installation, &proxy),
                node_checks::all(&installation, &proxy, args.node.as_deref()),
            );
            report.installation.extend(checks);
            match nodes {
                Ok((nodes, warning)) => {
                    report.nodes = nodes;
                    report.installation.extend(warning);
                }
                Err(check) => report.installation.push(check),
            }
        }
        Err(error) => report.installation.push(unreadable("Installation", &error)),
    }
    args.output.show(&report, draw)?;
    let failed = report
        .checks()
        .filter(|check| check.outcome == Outcome::Failed)
        .count();
    anyhow::ensure!(failed == 0, "{} failed", count(failed, "check"));
    Ok(())
}

/// The check that fails because what it needs cannot be read.
fn unreadable(name: &str, error: &anyhow::Error) -> Check {
    let fix = match cluster::is_forbidden(error) {
        true => "have the ClusterRole aliquot-operator, and the Role of that name, bound to you",
        false => "install the Helm chart, or upgrade it to put back what is missing",
    };
    Check::failed(name, failure::describe(error), fix)
}

impl Report {
    fn checks(&self) -> impl Iterator<Item = &Check> {
        self.installation
            .iter()
            .chain(self.nodes.iter().flat_map(|node| &node.checks))
    }
}

fn draw(report: &Report, screen: &mut Screen) {
    screen.heading("Cluster");
    report
        .installation
        .iter()
        .for_each(|check| draw_check(check, None, screen));
    if report.nodes.is_empty() {
        return;
    }

    // A finding is shown once, however many nodes have it.
    let mut findings: Vec<(&Check, Vec<String>)> = Vec::new();
    for node in &report.nodes {
        for check in &node.checks {
            match findings.iter_mut().find(|(found, _)| *found == check) {
                Some((_, nodes)) => nodes.push(node.name.clone()),
                None => {
                    let kin = findings
                        .iter()
                        .rposition(|(found, _)| found.name == check.name);
                    findings.insert(
                        kin.map_or(findings.len(), |at| at + 1),
                        (check, vec![node.name.clone()]),
                    );
                }
            }
        }
    }
    screen.heading(&count(report.nodes.len(), "node"));
    for (check, nodes) in findings {
        let names = match check.outcome {
            _ if screen.wide => Some(nodes.join(", ")),
            Outcome::Passed if nodes.len() == report.nodes.len() => None,
            _ => Some(some_of(&nodes)),
        };
        draw_check(check, names.as_deref(), screen);
    }
}

fn draw_check(check: &Check, nodes: Option<&str>, screen: &mut Screen) {
    let (tone, mark) = match check.outcome {
        Outcome::Passed => (Tone::Good, "ok"),
        Outcome::Warning => (Tone::Warning, "warn"),
        Outcome::Failed => (Tone::Bad, "FAIL"),
    };
    let nodes = nodes.map(|nodes| format!(" [{nodes}]")).unwrap_or_default();
    screen.item(
        tone,
        &format!("  {mark:6}{:17}", check.name),
        &format!("{}{nodes}", check.detail),
    );
    if let Some(fix) = &check.fix {
        screen.item(Tone::Strong, &format!("{:25}Fix: ", ""), fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledgers::fixture;

    #[test]
    fn findings_are_grouped_over_nodes_at_80_columns() {
        let nodes = fixture::ledgers().into_iter().map(|ledger| NodeReport {
            name: ledger.node().into(),
            checks: [
                vec![Check::passed("Plugin", "runs")],
                node_checks::inventory(&ledger),
            ]
            .concat(),
        });
        let report = Report {
            installation: vec![
                cluster_checks::version("v1.34.3"),
                cluster_checks::version("v1.33.1-gke.7"),
            ],
            nodes: nodes.collect(),
        };
        insta::assert_snapshot!(Screen::snapshot(false, |screen| draw(&report, screen)));
    }
}
