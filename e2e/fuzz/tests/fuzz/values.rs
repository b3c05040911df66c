use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::str::FromStr;

use aliquot_api::{
    Amounts, Bytes, CORDONED_ANNOTATION, Cordon, Memory, Percent, ProfileName, Quantity,
    Restrictions, Strategies,
};
use aliquot_fuzz::{fuzz, json, text};

use crate::yaml;

const AMOUNTS: [&str; 10] = [
    "10Gi", "1.5e3", "+250m", "12.5%", "100", "1048576", "1Pi", ".5Ti", "25 %", "4G",
];

/// An error ends up in an event, so it is short, and one line.
fn reads_back<T: FromStr<Err: Display> + Display + Debug + PartialEq>(text: &str) -> bool {
    let value = text.parse::<T>().inspect_err(|error| {
        let message = error.to_string();
        assert!(message.len() < 1024 && !message.contains(char::is_control));
    });
    let Ok(value) = value else { return false };
    assert_eq!(value.to_string().parse().ok(), Some(value));
    true
}

#[test]
fn fuzzed_quantities_agree_with_floating_point() {
    let check = |text: &String| {
        let Ok(quantity) = text.parse::<Quantity>() else {
            return false;
        };
        assert!(quantity.millis().is_none() || quantity.units() <= quantity.millis());
        if let Ok(expected) = text.parse::<f64>() {
            let error = (quantity.nanos() as f64 - expected * 1e9).abs();
            assert!(error <= 1.0 + expected.abs() * 1e-3);
        }
        true
    };
    fuzz(5000, |rng| text(rng, &AMOUNTS), check);
}

#[test]
fn fuzzed_units_read_back() {
    let check = |text: &String| {
        reads_back::<Bytes>(text) | reads_back::<Memory>(text) | reads_back::<Percent>(text)
    };
    fuzz(5000, |rng| text(rng, &AMOUNTS), check);
}

#[test]
fn fuzzed_profile_names_read_back() {
    let check = |text: &String| {
        let _ = text.parse().map(|name: ProfileName| name.compute_slices());
        reads_back::<ProfileName>(text)
    };
    fuzz(
        3000,
        |rng| text(rng, &["1g.10gb", "MIG 7g.80gb", "1g.10gb+me"]),
        check,
    );
}

#[test]
fn fuzzed_node_annotations_read_back() {
    let seeds = [
        "0, gpu-3,GPU-5b8f3c1e-0d2a-4c7b-9e61-a1b2c3d4e5f6",
        "[\"1\", \"2\"]",
        "MPS,TimeSlicing\nMIG",
    ];
    let check = |text: &String| {
        let annotations = BTreeMap::from([(CORDONED_ANNOTATION.to_owned(), text.clone())]);
        let is_cordon = reads_back::<Cordon>(text);
        assert_eq!(Restrictions::of(&annotations).is_ok(), is_cordon);
        reads_back::<Strategies>(text) || is_cordon
    };
    fuzz(3000, |rng| text(rng, &seeds), check);
}

#[test]
fn fuzzed_budgets_read_back() {
    let seeds = [yaml(
        "{memory: 160Gi, compute: 200, gpus: '2.5', classes: {small: 4}}",
    )];
    let check = |sources: &serde_json::Value| {
        let amounts = serde_json::from_value::<Amounts>(sources.clone());
        let Some(allowance) = amounts.ok().and_then(|amounts| amounts.read().ok()) else {
            return false;
        };
        assert_eq!(
            Amounts::from_iter(allowance.iter()).read().unwrap(),
            allowance
        );
        true
    };
    fuzz(3000, |rng| json(rng, &seeds), check);
}
