//! A platform team's routine work: drains, driver upgrades, other GPU systems and GitOps.

mod autoscalers;
mod gitops;
mod maintenance;
mod rivals;

use aliquot_e2e::{Node, Undo, kubectl_line, until};

/// Runs kubectl with `change`, and with `undo` when the result is dropped.
fn change(change: &str, undo: String) -> Undo<'static> {
    kubectl_line(change);
    Undo::new(move || drop(kubectl_line(&undo)))
}

#[track_caller]
fn wait_for_node_event(node: &Node, text: &str) {
    until(&format!("an event that says {text}"), || {
        let description = kubectl_line(&format!("describe node {}", node.name()));
        let events = description.split_once("\nEvents:");
        events.is_some_and(|(_, events)| events.contains(text))
    });
}
