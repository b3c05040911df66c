//! Keeps what tenants read up to date: the catalog, budgets' status and namespaces' allowances.
//!
//! Nothing is looked at unless something has changed, and then once a second. Nothing is written
//! that the watches show to be there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use aliquot_api::{Allowance, AllowanceSpec, BudgetStatus, BudgetSummary, GpuAllowance, Measure};
use serde::Serialize;
use serde_json::{Value, json};

use super::State;
use super::catalog::OwnRooms;
use crate::objects::Key;
use crate::writes::{Notice, Write};

const INTERVAL: Duration = Duration::from_secs(1);

/// Writes are started at ticks, so this bounds their rate too. One change to a budget can alter the
/// allowances of a thousand namespaces.
const MAX_IN_FLIGHT: usize = 8;

#[derive(Default)]
pub struct Board {
    /// There has been a tick since the last decision.
    pub is_due: bool,
    /// What the watches show.
    posted: BTreeMap<Notice, Value>,
    /// Still to be compared with that.
    due: BTreeSet<Notice>,
    writing: BTreeSet<Notice>,
    /// The version of the fleet that the catalog was last made from, while that stands.
    catalog_from: Option<u64>,
    /// The same, of the accounts and the other notices.
    accounts_from: Option<u64>,
    /// As they were when the catalog was last made.
    own_rooms: OwnRooms,
    looked: Option<Instant>,
}

impl Board {
    pub fn observe(&mut self, notice: Notice, content: Option<impl Serialize>) {
        self.outdate(&notice);
        match content {
            Some(content) => self.posted.insert(notice, json!(content)),
            None => self.posted.remove(&notice),
        };
    }

    /// Every budget, even one without a status.
    pub fn budgets(&self) -> impl Iterator<Item = Key> {
        self.posted.keys().filter_map(|notice| match notice {
            Notice::Budget(key) => Some(key.clone()),
            _ => None,
        })
    }

    pub fn allowances(&self) -> impl Iterator<Item = Key> {
        self.posted.keys().filter_map(|notice| match notice {
            Notice::Allowance(namespace) => Some(Key::new(namespace, GpuAllowance::NAME)),
            _ => None,
        })
    }

    pub fn outdate(&mut self, notice: &Notice) {
        match notice {
            Notice::Catalog => self.catalog_from = None,
            Notice::Budget(_) | Notice::Allowance(_) => self.accounts_from = None,
        }
    }

    pub fn written(&mut self, notice: &Notice, succeeded: bool) {
        self.writing.remove(notice);
        if !succeeded {
            self.outdate(notice);
        }
    }
}

impl State {
    pub(super) fn post(&mut self, now: Instant) {
        let board = &mut self.board;
        if board.looked.is_none_or(|looked| looked + INTERVAL <= now) {
            board.looked = Some(now);
            // A round ends before the next begins, or its last namespaces would never have a turn.
            let version = Some(self.accounts.version);
            if board.due.is_empty() && board.accounts_from != version {
                board.accounts_from = version;
                let namespaces = self.around.namespaces.keys().cloned();
                let budgets = board.budgets().map(Notice::Budget);
                board.due = budgets.chain(namespaces.map(Notice::Allowance)).collect();
            }
            // There are few budgets, so their status need not wait for the round to end.
            if board.accounts_from != version {
                let budgets: Vec<_> = board.budgets().map(Notice::Budget).collect();
                board.due.extend(budgets);
            }
            if board.catalog_from.replace(self.fleet.version) != board.catalog_from {
                board.due.insert(Notice::Catalog);
            }
        }
        while self.board.writing.len() < MAX_IN_FLIGHT
            && let Some(notice) = self.board.due.pop_first()
        {
            if self.board.writing.contains(&notice) {
                self.board.outdate(&notice);
                continue;
            }
            let content = match &notice {
                Notice::Catalog => {
                    self.update_own_rooms();
                    Some(json!(self.catalog()))
                }
                Notice::Budget(key) => self.budget_status(key).map(|status| json!(status)),
                // One that is being deleted takes no new objects.
                Notice::Allowance(name) if !self.accounts.tenants.is_active(name) => continue,
                Notice::Allowance(name) => self.allowance(name).map(|spec| json!(spec)),
            };
            if self.board.posted.get(&notice) != content.as_ref() {
                self.board.writing.insert(notice.clone());
                self.writes.push(Write::Post(notice, content));
            }
        }
    }

    fn update_own_rooms(&mut self) {
        let rooms = self.own_rooms();
        if self.board.own_rooms != rooms {
            self.board.own_rooms = rooms;
            self.board.accounts_from = None;
        }
    }

    fn budget_status(&self, key: &Key) -> Option<BudgetStatus> {
        let tenants = &self.accounts.tenants;
        let (_, limits) = (tenants.budgets(&key.namespace)).find(|(name, _)| **name == key.name)?;
        let limits = limits.clone().unwrap_or_default();
        let used = |measure: &Measure| self.accounts.used(&key.namespace, measure);
        let summary = |measure: &Measure| {
            let most = limits.get(measure).map(|most| measure.show(most));
            let used = measure.show(used(measure));
            format!("{used}/{}", most.as_deref().unwrap_or("-"))
        };
        let totals = [Measure::Memory, Measure::Compute, Measure::Gpus];
        let [memory, compute, gpus] = totals.each_ref().map(summary);
        let limited = limits.iter().map(|(measure, _)| measure);
        let classes = (limits.classes())
            .map(|name| format!("{name}={}", summary(&Measure::Class(name.into()))));
        let measures = totals.into_iter().chain(limited);
        Some(BudgetStatus {
            used: measures.map(|m| (m.clone(), used(&m))).collect(),
            summary: BudgetSummary {
                memory,
                compute,
                gpus,
                classes: Vec::from_iter(classes).join(","),
            },
            problem: self.broken(&key.namespace).map(|b| b.to_string()),
        })
    }

    /// `None` if it would say nothing.
    fn allowance(&self, namespace: &str) -> Option<AllowanceSpec> {
        let tenants = &self.accounts.tenants;
        let limits = self.accounts.limits(namespace).into_iter();
        let limits = Allowance::from_iter(limits.map(|limit| (limit.measure, limit.most)));
        let spec = AllowanceSpec {
            limits: limits.iter().collect(),
            remaining: self.accounts.remaining(namespace).iter().collect(),
            entitlements: tenants.entitlements(namespace),
            problem: self.broken(namespace).map(|broken| broken.to_string()),
            own_room: (self.board.own_rooms.get(namespace).cloned()).unwrap_or_default(),
        };
        (spec != AllowanceSpec::default()).then_some(spec)
    }
}
