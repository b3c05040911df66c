//! From text to a checked tree, and from that and a device to an answer.

use std::sync::Arc;

use aliquot_api::Attribute;
use cel::common::types::CelBool;
use cel::{Context, IdedExpr, Value};

use crate::device::{DEVICE, Device, Reads};
use crate::library::ENV;
use crate::{EvalError, InvalidSelector, check, cost, rewrite, tree};

/// The API server's limit.
const MAX_BYTES: usize = 10 * 1024;

/// How deep the tree may be. A run of `&&` or `||` adds only its logarithm.
const MAX_DEPTH: u16 = 100;

/// The parser and the interpreter both recurse, with huge frames when they are not optimised. They
/// get a stack of their own if the thread's has less than this left for each level.
const STACK_PER_LEVEL: usize = if cfg!(debug_assertions) {
    512 << 10
} else {
    64 << 10
};

pub(crate) struct Program {
    tree: IdedExpr,
    /// The tree's depth as the selector was written, before rewriting.
    depth: usize,
    /// Whether one of its literals is our driver's name.
    pub names_aliquot: bool,
}

impl Program {
    /// Also returns the UUIDs that [`Reads::NAMED_UUID`] stands for.
    pub fn compile(expression: &str) -> Result<(Self, Vec<String>), InvalidSelector> {
        if expression.len() > MAX_BYTES {
            let message = format!("it is longer than {MAX_BYTES} bytes");
            return Err(InvalidSelector::new(message));
        }
        with_stack_for(MAX_DEPTH.into(), || Self::parse(expression))
    }

    fn parse(expression: &str) -> Result<(Self, Vec<String>), InvalidSelector> {
        let parser = ENV.parser().max_recursion_depth(MAX_DEPTH);
        let parser = parser.error_recovery_limit(1);
        let mut tree = parser.parse(expression).map_err(InvalidSelector::syntax)?;
        let depth = tree::depth(&mut tree);
        if depth > MAX_DEPTH.into() {
            return Err(InvalidSelector::too_deep());
        }
        let names_aliquot = check::names_aliquot(&mut tree);
        check::supported(&mut tree)?;
        let named_uuids = rewrite::prepare(&mut tree);
        let program = Self {
            tree,
            depth,
            names_aliquot,
        };
        Ok((program, named_uuids))
    }

    /// The answer for `device`, what was read of it, and the steps that this took.
    pub fn run(&self, device: Device) -> (Result<bool, EvalError>, Reads, usize) {
        let mut context = Context::with_env(Arc::clone(&ENV));
        context.add_variable_as_val(DEVICE, Box::new(device.clone()));
        let evaluate = || Value::resolve_val(&self.tree, &context);
        let (result, spent) = with_stack_for(self.depth, || cost::measure(evaluate));

        let reads = device.reads();
        let limit = if reads.contains(Attribute::Uuid.into()) {
            cost::LIMIT_PER_GPU
        } else {
            cost::LIMIT
        };
        let answer = match result {
            _ if spent > limit => Err(EvalError::new(format!("it costs more than {limit} steps"))),
            Err(error) => Err(EvalError::execution(error)),
            Ok(value) => value
                .downcast_ref::<CelBool>()
                .map(|answer| *answer.inner())
                .ok_or_else(|| {
                    let kind = value.get_type().name();
                    EvalError::new(format!("its result is of type {kind}, not bool"))
                }),
        };
        (answer, reads, cost::OVERHEAD + spent.min(cost::LIMIT))
    }
}

fn with_stack_for<T>(depth: usize, recurse: impl FnOnce() -> T) -> T {
    let bytes = depth * STACK_PER_LEVEL;
    stacker::maybe_grow(bytes, bytes, recurse)
}
