//! The text output of `top`.

use std::collections::BTreeMap;

use super::report::{Gpu, Report, Share};
use crate::output::{Cell, Screen, Tone, age, count, gauge, or_dash, percent, size, some_of};

pub fn draw(report: &Report, screen: &mut Screen) {
    let header = [
        "NODE",
        "GPU",
        "MEMORY USED",
        "GRANTED",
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
    let idle = report.shares.iter().filter(|share| share.idle);
    let held: Vec<_> = idle.map(|share| share.usage.granted.memory_bytes).collect();
    if !held.is_empty() {
        let (shares, memory) = (count(held.len(), "share"), size(held.iter().sum()));
        let time = age(report.idle_after_seconds);
        let text = format!("{shares}, holding {memory}, ran no kernel for {time} or more");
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

fn gpu_row(gpu: &Gpu) -> [Cell; 7] {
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
        Cell::from(percent(gpu.used.and_then(|used| used.compute_percent))),
        Cell::from(percent(gpu.granted.compute_percent)),
        Cell::from(gpu.uuid.as_str()),
    ]
}

fn share_row(share: &Share, is_wide: bool) -> [Cell; 9] {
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
    [
        cell(&usage.claim.namespace),
        Cell::pods(&usage.pods, &usage.claim.name, is_wide),
        cell(&share.node),
        cell(&or_dash(share.index)),
        cell(&memory.join("/")),
        cell(&compute.join("/")),
        cell(&or_dash(usage.idle_seconds.filter(|_| share.idle).map(age))),
        cell(&usage.claim.name),
        cell(&usage.request),
    ]
}
