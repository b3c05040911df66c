//! What one container's limits request, independent of any dialect.

use aliquot_api::{Bytes, Memory, Percent, Quantity, Strategy};
use serde_json::{Map, Value, json};

use crate::booking::strategy_of;
use crate::classes::Class;
use crate::data::{Dialect, Winner};
use crate::pod::{is_zero, text};

/// No GPU is this large. A larger amount is a size in bytes that was written where units were meant.
const LARGEST_CARD: Bytes = Bytes::gib(1024);

const MAX_MEMORY: &str = "maxMemory";

/// A request for `count` different GPUs, or for the same share of each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuRequest {
    pub count: u64,
    pub memory: Option<Memory>,
    pub compute: Option<Percent>,
    /// A GpuConfig's other fields.
    pub config: Map<String, Value>,
    /// `None` stands for the dialect's default class.
    pub class: Option<Class>,
}

impl GpuRequest {
    pub fn whole(count: u64) -> Self {
        Self {
            count,
            ..Self::default()
        }
    }

    /// Whether the request adds no size or config to its class.
    pub fn is_whole(&self) -> bool {
        self.memory.is_none() && self.compute.is_none() && self.config.is_empty()
    }

    pub fn borrows(&self) -> bool {
        self.config.contains_key(MAX_MEMORY)
    }

    /// MPS or MIG, if its own config or its class chooses one.
    pub fn strategy(&self) -> Option<Strategy> {
        let of_class = self.class.as_ref().map(|class| class.strategy);
        let all = [strategy_of(|name| self.config.get(name)), of_class];
        let mut chosen = [Strategy::Mps, Strategy::Mig].into_iter();
        chosen.find(|strategy| all.contains(&Some(*strategy)))
    }

    /// Whether one request could stand for both, at the larger of their sizes.
    pub fn is_same_kind(&self, other: &Self) -> bool {
        let is_unit = self.class.as_ref().is_some_and(|class| class.sets_size);
        (&self.config, &self.class) == (&other.config, &other.class)
            && (!is_unit || (self.memory, self.compute) == (other.memory, other.compute))
    }

    /// Sets `sharing.strategy`, unless the request already has that strategy.
    pub fn share_by(&mut self, strategy: Strategy) {
        if (strategy == Strategy::Mps) != (self.strategy() == Some(Strategy::Mps)) {
            (self.config).insert("sharing".into(), json!({"strategy": strategy}));
        }
    }
}

impl Dialect {
    /// Reads a container's amounts of this dialect's resources. An amount of zero is ignored, but a
    /// count of zero means no GPU. The error names the resource.
    pub(crate) fn read(&self, amounts: &Map<String, Value>) -> Result<Vec<GpuRequest>, String> {
        let mut gpu_requests = Vec::from_iter(self.gpus(amounts)?);
        for (name, value) in amounts {
            if self.replica.as_ref() == Some(name) {
                gpu_requests.extend(self.replicas_of(&Amount::new(name, value)?)?);
            }
            if let Some(profile) = self.mig_profile(name) {
                let mut gpu_request = GpuRequest::whole(Amount::new(name, value)?.number);
                let profile = profile_named(profile);
                gpu_request
                    .config
                    .insert("mig".into(), json!({"profile": profile}));
                gpu_requests.push(gpu_request);
            }
        }
        gpu_requests.retain(|gpu_request| gpu_request.count > 0);
        Ok(gpu_requests)
    }

    /// Whether `amounts` ask for some of a GPU's memory or compute.
    pub(crate) fn has_size(&self, amounts: &Map<String, Value>) -> bool {
        let sizes = [&self.memory, &self.memory_percentage, &self.compute];
        let mut sizes = sizes
            .into_iter()
            .flatten()
            .filter_map(|name| amounts.get(name));
        sizes.any(|amount| !is_zero(amount))
    }

    /// A replica is an equal part of a GPU. Only the other system's settings say how large a part.
    fn replicas_of(&self, amount: &Amount) -> Result<Option<GpuRequest>, String> {
        if amount.number == 0 {
            return Ok(None);
        }
        let Some(replicas) = self.replicas else {
            return Err(format!(
                "{} is a replica, and only the device plugin's config says how many make a GPU; \
                 write a size such as aliquot.dev/gpu-memory: 8Gi in its place, or give that number \
                 as the dialect's replicas, as in nvidia.replicas=4",
                amount.name
            ));
        };
        Ok(Some(GpuRequest {
            count: amount.number,
            memory: (replicas > 1).then_some(Memory::Part(10_000 / replicas)),
            compute: None,
            config: self.config.clone(),
            class: None,
        }))
    }

    fn gpus(&self, amounts: &Map<String, Value>) -> Result<Option<GpuRequest>, String> {
        let amount = |name: &Option<String>| {
            let found = name.as_ref().and_then(|name| amounts.get_key_value(name));
            found
                .map(|(name, value)| Amount::new(name, value))
                .transpose()
        };
        let positive = |name| amount(name).map(|found| found.filter(|found| found.number > 0));

        let compute = positive(&self.compute)?.map(|compute| match compute.percent() {
            Err(_) if self.clamp_compute => Ok(Percent::ALL),
            percent => percent,
        });
        let compute = compute.transpose()?;
        let (size, part) = (positive(&self.memory)?, positive(&self.memory_percentage)?);
        let memory = match (size, part, self.when_both) {
            (None, None, _) => compute.map(|compute| self.default_memory.unwrap_or(compute.into())),
            (Some(size), None, _) | (Some(size), Some(_), Some(Winner::Memory)) => {
                Some(Memory::Size(size.size(self.memory_unit)?))
            }
            (None, Some(part), _) | (Some(_), Some(part), Some(Winner::Percentage)) => {
                Some(part.percent()?.into())
            }
            (Some(size), Some(part), None) => {
                return Err(format!("set {} or {}, not both", size.name, part.name));
            }
        };

        let mut classes = self.classes_in(amounts).into_iter();
        let (resource, class) = classes.next().unzip();
        if let Some(resource) = &resource {
            if let Some((other, _)) = classes.next() {
                return Err(format!(
                    "{resource} and {other} each name a DeviceClass, but a container's limits can \
                     name only one; for several, write a claim"
                ));
            }
            if let Some(count) = positive(&self.count)? {
                return Err(format!(
                    "{resource} says how many GPUs already; leave {} out",
                    count.name
                ));
            }
        }
        let count = amount(&resource)?.or(amount(&self.count)?);
        let count = count.map(|count| count.number);
        // With no memory, a request gets all of a GPU only if its class leaves the GPU in one piece.
        let is_cut = |class: &Class| class.sets_size || class.strategy == Strategy::Mig;
        let is_all = memory == Some(Percent::ALL.into())
            && !class.as_ref().is_some_and(is_cut)
            && compute.is_none_or(|compute| compute == Percent::ALL);
        let mut config = self.config.clone();
        if let Some(most) = positive(&self.max_memory)?.filter(|_| count != Some(0)) {
            if is_all {
                return Err(format!("{} cannot go with a whole GPU", most.name));
            }
            if memory.is_none() {
                let size = self.memory.as_deref().unwrap_or("a size");
                return Err(format!("{} needs {size}, which is guaranteed", most.name));
            }
            config.insert(MAX_MEMORY.into(), json!(most.size(self.memory_unit)?));
        }
        Ok(count.or(memory.map(|_| 1)).map(|count| GpuRequest {
            count,
            memory: memory.filter(|_| !is_all),
            compute: compute.filter(|_| !is_all),
            config,
            class,
        }))
    }
}

/// The MIG profile in a resource name. Such a name cannot contain `+`, and `.shared` marks the
/// replicas of an instance.
pub fn profile_named(name: &str) -> String {
    name.trim_end_matches(".shared").replacen("gb.", "gb+", 1)
}

/// One entry of a container's limits.
struct Amount {
    name: String,
    written: String,
    number: u64,
}

impl Amount {
    fn new(name: &str, value: &Value) -> Result<Self, String> {
        let written = text(value);
        let quantity = written.parse::<Quantity>();
        let quantity = quantity.map_err(|error| format!("{name}: {written:?} {error}"))?;
        let is_exact = |number: &u64| i64::try_from(*number).is_ok_and(|n| quantity == n.into());
        let Some(number) = quantity.units().filter(is_exact) else {
            return Err(format!(
                "{name}: {written:?} is not a whole number from 0 up; \
                 for part of a GPU, ask for its memory or compute"
            ));
        };
        Ok(Self {
            name: name.into(),
            written,
            number,
        })
    }

    fn percent(&self) -> Result<Percent, String> {
        let percent = self.number.to_string().parse();
        percent.map_err(|error| format!("{}: {error}", self.name))
    }

    fn size(&self, unit: Option<Bytes>) -> Result<Bytes, String> {
        let Self {
            name,
            written,
            number,
        } = self;
        let Some(unit) = unit else {
            return written.parse().map_err(|error| format!("{name}: {error}"));
        };
        let size = Bytes::mib(number.saturating_mul(unit.as_mib()));
        if size <= LARGEST_CARD {
            return Ok(size);
        }
        let meant = Bytes::floor(*number)
            .as_mib()
            .div_ceil(unit.as_mib())
            .max(1);
        Err(format!(
            "{name}: {written:?} is more than any GPU has, since this resource counts in units of \
             {unit}; write a plain number, such as {meant}"
        ))
    }
}
