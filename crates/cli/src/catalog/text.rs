//! The text output of `catalog`.

use aliquot_api::{CatalogUnit, Measure};
use aliquot_dialect::CLASS_PREFIX;

use super::report::{Budget, Class, Report};
use crate::output::{Cell, Screen, Tone, amounts, or_dash};

pub fn draw(report: &Report, screen: &mut Screen) {
    if report.classes.is_empty() {
        return screen.say("No DeviceClass of Aliquot's takes orders.");
    }
    let header = [
        "CLASS",
        "FREE",
        "ON ONE NODE",
        "MAX PER POD",
        "+LARGEST ORDER",
        "BUDGET",
    ];
    screen.table(&header, report.classes.iter().map(row));
    for class in &report.classes {
        screen.gap();
        describe(class, screen);
    }
    screen.gap();
    let namespace = &report.namespace;
    if let Some(problem) = report.allowance.as_ref().and_then(|a| a.problem.as_ref()) {
        let text = format!("namespace {namespace} gets no more GPUs, because {problem}");
        screen.item(Tone::Bad, "Blocked: ", &text);
    } else if !report.remaining.is_unlimited() {
        let left = amounts(report.remaining.iter());
        screen.say(&format!("Budget left for namespace {namespace}: {left}."));
    }
}

fn row(class: &Class) -> [Cell; 6] {
    let entry = &class.entry;
    let budget = match class.budget {
        Budget::Unlimited => "unlimited".into(),
        Budget::Available => class.remaining_budget.unwrap_or(0).to_string().into(),
        Budget::Spent => Cell::new(Tone::Warning, "0 (spent)"),
        Budget::TooSmall => Cell::new(Tone::Faint, "0 (limit too low)"),
        Budget::NotEntitled => Cell::new(Tone::Faint, "0 (not entitled)"),
        Budget::Blocked => Cell::new(Tone::Bad, "0 (blocked)"),
        Budget::Unknown => Cell::new(Tone::Faint, "unknown"),
    };
    [
        (&entry.name).into(),
        entry.free.to_string().into(),
        entry.max_free_per_node.to_string().into(),
        or_dash(entry.listing.max_per_pod).into(),
        class.largest_order.to_string().into(),
        budget,
    ]
}

fn describe(class: &Class, screen: &mut Screen) {
    let (name, listing) = (&class.entry.name, &class.entry.listing);
    match &listing.display_name {
        Some(title) => screen.item(Tone::Strong, &format!("{name}: "), title),
        None => screen.say(name),
    }
    let mut detail = |tone, text: &str| screen.item(tone, "  ", text);
    if let Some(description) = &listing.description {
        detail(
            Tone::Plain,
            &Vec::from_iter(description.split_whitespace()).join(" "),
        );
    }
    for (unit, cost) in class.entry.units.iter().zip(&class.costs) {
        let CatalogUnit {
            model,
            strategy,
            profile,
            ..
        } = unit;
        let how = Vec::from_iter([strategy].into_iter().chain(profile).map(String::as_str));
        let size = amounts(cost.iter().filter(|(measure, _)| *measure != Measure::Gpus));
        detail(Tone::Plain, &format!("{model}: {}, {size}", how.join(" ")));
    }
    if class.entry.units.is_empty() {
        detail(Tone::Plain, "No GPU offers it now.");
    }
    let own = format!("{CLASS_PREFIX}{name}");
    let limit = class.entry.extended_resource_name.as_ref().unwrap_or(&own);
    detail(Tone::Plain, &format!("As a limit: {limit}: 1"));
    if let (Budget::NotEntitled, Some(entitlement)) = (class.budget, &listing.entitlement) {
        detail(
            Tone::Plain,
            &format!("Needs the entitlement {entitlement}."),
        );
    }
}
