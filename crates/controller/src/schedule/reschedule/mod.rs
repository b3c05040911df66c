//! Replaces the pods that cannot start as they are, because of their node or their spec.
//!
//! Neither a binding nor a spec can be changed, so such a pod is evicted and its controller makes
//! another. A bound pod is evicted only if its replacement fits in a trial.

mod displaced;
mod missed;
mod replacement;
mod stuck;

pub use self::displaced::Displaced;
pub use self::missed::Missed;
pub use self::stuck::Stuck;
