use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;

/// Changes one group of an index. An empty group is not kept, so the index does not grow for ever.
pub fn edit_group<K: Eq + Hash, G: Default + PartialEq, R>(
    index: &mut HashMap<K, G>,
    key: K,
    edit: impl FnOnce(&mut G) -> R,
) -> R {
    let mut group = match index.entry(key) {
        Entry::Occupied(group) => group,
        Entry::Vacant(place) => place.insert_entry(G::default()),
    };
    let result = edit(group.get_mut());
    if *group.get() == G::default() {
        group.remove();
    }
    result
}
