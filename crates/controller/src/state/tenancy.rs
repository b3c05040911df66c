//! Takes in the changes to namespaces, budgets, and what is posted for tenants.

use std::time::Instant;

use aliquot_api::{Broken, GpuAllowance, GpuCatalog, Tenant};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use super::State;
use super::observe::replace;
use crate::objects::{Budget, Key};
use crate::writes::Notice;

impl State {
    pub(super) fn broken(&self, namespace: &str) -> Option<Broken> {
        (self.accounts.tenants).broken(namespace, |class| self.offer.has_class(class))
    }

    pub(super) fn put_namespace(&mut self, key: Key, namespace: Option<Namespace>, _: Instant) {
        let tenant = (namespace.as_ref()).map(|namespace| {
            Tenant::new(
                namespace.labels(),
                namespace.metadata.deletion_timestamp.is_some(),
            )
        });
        if self.accounts.tenants.set_namespace(&key.name, tenant) {
            self.accounts.note_change(key.name.clone());
        }
        let labels = namespace.map(|namespace| namespace.metadata.labels.unwrap_or_default());
        if replace(&mut self.around.namespaces, key.name, labels) {
            self.queue.neighbours_changed();
        }
    }

    pub(super) fn put_budget(&mut self, key: Key, budget: Option<Budget>, _: Instant) {
        let (limits, status) = budget.map(|budget| (budget.limits, budget.status)).unzip();
        if (self.accounts.tenants).set_budget(&key.namespace, &key.name, limits) {
            self.accounts.note_change(key.namespace.clone());
        }
        self.board.observe(Notice::Budget(key), status);
    }

    pub(super) fn put_allowance(&mut self, key: Key, allowance: Option<GpuAllowance>, _: Instant) {
        if key.name == GpuAllowance::NAME {
            let spec = allowance.map(|allowance| allowance.spec);
            self.board.observe(Notice::Allowance(key.namespace), spec);
        }
    }

    pub(super) fn put_catalog(&mut self, key: Key, catalog: Option<GpuCatalog>, _: Instant) {
        if key.name == GpuCatalog::NAME {
            let spec = catalog.map(|catalog| catalog.spec);
            self.board.observe(Notice::Catalog, spec);
        }
    }
}
