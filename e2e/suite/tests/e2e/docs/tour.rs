//! The README's `console` blocks, typed as they stand but for the name of their namespace.

use std::process::Command;
use std::time::Duration;

use aliquot_e2e::{Namespace, Node, within};

use super::{Page, ROOT};

const NAMESPACE: &str = "vision";
const PATIENCE: Duration = Duration::from_secs(55);

#[test]
#[ignore = "needs a cluster"]
fn the_readmes_commands_print_what_it_shows() {
    let nodes = Node::lease_all();
    let namespace = Namespace::on(&nodes);
    let blocks = Page::read("README.md").blocks().into_iter();
    let sessions = blocks.filter(|block| block.language == "console");
    let tour = String::from_iter(sessions.map(|block| block.text));
    let tour = format!("\n{tour}").replace(NAMESPACE, namespace.name());
    assert!(tour.contains("\n$ "), "the README has no commands");

    for step in tour.split("\n$ ").skip(1) {
        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
        // A reader is slower than this test, so what only reports may be asked again.
        let patience = if shown.is_empty() {
            Duration::ZERO
        } else {
            PATIENCE
        };
        within(patience, || check(command, shown));
    }
}

/// A command has to print each line that is shown, and to succeed if none is.
fn check(command: &str, shown: &str) -> Result<(), String> {
    let output = Command::new("timeout")
        .args([&PATIENCE.as_secs().to_string(), "sh", "-c"])
        .arg(format!("exec 2>&1; {command}"))
        .current_dir(ROOT)
        .output()
        .expect("sh starts");
    let printed = String::from_utf8_lossy(&output.stdout);
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let is_as_shown = match shown {
        "" => output.status.success(),
        _ => (shown.lines()).all(|line| words(&printed).contains(&words(line))),
    };
    (is_as_shown.then_some(())).ok_or_else(|| format!("`{command}` printed:\n{printed}"))
}
