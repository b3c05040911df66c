//! `top`: what is granted against what is used, as each node's plugin measures it.

mod draw;
mod report;

use std::time::Duration;

use aliquot_api::NodeUsage;
use clap::value_parser;

use self::report::Report;
use crate::cluster::{self, Connection, Namespaces};
use crate::installation::Installation;
use crate::output::{self, Output};
use crate::proxy::{Proxy, Token};
use crate::{completion, failure, ledgers};

#[derive(clap::Args)]
pub struct Args {
    /// Only this node
    #[arg(value_parser = cluster::name, add = completion::nodes())]
    node: Option<String>,
    /// Keep measuring, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// The pause between measurements
    #[arg(long, value_name = "SECONDS", default_value_t = 5, requires = "watch", value_parser = value_parser!(u32).range(1..))]
    interval: u32,
    /// Mark shares that are idle this long
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    idle_after: u64,
    #[command(flatten)]
    namespaces: Namespaces,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let installation = Installation::find(&connection.client().await?).await?;
    let proxy = Proxy::new(connection, &installation.namespace).await?;
    // The plugins cache each token's review, so reusing one token saves requests to the API server.
    let mut token = proxy.token().await?;
    let mut measure = async || {
        if token.is_half_spent() {
            token = proxy.token().await?;
        }
        let namespace = args.namespaces.only(connection);
        measure(args, namespace, &installation, &proxy, &token).await
    };
    let mut report = Ok(measure().await?);
    loop {
        match &report {
            Ok(report) if args.watch => args.output.show_again(report, draw::draw)?,
            Ok(report) => return args.output.show(report, draw::draw),
            Err(error) => output::complain("warning", &failure::describe(error)),
        }
        tokio::time::sleep(Duration::from_secs(args.interval.into())).await;
        report = measure().await;
    }
}

/// Fails only if no node answers.
async fn measure(
    args: &Args,
    namespace: Option<&str>,
    installation: &Installation,
    proxy: &Proxy,
    token: &Token,
) -> anyhow::Result<Report> {
    let node = args.node.as_deref();
    let (ledgers, plugins) = tokio::try_join!(
        ledgers::read(&installation.client, node),
        installation.plugins(node)
    )?;
    let questions = ledgers
        .iter()
        .map(|ledger| (ledger.node(), NodeUsage::PATH.into()));
    let answers = proxy.ask(&plugins, token, questions).await;
    let report = Report::new(ledgers.iter().zip(answers), namespace, args.idle_after);
    match report.silent_nodes.first() {
        Some(first) if report.silent_nodes.len() == ledgers.len() => {
            anyhow::bail!("no node answers; on {}, {}", first.node, first.error)
        }
        _ => Ok(report),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ledgers::fixture;
    use crate::output::Screen;

    #[test]
    fn idle_shares_and_silent_nodes_at_80_columns() {
        let amount = |mib: u64, percent: Option<u32>| json!({"memoryBytes": mib << 20, "computePercent": percent});
        let share = |namespace: &str, pod: &str, gpu: &str, granted, used, idle: Option<u64>| {
            let claim = json!({"namespace": namespace, "name": format!("{pod}-gpu"), "uid": pod});
            json!({"claim": claim, "request": "gpu", "pods": [pod], "gpu": gpu,
                "granted": granted, "used": used, "idleSeconds": idle})
        };
        let mut usage = json!({
            "gpus": {"GPU-0": amount(70_000, Some(97)), "GPU-1": amount(300, Some(0)), "GPU-2": amount(9000, None)},
            "shares": [
                share("web", "serve-1", "GPU-1", amount(20_237, Some(25)), amount(256, Some(0)), Some(7300)),
                share("ml", "train", "GPU-0", amount(80_951, Some(100)), amount(70_000, Some(97)), Some(2)),
                share("ml", "tune", "GPU-2", amount(40_448, Some(42)), amount(9000, None), None),
                share("web", "starting", "GPU-1", amount(1024, None), json!(null), None),
                share("lab", "ada", "GPU-3", amount(4096, None), amount(9216, Some(5)), Some(0)),
            ],
        });
        let shares = &mut usage["shares"];
        for (at, peak) in [(0, 300_u64), (1, 80_900), (2, 9000), (4, 30_000)] {
            shares[at]["peakMemoryBytes"] = json!(peak << 20);
        }
        shares[0]["idleTimeoutSeconds"] = json!(14_400);
        shares[4]["borrowedMemoryBytes"] = json!(5_u64 << 30);
        let silent = || Err(anyhow::anyhow!("the kubelet plugin has no pod"));
        let answers = [
            Ok(serde_json::from_value(usage).unwrap()),
            silent(),
            silent(),
        ];
        let report = Report::new(fixture::ledgers().iter().zip(answers), None, 300);
        insta::assert_snapshot!(Screen::snapshot(false, |screen| draw::draw(
            &report, screen
        )));
    }
}
