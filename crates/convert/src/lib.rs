//! Rewrites manifests for NVIDIA's DRA drivers, and for the dialects, as manifests for Aliquot.
//!
//! The result means what the input meant, or there is none: whatever Aliquot cannot express is a
//! problem that names its file, object and field. Converting the result again changes nothing.
#![forbid(unsafe_code)]

mod cel;
mod claim;
mod classic;
mod config;
mod containers;
mod dialects;
mod kai;
mod kueue;
mod leftovers;
mod manifest;
mod nvidia;
mod object;
mod pod;
mod remnants;
mod report;

use aliquot_dialect::Dialects;

use crate::report::Report;

/// One file's YAML or JSON.
pub struct Input {
    /// What messages call it.
    pub name: String,
    pub text: String,
}

pub struct Options {
    /// The namespace of the objects that name none. It is not written into them.
    pub namespace: String,
    pub dialects: Dialects,
    /// The one to read a pod in, where several fit it.
    pub dialect: Option<String>,
    /// The dialects whose unit of memory the user has given. The others' is a guess.
    pub known_units: Vec<String>,
}

#[derive(Debug)]
pub struct Converted {
    pub yaml: String,
    /// Where the result behaves differently, though it keeps every limit.
    pub warnings: Vec<String>,
}

/// Converts the inputs together, since their objects may refer to each other. Fails with every
/// object's first problem.
pub fn convert(inputs: &[Input], options: &Options) -> Result<Converted, Vec<String>> {
    let mut report = Report::default();
    let mut objects = Vec::new();
    for input in inputs {
        match manifest::read(input, &options.namespace) {
            Ok(read) => objects.extend(read),
            Err(problem) => report.problems.push(problem),
        }
    }
    // With a file missing, references into it would be reported as problems of their own.
    if report.problems.is_empty() {
        object::set_aside_dependents(&mut objects);
        nvidia::convert(&mut objects, &mut report);
        classic::convert(&mut objects, &mut report);
        containers::check(&mut objects, &mut report);
        dialects::convert(&mut objects, options, &mut report);
        kueue::adapt(&mut objects, &mut report);
        leftovers::check_quotas(&objects, &options.dialects, &mut report);
    }
    if !report.problems.is_empty() {
        return Err(report.problems);
    }
    Ok(Converted {
        yaml: manifest::write(objects),
        warnings: report.warnings,
    })
}
