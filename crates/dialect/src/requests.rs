//! From what each container asks for to the requests of one claim.
//!
//! As with any resource, an init container has ended before the main ones start, so it borrows
//! their GPUs wherever those are enough for it.

use std::collections::BTreeSet;
use std::ops::Range;

use aliquot_api::{Attribute, DRIVER, GpuConfig, MAX_DEVICES, ManagedMemory};
use serde_json::{Value, json};

use crate::Refusal;
use crate::annotations::Wishes;
use crate::ask::Ask;
use crate::pod::Role;

/// The claim's requests, and which containers get which.
pub struct Plan {
    requests: Vec<Ask>,
    /// For each container, indexes into `requests`.
    held: Vec<BTreeSet<usize>>,
}

impl Plan {
    pub fn new(containers: &[(Role, &[Ask])]) -> Result<Self, Refusal> {
        let asks = containers.iter().enumerate();
        let asks = asks.flat_map(|(at, (role, asks))| asks.iter().map(move |ask| (*role, at, ask)));
        let mut asks = Vec::from_iter(asks);
        asks.sort_by_key(|(role, ..)| *role);
        within_limit(asks.iter().map(|(.., ask)| ask.count).max().unwrap_or(0))?;

        let mut plan = Self {
            requests: Vec::new(),
            held: vec![BTreeSet::new(); containers.len()],
        };
        // Whole GPUs are alike, so they are numbered, and each container takes a run of them.
        let mut runs = Vec::new();
        let (mut of_sidecars, mut of_all) = (0, 0);
        let mut lent = Vec::new();
        for (role, container, ask) in asks {
            let fits_in_whole = ask.config.is_empty() && of_sidecars + ask.count <= of_all;
            let borrowed = lent
                .iter()
                .find(|at: &&usize| plan.requests[**at].covers(ask));
            match (role, borrowed) {
                (Role::Init, Some(request)) => drop(plan.held[container].insert(*request)),
                (Role::Init, _) if ask.is_whole() || fits_in_whole => {
                    runs.push((container, of_sidecars..of_sidecars + ask.count));
                }
                _ if ask.is_whole() => {
                    runs.push((container, of_all..of_all + ask.count));
                    of_all += ask.count;
                    if role == Role::Sidecar {
                        of_sidecars = of_all;
                    }
                }
                _ => {
                    lent.extend((role != Role::Sidecar).then_some(plan.requests.len()));
                    plan.add(ask.clone(), [container]);
                }
            }
        }
        plan.add_whole(&runs);
        within_limit(plan.requests.iter().map(|ask| ask.count).sum())?;
        Ok(plan)
    }

    fn add(&mut self, request: Ask, containers: impl IntoIterator<Item = usize>) {
        for container in containers {
            self.held[container].insert(self.requests.len());
        }
        self.requests.push(request);
    }

    /// One request for each stretch of GPUs that the same containers take.
    fn add_whole(&mut self, runs: &[(usize, Range<u64>)]) {
        let cuts = BTreeSet::from_iter(runs.iter().flat_map(|(_, run)| [run.start, run.end]));
        for (start, end) in cuts.iter().zip(cuts.iter().skip(1)) {
            let holders = runs.iter().filter(|(_, run)| run.contains(start));
            self.add(Ask::whole(end - start), holders.map(|(holder, _)| *holder));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The names of the requests that any of `containers` gets.
    pub fn names(&self, containers: impl IntoIterator<Item = usize>) -> Vec<String> {
        let held = containers.into_iter().flat_map(|at| &self.held[at]);
        let held = BTreeSet::from_iter(held.copied());
        held.into_iter().map(name).collect()
    }

    /// A ResourceClaim's spec, in which the requests named by `on_one_gpu` share a GPU.
    pub fn claim(
        &self,
        class: &str,
        wishes: &Wishes,
        on_one_gpu: Vec<String>,
    ) -> Result<Value, Refusal> {
        let (mut requests, mut configs) = (Vec::new(), Vec::new());
        for (at, ask) in self.requests.iter().enumerate() {
            let mut exactly = json!({"deviceClassName": class});
            if ask.count > 1 {
                exactly["count"] = ask.count.into();
            }
            if !wishes.selectors.is_empty() {
                exactly["selectors"] = wishes.selectors.clone().into();
            }
            requests.push(json!({"name": name(at), "exactly": exactly}));
            if let Some(parameters) = config(ask, wishes)? {
                let opaque = json!({"driver": DRIVER, "parameters": parameters});
                configs.push(json!({"requests": [name(at)], "opaque": opaque}));
            }
        }

        let mut matches = BTreeSet::new();
        if on_one_gpu.len() > 1 {
            matches.insert((Attribute::Uuid, on_one_gpu));
        }
        for (container, held) in self.held.iter().enumerate() {
            let gpus: u64 = held.iter().map(|at| self.requests[*at].count).sum();
            if wishes.same_numa_node && gpus > 1 {
                matches.insert((Attribute::NumaNode, self.names([container])));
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

fn within_limit(asked: u64) -> Result<(), Refusal> {
    if asked > MAX_DEVICES as u64 {
        return Err(Refusal::TooMany(asked));
    }
    Ok(())
}

/// `None` if the request needs no config.
fn config(ask: &Ask, wishes: &Wishes) -> Result<Option<Value>, Refusal> {
    let mut fields = ask.config.clone();
    fields.extend(ask.memory.map(|memory| ("memory".into(), json!(memory))));
    fields.extend(
        ask.compute
            .map(|compute| ("compute".into(), json!(compute))),
    );
    // A whole GPU is neither cut up nor shared, whatever way of doing so the pod prefers.
    let wished = wishes.config.clone().into_iter();
    for (field, value) in wished.filter(|(field, _)| !ask.is_whole() || field == "placement") {
        fields.entry(field).or_insert(value);
    }
    if fields.is_empty() {
        return Ok(None);
    }
    let parameters = GpuConfig::parameters(fields);
    let count = usize::try_from(ask.count).expect("it is within the limit");
    GpuConfig::parse(&parameters)?.resolve(count, ManagedMemory::default())?;
    Ok(Some(parameters))
}
