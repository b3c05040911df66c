//! Regular expressions. As in RE2, `\d`, `\w` and `\b` are ASCII, and a search takes linear time.

use cel::common::types::{CelBool, CelInt, CelList, CelString};
use cel::common::value::Val;
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};
use regex_lite::{Regex, RegexBuilder};

use crate::cost;

/// Each takes the text and then the pattern.
pub(crate) const FUNCTIONS: [&str; 3] = ["matches", "find", "findAll"];

/// A compiled pattern does not report its size, so the first of these limits that it fits stands for
/// that.
const SIZE_LIMITS: [usize; 5] = [1 << 10, 1 << 12, 1 << 14, 1 << 16, 1 << 18];

/// About the size of one state of a compiled pattern.
const STATE_BYTES: usize = 32;

/// A search is charged one step for each state and each this many bytes of text.
const TEXT_PER_STEP: usize = 16;

pub(super) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    use CelString as S;
    add_overload!(env, fn matches: (S, S) -> Result<CelBool>)?;
    add_member_overload!(env, fn matches: (S, S) -> Result<CelBool>)?;
    add_member_overload!(env, fn find: (S, S) -> Result<S>)?;
    add_member_overload!(env, fn find_all: (S, S) -> Result<CelList>)?;
    add_member_overload!(env, fn find_some: (S, S, CelInt) -> Result<CelList>, name = "findAll")
}

pub(crate) fn check(pattern: &str) -> Result<(), String> {
    compile(pattern).map(drop)
}

/// The pattern, and a bound on its states.
fn compile(pattern: &str) -> Result<(Regex, usize), String> {
    let mut problem = String::new();
    for limit in SIZE_LIMITS {
        match RegexBuilder::new(pattern).size_limit(limit).build() {
            Ok(regex) => return Ok((regex, limit / STATE_BYTES)),
            Err(error) => problem = format!("invalid regular expression ({error}): {pattern}"),
        }
    }
    Err(problem)
}

/// Charges for compiling `pattern` and for one search. Returns the cost of each further search.
fn prepare(text: &str, pattern: &str) -> Result<(Regex, usize), ExecutionError> {
    let (regex, states) = compile(pattern).or_else(|problem| {
        cost::charge(SIZE_LIMITS[SIZE_LIMITS.len() - 1] / STATE_BYTES + pattern.len())?;
        Err(ExecutionError::function_error("regex", problem))
    })?;
    let search = states * text.len().div_ceil(TEXT_PER_STEP);
    cost::charge(pattern.len() + states + search)?;
    Ok((regex, search))
}

fn matches(text: &CelString, pattern: &CelString) -> Result<CelBool, ExecutionError> {
    Ok(prepare(text, pattern)?.0.is_match(text).into())
}

fn find(text: &CelString, pattern: &CelString) -> Result<CelString<'static>, ExecutionError> {
    let found = prepare(text, pattern)?.0.find(text);
    Ok(found.map_or("", |found| found.as_str()).to_owned().into())
}

fn find_all(text: &CelString, pattern: &CelString) -> Result<CelList<'static>, ExecutionError> {
    find_some(text, pattern, &CelInt::from(-1))
}

/// Finds up to `limit` matches. A negative `limit` means all of them.
fn find_some(
    text: &CelString,
    pattern: &CelString,
    limit: &CelInt,
) -> Result<CelList<'static>, ExecutionError> {
    let (regex, search) = prepare(text, pattern)?;
    let limit = usize::try_from(*limit.inner()).unwrap_or(usize::MAX);
    let mut all: Vec<Box<dyn Val>> = Vec::new();
    for found in regex.find_iter(text).take(limit) {
        cost::charge(search)?;
        all.push(Box::new(CelString::from(found.as_str().to_owned())));
    }
    Ok(all.into())
}
