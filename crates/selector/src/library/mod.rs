//! The functions that selectors may call: those of Kubernetes' CEL environment.

mod lists;
mod quantity;
pub(crate) mod regex;
mod semver;

use std::sync::{Arc, LazyLock};

use cel::common::types::{CelBool, CelInt, DYN_TYPE, Kind};
use cel::common::value::{CowVal, FromVal, Val};
use cel::extensions::{self, Lists};
use cel::{DeclarationError, Env, ExecutionError};

pub(crate) use self::quantity::CelQuantity;
pub(crate) use self::semver::Semver;
use crate::{cost, device};

/// Stands in for `==`.
pub(crate) const EQUALS: &str = "@equals";

/// A call's operands, the receiver first. The interpreter has matched them to the declaration.
pub(crate) type Args<'b, 'v> = Vec<CowVal<'b, 'v>>;
pub(crate) type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

pub(crate) static ENV: LazyLock<Arc<Env>> =
    LazyLock::new(|| Arc::new(environment().expect("no two functions have one signature")));

fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.add_library(Lists::default().with_max_range_size(cost::LIMIT))?;
    for register in [
        extensions::bindings,
        extensions::network,
        extensions::sets,
        extensions::strings,
        extensions::two_var_comprehensions,
        lists::register,
        quantity::register,
        regex::register,
        semver::register,
        cost::register,
        device::register,
    ] {
        register(&mut env)?;
    }
    env.add_overload(EQUALS, EQUALS, vec![DYN_TYPE, DYN_TYPE], equals)?;
    Ok(env)
}

/// In Kubernetes `version == "9.0.0"` is an error, which tells the user more than `false` would.
fn equals<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let (left, right) = (args[0].as_ref(), args[1].as_ref());
    let strict = [Semver::cel_type(), CelQuantity::cel_type()].contains(&left.get_type());
    if strict && left.get_type() != right.get_type() && right.get_type().kind() != Kind::NullType {
        let types = [left, right].map(|value| value.get_type().name().into());
        return Err(ExecutionError::no_such_overload("_==_", types.into()));
    }
    Ok(CowVal::owned(CelBool::from(left.equals(right))))
}

pub(crate) fn arg<'a, 'v, T: FromVal<'a, 'v> + Val>(
    value: &'a CowVal<'_, 'v>,
) -> Result<&'a T, ExecutionError> {
    let mismatch = || ExecutionError::UnexpectedType {
        got: value.get_type().name().into(),
        want: T::cel_type().name().into(),
    };
    value.as_ref().downcast_ref().ok_or_else(mismatch)
}

pub(crate) fn int(number: impl TryInto<i64>) -> CelInt {
    number.try_into().unwrap_or(i64::MAX).into()
}

/// Makes an ordered Rust type a CEL type, and defines `register_comparisons` for its methods.
macro_rules! ordered_type {
    ($type:ty, $name:literal) => {
        impl cel::common::value::StaticVal for $type {}

        impl cel::common::value::Val for $type {
            fn get_type(&self) -> &cel::common::types::Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static cel::common::types::Type {
                use cel::common::types::{Kind, Type};
                static TYPE: Type = Type::simple_type(Kind::Opaque, $name);
                &TYPE
            }

            fn equals(&self, other: &dyn cel::common::value::Val) -> bool {
                other.downcast_ref() == Some(self)
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn cel::common::value::Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn std::any::Any> {
                Some(self)
            }
        }

        fn register_comparisons(env: &mut Env) -> Result<(), DeclarationError> {
            fn compare_to(this: &$type, other: &$type) -> CelInt {
                (this.cmp(other) as i64).into()
            }
            fn is_greater_than(this: &$type, other: &$type) -> CelBool {
                (this > other).into()
            }
            fn is_less_than(this: &$type, other: &$type) -> CelBool {
                (this < other).into()
            }
            cel::add_member_overload!(env, fn compare_to: ($type, $type) -> CelInt)?;
            cel::add_member_overload!(env, fn is_greater_than: ($type, $type) -> CelBool)?;
            cel::add_member_overload!(env, fn is_less_than: ($type, $type) -> CelBool)
        }
    };
}
use ordered_type;
