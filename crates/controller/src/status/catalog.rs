//! The catalog, which everyone may read. It names no node, no namespace and no claim, so the room
//! under a namespace's own MPS daemons goes into that namespace's allowance.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_allocator::{NodeId, Subrequest, UnitKind};
use aliquot_api::{CatalogEntry, CatalogSpec, CatalogUnit, Charge, OwnRoom, Sharing, Strategy};

use crate::cluster::Cluster;
use crate::schedule::check_open;
use crate::snapshot::Snapshot;

/// Kubernetes' own taints say that a node is cordoned or failing. Pods may tolerate any other.
const UNUSABLE: &str = "node.kubernetes.io/";

/// No namespace has this name, so it can join no namespace's MPS daemon.
const NOBODY: &str = "";

/// By namespace, and then by class.
pub type OwnRooms = BTreeMap<String, BTreeMap<String, OwnRoom>>;

pub(super) fn catalog(cluster: &Cluster, snapshot: &mut Snapshot) -> CatalogSpec {
    let names = BTreeSet::from_iter(cluster.cache.classes.by_name.keys()).into_iter();
    let classes = names.filter_map(|name| entry(name, cluster, snapshot));
    let ledgers = cluster.ledgers.iter().filter_map(|(_, it)| it.stored());
    let mut drivers = ledgers.filter_map(|ledger| ledger.status.inventory.driver.as_ref());
    CatalogSpec {
        classes: classes.collect(),
        mps_hides_shm: drivers.any(|driver| driver.mps && driver.version.mps_shares_shm()),
    }
}

/// The room that only one namespace has, under the MPS daemons that it already runs.
pub(super) fn own_rooms(cluster: &Cluster, snapshot: &mut Snapshot) -> OwnRooms {
    let classes = &cluster.cache.classes;
    let names = classes.by_name.keys();
    let mut units = Vec::from_iter(names.filter_map(|it| Some((classes.unit(it).ok()?, it))));
    units.retain(|(unit, _)| matches!(unit.config.sharing, Sharing::Mps(_)));
    let mut rooms = OwnRooms::new();
    if units.is_empty() {
        return rooms;
    }
    for (namespace, nodes) in mps_nodes(cluster, snapshot) {
        for (unit, class) in &units {
            let allocator = &mut snapshot.allocator;
            let [own, common] =
                [&namespace, NOBODY].map(|of| allocator.free_units_on(of, unit, &nodes));
            if own.total > common.total {
                let room = OwnRoom {
                    free: own.total - common.total,
                    max_free_per_node: own.most_on_a_node,
                };
                let by_class = rooms.entry(namespace.clone()).or_default();
                by_class.insert(class.to_string(), room);
            }
        }
    }
    rooms
}

/// `None` for a class that is another driver's, or invalid.
fn entry(name: &str, cluster: &Cluster, snapshot: &mut Snapshot) -> Option<CatalogEntry> {
    let classes = &cluster.cache.classes;
    let (unit, own) = (classes.unit(name).ok()?, classes.valid(name)?);
    let is_feasible = |id| is_usable(snapshot.nodes.name(id), cluster);
    let units = snapshot.allocator.free_units(NOBODY, &unit, is_feasible);
    let kinds = units.kinds.into_iter();
    let names = &classes.extended_names;
    let extended = names.of_class(name).map(|it| it.resource.clone());
    Some(CatalogEntry {
        extended_resource_name: extended.filter(|it| names.class_for(it) == Some(name)),
        name: name.into(),
        listing: own.listing.clone(),
        free: units.total,
        max_free_per_node: units.most_on_a_node,
        units: kinds.map(|kind| describe(&unit, kind)).collect(),
    })
}

/// Whether the node is open to claims, and neither cordoned nor failing.
fn is_usable(name: &str, cluster: &Cluster) -> bool {
    let is_open = check_open(name, cluster).is_ok();
    let node = cluster.cache.nodes.get(name).filter(|_| is_open);
    node.is_some_and(|node| !node.taints.iter().any(|t| t.key.starts_with(UNUSABLE)))
}

/// For each namespace, the usable nodes on which it has MPS clients.
fn mps_nodes(cluster: &Cluster, snapshot: &Snapshot) -> BTreeMap<String, Vec<NodeId>> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (name, ledger) in cluster.ledgers.iter() {
        let with_mps = ledger.grants().filter(|grant| {
            (grant.requests.iter()).any(|request| matches!(request.sharing, Sharing::Mps(_)))
        });
        let namespaces = BTreeSet::from_iter(with_mps.map(|grant| &grant.claim.namespace));
        if !namespaces.is_empty() && is_usable(name, cluster) {
            for namespace in namespaces {
                let ids = nodes.entry(namespace.clone()).or_default();
                ids.extend(snapshot.nodes.id(name));
            }
        }
    }
    nodes
}

fn describe(unit: &Subrequest, kind: UnitKind) -> CatalogUnit {
    let strategy = match unit.config.sharing {
        _ if kind.mig_profile.is_some() => Strategy::Mig,
        Sharing::Mps(_) => Strategy::Mps,
        _ if unit.config.is_whole() => Strategy::Whole,
        Sharing::TimeSlicing { .. } => Strategy::TimeSlicing,
    };
    CatalogUnit {
        model: kind.model,
        strategy: strategy.name().into(),
        cost: Charge::from_iter(kind.booking.cost()).iter().collect(),
        profile: kind.mig_profile,
    }
}
