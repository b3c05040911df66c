//! Refuses a selector that names anything unsupported. At run time, `||` could hide that error.

use std::sync::Arc;

use aliquot_api::DRIVER;
use cel::common::ast::{CallExpr, Expr};
use cel::{Context, IdedExpr, Value};

use crate::device::{DEVICE, FIELDS};
use crate::library::{ENV, regex};
use crate::{InvalidSelector, tree};

pub(crate) fn names_aliquot(node: &mut IdedExpr) -> bool {
    tree::as_string(node) == Some(DRIVER) || tree::children(node).into_iter().any(names_aliquot)
}

/// Checks the tree. It also joins each namespace to its function, so that every call that still has
/// a target is a method.
pub(crate) fn supported(root: &mut IdedExpr) -> Result<(), InvalidSelector> {
    check(root, &mut Vec::new()).map_err(InvalidSelector::new)
}

fn check(node: &mut IdedExpr, variables: &mut Vec<String>) -> Result<(), String> {
    let is_device = |node: &IdedExpr| {
        tree::as_name(node) == Some(DEVICE) && !variables.iter().any(|name| name == DEVICE)
    };
    match &mut node.expr {
        Expr::Ident(name) if name != DEVICE && !variables.contains(name) => {
            let name = name.clone();
            if !is_type(node) {
                return Err(format!("there is no variable {name}"));
            }
        }
        Expr::Select(select) if is_device(&select.operand) && !FIELDS.contains(&&*select.field) => {
            return Err(format!("device has no field {}", select.field));
        }
        Expr::Call(call) => check_call(call)?,
        Expr::Struct(message) => return Err(format!("there is no type {}", message.type_name)),
        Expr::Comprehension(fold) => {
            check(&mut fold.iter_range, variables)?;
            check(&mut fold.accu_init, variables)?;
            let outer = variables.len();
            variables.extend([fold.accu_var.clone(), fold.iter_var.clone()]);
            variables.extend(fold.iter_var2.clone());
            for part in [&mut fold.loop_cond, &mut fold.loop_step, &mut fold.result] {
                check(part, variables)?;
            }
            variables.truncate(outer);
            return Ok(());
        }
        _ => {}
    }
    let mut children = tree::children(node).into_iter();
    children.try_for_each(|child| check(child, variables))
}

fn is_type(name: &IdedExpr) -> bool {
    Value::resolve_val(name, &Context::with_env(Arc::clone(&ENV))).is_ok()
}

fn check_call(call: &mut CallExpr) -> Result<(), String> {
    let namespace = call.target.as_deref().and_then(tree::as_name);
    let qualified = namespace.map(|namespace| format!("{namespace}.{}", call.func_name));
    if let Some(qualified) = qualified.filter(|name| ENV.function(name).is_some()) {
        call.func_name = qualified;
        call.target = None;
    }

    let name = &call.func_name;
    // Operators and the macros' internal functions have names that no selector can spell.
    if name.contains(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c)) {
        return Ok(());
    }
    let is_method = call.target.is_some();
    let operands = call.args.len() + usize::from(is_method);
    let function = ENV.function(name);
    let function = function.ok_or_else(|| format!("the function {name} is not supported"))?;
    if !function
        .overloads()
        .any(|form| form.is_member_function() == is_method && form.arg_types().len() == operands)
    {
        return Err(format!("the function {name} cannot be called like this"));
    }

    let pattern = call.args.get(usize::from(!is_method));
    match pattern.and_then(tree::as_string) {
        Some(pattern) if regex::FUNCTIONS.contains(&name.as_str()) => regex::check(pattern),
        _ => Ok(()),
    }
}
