//! The text output of `explain`.

use super::claims::GrantedShare;
use super::rollout::Rollout;
use super::{Explanation, State};
use crate::output::{Cell, Screen, Tone, count, percent};

pub fn draw(explanation: &Explanation, screen: &mut Screen) {
    let Explanation {
        namespace,
        pod,
        outages,
        ..
    } = explanation;
    for outage in outages {
        screen.item(Tone::Bad, "Outage: ", &format!("{outage}."));
    }
    if !outages.is_empty() {
        screen.item(
            Tone::Plain,
            "        ",
            "An admin can find the cause with kubectl aliquot doctor.",
        );
    }

    if let Some(workload) = &explanation.workload {
        screen.gap();
        screen.item(Tone::Plain, "", &format!("{workload}."));
    }

    let node = explanation.node.as_deref().unwrap_or("no node");
    let reason = explanation.reason.as_deref().unwrap_or_default();
    let (tone, label, text) = match explanation.state {
        State::NoClaims => (
            Tone::Strong,
            "No claims: ",
            match explanation.hints.is_empty() {
                true => "asks Aliquot for no GPU".into(),
                false => "has another system's limits, which Aliquot does not read for it".into(),
            },
        ),
        State::Waiting => (
            Tone::Warning,
            "Waiting: ",
            format!("has no GPUs yet ({reason})"),
        ),
        State::Starting => (
            Tone::Warning,
            "Starting: ",
            format!("has its GPUs on {node}, but does not run yet"),
        ),
        State::Running => (Tone::Good, "Running: ", format!("runs on {node}")),
        State::Ending => (
            Tone::Warning,
            "Ending: ",
            "keeps any GPUs until its node has let go of them".into(),
        ),
        State::Ended => (Tone::Strong, "Ended: ", "needs no GPU any more".into()),
    };
    screen.gap();
    screen.item(tone, label, &format!("pod {namespace}/{pod} {text}."));
    screen.gap();
    let sentences = explanation
        .message
        .iter()
        .flat_map(|message| message.split(". "));
    let sentences = sentences.chain(explanation.leaving.iter().map(String::as_str));
    sentences.for_each(|sentence| draw_sentence(sentence, screen));

    for hint in &explanation.hints {
        screen.gap();
        screen.item(Tone::Warning, "Hint: ", &format!("{hint}."));
    }
    if let Some(rollout) = &explanation.rollout {
        draw_rollout(rollout, namespace, screen);
    }
    let header = [
        "CLAIM", "+REQUEST", "GPU", "+UUID", "MODE", "MEMORY", "COMPUTE", "TERMS",
    ];
    screen.section("", &header, explanation.shares.iter().map(share_row));
}

/// Prints one sentence of the allocator's message. Its counts of ruled-out GPUs get a line each.
fn draw_sentence(sentence: &str, screen: &mut Screen) {
    let Some((what, counts)) = sentence.split_once(" ruled out: ") else {
        let mut letters = sentence.trim_end_matches('.').chars();
        let initial = letters.next().map(|letter| letter.to_ascii_uppercase());
        return screen.item(
            Tone::Plain,
            "  ",
            &format!("{}.", String::from_iter(initial.into_iter().chain(letters))),
        );
    };
    screen.item(Tone::Plain, "  ", &format!("{what} ruled out:"));
    // A reason may have commas of its own, but never before a number.
    let mut reasons: Vec<(&str, String)> = Vec::new();
    for part in counts.split(", ") {
        let counted = part
            .split_once(' ')
            .filter(|(count, _)| count.parse::<u32>().is_ok());
        match (counted, reasons.last_mut()) {
            (None, Some((_, reason))) => *reason += &format!(", {part}"),
            (counted, _) => reasons
                .push(counted.map_or(("", part.into()), |(count, reason)| (count, reason.into()))),
        }
    }
    for (count, reason) in reasons {
        screen.item(Tone::Strong, &format!("{count:>7} "), &reason);
    }
}

fn draw_rollout(rollout: &Rollout, namespace: &str, screen: &mut Screen) {
    let Rollout { kind, name, .. } = rollout;
    let old = count(rollout.old_pods.try_into().unwrap_or(0), "old pod");
    let outlook = match rollout.stuck {
        true => "No more will stop until a new one is ready, so the update is stuck",
        false => "The update goes on as those stop",
    };
    let text = format!(
        "this is a surge pod of {kind} {name}, which needs its GPUs beside those of {old}. \
         {outlook}. To stop an old pod before its successor starts:"
    );
    screen.gap();
    screen.item(Tone::Warning, "Rolling update: ", &text);
    screen.gap();
    let [command, patch] = rollout.fix(namespace);
    screen.verbatim(&format!("  {command}"));
    screen.verbatim(&format!("    {patch}"));
}

fn share_row(granted: &GrantedShare) -> [Cell; 8] {
    let share = &granted.share;
    [
        granted.claim.as_str(),
        &share.request,
        granted.device.as_deref().unwrap_or(granted.uuid.as_str()),
        granted.uuid.as_str(),
        share.mode.word(),
        &share.memory(),
        &percent(share.compute_percent),
        &if granted.terms.is_empty() {
            "-".into()
        } else {
            granted.terms.join("; ")
        },
    ]
    .map(Cell::from)
}
