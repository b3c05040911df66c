//! Phrases an error for the user. Commands add what they were doing, and this module names the
//! cause.

use std::error::Error;

use kube::core::Status;

/// The chain of `error` on one line, with the client's errors put plainly.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        if let Some(error) = cause.downcast_ref::<kube::Error>() {
            parts.push(of_client(error));
            break;
        }
        // Some errors repeat their source in their own text.
        let text = cause.to_string();
        if !parts.last().is_some_and(|last| last.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

fn of_client(error: &kube::Error) -> String {
    let root = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let root = root.last().map(ToString::to_string).unwrap_or_default();
    match error {
        kube::Error::Api(status) => of_status(status),
        kube::Error::Service(_) | kube::Error::HyperError(_) => {
            format!("the API server cannot be reached: {root}")
        }
        other => other.to_string(),
    }
}

fn of_status(status: &Status) -> String {
    let names_an_object = status.details.as_ref().is_some_and(|d| !d.name.is_empty());
    match status.code {
        401 => "the API server does not accept your credentials; log in again".into(),
        403 => format!("{}. Ask an admin for that right", status.message),
        404 if !names_an_object => {
            "the cluster has no such resource, so Aliquot is not installed in it".into()
        }
        _ => status.message.clone(),
    }
}
