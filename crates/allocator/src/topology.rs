//! Which of a node's GPUs share an attribute's value, and which are close to each other.

use std::collections::BTreeMap;

use aliquot_api::Attribute;

use crate::Node;
use crate::gpu_set::GpuSet;

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Topology {
    /// For each attribute and GPU, the GPUs with the same value. The set is empty if the GPU lacks
    /// the attribute.
    alike: [Vec<GpuSet>; Attribute::ALL.len()],
    /// For each attribute, the GPUs that have it.
    having: [GpuSet; Attribute::ALL.len()],
    /// The groups of GPUs that are close to each other, closest first. The last is the whole node.
    neighbourhoods: Vec<(Distance, GpuSet)>,
}

/// How far apart a set of GPUs is, as the links that they do not share. The fields are in order of
/// importance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Distance {
    no_nvlink: bool,
    across_pcie_roots: bool,
    across_numa_nodes: bool,
}

impl Distance {
    /// 0 over NVLink, 1 under one PCIe root, 2 in one NUMA node, else 3.
    pub fn hops(self) -> usize {
        let missing = [
            self.no_nvlink,
            self.across_pcie_roots,
            self.across_numa_nodes,
        ];
        missing.into_iter().take_while(|missing| *missing).count()
    }
}

impl Topology {
    pub fn new(node: &Node) -> Self {
        let mut topology = Self::default();
        for attribute in Attribute::ALL {
            let values = node.gpus.iter();
            let values: Vec<_> =
                (values.map(|gpu| attribute.of(node.driver.as_ref()?, gpu))).collect();
            let alike = (values.iter()).map(|value| {
                node.all()
                    .filter(|at| value.is_some() && values[at] == *value)
            });
            topology.alike[attribute as usize] = alike.collect();
            topology.having[attribute as usize] = node.all().filter(|at| values[at].is_some());
        }

        let or_anywhere = |mut sets: Vec<GpuSet>| {
            sets.sort();
            sets.dedup();
            let joined = sets.into_iter().map(|set| (false, set));
            joined.chain([(true, node.all())]).collect::<Vec<_>>()
        };
        let roots = or_anywhere(topology.alike(Attribute::PcieRoot).to_vec());
        let numa_nodes = or_anywhere(topology.alike(Attribute::NumaNode).to_vec());
        let mut closest = BTreeMap::new();
        for (no_nvlink, linked) in or_anywhere(nvlink_cliques(node)) {
            for &(across_pcie_roots, root) in &roots {
                for &(across_numa_nodes, numa_node) in &numa_nodes {
                    // The loops run from near to far, so a set is first met at its true distance.
                    closest
                        .entry(linked & root & numa_node)
                        .or_insert(Distance {
                            no_nvlink,
                            across_pcie_roots,
                            across_numa_nodes,
                        });
                }
            }
        }
        let sets = closest.into_iter().filter(|(set, _)| set.len() > 1);
        topology.neighbourhoods = sets.map(|(set, distance)| (distance, set)).collect();
        topology.neighbourhoods.sort();
        topology
    }

    pub fn alike(&self, attribute: Attribute) -> &[GpuSet] {
        &self.alike[attribute as usize]
    }

    pub fn having(&self, attribute: Attribute) -> GpuSet {
        self.having[attribute as usize]
    }

    /// The parts of `among` in which `count` GPUs could be found, closest first.
    pub fn neighbourhoods(
        &self,
        among: GpuSet,
        count: usize,
    ) -> impl Iterator<Item = (Distance, GpuSet)> {
        (self.neighbourhoods.iter())
            .map(move |(distance, set)| (*distance, *set & among))
            .filter(move |(_, set)| set.has(count))
    }

    /// [`Distance::hops`] between the closest `count` of `among`.
    pub fn hops(&self, among: GpuSet, count: usize) -> usize {
        if count < 2 {
            return 0;
        }
        let closest = self.neighbourhoods(among, count).next();
        closest.map_or(0, |(distance, _)| distance.hops())
    }
}

/// The sets in which every GPU reaches every other over NVLink. One set is grown from each link.
fn nvlink_cliques(node: &Node) -> Vec<GpuSet> {
    let peers = node
        .gpus
        .iter()
        .map(|gpu| (node.all()).filter(|at| gpu.nvlink_peers.contains(&node.gpus[at].index)));
    let peers: Vec<_> = peers.collect();
    let links = (node.all().iter()).flat_map(|a| peers[a].iter().map(move |b| (a, b)));
    let grow = |(a, b): (usize, usize)| {
        let link = GpuSet::from_iter([a, b]);
        (peers[a] & peers[b]).iter().fold(link, |clique, at| {
            let reaches_all = (clique - peers[at]).is_empty();
            if reaches_all {
                clique | GpuSet::of(at)
            } else {
                clique
            }
        })
    };
    links.filter(|(a, b)| a < b).map(grow).collect()
}
