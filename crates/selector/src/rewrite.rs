//! Changes a checked tree so that the `cel` crate evaluates it as Kubernetes would, and counts its
//! cost. The functions that it adds start with `@`, so no selector can call them.

use std::mem;

use aliquot_api::Attribute;
use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, ListExpr, LiteralValue, operators};

use crate::{cost, device, library, tree};

/// What the parser calls the loop variable of a `cel.bind`, and the accumulator of the other macros.
const UNUSED: &str = "#unused";
const ACCUMULATOR: &str = "@result";

/// Returns the literals with which the selector compares a UUID.
pub(crate) fn prepare(root: &mut IdedExpr) -> Vec<String> {
    let mut uuids = Vec::new();
    mark_uuid_comparisons(root, &mut uuids);
    defer_alternatives(root);
    meter(root);
    bind_lazily(root);
    uuids
}

/// Marks the places where a UUID is only compared with literals. Otherwise a claim for one GPU by
/// its UUID would be evaluated for every GPU in the cluster.
fn mark_uuid_comparisons(node: &mut IdedExpr, uuids: &mut Vec<String>) {
    if let Expr::Call(call) = &mut node.expr
        && let [left, right] = &mut call.args[..]
    {
        match (call.func_name.as_str(), &right.expr) {
            (operators::IN, Expr::List(list)) => mark_uuid(left, &list.elements, uuids),
            (operators::EQUALS | operators::NOT_EQUALS, _) => {
                mark_uuid(left, std::slice::from_ref(right), uuids);
                mark_uuid(right, std::slice::from_ref(left), uuids);
            }
            _ => {}
        }
    }
    for child in tree::children(node) {
        mark_uuid_comparisons(child, uuids);
    }
}

fn mark_uuid(operand: &mut IdedExpr, others: &[IdedExpr], uuids: &mut Vec<String>) {
    let literals: Option<Vec<_>> = others.iter().map(tree::as_string).collect();
    if let (Expr::Select(select), Some(literals)) = (&mut operand.expr, literals)
        && select.field == Attribute::Uuid.name().1
    {
        tree::wrap(&mut select.operand, device::ONLY_COMPARED);
        uuids.extend(literals.into_iter().map(String::from));
    }
}

/// Kubernetes evaluates the argument of `or` and `orValue` only if the optional is empty.
fn defer_alternatives(node: &mut IdedExpr) {
    const OPTIONAL: &str = "@optional";
    tree::children(node)
        .into_iter()
        .for_each(defer_alternatives);
    let Expr::Call(call) = &mut node.expr else {
        return;
    };
    let optional = || tree::node(Expr::Ident(OPTIONAL.into()));
    let present = match call.func_name.as_str() {
        "or" => optional(),
        "orValue" => tree::method(optional(), "value"),
        _ => return,
    };
    let (Some(target), Some(absent)) = (call.target.take(), call.args.pop()) else {
        unreachable!("the check lets through only the method with one argument");
    };
    let choice = vec![tree::method(optional(), "hasValue"), present, absent];
    *node = tree::node(Expr::Comprehension(Box::new(ComprehensionExpr {
        iter_var: UNUSED.into(),
        accu_var: OPTIONAL.into(),
        accu_init: *target,
        result: tree::call(operators::CONDITIONAL, choice),
        ..ComprehensionExpr::default()
    })));
}

/// Charges each value by its size as it is produced, which covers whatever later reads or copies it.
///
/// A macro's own steps are left unwrapped, since the interpreter recognises their shape and appends
/// in place.
fn meter(node: &mut IdedExpr) {
    let is_accumulator = |node: &IdedExpr| tree::as_name(node) == Some(ACCUMULATOR);
    if let Expr::Call(step) = &mut node.expr
        && step.args.iter().any(is_accumulator)
    {
        for arg in step.args.iter_mut().filter(|arg| !is_accumulator(arg)) {
            match &mut arg.expr {
                Expr::List(appended) => appended.elements.iter_mut().for_each(meter),
                _ => meter(arg),
            }
        }
        return;
    }
    tree::children(node).into_iter().for_each(meter);
    match &mut node.expr {
        Expr::Call(call) => redirect(call),
        Expr::Ident(name) if name == ACCUMULATOR => return,
        Expr::Literal(LiteralValue::String(_) | LiteralValue::Bytes(_)) => {}
        Expr::Literal(_) => return,
        _ => {}
    }
    tree::wrap(node, cost::METER);
}

fn redirect(call: &mut CallExpr) {
    if call.func_name == operators::EQUALS {
        call.func_name = library::EQUALS.into();
    } else if cost::QUADRATIC_FUNCTIONS.contains(&call.func_name.as_str()) {
        let name = mem::replace(&mut call.func_name, cost::QUADRATIC.into());
        let name = tree::node(Expr::Literal(LiteralValue::String(name.into())));
        let target = call.target.take().map(|target| *target);
        call.args.splice(..0, [name].into_iter().chain(target));
    }
}

/// Kubernetes evaluates a bound value at its first use, so an error in an unused one is no error.
/// Only the slots of `cel.@block` work that way here. A block hides the outer blocks' slots below
/// its own length, so each binding takes the slot above those inside it.
///
/// Returns how many slots are taken.
fn bind_lazily(node: &mut IdedExpr) -> usize {
    let inside = tree::children(node).into_iter().map(bind_lazily);
    let slot = inside.max().unwrap_or(0);
    match &mut node.expr {
        Expr::Comprehension(bind) if bind.iter_var == UNUSED => {
            let mut bind: ComprehensionExpr = mem::take(bind);
            rename(&mut bind.result, &bind.accu_var, &format!("@index{slot}"));
            let mut slots = vec![IdedExpr::default(); slot];
            slots.push(bind.accu_init);
            let slots = tree::node(Expr::List(ListExpr::new(slots)));
            *node = tree::call("cel.@block", vec![slots, bind.result]);
            slot + 1
        }
        _ => slot,
    }
}

fn rename(node: &mut IdedExpr, from: &str, to: &str) {
    match &mut node.expr {
        Expr::Ident(name) if name == from => *name = to.into(),
        Expr::Comprehension(fold)
            if fold.iter_var == from || fold.iter_var2.as_deref() == Some(from) =>
        {
            rename(&mut fold.iter_range, from, to);
        }
        _ => {
            for child in tree::children(node) {
                rename(child, from, to);
            }
        }
    }
}
