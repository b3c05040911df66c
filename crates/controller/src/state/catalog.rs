//! The catalog, which everyone may read. It names no node, no namespace and no claim, so the room
//! under a namespace's own MPS daemons goes into that namespace's allowance.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_allocator::{NodeId, UnitKind, Want};
use aliquot_api::{CatalogEntry, CatalogSpec, CatalogUnit, Charge, OwnRoom, Sharing, Strategy};

use super::State;
use super::fleet::Fleet;
use crate::objects::Class;
use crate::suit::Surroundings;

/// Kubernetes' own taints say that a node is cordoned or unwell. Pods may well tolerate any other.
const UNWELL: &str = "node.kubernetes.io/";

/// No namespace has this name, so it can join no namespace's MPS daemon.
const NOBODY: &str = "";

/// By namespace, and then by class.
pub type OwnRooms = BTreeMap<String, BTreeMap<String, OwnRoom>>;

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

    /// Only the nodes where a namespace has a daemon are looked at for it.
    pub(super) fn own_rooms(&mut self) -> OwnRooms {
        let names = Vec::from_iter(self.offer.classes.keys().cloned());
        let units =
            (names.into_iter()).filter_map(|name| Some((self.offer.unit(&name).ok()?, name)));
        let mut units = Vec::from_iter(units);
        units.retain(|(want, _)| matches!(want.demand.strategy, Strategy::Mps(_)));
        let mut rooms = OwnRooms::new();
        if units.is_empty() {
            return rooms;
        }
        for (namespace, nodes) in mps_nodes(&self.fleet, &self.around) {
            for (want, class) in &units {
                let cluster = &mut self.fleet.cluster;
                let [own, common] =
                    [&namespace, NOBODY].map(|of| cluster.free_units_on(of, want, &nodes));
                if own.total > common.total {
                    let room = OwnRoom {
                        free: own.total - common.total,
                        max_free_per_node: own.most_on_a_node,
                    };
                    rooms
                        .entry(namespace.clone())
                        .or_default()
                        .insert(class.clone(), room);
                }
            }
        }
        rooms
    }

    /// `None` for a class that takes no orders.
    fn entry(&mut self, name: String) -> Option<CatalogEntry> {
        let want = self.offer.unit(&name).ok()?;
        let Class::Ours(Ok(terms)) = self.offer.classes.get(&name)? else {
            return None;
        };
        let suits = |id: NodeId| is_well(&self.around, &self.fleet.names[id.index()]);
        let units = self.fleet.cluster.free_units(NOBODY, &want, suits);
        let kinds = units.kinds.into_iter();
        let names = &self.offer.extended_names;
        let extended = names.of_class(&name).map(|it| it.resource.clone());
        Some(CatalogEntry {
            extended_resource_name: extended.filter(|it| names.class_for(it) == Some(&name)),
            name,
            listing: terms.listing.clone(),
            free: units.total,
            max_free_per_node: units.most_on_a_node,
            units: kinds.map(|kind| describe(&want, kind)).collect(),
        })
    }
}

fn is_well(around: &Surroundings, node: &str) -> bool {
    let node = around
        .nodes
        .get(node)
        .filter(|node| around.check_open(node).is_ok());
    node.is_some_and(|node| !node.taints.iter().any(|t| t.key.starts_with(UNWELL)))
}

/// For each namespace, the nodes that are well and on which it has MPS clients.
fn mps_nodes(fleet: &Fleet, around: &Surroundings) -> BTreeMap<String, Vec<NodeId>> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (name, site) in &fleet.sites {
        let with_mps = site.book.grants().filter(|grant| {
            (grant.requests.iter()).any(|request| matches!(request.sharing, Sharing::Mps(_)))
        });
        let namespaces = BTreeSet::from_iter(with_mps.map(|grant| &grant.claim.namespace));
        if !namespaces.is_empty() && is_well(around, name) {
            for namespace in namespaces {
                nodes
                    .entry(namespace.clone())
                    .or_default()
                    .extend(fleet.id(name));
            }
        }
    }
    nodes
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
