//! From a pod, its claims and their classes to what the allocator is asked, or to a refusal.

use std::collections::{BTreeSet, HashMap};

use aliquot_allocator::Want;
use aliquot_api::{ClaimRef, DRIVER, GpuConfig, GrantedRequest, InvalidConfig, Sharing, Strategy};
use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceRequest};

use crate::objects::{Claim, ClaimState, Class, Container, Key, Pod};

/// The most devices in one allocation, by Kubernetes' rules.
const MAX_DEVICES: usize = 32;

/// Why a pod's claims cannot be served, however much room there is.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("claim {claim}: {problem}")]
    Claim { claim: String, problem: Problem },
    #[error(
        "container {0} names an MPS request beside another GPU request, but a process can reach \
         only one MPS daemon; name one request, with the count of GPUs that it needs"
    )]
    TwoDaemons(String),
    #[error("container {0} names two shares of one GPU")]
    TwoShares(String),
    #[error(
        "container {container} runs as user {user}, but the MPS server of claim {claim} serves user \
         {served} alone; use one runAsUser, or set sharing.mpsConfig.multiUser"
    )]
    User {
        container: String,
        claim: String,
        user: u32,
        served: u32,
    },
    #[error("the pod's claims are allocated on different nodes")]
    TwoNodes,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Config(#[from] InvalidConfig),
    #[error("DeviceClass {class}: {problem}")]
    Class { class: String, problem: String },
    #[error("DeviceClass {0} is not one of Aliquot's; ask for its devices in a claim of their own")]
    OtherDriver(String),
    #[error("Aliquot does not support {0}")]
    Unsupported(&'static str),
    #[error("it asks for more than {MAX_DEVICES} GPUs")]
    TooMany,
}

/// One of a pod's claims.
pub struct Named<'a> {
    pub key: Key,
    pub claim: &'a Claim,
    /// What the pod's containers call it.
    pub aliases: Vec<&'a str>,
}

/// What a pod still needs.
#[derive(Debug, Default)]
pub struct Needs {
    /// The requests of one claim stand together.
    pub wants: Vec<Want>,
    /// The node of the claims that are allocated already.
    pub node: Option<String>,
}

/// Whether a claim is ours to allocate, or allocated by us.
pub fn is_ours(claim: &Claim, classes: &HashMap<String, Class>) -> bool {
    match &claim.state {
        ClaimState::Allocated(_) => true,
        ClaimState::Foreign => false,
        ClaimState::Pending(spec) => (spec.requests.iter().flatten().flat_map(class_names))
            .any(|name| matches!(classes.get(name), Some(Class::Ours(_)))),
    }
}

fn class_names(request: &DeviceRequest) -> impl Iterator<Item = &String> {
    let alternatives = request
        .first_available
        .iter()
        .flatten()
        .map(|sub| &sub.device_class_name);
    request
        .exactly
        .iter()
        .map(|exact| &exact.device_class_name)
        .chain(alternatives)
}

/// What `pod` needs beside what it has. Each of `claims` is ours.
pub fn needs(
    pod: &Pod,
    claims: &[Named<'_>],
    classes: &HashMap<String, Class>,
) -> Result<Needs, Refusal> {
    let mut needs = Needs::default();
    let mut uses = Vec::new();
    for named in claims {
        let users = |request: &str| -> Vec<&Container> {
            let names = |c: &&Container| named.aliases.iter().any(|alias| c.names(alias, request));
            pod.containers.iter().filter(names).collect()
        };
        match &named.claim.state {
            ClaimState::Allocated(allocation) => {
                if *needs.node.get_or_insert_with(|| allocation.node.clone()) != allocation.node {
                    return Err(Refusal::TwoNodes);
                }
                let held = allocation.grant.requests.iter();
                uses.extend(held.map(|request| Use::held(named, request, users(&request.name))));
            }
            ClaimState::Pending(spec) => {
                let refusal = |problem| Refusal::Claim {
                    claim: named.key.name.clone(),
                    problem,
                };
                for mut want in wants(named, spec, classes).map_err(refusal)? {
                    let users = users(&want.name);
                    want.user = users.first().map_or(pod.user, |container| container.user);
                    want.own_shm = users.iter().filter_map(|container| container.shm).max();
                    want.containers = users.iter().map(|c| c.name.clone()).collect();
                    uses.push(Use::wanted(named, &want, users));
                    needs.wants.push(want);
                }
            }
            ClaimState::Foreign => {}
        }
    }

    for container in &pod.containers {
        let named: Vec<_> = uses
            .iter()
            .filter(|used| used.containers.contains(&container))
            .collect();
        check_container(container, &named)?;
        let held = named
            .iter()
            .filter_map(|used| used.held)
            .flat_map(|request| request.gpus.keys());
        for want in needs
            .wants
            .iter_mut()
            .filter(|want| want.containers.contains(&container.name))
        {
            want.excluded.extend(held.clone().cloned());
        }
    }
    Ok(needs)
}

/// A request, held or wanted, and the containers that name it.
struct Use<'a> {
    claim: &'a str,
    containers: Vec<&'a Container>,
    held: Option<&'a GrantedRequest>,
    mps: bool,
    /// The only user whom its MPS server serves.
    user: Option<u32>,
}

impl<'a> Use<'a> {
    fn held(
        named: &'a Named<'_>,
        request: &'a GrantedRequest,
        containers: Vec<&'a Container>,
    ) -> Self {
        let (mps, user) = match &request.sharing {
            Sharing::Mps(client) => (true, client.audience.user),
            Sharing::TimeSlicing { .. } => (false, None),
        };
        Self {
            claim: &named.key.name,
            containers,
            held: Some(request),
            mps,
            user,
        }
    }

    fn wanted(named: &'a Named<'_>, want: &Want, containers: Vec<&'a Container>) -> Self {
        let (mps, user) = match &want.demand.strategy {
            Strategy::Mps(settings) => (true, (!settings.multi_user).then_some(want.user)),
            Strategy::TimeSlicing(_) => (false, None),
        };
        Self {
            claim: &named.key.name,
            containers,
            held: None,
            mps,
            user,
        }
    }
}

fn check_container(container: &Container, named: &[&Use<'_>]) -> Result<(), Refusal> {
    let name = || container.name.clone();
    if named.len() > 1 && named.iter().any(|used| used.mps) {
        return Err(Refusal::TwoDaemons(name()));
    }
    let mut gpus = BTreeSet::new();
    for used in named {
        if let Some(served) = used.user.filter(|served| *served != container.user) {
            let (claim, user) = (used.claim.to_owned(), container.user);
            return Err(Refusal::User {
                container: name(),
                claim,
                user,
                served,
            });
        }
        if used
            .held
            .is_some_and(|request| !request.gpus.keys().all(|gpu| gpus.insert(gpu)))
        {
            return Err(Refusal::TwoShares(name()));
        }
    }
    Ok(())
}

/// A claim's requests, with nothing yet of the pod that names it.
fn wants(
    named: &Named<'_>,
    spec: &DeviceClaim,
    classes: &HashMap<String, Class>,
) -> Result<Vec<Want>, Problem> {
    let unsupported = |used: bool, what| {
        if used {
            Err(Problem::Unsupported(what))
        } else {
            Ok(())
        }
    };
    unsupported(
        spec.constraints.iter().flatten().next().is_some(),
        "constraints",
    )?;

    let mut wants = Vec::new();
    for request in spec.requests.iter().flatten() {
        let exact = request
            .exactly
            .as_ref()
            .ok_or(Problem::Unsupported("firstAvailable"))?;
        let class = exact.device_class_name.clone();
        let fixed = match classes.get(&class) {
            Some(Class::Ours(Ok(config))) => config,
            Some(Class::Ours(Err(problem))) => {
                return Err(Problem::Class {
                    class,
                    problem: problem.clone(),
                });
            }
            Some(Class::Foreign) | None => return Err(Problem::OtherDriver(class)),
        };
        unsupported(
            exact.selectors.iter().flatten().next().is_some(),
            "selectors",
        )?;
        unsupported(
            exact.allocation_mode.as_deref() == Some("All"),
            "allocationMode: All",
        )?;
        unsupported(exact.admin_access == Some(true), "adminAccess")?;
        unsupported(exact.capacity.is_some(), "capacity.requests")?;

        let count = usize::try_from(exact.count.unwrap_or(1))
            .ok()
            .filter(|n| *n <= MAX_DEVICES);
        let count = count.ok_or(Problem::TooMany)?;
        wants.push(Want {
            claim: ClaimRef {
                namespace: named.key.namespace.clone(),
                name: named.key.name.clone(),
                uid: named.claim.uid.clone(),
            },
            name: request.name.clone(),
            count,
            demand: config_for(spec, &request.name)?
                .under_class(fixed)?
                .resolve(count)?,
            user: 0,
            own_shm: None,
            containers: BTreeSet::new(),
            excluded: BTreeSet::new(),
        });
    }
    if wants.iter().map(|want| want.count).sum::<usize>() > MAX_DEVICES {
        return Err(Problem::TooMany);
    }
    Ok(wants)
}

/// The claim's configs for one request: those for all requests, then those that list it.
fn config_for(spec: &DeviceClaim, request: &str) -> Result<GpuConfig, InvalidConfig> {
    let ours = spec.config.iter().flatten().filter_map(|config| {
        let opaque = config
            .opaque
            .as_ref()
            .filter(|opaque| opaque.driver == DRIVER)?;
        Some((
            config.requests.as_deref().unwrap_or_default(),
            &opaque.parameters.0,
        ))
    });
    let general = ours.clone().filter(|(listed, _)| listed.is_empty());
    let specific = ours.filter(|(listed, _)| listed.iter().any(|name| name == request));
    general
        .chain(specific)
        .try_fold(GpuConfig::default(), |earlier, (_, parameters)| {
            Ok(earlier.overridden_by(&GpuConfig::parse(parameters)?))
        })
}
