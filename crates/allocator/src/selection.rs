//! Which GPUs of each node a list of selectors matches, kept until the node's hardware changes.

use std::collections::BTreeSet;

use aliquot_selector::Selector;
use foldhash::HashMap;

use crate::effort::Meter;
use crate::fingerprint::fingerprint;
use crate::gpu_set::GpuSet;
use crate::node_info::NodeInfo;
use crate::{Node, NodeId};

/// How many lists are remembered. Each takes 120 KB at 5,000 nodes.
const MAX_LISTS: usize = 128;

#[derive(Debug, Default)]
pub(crate) struct Selections {
    ids: HashMap<Vec<Selector>, SelectionId>,
    lists: Vec<List>,
    pub meter: Meter,
}

/// Valid until the next [`Selections::trim`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct SelectionId(usize);

#[derive(Debug)]
struct List {
    selectors: Vec<Selector>,
    /// The result for each node, by its index.
    verdicts: Vec<Option<Verdict>>,
    /// The results by [`NodeInfo::signature`], so that a new list is evaluated once for all nodes
    /// with the same hardware.
    by_signature: HashMap<u64, Verdict>,
    /// The [`fingerprint`] of each UUID that the selectors name. A node that has one may differ from
    /// others with its signature. A collision costs only an evaluation.
    named: BTreeSet<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Verdict {
    pub matched: GpuSet,
    pub failed: GpuSet,
}

impl Selections {
    pub fn id(&mut self, selectors: &[Selector]) -> SelectionId {
        if let Some(id) = self.ids.get(selectors) {
            return *id;
        }
        let id = SelectionId(self.lists.len());
        self.ids.insert(selectors.to_vec(), id);
        self.lists.push(List {
            selectors: selectors.to_vec(),
            verdicts: Vec::new(),
            by_signature: HashMap::default(),
            named: selectors
                .iter()
                .flat_map(Selector::named_uuids)
                .map(fingerprint)
                .collect(),
        });
        id
    }

    /// Which of the node's GPUs the list matches. Once the query's steps are spent, the selectors
    /// fail on any node that they have not seen.
    #[inline]
    pub fn verdict(&mut self, list: SelectionId, id: NodeId, info: &NodeInfo) -> Verdict {
        let list = &mut self.lists[list.0];
        match list.verdicts.get(id.index()) {
            Some(Some(verdict)) => *verdict,
            _ => (list.evaluate(id, info, &mut self.meter)).unwrap_or(Verdict {
                matched: GpuSet::EMPTY,
                failed: info.node.all(),
            }),
        }
    }

    pub fn forget(&mut self, id: NodeId) {
        for list in &mut self.lists {
            if let Some(verdict) = list.verdicts.get_mut(id.index()) {
                *verdict = None;
            }
        }
    }

    /// Starts afresh if too many lists have been seen.
    pub fn trim(&mut self) {
        if self.lists.len() > MAX_LISTS {
            self.ids.clear();
            self.lists.clear();
        }
    }
}

impl List {
    fn evaluate(&mut self, id: NodeId, info: &NodeInfo, meter: &mut Meter) -> Option<Verdict> {
        let is_named =
            !self.named.is_empty() && info.uuids.iter().any(|uuid| self.named.contains(uuid));
        let verdict = match self.by_signature.get(&info.signature) {
            _ if is_named => self.run(&info.node, meter)?,
            Some(verdict) => *verdict,
            None => {
                let verdict = self.run(&info.node, meter)?;
                if !self.selectors.iter().any(Selector::has_taken_uuid_apart) {
                    self.by_signature.insert(info.signature, verdict);
                }
                verdict
            }
        };
        if self.verdicts.len() <= id.index() {
            self.verdicts.resize(id.index() + 1, None);
        }
        self.verdicts[id.index()] = Some(verdict);
        Some(verdict)
    }

    fn run(&self, node: &Node, meter: &mut Meter) -> Option<Verdict> {
        let mut verdict = Verdict::default();
        for at in node.all().iter() {
            match meter.matches(&self.selectors, node, at)? {
                Ok(true) => verdict.matched = verdict.matched | GpuSet::of(at),
                Ok(false) => {}
                Err(_) => verdict.failed = verdict.failed | GpuSet::of(at),
            }
        }
        Some(verdict)
    }
}
