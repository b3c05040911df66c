use serde_json::{Value, from_value, json};

use super::report::{Budget, Report};
use super::text::draw;
use crate::output::Screen;

fn report(allowance: Value) -> Report {
    let unit = |model, strategy, cost| json!({"model": model, "strategy": strategy, "cost": cost});
    let h100 = "NVIDIA H100 80GB HBM3";
    let catalog = json!({"classes": [
        {"name": "gpu.aliquot.dev", "free": 11, "maxFreePerNode": 6, "units": [
            unit(h100, "Whole", json!({"memory": "80951Mi", "compute": 100, "gpus": 1})),
            unit("Tesla T4", "Whole", json!({"memory": "14Gi", "compute": 100, "gpus": 1})),
        ]},
        {"name": "h100-mig", "entitlement": "mig", "free": 49, "maxFreePerNode": 42, "units": [
            {"model": h100, "strategy": "MIG", "profile": "1g.10gb",
                "cost": {"memory": "9984Mi", "compute": 14, "gpus": 0.14}},
        ]},
        {"name": "notebook", "displayName": "Notebook", "maxPerPod": 2, "free": 70,
            "description": "For trying things out.\nIt shares its GPU with your team's other \
                notebooks, and with nobody else's.",
            "maxFreePerNode": 60, "extendedResourceName": "example.com/notebook",
            "units": [unit(h100, "MPS", json!({"memory": "4Gi", "compute": 10, "gpus": 0.1}))]},
        {"name": "retired", "free": 0, "maxFreePerNode": 0, "units": []},
    ]});
    let (catalog, allowance) = (from_value(catalog), from_value(allowance));
    Report::new("vision", catalog.unwrap(), allowance.unwrap()).unwrap()
}

fn budgets(allowance: Value) -> Vec<(Budget, Option<u64>)> {
    let classes = report(allowance).classes.into_iter();
    classes.map(|c| (c.budget, c.remaining_budget)).collect()
}

#[test]
fn at_80_columns() {
    let remaining = json!({"memory": "13Gi", "gpus": 0.5, "classes": {"notebook": 5}});
    let report = report(json!({"remaining": remaining, "entitlements": []}));
    insta::assert_snapshot!(Screen::snapshot(false, |screen| draw(&report, screen)));
    assert_eq!(json!(report)["classes"][2]["largestOrder"], 2);
}

#[test]
fn a_budget_is_counted_in_units_of_the_cheapest_model() {
    let remaining = json!({"memory": "30Gi", "classes": {"notebook": 5}});
    let found = budgets(json!({"remaining": remaining, "entitlements": ["mig"]}));
    assert_eq!(found[..3], [2, 3, 5].map(|n| (Budget::Available, Some(n))));
}

#[test]
fn a_budget_that_never_paid_for_a_unit_is_not_called_spent() {
    let found = |limit| {
        let (remaining, limits) = (json!({"memory": 0}), json!({"memory": limit}));
        let found = budgets(json!({"remaining": remaining, "limits": limits, "entitlements": []}));
        [found[0].0, found[2].0]
    };
    assert_eq!(found("0"), [Budget::TooSmall; 2]);
    assert_eq!(found("6Gi"), [Budget::TooSmall, Budget::Spent]);
}

#[test]
fn no_budget_a_broken_one_and_one_that_may_not_be_read_are_told_apart() {
    let mut allowance = json!({"remaining": {}, "entitlements": []});
    assert_eq!(budgets(allowance.clone())[0], (Budget::Unlimited, None));
    allowance["problem"] = json!("a cycle");
    assert_eq!(budgets(allowance)[0], (Budget::Blocked, Some(0)));
    assert_eq!(budgets(Value::Null)[0], (Budget::Unknown, None));
}

#[test]
fn room_under_the_namespaces_own_daemons_is_added_to_its_class() {
    let own = json!({"notebook": {"free": 9, "maxFreePerNode": 64}});
    let report = report(json!({"remaining": {}, "entitlements": [], "ownRoom": own}));
    let free = (report.classes.iter()).map(|it| (it.entry.free, it.entry.max_free_per_node));
    assert_eq!(Vec::from_iter(free), [(11, 6), (49, 42), (79, 64), (0, 0)]);
}
