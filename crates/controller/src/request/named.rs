use super::Classes;
use crate::model::{Claim, Key, Pod};

/// One of a pod's claims.
#[derive(derive_new::new)]
pub struct NamedClaim<'a> {
    pub key: &'a Key,
    pub claim: &'a Claim,
    /// What the pod's containers call it.
    pub aliases: Vec<&'a str>,
}

impl<'a> NamedClaim<'a> {
    /// The pod's claims on Aliquot's classes, each once. `None` until all of its claims exist, other
    /// drivers' too.
    pub fn all(
        pod: &'a Pod,
        find: impl Fn(&Key) -> Option<&'a Claim>,
        classes: &Classes,
    ) -> Option<Vec<Self>> {
        let mut all: Vec<Self> = Vec::new();
        for entry in &pod.claims {
            let key = entry.key.as_ref()?;
            let claim =
                find(key).filter(|it| !it.deleting || it.reserved_for.contains(&pod.uid))?;
            let aliases = vec![&*entry.alias];
            match all.iter_mut().find(|named| named.key == key) {
                Some(named) => named.aliases.extend(aliases),
                None => all.push(Self::new(key, claim, aliases)),
            }
        }
        all.retain(|named| classes.covers(named.claim));
        Some(all)
    }
}
