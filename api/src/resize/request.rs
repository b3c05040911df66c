//! The annotations by which a claim's owner asks for another size.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{InvalidValue, Memory, Percent};

pub const MEMORY_ANNOTATION: &str = "aliquot.dev/memory";
pub const COMPUTE_ANNOTATION: &str = "aliquot.dev/compute";

/// Any text. A new value has the same size decided again, and tells that answer from the last.
const ID_ANNOTATION: &str = "aliquot.dev/resize-id";

/// A request is copied into the claim's status, whose size is limited. No valid value is this long.
const LONGEST_VALUE: usize = 64;

/// The annotations as they were written, so that an invalid one can be answered too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResizeRequest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

/// The size of a share on each of its GPUs. What is `None` is as the claim was allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ShareSize {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute: Option<Percent>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("annotation {annotation}: {problem}")]
pub struct InvalidSize {
    annotation: &'static str,
    problem: InvalidValue,
}

impl ResizeRequest {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let read = |key| Some(annotations.get(key)?.chars().take(LONGEST_VALUE).collect());
        Self {
            memory: read(MEMORY_ANNOTATION),
            compute: read(COMPUTE_ANNOTATION),
            id: read(ID_ANNOTATION),
        }
    }

    /// The annotations for a merge patch, which removes those that the request lacks.
    pub fn annotations(&self) -> BTreeMap<&'static str, Option<String>> {
        BTreeMap::from([
            (MEMORY_ANNOTATION, self.memory.clone()),
            (COMPUTE_ANNOTATION, self.compute.clone()),
            (ID_ANNOTATION, self.id.clone()),
        ])
    }

    pub fn size(&self) -> Result<ShareSize, InvalidSize> {
        Ok(ShareSize {
            memory: parse(MEMORY_ANNOTATION, self.memory.as_deref())?,
            compute: parse(COMPUTE_ANNOTATION, self.compute.as_deref())?,
        })
    }
}

impl From<ShareSize> for ResizeRequest {
    fn from(size: ShareSize) -> Self {
        Self {
            memory: size.memory.map(|it| it.to_string()),
            compute: size.compute.map(|it| it.get().to_string()),
            id: None,
        }
    }
}

fn parse<T: FromStr<Err = InvalidValue>>(
    annotation: &'static str,
    text: Option<&str>,
) -> Result<Option<T>, InvalidSize> {
    let parsed = text.map(|text| text.trim().parse()).transpose();
    parsed.map_err(|problem| InvalidSize {
        annotation,
        problem,
    })
}

impl fmt::Display for ShareSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.memory, self.compute.map(Percent::get)) {
            (Some(memory), Some(compute)) => write!(f, "memory {memory} and compute {compute}"),
            (Some(memory), None) => write!(f, "memory {memory}"),
            (None, Some(compute)) => write!(f, "compute {compute}"),
            (None, None) => f.write_str("the size that it was allocated"),
        }
    }
}
