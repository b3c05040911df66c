//! `doctor`: checks the installation and each node, and gives a fix for each failure.

mod autoscaler_check;
mod cluster_checks;
mod node_checks;
mod plugin_check;
mod validator_check;

use aliquot_api::{Check, Outcome};
use serde::Serialize;

use crate::cluster::{self, Connection};
use crate::installation::Installation;
use crate::output::{self, Output, Screen, Tone, count, some_of};
use crate::proxy::Proxy;
use crate::{completion, failure};

const GET_RIGHTS: &str =
    "have the ClusterRole aliquot-operator, and the Role of that name, bound to you";
const GET_CHART: &str = "install the Helm chart, or upgrade it to put back what is missing";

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
            let proxy = Proxy::new(connection, &installation.namespace).await?;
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
    let with = |outcome| report.checks().filter(|it| it.outcome == outcome).count();
    let (failed, skipped) = (with(Outcome::Failed), with(Outcome::Skipped));
    if skipped > 0 {
        let checks = count(skipped, "check");
        output::complain("warning", &format!("{checks} skipped, for lack of rights"));
    }
    anyhow::ensure!(failed == 0, "{} failed", count(failed, "check"));
    Ok(())
}

/// Reports a check that cannot be made, because what it needs cannot be read.
fn unreadable(name: &str, error: &anyhow::Error) -> Check {
    let cause = failure::describe(error);
    match cluster::is_forbidden(error) {
        true => Check::skipped(name, cause, GET_RIGHTS),
        false => Check::failed(name, cause, GET_CHART),
    }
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
        Outcome::Skipped => (Tone::Faint, "skip"),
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
    use aliquot_api::{CORDONED_ANNOTATION, Restrictions};

    use super::*;
    use crate::ledgers::fixture;

    #[test]
    fn findings_are_grouped_over_nodes_at_80_columns() {
        let cordoned = [(CORDONED_ANNOTATION.into(), "1".into())];
        let cordon = Restrictions::of(&cordoned.into()).unwrap().cordon;
        let nodes = fixture::ledgers().into_iter().map(|ledger| NodeReport {
            name: ledger.node().into(),
            checks: [
                vec![Check::passed("Plugin", "runs")],
                node_checks::inventory(&ledger, &cordon),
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
