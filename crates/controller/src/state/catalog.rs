//! The catalog, which everyone may read. It names no node, no namespace and no claim.

use aliquot_allocator::{NodeId, UnitKind, Want};
use aliquot_api::{CatalogEntry, CatalogSpec, CatalogUnit, Charge, Strategy};

use super::State;
use crate::objects::Class;

/// Kubernetes' own taints say that a node is cordoned or unwell. Pods may well tolerate any other.
const UNWELL: &str = "node.kubernetes.io/";

impl State {
    pub(super) fn catalog(&mut self) -> CatalogSpec {
        let mut names = Vec::from_iter(self.offer.classes.keys().cloned());
        names.sort();
        let classes = names.into_iter().filter_map(|name| self.entry(name));
        let classes = classes.collect();
        let ledgers = self
            .fleet
            .sites
            .values()
            .filter_map(|site| site.book.stored());
        let mut drivers = ledgers.filter_map(|ledger| ledger.status.inventory.driver.as_ref());
        CatalogSpec {
            classes,
            mps_hides_shm: drivers.any(|driver| driver.mps && driver.version.mps_shares_shm()),
        }
    }

    /// `None` for a class that takes no orders.
    fn entry(&mut self, name: String) -> Option<CatalogEntry> {
        let want = self.offer.unit(&name).ok()?;
        let Class::Ours(Ok(terms)) = self.offer.classes.get(&name)? else {
            return None;
        };
        let is_well = |id: NodeId| {
            let node = self.around.nodes.get(&self.fleet.names[id.index()]);
            let node = node.filter(|node| self.around.check_open(node).is_ok());
            node.is_some_and(|node| !node.taints.iter().any(|t| t.key.starts_with(UNWELL)))
        };
        // No namespace has this name, so what is left under any namespace's MPS daemons is not counted.
        let units = self.fleet.cluster.free_units("", &want, is_well);
        let kinds = units.kinds.into_iter();
        Some(CatalogEntry {
            name,
            listing: terms.listing.clone(),
            free: units.total,
            max_free_per_node: units.most_on_a_node,
            units: kinds.map(|kind| describe(&want, kind)).collect(),
        })
    }
}

fn describe(want: &Want, kind: UnitKind) -> CatalogUnit {
    let strategy = match want.demand.strategy {
        _ if kind.mig_profile.is_some() => "MIG",
        Strategy::Mps(_) => "MPS",
        _ if want.demand.is_whole() => "Whole",
        Strategy::TimeSlicing(_) => "TimeSlicing",
    };
    CatalogUnit {
        model: kind.model,
        strategy: strategy.into(),
        cost: Charge::from_iter(kind.booking.cost()).iter().collect(),
        profile: kind.mig_profile,
    }
}
