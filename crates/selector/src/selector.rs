//! A compiled selector, which says whether it matches a GPU, and whether its class is meant for
//! Aliquot.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use aliquot_api::{DRIVER, Driver, Gpu};

use crate::device::{Device, Reads};
use crate::memo::Memo;
use crate::program::Program;
use crate::{EvalError, InvalidSelector, cost};

/// A driver name that is very close to Aliquot's, so that `startsWith("gpu.")` does not count as
/// selecting Aliquot.
const OTHER_DRIVER: &str = "gpu.example.dev";

/// A compiled selector. Clones share their memo. Two are equal if their text is.
#[derive(Clone)]
pub struct Selector(Arc<Compiled>);

struct Compiled {
    expression: String,
    program: Program,
    named_uuids: Vec<String>,
    /// The answer, once it is known not to depend on the GPU. That is usual for a DeviceClass's
    /// selector.
    constant: OnceLock<Result<bool, EvalError>>,
    memo: Mutex<Memo>,
    targets_aliquot: OnceLock<bool>,
}

impl Selector {
    pub fn compile(expression: &str) -> Result<Self, InvalidSelector> {
        let (program, named_uuids) = Program::compile(expression)?;
        Ok(Self(Arc::new(Compiled {
            expression: expression.into(),
            program,
            constant: OnceLock::new(),
            memo: Mutex::new(Memo::new(&named_uuids)),
            named_uuids,
            targets_aliquot: OnceLock::new(),
        })))
    }

    pub fn expression(&self) -> &str {
        &self.0.expression
    }

    /// Whether the selector accepts `gpu`. GPUs that agree in all that it reads are evaluated once.
    pub fn matches(&self, driver: &Driver, gpu: &Gpu) -> Result<bool, EvalError> {
        self.matches_with_cost(driver, gpu).0
    }

    /// Like [`Self::matches`], but also returns the steps that this call took, each some tens of
    /// nanoseconds.
    pub fn matches_with_cost(
        &self,
        driver: &Driver,
        gpu: &Gpu,
    ) -> (Result<bool, EvalError>, usize) {
        let constant = self.0.constant.get().cloned();
        if let Some(answer) = constant.or_else(|| self.memo().get(driver, gpu)) {
            return (answer, cost::LOOKUP);
        }
        let (answer, reads, steps) = self.0.program.run(Device::of(driver, gpu));
        if reads == Reads::NONE {
            self.0.constant.get_or_init(|| answer.clone());
        } else {
            self.memo().insert(driver, gpu, reads, answer.clone());
        }
        (answer, steps)
    }

    /// The literals with which it compares a GPU's UUID.
    pub fn named_uuids(&self) -> impl Iterator<Item = &str> {
        self.0.named_uuids.iter().map(String::as_str)
    }

    /// Whether any answer so far has depended on a GPU's UUID, other than by comparing it with
    /// [`Self::named_uuids`].
    pub fn has_taken_uuid_apart(&self) -> bool {
        self.memo().has_taken_uuid_apart()
    }

    /// Whether a DeviceClass with this selector is meant for Aliquot: it can be true of one of our
    /// GPUs, and it either spells out our name or cannot be true of another driver's device.
    pub fn targets_aliquot(&self) -> bool {
        let program = &self.0.program;
        let may_accept = |driver| match program.run(Device::unknown(driver)) {
            (Ok(accepted), ..) => accepted,
            (Err(_), reads, _) => reads != Reads::NONE,
        };
        let decide = || may_accept(DRIVER) && (program.names_aliquot || !may_accept(OTHER_DRIVER));
        *self.0.targets_aliquot.get_or_init(decide)
    }

    fn memo(&self) -> MutexGuard<'_, Memo> {
        self.0.memo.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Selector").field(&self.expression()).finish()
    }
}

impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.expression() == other.expression()
    }
}

impl Eq for Selector {}

impl Hash for Selector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.expression().hash(state);
    }
}
