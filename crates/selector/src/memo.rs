//! Caches a selector's answers, by the values that it has read.
//!
//! Evaluation is deterministic. So if a GPU equals another in every value that was read of that one,
//! it gets the same answer.

use aliquot_api::{Attribute, AttributeValue, Driver, Gpu};
use foldhash::{HashMap, HashSet};

use crate::EvalError;
use crate::device::Reads;

/// More answers than a cluster has kinds of GPU. Only a selector that inspects parts of UUIDs
/// reaches this.
const MAX_ANSWERS: usize = 512;

#[derive(Default)]
pub(crate) struct Memo {
    /// Everything that any evaluation has read. Keys are made of these values.
    reads: Reads,
    /// The UUIDs that the selector compares with. To those comparisons, all other UUIDs look the
    /// same.
    named_uuids: HashSet<String>,
    answers: HashMap<Vec<u8>, Result<bool, EvalError>>,
    /// A reused buffer, so that a lookup allocates nothing.
    key: Vec<u8>,
}

impl Memo {
    pub fn new(named_uuids: &[String]) -> Self {
        Self {
            named_uuids: named_uuids.iter().cloned().collect(),
            ..Self::default()
        }
    }

    pub fn get(&mut self, driver: &Driver, gpu: &Gpu) -> Option<Result<bool, EvalError>> {
        self.write_key(driver, gpu);
        self.answers.get(&self.key).cloned()
    }

    pub fn insert(
        &mut self,
        driver: &Driver,
        gpu: &Gpu,
        reads: Reads,
        answer: Result<bool, EvalError>,
    ) {
        if !self.reads.contains(reads) || self.answers.len() >= MAX_ANSWERS {
            self.reads = self.reads.with(reads);
            self.answers.clear();
        }
        self.write_key(driver, gpu);
        self.answers.insert(self.key.clone(), answer);
    }

    pub fn has_taken_uuid_apart(&self) -> bool {
        self.reads.contains(Attribute::Uuid.into())
    }

    fn write_key(&mut self, driver: &Driver, gpu: &Gpu) {
        /// Ends each value. No UTF-8 text holds it, and numbers have a fixed length.
        const END: u8 = 0xff;
        /// Stands for an attribute that the GPU lacks. Values that it has start otherwise.
        const ABSENT: u8 = 0;

        let key = &mut self.key;
        key.clear();
        for attribute in self.reads.attributes() {
            let Some(value) = attribute.of(driver, gpu) else {
                key.push(ABSENT);
                continue;
            };
            key.push(!ABSENT);
            match value {
                AttributeValue::String(text) => key.extend(text.as_bytes()),
                AttributeValue::Int(number) => key.extend(number.to_ne_bytes()),
                AttributeValue::Version(parts) => {
                    key.extend(parts.map(u64::to_ne_bytes).as_flattened());
                }
            }
            key.push(END);
        }
        if self.reads.contains(Reads::MEMORY) {
            key.extend(gpu.memory.as_mib().to_ne_bytes());
            key.extend(gpu.bookable_memory.as_mib().to_ne_bytes());
        }
        if self.reads.contains(Reads::NAMED_UUID) && self.named_uuids.contains(gpu.uuid.as_str()) {
            key.extend(gpu.uuid.as_str().as_bytes());
            key.push(END);
        }
    }
}
