//! Tells a pod's owner why it has no GPUs. A pod that never had to wait costs no write.

use std::collections::HashMap;

use crate::model::{Condition, Failure, Key, Pod, Reason, Write};
use crate::work::Work;

#[derive(Default)]
pub struct Conditions {
    /// This has only the pods whose condition this leader has written.
    pods: HashMap<Key, Entry>,
}

/// A pod has one write under way at a time, so its writes cannot land out of order.
#[derive(derive_new::new)]
struct Entry {
    written: Option<Condition>,
    wanted: Condition,
    is_writing: bool,
}

impl Conditions {
    pub fn set_waiting(&mut self, pod: &Pod, reason: Reason, message: String, work: &mut Work) {
        let condition = Condition::new(false, reason.to_string(), message);
        self.set(pod, condition, work);
    }

    pub fn set_allocated(&mut self, pod: &Pod, work: &mut Work) {
        let says_waiting = pod.condition.as_ref().is_some_and(|it| !it.allocated);
        if says_waiting || self.pods.contains_key(&pod.key) {
            let message = "the pod's claims have their GPUs".into();
            self.set(pod, Condition::new(true, "Allocated".into(), message), work);
        }
    }

    pub fn written(&mut self, pod: &Pod, result: Result<Condition, Failure>, work: &mut Work) {
        if let Some(mut entry) = self.pods.remove(&pod.key) {
            entry.is_writing = false;
            entry.written = result.ok().or(entry.written);
            self.store(pod, entry, work);
        }
    }

    pub fn forget(&mut self, pod: &Key) {
        self.pods.remove(pod);
    }

    fn set(&mut self, pod: &Pod, wanted: Condition, work: &mut Work) {
        let (written, is_writing) = match self.pods.remove(&pod.key) {
            Some(entry) => (entry.written, entry.is_writing),
            None => (pod.condition.clone(), false),
        };
        self.store(pod, Entry::new(written, wanted, is_writing), work);
    }

    fn store(&mut self, pod: &Pod, mut entry: Entry, work: &mut Work) {
        if !entry.is_writing && entry.written.as_ref() != Some(&entry.wanted) {
            entry.is_writing = true;
            let (written, wanted) = (entry.written.as_ref(), entry.wanted.clone());
            let new_reason = written.is_none_or(|it| it.reason != wanted.reason);
            let write = Write::SetCondition(pod.reference(), wanted, new_reason);
            work.writes.push(write);
        }
        self.pods.insert(pod.key.clone(), entry);
    }
}
