//! The budget of one evaluation, in steps. A step is one small value, or eight bytes of text.
//!
//! The count is thread-local because the interpreter hands its functions nothing but arguments.

use std::cell::Cell;

use cel::common::types::{CelBytes, CelList, CelMap, CelOptional, CelString, DYN_TYPE};
use cel::common::value::Val;
use cel::{DeclarationError, Env, ExecutionError};

use crate::library::{Args, ENV, Outcome, Semver, arg};

/// The steps that one evaluation may take, which is a few milliseconds' work. An ordinary selector
/// takes under 100.
pub(crate) const LIMIT: usize = 100_000;

/// The limit for a selector that inspects parts of UUIDs, and so is evaluated for every GPU in the
/// cluster.
pub(crate) const LIMIT_PER_GPU: usize = 20_000;

/// The steps that every evaluation is charged for starting.
pub(crate) const OVERHEAD: usize = 30;

/// The steps that a cached answer is charged.
pub(crate) const LOOKUP: usize = 2;

const BYTES_PER_STEP: usize = 8;

/// `@meter(value)` charges for the value and returns it.
pub(crate) const METER: &str = "@meter";

/// `@quadratic(name, operands...)` charges for the worst case before it calls the function.
pub(crate) const QUADRATIC: &str = "@quadratic";

/// The functions whose work or result can reach the product of their operands' sizes.
pub(crate) const QUADRATIC_FUNCTIONS: [&str; 8] = [
    "distinct",
    "indexOf",
    "join",
    "lastIndexOf",
    "replace",
    "sets.contains",
    "sets.equivalent",
    "sets.intersects",
];

thread_local! {
    static SPENT: Cell<usize> = const { Cell::new(0) };
}

/// Runs one evaluation, and returns its steps too.
pub(crate) fn measure<T>(evaluate: impl FnOnce() -> T) -> (T, usize) {
    SPENT.set(0);
    (evaluate(), SPENT.get())
}

/// Charges `steps`. Over the limit, it fails with the one error that `||`, `&&` and the macros do
/// not absorb.
pub(crate) fn charge(steps: usize) -> Result<(), ExecutionError> {
    SPENT.set(SPENT.get().saturating_add(steps));
    if SPENT.get() > LIMIT {
        return Err(ExecutionError::Interrupted);
    }
    Ok(())
}

pub(crate) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload(METER, METER, vec![DYN_TYPE], meter)?;
    for count in 2..=5 {
        let args = (0..count).map(|_| DYN_TYPE).collect::<Vec<_>>();
        env.add_overload(QUADRATIC, &count.to_string(), args, quadratic)?;
    }
    Ok(())
}

fn meter<'b, 'v>(mut args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let value = args.swap_remove(0);
    charge(size(value.as_ref()))?;
    Ok(value)
}

fn quadratic<'b, 'v>(mut args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let name = args.remove(0);
    let name = arg::<CelString>(&name)?.inner();
    let first = size(args[0].as_ref());
    let others = args[1..].iter().map(|value| size(value.as_ref())).max();
    let second = others.unwrap_or(if name == "distinct" { first } else { 1 });
    charge(
        first
            .saturating_mul(second)
            .saturating_mul(BYTES_PER_STEP / 2),
    )?;

    let is_method = !name.contains('.');
    let function = ENV.function(name);
    match function.and_then(|function| function.find_overload(is_method, &args)) {
        Some(function) => function(args),
        None => {
            let types = args.iter().map(|value| value.get_type().name().into());
            Err(ExecutionError::no_such_overload(name, types.collect()))
        }
    }
}

fn size(value: &dyn Val) -> usize {
    1 + if let Some(text) = value.downcast_ref::<CelString>() {
        text.inner().len() / BYTES_PER_STEP
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        bytes.inner().len() / BYTES_PER_STEP
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().map(|item| size(item.as_ref())).sum()
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        let entries = map.inner().iter();
        entries
            .map(|(k, v)| size(k.inner()) + size(v.as_ref()))
            .sum()
    } else if let Some(optional) = value.downcast_ref::<CelOptional>() {
        optional.option().map_or(0, size)
    } else if let Some(version) = value.downcast_ref::<Semver>() {
        version.text_len() / BYTES_PER_STEP
    } else {
        0
    }
}
