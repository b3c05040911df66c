//! Keeps what tenants read up to date: the catalog, budgets' status and namespaces' allowances.
//!
//! Nothing is looked at unless something has changed, and then once a second. Nothing is written
//! that the watches show to be there already.

mod budgets;
mod catalog;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::replace;
use std::time::Duration;

use aliquot_api::GpuAllowance;
use serde::Serialize;
use serde_json::{Value, json};

use self::catalog::OwnRooms;
use crate::cluster::Cluster;
use crate::model::{Interval, Key, Status, Write};
use crate::snapshot::Snapshot;

const INTERVAL: Duration = Duration::from_secs(1);

/// Writes are started at ticks, so this bounds their rate too. One change to a budget can alter the
/// allowances of a thousand namespaces.
const MAX_IN_FLIGHT: usize = 8;

#[derive(Default)]
pub struct Publisher {
    /// What the watches show.
    published: BTreeMap<Status, Value>,
    /// The objects that have yet to be compared with that.
    due: BTreeSet<Status>,
    writing: BTreeSet<Status>,
    /// The version of the snapshot that the catalog was made from, unless it is known to be outdated.
    catalog_from: Option<u64>,
    /// The same for the other objects, which are made from the quotas.
    quotas_from: Option<u64>,
    /// These are as they were when the catalog was last made.
    own_rooms: OwnRooms,
    interval: Interval,
}

impl Publisher {
    pub fn observe(&mut self, object: Status, content: Option<impl Serialize>) {
        self.outdate(&object);
        self.published.remove(&object);
        self.published.extend(content.map(|it| (object, json!(it))));
    }

    /// Every budget, even one without a status.
    pub fn budgets(&self) -> impl Iterator<Item = Key> {
        self.published.keys().filter_map(|object| match object {
            Status::Budget(key) => Some(key.clone()),
            _ => None,
        })
    }

    pub fn allowances(&self) -> impl Iterator<Item = Key> {
        self.published.keys().filter_map(|object| match object {
            Status::Allowance(namespace) => Some(Key::new(namespace, GpuAllowance::NAME)),
            _ => None,
        })
    }

    pub fn outdate(&mut self, object: &Status) {
        match object {
            Status::Catalog => self.catalog_from = None,
            Status::Budget(_) | Status::Allowance(_) => self.quotas_from = None,
        }
    }

    pub fn written(&mut self, object: &Status, succeeded: bool) {
        self.writing.remove(object);
        if !succeeded {
            self.outdate(object);
        }
    }

    /// The engine calls this once after each tick.
    pub fn publish(&mut self, cluster: &mut Cluster, snapshot: &mut Snapshot) {
        if self.interval.restart(INTERVAL, cluster.now) {
            self.find_due(cluster, snapshot);
        }
        while self.writing.len() < MAX_IN_FLIGHT
            && let Some(object) = self.due.pop_first()
        {
            if self.writing.contains(&object) {
                self.outdate(&object);
                continue;
            }
            let content = match &object {
                Status::Catalog => {
                    let own_rooms = catalog::own_rooms(cluster, snapshot);
                    if replace(&mut self.own_rooms, own_rooms) != self.own_rooms {
                        self.quotas_from = None;
                    }
                    Some(json!(catalog::catalog(cluster, snapshot)))
                }
                Status::Budget(key) => budgets::status(key, cluster).map(|it| json!(it)),
                // A namespace that is being deleted takes no new objects.
                Status::Allowance(name) if !cluster.quotas.tenants().is_active(name) => continue,
                Status::Allowance(name) => {
                    budgets::allowance(name, &self.own_rooms, cluster).map(|it| json!(it))
                }
            };
            if self.published.get(&object) != content.as_ref() {
                self.writing.insert(object.clone());
                cluster.work.writes.push(Write::Publish(object, content));
            }
        }
    }

    fn find_due(&mut self, cluster: &Cluster, snapshot: &Snapshot) {
        let version = Some(cluster.quotas.version());
        if self.quotas_from != version {
            // A round ends before the next begins, or its last namespaces would never have a turn.
            if self.due.is_empty() {
                self.quotas_from = version;
                let namespaces = cluster.cache.namespaces.keys().cloned();
                self.due.extend(namespaces.map(Status::Allowance));
            }
            // There are few budgets, so their status need not wait for the round to end.
            let budgets = Vec::from_iter(self.budgets().map(Status::Budget));
            self.due.extend(budgets);
        }
        if self.catalog_from.replace(snapshot.version()) != self.catalog_from {
            self.due.insert(Status::Catalog);
        }
    }
}
