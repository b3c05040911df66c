//! `inspect`: the GPUs, what is booked on them, and what waits for them.
//!
//! Three lists are made, side by side: the ledgers, a table of the nodes, and the pending pods.
//! So is one of the DeviceTaintRules. Claims are read only for `-d`, which needs the names of their pods.
//! Plugins are asked only on the nodes where a share may borrow.

mod draw;
mod gpu;
mod holders;
mod loans;
mod nodes;
mod report;
mod taints;

use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kube::api::ListParams;

use self::loans::Loans;
use self::report::Report;
use self::taints::Rules;
use crate::cluster::{self, Connection, Namespaces};
use crate::installation::{Installation, NotInstalled};
use crate::output::{self, Output};
use crate::{completion, failure, ledgers, lists};

const NO_LEADER: &str = "Aliquot's controller has no leader, so no claim is allocated or freed";
const NOT_INSTALLED: &str =
    "Aliquot is not installed, and these figures are the last that it recorded";

#[derive(clap::Args)]
pub struct Args {
    /// Only this node
    #[arg(value_parser = cluster::name, add = completion::nodes())]
    node: Option<String>,
    /// Also show who holds what, by pod
    #[arg(short, long)]
    details: bool,
    #[command(flatten)]
    namespaces: Namespaces,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let client = connection.client().await?;
    let (node, namespace) = (args.node.as_deref(), args.namespaces.only(connection));
    let (ledgers, nodes, rules, pending, outage) = tokio::join!(
        ledgers::read(&client, node),
        nodes::read(&client, node),
        Rules::read(&client),
        pending(&client, namespace),
        outage(&client),
    );
    let ledgers = ledgers?;
    let (nodes, pending) = (or_warn(nodes, "cordons"), or_warn(pending, "waiting pods"));
    let outage = or_warn(outage, "outages");
    let rules = or_warn(rules, "taints");
    let mut report = Report::new(&ledgers, &nodes, &rules, outage, &pending, node, namespace);
    let loans = Loans::read(connection, &client, &ledgers, node).await;
    let loans = or_warn(loans, "the amounts borrowed");
    report.add_loans(&loans);
    if args.details {
        let pods = holders::pods(&client, &ledgers, namespace).await;
        report.holders = Some(holders::list(
            &ledgers,
            namespace,
            &or_warn(pods, "pods' names"),
            &loans,
        ));
    }
    args.output.show(&report, draw::draw)
}

/// Checks for a running controller, since ledgers remain after it stops, and even after an
/// uninstall.
async fn outage(client: &Client) -> anyhow::Result<Option<&'static str>> {
    match Installation::find(client).await {
        Ok(installation) => Ok(installation.leader().await?.is_none().then_some(NO_LEADER)),
        Err(error) if error.is::<NotInstalled>() => Ok(Some(NOT_INSTALLED)),
        Err(error) => Err(error),
    }
}

async fn pending(client: &Client, namespace: Option<&str>) -> anyhow::Result<Vec<Pod>> {
    let params = ListParams::default().fields("status.phase=Pending");
    lists::whole(client, namespace, params).await
}

/// Turns a failed read into a warning, so that a user who may read only the ledgers still sees the
/// GPUs.
fn or_warn<T: Default>(part: anyhow::Result<T>, name: &str) -> T {
    part.unwrap_or_else(|error| {
        let cause = failure::describe(&error);
        output::complain("warning", &format!("{name} are not shown: {cause}"));
        T::default()
    })
}

#[cfg(test)]
mod tests {
    use aliquot_api::{CONDITION, CORDONED_ANNOTATION, ClaimUid, STRATEGIES_ANNOTATION};
    use serde_json::json;

    use super::nodes::NodeState;
    use super::*;
    use crate::ledgers::fixture;
    use crate::output::Screen;

    fn node(is_ready: bool, annotations: &[(&str, &str)]) -> NodeState {
        NodeState {
            is_ready,
            is_cordoned: false,
            is_enabled: true,
            annotations: annotations
                .iter()
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
        }
    }

    fn report(namespace: Option<&str>) -> Report {
        let restricted = [
            (CORDONED_ANNOTATION, "1"),
            (STRATEGIES_ANNOTATION, "Whole,TimeSlicing"),
        ];
        let nodes = [
            ("node-1".into(), node(true, &[])),
            ("node-2".into(), node(true, &restricted)),
            ("node-3".into(), node(false, &[])),
        ];
        let message = "claim big-gpu asks for 2 whole GPUs, which no node has free. \
                       GPUs ruled out: 5 in use\x1b[2J";
        let condition =
            json!({"type": CONDITION, "status": "False", "reason": "NoRoom", "message": message});
        let pending = json!([
            {"metadata": {"namespace": "ml", "name": "big"}, "status": {"conditions": [condition]}},
            {"metadata": {"namespace": "ml", "name": "wants-no-gpu"}},
        ]);
        let pending: Vec<Pod> = serde_json::from_value(pending).unwrap();
        Report::new(
            &fixture::ledgers(),
            &nodes.into(),
            &Rules::default(),
            None,
            &pending,
            None,
            namespace,
        )
    }

    #[test]
    fn everything_at_80_columns() {
        let mut report = report(None);
        let pods = [
            "train", "serve-1", "serve-2", "tune", "large-1", "large-2", "monitor",
        ];
        let mut pods = holders::Pods::from(pods.map(|pod| (ClaimUid::new(pod), vec![pod.into()])));
        pods.insert(ClaimUid::new("notebook"), vec!["ada".into(), "bob".into()]);
        report.holders = Some(holders::list(
            &fixture::ledgers(),
            None,
            &pods,
            &Loans::default(),
        ));
        insta::assert_snapshot!(Screen::snapshot(false, |screen| draw::draw(
            &report, screen
        )));
        insta::assert_snapshot!(
            "wide",
            Screen::snapshot(true, |screen| draw::draw(&report, screen))
        );
    }

    #[test]
    fn what_is_borrowed_and_what_is_idle_show_in_the_notes_the_holders_and_the_totals() {
        let mut ledger = fixture::ledgers().remove(1);
        let (id, grant) = ledger.spec.grants.first_key_value().unwrap();
        let share = json!({"claim": grant.claim, "request": "gpu", "pods": [], "gpu": "GPU-5",
            "granted": {"memoryBytes": 0}, "borrowedMemoryBytes": 3_u64 << 30});
        let usage = serde_json::from_value(json!({"gpus": {}, "shares": [share]})).unwrap();
        let three_hours_ago = k8s_openapi::jiff::Timestamp::now().as_second() - 3 * 3600;
        ledger.status.idle.insert(id.clone(), three_hours_ago);
        let (ledgers, loans, rules) = ([ledger], Loans::new([usage]), Rules::default());
        let mut report = Report::new(&ledgers, &[].into(), &rules, None, &[], None, None);
        report.add_loans(&loans);
        report.holders = Some(holders::list(&ledgers, None, &[].into(), &loans));
        insta::assert_snapshot!(Screen::snapshot(false, |screen| draw::draw(
            &report, screen
        )));
    }

    #[test]
    fn no_gpu_is_idle_or_ok_while_its_node_takes_no_claims() {
        let show = |state, closed, outage| {
            let mut ledger = fixture::ledgers().remove(1);
            ledger.spec.closed = closed;
            let nodes = [("node-2".into(), state)].into();
            let report = Report::new(
                &[ledger],
                &nodes,
                &Rules::default(),
                outage,
                &[],
                None,
                None,
            );
            Screen::snapshot(false, |screen| draw::draw(&report, screen))
        };
        let well = || node(true, &[]);
        let open = show(well(), None, None);
        assert!(open.contains(" ok") && open.contains("1 idle"), "{open}");

        let closure = json!({"reason": "PluginUnavailable", "cause": "of its plugin", "fix": ""});
        let closure = serde_json::from_value(closure).unwrap();
        let drained = NodeState {
            is_cordoned: true,
            ..well()
        };
        let unlabelled = NodeState {
            is_enabled: false,
            ..well()
        };
        for (text, cause) in [
            (show(drained, None, None), "it is cordoned"),
            (show(unlabelled, None, None), "without the label"),
            (show(node(false, &[]), None, None), "not ready"),
            (
                show(node(true, &[(CORDONED_ANNOTATION, "?")]), None, None),
                "no new claims:",
            ),
            (show(well(), closure, None), "because of its plugin"),
            (show(well(), None, Some(NOT_INSTALLED)), "not installed"),
        ] {
            assert!(text.contains(cause) && !text.contains(" ok"), "{text}");
            assert!(text.contains("0 idle, 3 closed"), "{text}");
        }
    }

    #[test]
    fn a_tainted_gpu_is_closed_and_names_its_taint_and_rule() {
        let rule = |name: &str, pool, effect| {
            let rule = json!({"deviceSelector": {"pool": pool, "device": "gpu-1"},
                "taint": {"key": "example.com/repair", "value": "fan", "effect": effect}});
            (name.to_owned(), serde_json::from_value(rule).unwrap())
        };
        let rules = vec![
            rule("fan", "node-2", "NoSchedule"),
            rule("trial", "node-2", "None"),
            rule("elsewhere", "node-9", "NoExecute"),
        ];
        let (ledgers, rules) = ([fixture::ledgers().remove(1)], Rules::new(rules, &[]));
        let report = Report::new(&ledgers, &[].into(), &rules, None, &[], None, None);
        let taints = report.nodes[0].gpus.iter().map(|gpu| json!(gpu.taints));
        let fan = json!({"key": "example.com/repair", "value": "fan", "effect": "NoSchedule", "rule": "fan"});
        assert_eq!(json!(Vec::from_iter(taints)), json!([[], [fan], []]));
        assert!(report.nodes[0].gpus[1].is_closed());
        let text = Screen::snapshot(false, |screen| draw::draw(&report, screen));
        assert!(text.contains("example.com/repair=fan:NoSchedule"), "{text}");
    }

    #[test]
    fn a_namespace_narrows_the_claims_but_not_what_is_booked() {
        let (all, web) = (json!(report(None)), json!(report(Some("web"))));
        assert_eq!(web["nodes"], all["nodes"]);
        assert_eq!(web["totals"]["bookedMemoryBytes"], 223_825_u64 << 20);
        let unsettled = json!([{"namespace": "web", "claim": "serve-2-gpu", "node": "node-1", "state": "NotPrepared"}]);
        assert_eq!(web["unsettled"], unsettled);
    }
}
