//! The text output of `inspect`. The totals come last, so that they stay on screen after a long
//! list.

use aliquot_api::ENABLED_LABEL;

use super::gpu::{Gpu, Instance, InstanceState};
use super::holders::Holder;
use super::report::{ClaimState, Node, Report};
use super::taints::GpuTaint;
use crate::output::{Cell, Screen, Tone, age, count, gauge, or_dash, percent, percent_of, size};
use crate::pods::seconds_since;
use crate::share::ModeLabel;

/// Without `-o wide`, a list of claims or waiting pods stops here.
const MOST_ROWS: usize = 20;

pub fn draw(report: &Report, screen: &mut Screen) {
    if report.nodes.is_empty() && report.outage.is_none() {
        screen.say("Aliquot serves no node yet. To give it one:");
        screen.item(
            Tone::Plain,
            "  ",
            &format!("kubectl label node NODE {ENABLED_LABEL}=true"),
        );
    }
    let rows = report.nodes.iter().flat_map(|node| {
        node.gpus.iter().flat_map(move |gpu| {
            let instances = gpu.mig_instances.iter().map(instance_row);
            std::iter::once(gpu_row(node, gpu)).chain(instances)
        })
    });
    let header = [
        "NODE",
        "GPU",
        "MODEL",
        "MODE",
        "BOOKED MEMORY",
        "COMPUTE",
        "HEALTH",
    ];
    screen.section(
        "",
        &[&header[..], &["+REQUESTS", "+DRIVER", "+UUID"]].concat(),
        rows,
    );
    screen.gap();
    report.nodes.iter().for_each(|node| notes(node, screen));

    let holders = report.holders.iter().flatten();
    let has = |test: fn(&Holder) -> bool| holders.clone().any(test);
    let header = [
        "NAMESPACE",
        "POD",
        "NODE",
        "GPU",
        "MODE",
        "MEMORY",
        "COMPUTE",
        if has(|it| it.borrowed_memory_bytes.is_some()) {
            "BORROWED"
        } else {
            "+BORROWED"
        },
        if has(|it| it.idle_since.is_some()) {
            "IDLE"
        } else {
            "+IDLE"
        },
        "+CLAIM",
        "+REQUEST",
    ];
    let is_wide = screen.wide;
    screen.section("Held:", &header, holders.map(|h| holder_row(h, is_wide)));

    let unsettled = report.unsettled.iter().map(|claim| {
        let state = match claim.state {
            ClaimState::NotPrepared => "not prepared yet",
            ClaimState::Releasing => "being released",
        };
        [claim.namespace.as_str(), &claim.claim, &claim.node, state].map(Cell::from)
    });
    some(
        screen,
        "In transit:",
        &["NAMESPACE", "CLAIM", "NODE", "STATE"],
        unsettled,
    );

    let waiting = report.waiting.iter().map(|pod| {
        let first_sentence = pod.message.split(". ").next().filter(|_| !is_wide);
        [
            Cell::from(&pod.namespace),
            Cell::from(&pod.pod),
            Cell::new(Tone::Warning, &pod.reason),
            Cell::from(first_sentence.unwrap_or(&pod.message)),
        ]
    });
    some(
        screen,
        "Waiting:",
        &["NAMESPACE", "POD", "REASON", "MESSAGE"],
        waiting,
    );
    if !report.nodes.is_empty() {
        totals(report, screen);
    }
    if let Some(outage) = report.outage {
        screen.item(Tone::Bad, "Outage:  ", outage);
    }
}

fn some(
    screen: &mut Screen,
    title: &str,
    header: &[&str],
    rows: impl ExactSizeIterator<Item = [Cell; 4]>,
) {
    let all = rows.len();
    let shown = if screen.wide { all } else { all.min(MOST_ROWS) };
    screen.section(title, header, rows.take(shown));
    if shown < all {
        screen.say(&format!("and {} more, which -o wide shows", all - shown));
    }
}

fn gpu_row(node: &Node, gpu: &Gpu) -> Vec<Cell> {
    let (booked, bookable) = (gpu.booked_memory_bytes, gpu.bookable_memory_bytes);
    let fullness = match booked {
        0 => Tone::Faint,
        _ if booked * 10 < bookable * 9 => Tone::Good,
        _ => Tone::Warning,
    };
    // The column shows the most serious problem. The notes below the table have the others.
    let health = match gpu {
        Gpu {
            unhealthy: Some(_), ..
        } => Cell::new(Tone::Bad, "unhealthy"),
        Gpu {
            mps_failure: Some(_),
            ..
        } => Cell::new(Tone::Bad, "no MPS"),
        Gpu { cordoned: true, .. } => Cell::new(Tone::Warning, "cordoned"),
        Gpu { taints, .. } if !taints.is_empty() => Cell::new(Tone::Warning, "tainted"),
        Gpu {
            used_from_outside: true,
            ..
        } => Cell::new(Tone::Warning, "outside"),
        Gpu {
            node_closed: true, ..
        } => Cell::new(Tone::Warning, "closed"),
        _ => Cell::from("ok"),
    };
    vec![
        Cell::from(&node.name),
        Cell::from(gpu.index.to_string()),
        Cell::from(gpu.model.trim_start_matches("NVIDIA ")),
        gpu.mode
            .map(ModeLabel::word)
            .map_or_else(|| Cell::new(Tone::Faint, "idle"), Cell::from),
        Cell::new(fullness, gauge(booked, bookable)),
        Cell::from(percent(
            Some(gpu.booked_compute_percent).filter(|percent| *percent > 0),
        )),
        health,
        Cell::from(gpu.requests.to_string()),
        Cell::from(or_dash(node.driver_version.as_ref())),
        Cell::from(gpu.uuid.as_str()),
    ]
}

fn instance_row(Instance { placement, state }: &Instance) -> Vec<Cell> {
    let (tone, state) = match state {
        InstanceState::Held => (Tone::Plain, "held"),
        InstanceState::Free => (Tone::Faint, "free"),
        InstanceState::Unusable => (Tone::Warning, "unusable"),
    };
    let (profile, place) = (
        format!("└ {}", placement.profile),
        format!("{state}, at slice {}", placement.start),
    );
    ["", "", &profile, "", &place]
        .map(|text| Cell::new(tone, text))
        .into()
}

fn notes(node: &Node, screen: &mut Screen) {
    for note in &node.notes {
        screen.item(Tone::Warning, &format!("{}: ", node.name), note);
    }
    for gpu in &node.gpus {
        let mut note = |tone, text: &str| {
            screen.item(tone, &format!("{} GPU {}: ", node.name, gpu.index), text);
        };
        if let Some(fault) = &gpu.unhealthy {
            note(Tone::Bad, fault);
            if gpu.cordoned {
                note(Tone::Warning, "it is also cordoned");
            }
        }
        for GpuTaint { taint, rule } in &gpu.taints {
            note(
                Tone::Warning,
                &format!("DeviceTaintRule {rule} gives it the taint {taint}"),
            );
        }
        if let Some(failure) = &gpu.mps_failure {
            note(Tone::Bad, failure);
        }
        if gpu.used_from_outside {
            note(Tone::Warning, "a process that has no claim runs on it");
        }
        if let Some(borrowed) = gpu.borrowed_memory_bytes.filter(|bytes| *bytes > 0) {
            note(
                Tone::Strong,
                &format!("its claims have borrowed {}", size(borrowed)),
            );
        }
        if gpu.managed_memory_bytes > gpu.bookable_memory_bytes {
            let managed = size(gpu.managed_memory_bytes);
            note(
                Tone::Strong,
                &format!("its claims may allocate {managed}, by paging"),
            );
        }
    }
}

fn holder_row(holder: &Holder, is_wide: bool) -> [Cell; 11] {
    [
        Cell::from(&holder.namespace),
        Cell::pods(&holder.pods, &holder.claim, is_wide),
        Cell::from(&holder.node),
        Cell::from(or_dash(holder.gpu)),
        Cell::from(holder.share.mode()),
        Cell::from(holder.share.memory()),
        Cell::from(percent(holder.share.compute_percent)),
        Cell::from(or_dash(holder.borrowed_memory_bytes.map(size))),
        Cell::from(or_dash(holder.idle_since.map(seconds_since).map(age))),
        Cell::from(&holder.claim),
        Cell::from(&holder.share.request),
    ]
}

fn totals(report: &Report, screen: &mut Screen) {
    let totals = &report.totals;
    let (booked, bookable) = (totals.booked_memory_bytes, totals.bookable_memory_bytes);
    let mut gpus = format!(
        "{} on {}, {} idle",
        totals.gpus,
        count(report.nodes.len(), "node"),
        totals.idle_gpus
    );
    if totals.closed_gpus > 0 {
        gpus += &format!(", {} closed to new claims", totals.closed_gpus);
    }
    let mut memory = format!(
        "{} booked ({}%)",
        gauge(booked, bookable),
        percent_of(booked, bookable)
    );
    if totals.borrowed_memory_bytes > 0 {
        memory += &format!(", {} borrowed", size(totals.borrowed_memory_bytes));
    }
    let mut claims = format!("{} granted", totals.claims);
    if totals.idle_claims > 0 {
        let memory = size(totals.idle_memory_bytes);
        claims += &format!(", {} past their idleTimeout ({memory})", totals.idle_claims);
    }
    if !report.waiting.is_empty() {
        let waiting = count(report.waiting.len(), "pod");
        claims += &format!(", {waiting} waiting (see kubectl aliquot explain POD)");
    }
    screen.gap();
    screen.item(Tone::Strong, "GPUs:    ", &gpus);
    screen.item(Tone::Strong, "Memory:  ", &memory);
    screen.item(Tone::Strong, "Claims:  ", &claims);
}
