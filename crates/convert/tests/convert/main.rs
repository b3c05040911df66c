//! Manifests in, manifests or problems out.
#![cfg(test)]

mod classes;
mod classic;
mod dialects;
mod kueue;
mod nvidia;
mod reading;
mod remnants;
mod selectors;

use aliquot_convert::{Converted, Input, Options, convert};
use aliquot_dialect::Dialects;
use serde_json::Value;

fn options() -> Options {
    Options {
        namespace: "default".into(),
        dialects: Dialects::built_in(),
        dialect: None,
        known_units: Vec::new(),
    }
}

fn attempt(text: &str, options: &Options) -> Result<Converted, Vec<String>> {
    let (name, text) = ("in.yaml".into(), text.into());
    convert(&[Input { name, text }], options)
}

/// Also checks that converting the result changes nothing.
#[track_caller]
fn converted(text: &str) -> Converted {
    let result = attempt(text, &options()).unwrap();
    assert_eq!(attempt(&result.yaml, &options()).unwrap().yaml, result.yaml);
    result
}

#[track_caller]
fn objects(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&converted(text).yaml).unwrap()
}

#[track_caller]
fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// Fails unless there is exactly one problem, and it has `part`.
#[track_caller]
fn assert_refused(text: &str, part: &str) {
    let problems = attempt(text, &options()).unwrap_err();
    assert!(
        matches!(&problems[..], [one] if one.contains(part)),
        "{part:?} is not {problems:#?}"
    );
}

/// A YAML document. `metadata` has the fields that follow the name.
fn object(api_version: &str, kind: &str, metadata: &str, rest: &str) -> String {
    format!(
        "---\napiVersion: {api_version}\nkind: {kind}\nmetadata: {{name: {metadata}}}\n{rest}\n"
    )
}

/// The manifests that the end-to-end tests run.
#[test]
fn whole_manifests_convert() {
    for (name, text) in [
        ("current", include_str!("../manifests/current.yaml")),
        ("current-mig", include_str!("../manifests/current-mig.yaml")),
        ("classic", include_str!("../manifests/classic.yaml")),
        ("classic-mig", include_str!("../manifests/classic-mig.yaml")),
        ("kai", include_str!("../manifests/kai.yaml")),
        ("hami", include_str!("../manifests/hami.yaml")),
    ] {
        insta::assert_snapshot!(name, converted(text).yaml);
    }
}
