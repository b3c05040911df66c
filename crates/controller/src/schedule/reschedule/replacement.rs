use crate::model::{Pod, Rules};
use crate::schedule::filter::{Filter, check_open};
use crate::schedule::trial::Trial;

/// Places a pod like this bound one on another node. Returns whether one has room for it.
pub fn place_replacement<'a>(
    trial: &mut Trial<'a>,
    pod: &'a Pod,
    mut wanted: aliquot_allocator::Pod,
    rules: Option<&Rules>,
) -> bool {
    let (cluster, rules) = (trial.cluster, rules.or(pod.rules_if_replaced.as_deref()));
    let Some((rules, terms)) = rules.zip(cluster.cache.node_affinity(pod, rules)) else {
        return false;
    };
    let filter = Filter::new(rules, &pod.info, terms, &cluster.cache);
    wanted.resources = pod.info.resources();
    let placement = trial.fit(&wanted, |node| {
        let is_other = pod.node.as_ref() != Some(&node.name);
        is_other && filter.check(node).is_ok() && check_open(&node.name, cluster).is_ok()
    });
    placement.map(|it| trial.assume(pod, it)).is_some()
}
