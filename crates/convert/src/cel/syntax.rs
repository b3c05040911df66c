//! Parses CEL with its macros left as calls, and prints it again.

use aliquot_selector::Selector;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, MapEntryExpr, operators as op};
use cel::{Env, IdedExpr};

use super::quote;

/// The parser recurses with huge frames in unoptimised builds. Unused stack pages cost nothing.
const STACK: usize = 64 << 20;

/// Binary operators, from the loosest to the tightest.
const BINARY: [&[(&str, &str)]; 5] = [
    &[(op::LOGICAL_OR, "||")],
    &[(op::LOGICAL_AND, "&&")],
    &[
        (op::EQUALS, "=="),
        (op::NOT_EQUALS, "!="),
        (op::LESS, "<"),
        (op::LESS_EQUALS, "<="),
        (op::GREATER, ">"),
        (op::GREATER_EQUALS, ">="),
        (op::IN, "in"),
    ],
    &[(op::ADD, "+"), (op::SUBSTRACT, "-")],
    &[(op::MULTIPLY, "*"), (op::DIVIDE, "/"), (op::MODULO, "%")],
];

// How tightly the other forms bind. A binary operator's level is its place above, counted from 1.
pub const ANYWHERE: usize = 0;
pub const IN_CONJUNCTION: usize = 2;
const UNARY: usize = BINARY.len() + 1;
const MEMBER: usize = UNARY + 1;

pub fn parse(expression: &str) -> Result<IdedExpr, String> {
    // Compiling first also limits the expression's length and depth.
    Selector::compile(expression).map_err(|error| error.to_string())?;
    let parser = Env::default().parser().max_recursion_depth(u16::MAX / 2);
    let parsed = stacker::grow(STACK, || parser.parse(expression));
    parsed.map_err(|error| error.to_string())
}

pub fn as_string(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

pub fn as_list(node: &IdedExpr) -> Option<&[IdedExpr]> {
    match &node.expr {
        Expr::List(list) => Some(&list.elements),
        _ => None,
    }
}

/// A call's name and operands, the receiver first.
pub fn as_call(node: &IdedExpr) -> Option<(&str, Vec<&IdedExpr>)> {
    let Expr::Call(call) = &node.expr else {
        return None;
    };
    Some((&call.func_name, children(node)))
}

pub fn children(node: &IdedExpr) -> Vec<&IdedExpr> {
    match &node.expr {
        Expr::Call(call) => call
            .target
            .as_deref()
            .into_iter()
            .chain(&call.args)
            .collect(),
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => {
            let entries = map.entries.iter().map(|entry| as_entry(&entry.expr));
            entries
                .flat_map(|entry| [&entry.key, &entry.value])
                .collect()
        }
        Expr::Select(select) => vec![&select.operand],
        _ => Vec::new(),
    }
}

fn as_entry(entry: &EntryExpr) -> &MapEntryExpr {
    match entry {
        EntryExpr::MapEntry(entry) => entry,
        EntryExpr::StructField(_) => unreachable!("a map has no struct's fields"),
    }
}

/// Gives the text that stands in for a node, if any does. It must bind as tightly as `a.b`.
type Substitute<'a> = dyn Fn(&IdedExpr) -> Result<Option<String>, String> + 'a;

pub struct Printer<'a>(pub &'a Substitute<'a>);

impl Printer<'_> {
    /// Prints `node`, in parentheses if it binds less tightly than `level`.
    pub fn print(&self, node: &IdedExpr, level: usize) -> Result<String, String> {
        if let Some(text) = self.0(node)? {
            return Ok(text);
        }
        let (text, own) = match &node.expr {
            Expr::Call(call) => self.call(call)?,
            Expr::Ident(name) => (name.clone(), MEMBER),
            Expr::Literal(value) => {
                let text = literal(value);
                let own = if text.starts_with('-') { UNARY } else { MEMBER };
                (text, own)
            }
            Expr::Select(select) => {
                let operand = self.print(&select.operand, MEMBER)?;
                (format!("{operand}.{}", select.field), MEMBER)
            }
            Expr::List(list) => {
                let elements = self.list(&list.elements, &list.optional_indices)?;
                (format!("[{elements}]"), MEMBER)
            }
            Expr::Map(map) => {
                let entries = map.entries.iter().map(|entry| self.entry(&entry.expr));
                let entries: Vec<_> = entries.collect::<Result<_, _>>()?;
                (format!("{{{}}}", entries.join(", ")), MEMBER)
            }
            Expr::Comprehension(_) | Expr::Struct(_) | Expr::Unspecified => {
                unreachable!("macros are not expanded, and a selector cannot hold a struct")
            }
        };
        Ok(if own < level {
            format!("({text})")
        } else {
            text
        })
    }

    fn call(&self, call: &CallExpr) -> Result<(String, usize), String> {
        let name = call.func_name.as_str();
        let arg = |index: usize, level| self.print(&call.args[index], level);
        for (operators, level) in BINARY.iter().zip(1..) {
            if let Some((_, symbol)) = operators.iter().find(|(own, _)| *own == name) {
                let is_associative = level <= IN_CONJUNCTION;
                let right = arg(1, level + usize::from(!is_associative))?;
                return Ok((format!("{} {symbol} {right}", arg(0, level)?), level));
            }
        }
        let text = match name {
            op::CONDITIONAL => {
                let text = format!("{} ? {} : {}", arg(0, 1)?, arg(1, 1)?, arg(2, ANYWHERE)?);
                return Ok((text, ANYWHERE));
            }
            op::LOGICAL_NOT => return Ok((format!("!{}", arg(0, MEMBER)?), UNARY)),
            op::NEGATE => return Ok((format!("-{}", arg(0, MEMBER)?), UNARY)),
            op::INDEX => format!("{}[{}]", arg(0, MEMBER)?, arg(1, ANYWHERE)?),
            op::OPT_INDEX => format!("{}[?{}]", arg(0, MEMBER)?, arg(1, ANYWHERE)?),
            op::OPT_SELECT => {
                let field = as_string(&call.args[1]).unwrap_or_default();
                format!("{}.?{field}", arg(0, MEMBER)?)
            }
            _ => {
                let target = call.target.as_ref().map(|t| self.print(t, MEMBER));
                let target = target.transpose()?.map_or(String::new(), |t| t + ".");
                format!("{target}{name}({})", self.list(&call.args, &[])?)
            }
        };
        Ok((text, MEMBER))
    }

    fn list(&self, elements: &[IdedExpr], optional: &[usize]) -> Result<String, String> {
        let mut printed = Vec::new();
        for (index, element) in elements.iter().enumerate() {
            let mark = if optional.contains(&index) { "?" } else { "" };
            printed.push(format!("{mark}{}", self.print(element, ANYWHERE)?));
        }
        Ok(printed.join(", "))
    }

    fn entry(&self, entry: &EntryExpr) -> Result<String, String> {
        let entry = as_entry(entry);
        let mark = if entry.optional { "?" } else { "" };
        let (key, value) = (self.print(&entry.key, 1)?, self.print(&entry.value, 1)?);
        Ok(format!("{mark}{key}: {value}"))
    }
}

fn literal(value: &LiteralValue) -> String {
    match value {
        LiteralValue::Boolean(value) => value.inner().to_string(),
        LiteralValue::Bytes(bytes) => format!("b'{}'", bytes.inner().escape_ascii()),
        LiteralValue::Double(value) => format!("{:?}", value.inner()),
        LiteralValue::Int(value) => value.inner().to_string(),
        LiteralValue::Null => "null".into(),
        LiteralValue::String(text) => quote(text.inner()),
        LiteralValue::UInt(value) => format!("{}u", value.inner()),
    }
}
