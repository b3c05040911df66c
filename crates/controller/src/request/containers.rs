//! What a pod's containers mean for the requests that they name.

use std::collections::BTreeSet;

use aliquot_allocator::Claim;
use aliquot_api::{GpuUuid, Sharing, request_of};

use super::NamedClaim;
use super::invalid::InvalidClaims;
use crate::model::{Container, Pod};

/// Gives each wanted request the user and `/dev/shm` of its containers, and keeps it off the GPUs
/// that they already hold. Refuses a container that could not use all that it names.
pub fn connect(
    pod: &Pod,
    claims: &[NamedClaim<'_>],
    wanted: &mut [(&NamedClaim<'_>, Claim)],
) -> Result<(), InvalidClaims> {
    for (named, claim) in wanted.iter_mut() {
        for subrequest in claim.requests.iter_mut().flatten() {
            let users: Vec<_> = pod
                .containers
                .iter()
                .filter(|c| names(c, named, &subrequest.name))
                .collect();
            subrequest.user = users.first().map_or(pod.user, |container| container.user);
            // Root's daemon also serves a container that states no user, as its image's.
            if subrequest.user == Some(0) && users.iter().any(|it| it.user.is_none()) {
                subrequest.user = None;
            }
            subrequest.own_shm = users.iter().filter_map(|container| container.shm).max();
            subrequest.containers = users
                .iter()
                .map(|container| container.name.clone())
                .collect();
        }
    }
    for container in &pod.containers {
        let allocated = check(container, claims, wanted)?;
        let subrequests = wanted
            .iter_mut()
            .flat_map(|(_, claim)| claim.requests.iter_mut().flatten());
        for subrequest in
            subrequests.filter(|it| !it.admin && it.containers.contains(&container.name))
        {
            subrequest.excluded.extend(allocated.iter().cloned());
        }
    }
    Ok(())
}

fn names(container: &Container, claim: &NamedClaim<'_>, request: &str) -> bool {
    let request = request_of(request);
    claim
        .aliases
        .iter()
        .any(|alias| container.names(alias, request))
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
        let granted = named
            .claim
            .allocation()
            .into_iter()
            .flat_map(|allocation| allocation.grant().requests);
        for request in
            granted.filter(|request| !request.admin && names(container, named, &request.name))
        {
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
            let subrequests = alternatives
                .iter()
                .filter(|it| !it.admin && it.containers.contains(&container.name));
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
