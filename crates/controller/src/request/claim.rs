//! Reads one claim by itself. What its pod's containers add is in [`containers`](super::containers).

use std::collections::{BTreeSet, HashSet};

use aliquot_allocator::{Claim, ConfigSources, Constraint, Count, Relation, Subrequest};
use aliquot_api::{
    Attribute, Charge, ClaimRef, DRIVER, GpuConfig, InvalidConfig, MAX_DEVICES, Measure, request_of,
};
use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceConstraint, DeviceRequest, ExactDeviceRequest,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Map, Value, json};

use super::invalid::Problem;
use super::{Classes, NamedClaim, allocated};
use crate::model::{self, ClaimState, Class, gpu_config};

/// The length of the different selectors in those of `claims` that are not allocated.
pub(super) fn cel_bytes(claims: &[NamedClaim<'_>]) -> usize {
    let specs = claims.iter().filter_map(|named| match &named.claim.state {
        ClaimState::Pending(spec) => Some(spec),
        ClaimState::Allocated(_) | ClaimState::Foreign(_) => None,
    });
    let in_configs = Vec::from_iter(specs.clone().flat_map(|spec| config_selectors(spec)));

    let requests = specs.flat_map(|spec| spec.requests.iter().flatten());
    let selectors = requests.flat_map(|request| {
        let exact = request.exactly.iter().map(|exact| &exact.selectors);
        let alternatives = request.first_available.iter().flatten();
        exact.chain(alternatives.map(|sub| &sub.selectors))
    });
    let cel = selectors.flatten().flatten().filter_map(|s| s.cel.as_ref());
    let in_configs = in_configs.iter().map(String::as_str);
    let different: HashSet<_> = cel.map(|cel| &*cel.expression).chain(in_configs).collect();
    different.into_iter().map(str::len).sum()
}

/// The different selectors in those of the claim's configs that can be read.
pub(super) fn config_selectors(spec: &DeviceClaim) -> BTreeSet<String> {
    let entries = spec.config.iter().flatten();
    let configs = Vec::from_iter(entries.filter_map(|one| gpu_config(one.opaque.as_ref()?)?.ok()));
    let alternatives = configs.iter().flat_map(GpuConfig::first_available);
    let all = (configs.iter().chain(alternatives)).flat_map(GpuConfig::selectors);
    all.map(String::from).collect()
}

/// The units of each class that a claim has, or asks for with each request's first alternative.
pub fn units(claim: &model::Claim) -> Charge {
    let ClaimState::Pending(spec) = &claim.state else {
        let is_unit = |(measure, _): &(Measure, u64)| matches!(measure, Measure::Class(_));
        return allocated([claim]).iter().filter(is_unit).collect();
    };
    let units = spec.requests.iter().flatten().filter_map(|request| {
        let (_, exact) = alternatives(request).next()?;
        let count = u8::try_from(exact.count.unwrap_or(1)).ok()?;
        Some((Measure::Class(exact.device_class_name), count.into()))
    });
    units.collect()
}

impl Classes {
    pub(super) fn read(&self, named: &NamedClaim, spec: &DeviceClaim) -> Result<Claim, Problem> {
        let mut requests = Vec::new();
        for request in spec.requests.iter().flatten() {
            let mut subrequests = Vec::new();
            for (name, exact) in alternatives(request) {
                for config in configs_for(spec, &name)? {
                    subrequests.push(self.subrequest(config, name.clone(), &exact)?);
                }
            }
            requests.push(subrequests);
        }
        let fewest = |all: &Vec<Subrequest>| all.iter().map(|it| at_least(it.count)).min();
        if requests.iter().filter_map(fewest).sum::<usize>() > MAX_DEVICES {
            return Err(Problem::TooMany);
        }
        let constraints = spec.constraints.iter().flatten();
        Ok(Claim {
            claim: ClaimRef {
                namespace: named.key.namespace.to_string(),
                name: named.key.name.to_string(),
                uid: named.claim.uid.clone(),
            },
            requests,
            constraints: constraints.map(constraint).collect::<Result<_, _>>()?,
        })
    }

    /// What a request for one GPU of `class` asks for, if it adds nothing of its own.
    pub fn unit(&self, class: &str) -> Result<Subrequest, Problem> {
        let exact = ExactDeviceRequest {
            device_class_name: class.into(),
            ..ExactDeviceRequest::default()
        };
        self.subrequest(GpuConfig::default(), class.into(), &exact)
    }

    pub(super) fn subrequest(
        &self,
        config: GpuConfig,
        name: String,
        exact: &ExactDeviceRequest,
    ) -> Result<Subrequest, Problem> {
        let class = exact.device_class_name.clone();
        let own = match self.by_name.get(&class) {
            Some(Class::Ours(Ok(own))) => own,
            Some(Class::Ours(Err(problem))) => return Err(Problem::Class(class, problem.clone())),
            Some(Class::Foreign) => return Err(Problem::OtherDriver(class)),
            None => return Err(Problem::NoClass(class)),
        };
        if exact.derived_attributes.is_some() {
            return Err(Problem::Unsupported("derivedAttributes"));
        }
        let mut selectors = own.selectors.clone();
        let written = exact.selectors.iter().flatten();
        let written = written.filter_map(|selector| Some(&*selector.cel.as_ref()?.expression));
        for expression in written.chain(config.selectors()) {
            selectors.push(self.selectors.borrow_mut().get(expression)?);
        }

        let (count, at_most) = match exact.allocation_mode.as_deref() {
            Some("All") => (Count::All, MAX_DEVICES),
            Some("ExactCount") | None => {
                // One more than the most is refused like any number above it, and cannot overflow.
                let count = usize::try_from(exact.count.unwrap_or(1)).unwrap_or(1);
                let count = count.min(MAX_DEVICES + 1);
                (Count::Exactly(count), count)
            }
            Some(_) => return Err(Problem::Unsupported("this allocationMode")),
        };
        let config = with_capacity(config, exact, &own.config)?;
        for large_enough in size_selectors(exact) {
            selectors.push(self.selectors.borrow_mut().get(&large_enough)?);
        }
        let sources = ConfigSources {
            config,
            class: own.config.clone(),
            managed_memory: self.defaults.managed_memory,
        };
        let resolved = sources.resolve(at_most)?;
        let tolerations = exact.tolerations.iter().flatten().cloned();
        let policy = resolved.placement.gpu.or(self.defaults.placement.gpu);
        Ok(Subrequest {
            name,
            class,
            count,
            admin: exact.admin_access == Some(true),
            tolerations: tolerations.map(Into::into).collect(),
            selectors,
            policy: policy.unwrap_or_default(),
            config: resolved,
            sources: Some(sources.into()),
            most_claims: self.defaults.max_claims_per_gpu,
            user: None,
            own_shm: None,
            containers: [].into(),
            excluded: [].into(),
        })
    }
}

fn at_least(count: Count) -> usize {
    match count {
        Count::Exactly(count) => count,
        Count::All => 1,
    }
}

/// The ways to satisfy a request, best first, each under the name that an allocation gives it.
pub(super) fn alternatives(
    request: &DeviceRequest,
) -> impl Iterator<Item = (String, ExactDeviceRequest)> {
    let listed = request.first_available.iter().flatten().cloned();
    let listed = listed.map(|sub| {
        let exact = ExactDeviceRequest {
            admin_access: None,
            allocation_mode: sub.allocation_mode,
            capacity: sub.capacity,
            count: sub.count,
            derived_attributes: sub.derived_attributes,
            device_class_name: sub.device_class_name,
            selectors: sub.selectors,
            tolerations: sub.tolerations,
        };
        (format!("{}/{}", request.name, sub.name), exact)
    });
    let exact = request.exactly.clone().into_iter();
    exact.map(|it| (request.name.clone(), it)).chain(listed)
}

pub(super) fn constraint(written: &DeviceConstraint) -> Result<Constraint, Problem> {
    let (name, relation) = match (&written.match_attribute, &written.distinct_attribute) {
        (Some(_), Some(_)) => return Err(Problem::TwoRelations),
        (Some(name), _) => (name.clone(), Relation::Match),
        (_, Some(name)) => (name.clone(), Relation::Distinct),
        _ => return Err(Problem::Unsupported("this kind of constraint")),
    };
    let requests = written.requests.clone().unwrap_or_default();
    Ok(Constraint {
        requests,
        attribute: Attribute::find(&name),
        name,
        relation,
    })
}

/// The claim's configs for one request: those for all, then for the request, then for its alternative.
pub(super) fn config_for(spec: &DeviceClaim, name: &str) -> Result<GpuConfig, InvalidConfig> {
    let request = request_of(name);
    let applying = spec.config.iter().flatten().filter_map(|config| {
        let listed = config.requests.as_deref().unwrap_or_default();
        let lists = |name: &str| listed.iter().any(|listed| listed == name);
        let applies = [listed.is_empty(), lists(request), lists(name)];
        let rank = applies.iter().rposition(|applies| *applies)?;
        Some((rank, gpu_config(config.opaque.as_ref()?)?))
    });
    let mut applying: Vec<_> = applying.collect();
    applying.sort_by_key(|(rank, _)| *rank);
    let mut merged = GpuConfig::default();
    for (_, later) in applying {
        merged = merged.overridden_by(&later?);
    }
    Ok(merged)
}

/// The alternatives in [`config_for`], best first. An allocation gives them all the request's name.
pub(super) fn configs_for(spec: &DeviceClaim, name: &str) -> Result<Vec<GpuConfig>, InvalidConfig> {
    let config = config_for(spec, name)?;
    if name != request_of(name) && !config.first_available().is_empty() {
        return Err(InvalidConfig::Field {
            field: "firstAvailable".into(),
            problem: "the request has a firstAvailable of its own".into(),
        });
    }
    config.alternatives()
}

/// The parameters of a config that has one field.
pub(super) fn only(field: &str, value: Value) -> Value {
    GpuConfig::parameters(Map::from_iter([(field.into(), value)]))
}

/// `capacity.requests` is the standard spelling of a config's `memory`.
pub(super) fn with_capacity(
    mut config: GpuConfig,
    exact: &ExactDeviceRequest,
    class: &GpuConfig,
) -> Result<GpuConfig, Problem> {
    for (name, amount) in capacity_requests(exact) {
        if name != "memory" && name.split_once('/') != Some((DRIVER, "memory")) {
            return Err(Problem::Capacity(name.clone()));
        }
        let size = GpuConfig::parse(&only("memory", json!(amount)))?;
        size.under_class(class).map_err(Problem::FixedCapacity)?;
        if config.overridden_by(&size) != size.overridden_by(&config) {
            return Err(Problem::TwoSizes);
        }
        config = config.overridden_by(&size);
    }
    Ok(config)
}

/// As in Kubernetes, a request for all GPUs or for admin access leaves out those that are too small.
pub(super) fn size_selectors(exact: &ExactDeviceRequest) -> impl Iterator<Item = String> {
    let applies =
        exact.admin_access == Some(true) || exact.allocation_mode.as_deref() == Some("All");
    let sizes = capacity_requests(exact).filter(move |_| applies);
    sizes.map(|(_, Quantity(least))| {
        format!("!device.capacity[{DRIVER:?}].memory.isLessThan(quantity({least:?}))")
    })
}

pub(super) fn capacity_requests(
    exact: &ExactDeviceRequest,
) -> impl Iterator<Item = (&String, &Quantity)> {
    let capacity = exact.capacity.iter();
    capacity.flat_map(|capacity| capacity.requests.iter().flatten())
}
