//! Kubernetes' quantity library.

use aliquot_api::Quantity;
use cel::common::types::{CelBool, CelDouble, CelInt, CelString};
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CelQuantity(pub Quantity);

super::ordered_type!(CelQuantity, "kubernetes.Quantity");

const NANOS: i128 = 1_000_000_000;

pub(super) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    use CelQuantity as Q;
    add_overload!(env, fn quantity: (CelString) -> Result<Q>)?;
    add_overload!(env, fn is_quantity: (CelString) -> CelBool)?;
    // Kubernetes documents `sign` as a method but declares it as a function, so both work.
    add_overload!(env, fn sign: (Q) -> CelInt)?;
    add_member_overload!(env, fn sign: (Q) -> CelInt)?;
    add_member_overload!(env, fn is_integer: (Q) -> CelBool)?;
    add_member_overload!(env, fn as_integer: (Q) -> Result<CelInt>)?;
    add_member_overload!(env, fn as_approximate_float: (Q) -> CelDouble)?;
    add_member_overload!(env, fn add: (Q, Q) -> Result<Q>)?;
    add_member_overload!(env, fn add_int: (Q, CelInt) -> Result<Q>, name = "add")?;
    add_member_overload!(env, fn sub: (Q, Q) -> Result<Q>)?;
    add_member_overload!(env, fn sub_int: (Q, CelInt) -> Result<Q>, name = "sub")?;
    register_comparisons(env)
}

fn quantity(text: &CelString) -> Result<CelQuantity, ExecutionError> {
    let text = text.inner();
    let invalid = |error| ExecutionError::function_error("quantity", format!("{text:?} {error}"));
    text.parse().map(CelQuantity).map_err(invalid)
}

fn is_quantity(text: &CelString) -> CelBool {
    quantity(text).is_ok().into()
}

fn sign(this: &CelQuantity) -> CelInt {
    super::int(this.0.nanos().signum())
}

fn is_integer(this: &CelQuantity) -> CelBool {
    as_integer(this).is_ok().into()
}

fn as_integer(this: &CelQuantity) -> Result<CelInt, ExecutionError> {
    match i64::try_from(this.0.nanos() / NANOS) {
        Ok(whole) if this.0.nanos() % NANOS == 0 => Ok(whole.into()),
        _ => {
            let problem = "the quantity is not a 64-bit integer";
            Err(ExecutionError::function_error("asInteger", problem))
        }
    }
}

fn as_approximate_float(this: &CelQuantity) -> CelDouble {
    let (whole, nanos) = (this.0.nanos() / NANOS, this.0.nanos() % NANOS);
    (whole as f64 + nanos as f64 / NANOS as f64).into()
}

fn add(this: &CelQuantity, other: &CelQuantity) -> Result<CelQuantity, ExecutionError> {
    checked("add", this.0.nanos().checked_add(other.0.nanos()))
}

fn sub(this: &CelQuantity, other: &CelQuantity) -> Result<CelQuantity, ExecutionError> {
    checked("sub", this.0.nanos().checked_sub(other.0.nanos()))
}

fn add_int(this: &CelQuantity, other: &CelInt) -> Result<CelQuantity, ExecutionError> {
    add(this, &CelQuantity((*other.inner()).into()))
}

fn sub_int(this: &CelQuantity, other: &CelInt) -> Result<CelQuantity, ExecutionError> {
    sub(this, &CelQuantity((*other.inner()).into()))
}

fn checked(function: &str, nanos: Option<i128>) -> Result<CelQuantity, ExecutionError> {
    let overflow = || ExecutionError::function_error(function, "the result is too large");
    let nanos = nanos.ok_or_else(overflow)?;
    Ok(CelQuantity(Quantity::from_nanos(nanos)))
}
