use aliquot_allocator::Resources;

use super::claim::cel_bytes;
use super::containers::connect;
use super::invalid::{InvalidClaims, MAX_CEL_KIB};
use super::{Classes, NamedClaim};
use crate::model::{ClaimState, Pod};

/// What a pod asks for and does not have yet.
#[derive(Debug)]
pub struct Requests {
    /// The pod as the allocator sees it. It has no claims if all of them are allocated.
    pub pod: aliquot_allocator::Pod,
    /// The node that the pod is bound to, or that some of its claims are allocated on.
    pub node: Option<String>,
}

impl Requests {
    /// Resolves those of `claims` that are not allocated yet.
    pub fn new(pod: &Pod, claims: &[NamedClaim], classes: &Classes) -> Result<Self, InvalidClaims> {
        if cel_bytes(claims) > MAX_CEL_KIB << 10 {
            return Err(InvalidClaims::TooMuchCel);
        }
        let mut node = pod.node.clone();
        let mut wanted = Vec::new();
        for named in claims {
            let claim = || named.key.name.to_string();
            match &named.claim.state {
                ClaimState::Allocated(allocation)
                    if *node.get_or_insert_with(|| allocation.node.clone()) != allocation.node =>
                {
                    return Err(InvalidClaims::TwoNodes(claim()));
                }
                ClaimState::Pending(spec) => {
                    let invalid = |problem| InvalidClaims::Claim(claim(), problem);
                    wanted.push((named, classes.read(named, spec).map_err(invalid)?));
                }
                ClaimState::Allocated(_) | ClaimState::Foreign(_) => {}
            }
        }
        connect(pod, claims, &mut wanted)?;

        let claims: Vec<_> = wanted.into_iter().map(|(_, claim)| claim).collect();
        let mut subrequests = claims.iter().flat_map(|it| &it.requests).flatten();
        let policy = subrequests.find_map(|it| it.config.placement.node);
        let pod = aliquot_allocator::Pod {
            claims,
            // A pod that is bound has been counted on its node already.
            resources: match pod.node {
                Some(_) => Resources::default(),
                None => pod.info.resources(),
            },
            priority: pod.priority,
            owner: pod.owner.clone(),
            policy: policy
                .or(classes.defaults.placement.node)
                .unwrap_or_default(),
            allowance: Default::default(),
        };
        Ok(Self { pod, node })
    }
}
