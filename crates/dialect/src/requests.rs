//! From what each container asks for to the requests of one claim, one for each booking.

use std::collections::BTreeSet;

use aliquot_api::{
    Attribute, Bytes, DRIVER, GpuConfig, MAX_DEVICES, ManagedMemory, Memory, Percent, Strategy,
};
use serde_json::{Value, json};

use crate::InvalidPod;
use crate::annotations::PodConfig;
use crate::booking::{Booking, Capacity, Container, Holder, book};
use crate::gpu_request::GpuRequest;

/// The variable by which the shim holds a container to less than its request has.
pub const CONTAINER_LIMITS: &str = "ALIQUOT_CONTAINER_LIMITS";

/// Far more containers than a pod needs, and few enough to find their bookings within the webhook's
/// timeout.
const MAX_CONTAINERS: usize = 64;

/// The claim's requests, and which containers get which.
pub struct Plan<'a> {
    requests: Vec<Booking<'a>>,
}

impl<'a> Plan<'a> {
    pub fn new(containers: &'a [Container<'a>], strategy: Strategy) -> Result<Self, InvalidPod> {
        // A lower bound on any plan's size is checked first, which limits the search.
        let counts = containers.iter().map(|container| {
            let counts = container
                .gpu_requests
                .iter()
                .map(|gpu_request| gpu_request.count);
            (container.role, counts.fold(0, u64::saturating_add))
        });
        within_limit(crate::pod::peak(counts))?;
        let asking = containers
            .iter()
            .filter(|one| !one.gpu_requests.is_empty())
            .count();
        if asking > MAX_CONTAINERS {
            return Err(InvalidPod::TooManyContainers(asking, MAX_CONTAINERS));
        }
        let requests = book(containers, strategy);
        within_limit(requests.iter().map(|request| request.count).sum())?;
        Ok(Self { requests })
    }

    /// The plan of a pod that an earlier release admitted, whose containers name the requests in
    /// `names`. In such a plan, each request ends where one of its holders has all its GPUs.
    pub fn as_named(
        containers: &'a [Container<'a>],
        strategy: Strategy,
        names: &[Vec<String>],
    ) -> Option<Self> {
        let mut unmet = Vec::new();
        for (at, container) in containers.iter().enumerate() {
            let gpu_requests = container.gpu_requests.iter();
            unmet.extend(gpu_requests.map(|gpu_request| {
                (
                    Holder {
                        at,
                        container,
                        gpu_request,
                    },
                    gpu_request.count,
                )
            }));
        }
        unmet.sort_by_key(|(one, _)| (one.container.role, one.gpu_request.is_whole()));
        let mut requests = Vec::new();
        while !unmet.is_empty() {
            let request = name(requests.len());
            let mut named = (unmet.iter_mut())
                .filter(|(one, _)| names[one.at].contains(&request))
                .peekable();
            let first = named.peek()?.0;
            let named = Vec::from_iter(
                named.filter(|(one, _)| one.gpu_request.is_same_kind(first.gpu_request)),
            );
            let count = named.iter().map(|(_, left)| *left).min()?;
            let mut holders = Vec::new();
            for (holder, left) in named {
                *left -= count;
                holders.push(*holder);
            }
            holders.sort_by_key(|one| one.at);
            requests.push(Booking {
                holders,
                count,
                strategy: first.strategy(strategy),
            });
            unmet.retain(|(_, left)| *left > 0);
        }
        Some(Self { requests })
    }

    /// The names of the requests that any of `containers` gets.
    pub fn names(&self, containers: &[usize]) -> Vec<String> {
        self.held(containers).map(|(at, _)| name(at)).collect()
    }

    fn held(&self, containers: &[usize]) -> impl Iterator<Item = (usize, &Booking<'a>)> {
        let is_held = |one: &Holder<'_>| containers.contains(&one.at);
        let requests = self.requests.iter().enumerate();
        requests.filter(move |(_, request)| request.holders.iter().any(is_held))
    }

    /// The entry of `env` that holds a container to what it asked for, if its requests do not.
    pub fn container_limits(&self, container: usize) -> Option<Value> {
        let Holder { gpu_request, .. } = self.requests.iter().find_map(|request| {
            let mut holders = request.holders.iter();
            holders.find(|one| one.at == container && request.exceeds(one))
        })?;
        let memory = match gpu_request.memory? {
            Memory::Size(size) => format!("memory-mib={}", size.as_mib()),
            Memory::Part(part) => format!("memory-basis-points={part}"),
        };
        let compute = gpu_request
            .compute
            .map(|part| format!(",compute={}", part.get()));
        let (id, compute) = (container + 1, compute.unwrap_or_default());
        Some(
            json!({"name": CONTAINER_LIMITS, "value": format!("container={id},{memory}{compute}")}),
        )
    }

    /// A ResourceClaim's spec, in which the requests named by `on_one_gpu` share a GPU. `class` is
    /// for those whose containers name none.
    pub fn claim(
        &self,
        class: &str,
        pod_config: &PodConfig,
        on_one_gpu: Vec<String>,
    ) -> Result<Value, InvalidPod> {
        let (mut requests, mut configs) = (Vec::new(), Vec::new());
        for (at, booking) in self.requests.iter().enumerate() {
            let mut ways = Vec::new();
            for (alternative, gpu_request, selector) in alternatives(booking) {
                let (mut way, mut full_name) = (json!({}), name(at));
                if let Some(alternative) = alternative {
                    way["name"] = alternative.into();
                    full_name = format!("{full_name}/{alternative}");
                }
                let named = gpu_request.class.as_ref().map(|class| &*class.name);
                way["deviceClassName"] = named.unwrap_or(class).into();
                if gpu_request.count > 1 {
                    way["count"] = gpu_request.count.into();
                }
                let selectors =
                    Vec::from_iter(pod_config.selectors.iter().cloned().chain(selector));
                if !selectors.is_empty() {
                    way["selectors"] = selectors.into();
                }
                ways.push(way);
                if let Some(parameters) = config(&gpu_request, pod_config)? {
                    let opaque = json!({"driver": DRIVER, "parameters": parameters});
                    configs.push(json!({"requests": [full_name], "opaque": opaque}));
                }
            }
            requests.push(match &ways[..] {
                [only] => json!({"name": name(at), "exactly": only}),
                _ => json!({"name": name(at), "firstAvailable": ways}),
            });
        }

        let mut matches = BTreeSet::new();
        if on_one_gpu.len() > 1 {
            matches.insert((Attribute::Uuid, on_one_gpu));
        }
        for holder in self.requests.iter().flat_map(|request| &request.holders) {
            let gpus: u64 = holder
                .container
                .gpu_requests
                .iter()
                .map(|gpu_request| gpu_request.count)
                .sum();
            if pod_config.same_numa_node && gpus > 1 {
                matches.insert((Attribute::NumaNode, self.names(&[holder.at])));
            }
        }
        let constraints = matches.into_iter().map(|(attribute, requests)| {
            let (domain, name) = attribute.name();
            json!({"requests": requests, "matchAttribute": format!("{domain}/{name}")})
        });

        let lists = [
            ("requests", requests),
            ("constraints", constraints.collect()),
            ("config", configs),
        ];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        Ok(json!({"devices": Value::from_iter(lists)}))
    }
}

fn name(request: usize) -> String {
    format!("gpu-{request}")
}

/// The ways to meet a booking, each with its name if there are several, and a selector of its own.
/// Whether a size or a percentage is the larger depends on the GPU, so one with both has two.
fn alternatives(booking: &Booking<'_>) -> Vec<(Option<&'static str>, GpuRequest, Option<Value>)> {
    let capacity @ Capacity { size, part, .. } = booking.capacity();
    let mut config = booking.longest().gpu_request.config.clone();
    let stands_for_whole = booking.holders.iter().any(|one| one.gpu_request.is_whole());
    if stands_for_whole && !capacity.is_all() {
        config.insert("managedMemory".into(), false.into());
    }
    let gpu_request = |memory| GpuRequest {
        count: booking.count,
        memory,
        compute: capacity.compute,
        config: config.clone(),
        class: booking.longest().gpu_request.class.clone(),
    };
    let Some((size, part)) = size.zip(part) else {
        let memory = size.map(Memory::Size).or(part.map(Memory::Part));
        return vec![(None, gpu_request(memory), None)];
    };
    // A percentage is of the bookable memory, or under MIG of the whole GPU's slices.
    let is_mig = booking.strategy == Strategy::Mig;
    let capacity = if is_mig { "memory" } else { "bookableMemory" };
    let card = |operator: &str, size: Bytes| {
        let memory = format!("device.capacity[{DRIVER:?}].{capacity}");
        let test = format!("{memory}.compareTo(quantity(\"{size}\")) {operator} 0");
        Some(json!({"cel": {"expression": test}}))
    };
    let [as_size, as_part] =
        [Memory::Size(size), Memory::Part(part)].map(|one| gpu_request(Some(one)));
    if as_part.memory == Some(Percent::ALL.into()) {
        return vec![(None, as_part, card(">=", size))];
    }
    let even = size.as_mib().saturating_mul(10_000).div_ceil(part.into());
    // A MIG instance cannot use all the memory of its slices, but loses less than a sixteenth.
    let even = Bytes::mib(if is_mig { even + even / 16 } else { even });
    vec![
        (Some("part"), as_part, card(">=", even)),
        (Some("size"), as_size, card("<", even)),
    ]
}

fn within_limit(asked: u64) -> Result<(), InvalidPod> {
    if asked > MAX_DEVICES as u64 {
        return Err(InvalidPod::TooMany(asked));
    }
    Ok(())
}

/// `None` if the request needs no config.
fn config(gpu_request: &GpuRequest, pod_config: &PodConfig) -> Result<Option<Value>, InvalidPod> {
    let mut fields = gpu_request.config.clone();
    fields.extend(
        gpu_request
            .memory
            .map(|memory| ("memory".into(), json!(memory))),
    );
    fields.extend(
        gpu_request
            .compute
            .map(|compute| ("compute".into(), json!(compute))),
    );
    // A whole GPU is neither partitioned nor shared, so only the pod's `placement` applies to it.
    let of_pod = pod_config.config.clone().into_iter();
    for (field, value) in
        of_pod.filter(|(field, _)| !gpu_request.is_whole() || field == "placement")
    {
        fields.entry(field).or_insert(value);
    }
    if fields.is_empty() {
        return Ok(None);
    }
    let parameters = GpuConfig::parameters(fields);
    let count = usize::try_from(gpu_request.count).expect("it is within the limit");
    GpuConfig::parse(&parameters)?.resolve(count, ManagedMemory::default())?;
    Ok(Some(parameters))
}
