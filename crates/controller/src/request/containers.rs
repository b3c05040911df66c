//! What a pod's containers mean for the requests that they name.

use std::collections::BTreeSet;

use aliquot_allocator::{Claim, Subrequest};
use aliquot_api::{GpuUuid, Sharing, request_of};

use super::NamedClaim;
use super::invalid::InvalidClaims;
use crate::model::{Allocation, Container, Pod};

/// Gives each wanted request the user and `/dev/shm` of its containers, and keeps it off the GPUs
/// that they already hold. Refuses a container that could not use all that it names.
pub fn connect(
    pod: &Pod,
    claims: &[NamedClaim<'_>],
    wanted: &mut [(&NamedClaim<'_>, Claim)],
) -> Result<(), InvalidClaims> {
    for (named, claim) in wanted.iter_mut() {
        for subrequest in claim.requests.iter_mut().flatten() {
            let is_user = |container: &&Container| names(container, named, &subrequest.name);
            let users = Vec::from_iter(pod.containers.iter().filter(is_user));
            subrequest.user = users.first().map_or(pod.user, |container| container.user);
            // Root's daemon also serves a container that states no user, as its image's.
            if subrequest.user == Some(0) && users.iter().any(|it| it.user.is_none()) {
                subrequest.user = None;
            }
            subrequest.own_shm = users.iter().filter_map(|container| container.shm).max();
            subrequest.containers = users.iter().map(|it| it.name.clone()).collect();
        }
    }
    for container in &pod.containers {
        let allocated = check(container, claims, wanted)?;
        let requests = wanted.iter_mut().flat_map(|(_, claim)| &mut claim.requests);
        for subrequest in requests.flatten().filter(|it| books_for(it, container)) {
            subrequest.excluded.extend(allocated.iter().cloned());
        }
    }
    Ok(())
}

fn names(container: &Container, claim: &NamedClaim<'_>, request: &str) -> bool {
    let mut aliases = claim.aliases.iter();
    aliases.any(|alias| container.names(alias, request_of(request)))
}

fn books_for(subrequest: &Subrequest, container: &Container) -> bool {
    !subrequest.admin && subrequest.containers.contains(&container.name)
}

/// Returns the GPUs that the container holds already. Admin access holds nothing.
fn check(
    container: &Container,
    claims: &[NamedClaim<'_>],
    wanted: &[(&NamedClaim<'_>, Claim)],
) -> Result<BTreeSet<GpuUuid>, InvalidClaims> {
    let (mut requests, mut allocated) = (0, BTreeSet::new());
    // Each MPS request's claim, and the only user whom its server serves.
    let mut servers = Vec::new();
    for named in claims {
        let grant = named.claim.allocation().map(Allocation::grant);
        let granted = grant.into_iter().flat_map(|grant| grant.requests);
        for request in granted.filter(|it| !it.admin && names(container, named, &it.name)) {
            requests += 1;
            if let Sharing::Mps(client) = &request.sharing {
                servers.push((&named.key.name, client.audience.user));
            }
            if !request.gpus.keys().all(|gpu| allocated.insert(gpu.clone())) {
                return Err(InvalidClaims::TwoShares(container.name.clone()));
            }
        }
    }
    for (named, claim) in wanted {
        for alternatives in &claim.requests {
            let subrequests = alternatives.iter().filter(|it| books_for(it, container));
            requests += subrequests.clone().take(1).count();
            servers.extend(subrequests.filter_map(|it| match &it.config.sharing {
                Sharing::Mps(mps) => Some((&named.key.name, mps.served_user(it.user))),
                Sharing::TimeSlicing { .. } => None,
            }));
        }
    }

    if requests > 1 && !servers.is_empty() {
        return Err(InvalidClaims::TwoDaemons(container.name.clone()));
    }
    for (claim, served) in servers {
        let user = container.user.unwrap_or(0);
        if let Some(served) = served.filter(|served| *served != user) {
            return Err(InvalidClaims::User {
                container: container.name.clone(),
                claim: claim.to_string(),
                user,
                served,
            });
        }
    }
    Ok(allocated)
}
