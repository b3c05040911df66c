//! Errors, each short enough for an event on a pod.

use std::fmt::Display;
use std::sync::Arc;

use cel::{ExecutionError, ParseErrors};

/// Why an expression cannot be used as a selector.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSelector(Arc<str>);

/// Why a selector has no answer for a GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct EvalError(Arc<str>);

impl InvalidSelector {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(one_line(message))
    }

    pub(crate) fn too_deep() -> Self {
        Self::new("it is nested too deeply")
    }

    pub(crate) fn syntax(ParseErrors { errors }: ParseErrors) -> Self {
        let too_deep = |error: &cel::ParseError| error.to_string().contains("Recursion limit");
        match errors.first() {
            Some(error) if !errors.iter().any(too_deep) => {
                let (line, column) = error.pos;
                let message = error.msg.trim_start_matches("Syntax error: ");
                // The rest of the message lists every token of the grammar.
                let message = message.split(" expecting {").next().unwrap_or(message);
                Self::new(format!("syntax error at {line}:{column}: {message}"))
            }
            _ => Self::too_deep(),
        }
    }
}

impl EvalError {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(one_line(message))
    }

    pub(crate) fn execution(error: ExecutionError) -> Self {
        match error {
            ExecutionError::NoSuchKey(key) => Self::new(format!("no such key: {key}")),
            ExecutionError::FunctionError { function, message } => {
                Self::new(format!("{function}: {message}"))
            }
            other => Self::new(other),
        }
    }
}

/// Cuts a message to one short line, since messages quote values of any size.
fn one_line(message: impl Display) -> Arc<str> {
    const MAX_BYTES: usize = 160;
    let message = message.to_string();
    let (kept, cut) = message.split_at(message.floor_char_boundary(MAX_BYTES));
    let ellipsis = if cut.is_empty() { "" } else { "..." };
    (kept.replace(char::is_control, " ") + ellipsis).into()
}
