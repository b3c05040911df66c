//! The text output of `top`.

use std::collections::BTreeMap;

use super::report::{Gpu, Report, Share};
use crate::output::{Cell, Screen, Tone, age, count, gauge, or_dash, percent, size, some_of};

pub fn draw(report: &Report, screen: &mut Screen) {
    let lends = report
        .gpus
        .iter()
        .any(|it| it.borrowed_memory_bytes.is_some());
    let borrowed = if lends { "BORROWED" } else { "+BORROWED" };
    let header = [
        "NODE",
        "GPU",
        "MEMORY USED",
        "GRANTED",
        borrowed,
        "COMPUTE USED",
        "GRANTED",
        "+UUID",
    ];
    screen.section("", &header, report.gpus.iter().map(gpu_row));
    let header = [
        "NAMESPACE",
        "POD",
        "NODE",
        "GPU",
        "MEMORY",
        "+BORROWED",
        "PEAK",
        "ENOUGH",
        "COMPUTE",
        "IDLE",
        "+CLAIM",
        "+REQUEST",
    ];
    let is_wide = screen.wide;
    let shares = report.shares.iter().map(|share| share_row(share, is_wide));
    screen.section("Used of granted:", &header, shares);

    screen.gap();
    if report.shares.is_empty() {
        screen.say("No claim to show is prepared.");
    }
    let loans = report
        .shares
        .iter()
        .filter_map(|it| it.usage.borrowed_memory_bytes);
    let loans = Vec::from_iter(loans.filter(|bytes| *bytes > 0));
    if let Some(memory) = loans.iter().copied().reduce(u64::saturating_add) {
        let text = format!("{}, by {}", size(memory), count(loans.len(), "share"));
        screen.item(Tone::Warning, "Borrowed: ", &text);
    }
    let idle = report.shares.iter().filter(|share| share.idle);
    let held: Vec<_> = idle.map(|share| share.usage.granted.memory_bytes).collect();
    if !held.is_empty() {
        let (shares, memory) = (count(held.len(), "share"), size(held.iter().sum()));
        let time = age(report.idle_after_seconds);
        let text = format!("{shares}, holding {memory}, did no work for {time} or more");
        screen.item(Tone::Warning, "Idle: ", &text);
    }
    let mut silent = BTreeMap::<_, Vec<_>>::new();
    for silence in &report.silent_nodes {
        silent
            .entry(&silence.error)
            .or_default()
            .push(silence.node.clone());
    }
    for (error, nodes) in silent {
        screen.item(
            Tone::Bad,
            "No answer: ",
            &format!("on {}, {error}", some_of(&nodes)),
        );
    }
}

fn gpu_row(gpu: &Gpu) -> [Cell; 8] {
    let used = gpu.used.map(|used| used.memory_bytes);
    let tone = if used > Some(0) {
        Tone::Good
    } else {
        Tone::Faint
    };
    let granted = Some(gpu.granted.memory_bytes).filter(|bytes| *bytes > 0);
    [
        Cell::from(&gpu.node),
        Cell::from(gpu.index.to_string()),
        Cell::new(
            tone,
            or_dash(used.map(|used| gauge(used, gpu.bookable_memory_bytes))),
        ),
        Cell::from(or_dash(granted.map(size))),
        Cell::from(or_dash(gpu.borrowed_memory_bytes.map(size))),
        Cell::from(percent(gpu.used.and_then(|used| used.compute_percent))),
        Cell::from(percent(gpu.granted.compute_percent)),
        Cell::from(gpu.uuid.as_str()),
    ]
}

fn share_row(share: &Share, is_wide: bool) -> [Cell; 12] {
    let usage = &share.usage;
    let tone = if share.idle {
        Tone::Warning
    } else {
        Tone::Plain
    };
    let cell = |text: &str| Cell::new(tone, text);
    let amounts = [usage.used, Some(usage.granted)];
    let memory = amounts.map(|amount| or_dash(amount.map(|it| size(it.memory_bytes))));
    let compute = amounts.map(|amount| percent(amount.and_then(|it| it.compute_percent)));
    let idle = match usage.idle_timeout_seconds {
        Some(timeout) => format!(
            "{}/{}",
            or_dash(usage.idle_seconds.map(age)),
            age(timeout.into())
        ),
        None => or_dash(usage.idle_seconds.filter(|_| share.idle).map(age)),
    };
    [
        cell(&usage.claim.namespace),
        Cell::pods(&usage.pods, &usage.claim.name, is_wide),
        cell(&share.node),
        cell(&or_dash(share.index)),
        cell(&memory.join("/")),
        cell(&or_dash(usage.borrowed_memory_bytes.map(size))),
        cell(&or_dash(usage.peak_memory_bytes.map(size))),
        cell(&or_dash(share.enough_memory_bytes.map(size))),
        cell(&compute.join("/")),
        cell(&idle),
        cell(&usage.claim.name),
        cell(&usage.request),
    ]
}
