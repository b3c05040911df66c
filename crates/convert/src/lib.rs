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
    /// The file's name in messages.
    pub name: String,
    pub text: String,
}

pub struct Options {
    /// The namespace of the objects that name none. It is not written into them.
    pub namespace: String,
    pub dialects: Dialects,
    /// The dialect to use for a pod that fits several.
    pub dialect: Option<String>,
    /// The dialects whose unit of memory the user has given. For the others, the unit is a guess.
    pub known_units: Vec<String>,
}

#[derive(Debug)]
pub struct Converted {
    pub yaml: String,
    /// Where the result behaves differently, though it keeps every limit.
    pub warnings: Vec<String>,
}

/// Converts the inputs together, since their objects may refer to each other. The error lists the
/// first problem of each object.
pub fn convert(inputs: &[Input], options: &Options) -> Result<Converted, Vec<String>> {
    let mut report = Report::default();
    let mut objects = Vec::new();
    for input in inputs {
        match manifest::read(input, &options.namespace) {
            Ok(read) => objects.extend(read),
            Err(problem) => report.problems.push(problem),
        }
    }
    // The rest is skipped if a file could not be read, since references into it would look broken
    // too.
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
