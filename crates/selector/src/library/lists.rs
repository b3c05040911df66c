//! Kubernetes' list library, and the list methods of CEL's optional values.

use std::cmp::Ordering;

use cel::common::functions::Function;
use cel::common::types::{CelBool, CelInt, CelList, CelOptional, DYN_TYPE, LIST_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use super::{Args, Outcome, arg, int};

pub(super) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    let methods: [(&str, Function); 6] = [
        ("isSorted", is_sorted),
        ("sum", sum),
        ("min", |args| extreme("min", Ordering::Less, args)),
        ("max", |args| extreme("max", Ordering::Greater, args)),
        ("first", |args| optional(items(&args)?.next())),
        ("last", |args| optional(items(&args)?.next_back())),
    ];
    for (name, method) in methods {
        env.add_member_overload(name, &format!("list.{name}"), LIST_TYPE, vec![], method)?;
    }
    let searches: [(&str, Function); 2] = [
        ("indexOf", |args| index(positions(&args)?.first())),
        ("lastIndexOf", |args| index(positions(&args)?.last())),
    ];
    for (name, method) in searches {
        let id = format!("list.{name}");
        env.add_member_overload(name, &id, LIST_TYPE, vec![DYN_TYPE], method)?;
    }
    Ok(())
}

fn items<'a, 'v>(
    args: &'a Args<'_, 'v>,
) -> Result<impl DoubleEndedIterator<Item = &'a (dyn Val + 'v)>, ExecutionError> {
    Ok(arg::<CelList>(&args[0])?.inner().iter().map(Box::as_ref))
}

fn is_sorted<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    for (item, next) in items(&args)?.zip(items(&args)?.skip(1)) {
        if compare("isSorted", item, next)?.is_gt() {
            return Ok(CowVal::owned(CelBool::from(false)));
        }
    }
    Ok(CowVal::owned(CelBool::from(true)))
}

fn sum<'b, 'v>(args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    use cel::common::types::Kind::{Double, Int, UInt};
    let mut total: Option<Box<dyn Val + 'v>> = None;
    for item in items(&args)? {
        let is_number = matches!(item.get_type().kind(), Int | UInt | Double);
        let adder = item.as_adder().filter(|_| is_number);
        let adder = adder.ok_or_else(|| unsuitable("sum", item))?;
        total = Some(match total {
            Some(total) => adder.add(total.as_ref())?.into_owned(),
            None => item.clone_as_boxed(),
        });
    }
    Ok(total.map_or_else(|| CowVal::owned(CelInt::from(0)), CowVal::Owned))
}

fn extreme<'b, 'v>(name: &str, side: Ordering, args: Args<'b, 'v>) -> Outcome<'b, 'v> {
    let mut items = items(&args)?;
    let empty = || ExecutionError::function_error(name, "the list is empty");
    let mut best = items.next().ok_or_else(empty)?;
    for item in items {
        if compare(name, item, best)? == side {
            best = item;
        }
    }
    Ok(CowVal::Owned(best.clone_as_boxed()))
}

fn optional<'b, 'v>(item: Option<&(dyn Val + 'v)>) -> Outcome<'b, 'v> {
    let item = item.map(Val::clone_as_boxed);
    Ok(CowVal::owned(
        item.map_or_else(CelOptional::none, CelOptional::of),
    ))
}

fn positions(args: &Args) -> Result<Vec<usize>, ExecutionError> {
    let items = items(args)?.enumerate();
    let equal = items.filter(|(_, item)| item.equals(args[1].as_ref()));
    Ok(equal.map(|(position, _)| position).collect())
}

fn index<'b, 'v>(position: Option<&usize>) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(position.map_or(int(-1), |at| int(*at))))
}

fn compare(function: &str, left: &dyn Val, right: &dyn Val) -> Result<Ordering, ExecutionError> {
    let comparer = left.as_comparer();
    comparer
        .ok_or_else(|| unsuitable(function, left))?
        .compare(right)
}

fn unsuitable(function: &str, item: &dyn Val) -> ExecutionError {
    let list = format!("list({})", item.get_type().name());
    ExecutionError::no_such_member_overload(function, vec![list])
}
