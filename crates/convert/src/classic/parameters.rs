//! The objects that classic claims and classes refer to.

use aliquot_api::DRIVER;
use serde::Deserialize;
use serde_json::{Value, json};

use super::selector::{Condition, Selector};
use crate::cel;
use crate::claim::MOST;
use crate::config::{Config, Device};
use crate::object::{Object, remove, rename};
use crate::report::{Outcome, Remark, Under, refuse, typed};

/// What a classic claim asks for.
#[derive(Clone)]
pub struct Parameters {
    pub count: usize,
    pub config: Config,
    /// The selectors for a whole GPU. `None` if the claim needs a GPU in MIG mode.
    pub as_whole: Option<Vec<Value>>,
    /// The selectors for the GPU of other claims' MIG instances. `None` if no such GPU will do.
    pub as_parent: Option<Vec<Value>>,
    /// The name of the claim for the GPU that this MIG instance must be on.
    pub parent: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct GpuSpec {
    count: Option<usize>,
    selector: Option<Selector>,
    sharing: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct MigSpec {
    profile: String,
    sharing: Option<Value>,
    gpu_claim_name: Option<String>,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            count: 1,
            config: Config::default(),
            as_whole: Some(Vec::new()),
            as_parent: Some(Vec::new()),
            parent: None,
        }
    }
}

impl Parameters {
    pub fn read(object: &Object) -> Outcome<Self> {
        let spec = &object.value["spec"];
        let parameters = match object.kind() {
            "GpuClaimParameters" => Self::for_gpus(spec),
            "MigDeviceClaimParameters" => Self::for_mig(spec),
            "DeviceClassParameters" if spec["sharable"] == false => refuse(
                "sharable",
                "any claim may now be shared; remove this, and give each pod a claim from a template",
            ),
            "DeviceClassParameters" => Ok(Self::default()),
            "ComputeInstanceClaimParameters" => {
                let problem = "Aliquot does not divide a MIG instance into compute instances; \
                    use a smaller profile, or MPS inside the instance";
                return refuse("kind", problem);
            }
            kind => return refuse("kind", format!("NVIDIA's classic driver has no {kind:?}")),
        };
        let parameters = parameters.under("spec")?;
        parameters.config.check(parameters.count).under("spec")?;
        Ok(parameters)
    }

    fn for_gpus(spec: &Value) -> Outcome<Self> {
        let spec = typed::<Option<GpuSpec>>(spec)?.unwrap_or_default();
        let count = spec.count.unwrap_or(1);
        if !(1..=MOST).contains(&count) {
            return refuse("count", format!("{count} is not between 1 and {MOST}"));
        }
        let [as_whole, as_parent] = [false, true]
            .map(|for_mig| selectors(spec.selector.as_ref(), for_mig).under("selector"));
        let (as_whole, as_parent) = (as_whole?, as_parent?);
        if as_whole.is_none() && as_parent.is_none() {
            return refuse("selector", "it matches no GPU");
        }
        let config = Config {
            sharing: spec.sharing.map(sharing).transpose()?,
            ..Config::default()
        };
        Ok(Self {
            count,
            config,
            as_whole,
            as_parent,
            parent: None,
        })
    }

    fn for_mig(spec: &Value) -> Outcome<Self> {
        let spec: MigSpec = typed(spec)?;
        let config = Config {
            device: Device::Mig,
            profile: Some(spec.profile),
            memory: None,
            sharing: spec.sharing.map(sharing).transpose()?,
        };
        let parent = spec.gpu_claim_name.filter(|name| !name.is_empty());
        Ok(Self {
            config,
            as_parent: None,
            parent,
            ..Self::default()
        })
    }

    /// An entry for a claim's `requests`.
    pub fn request(&self, name: &str, selectors: &[Value]) -> Value {
        let mut exactly = json!({"deviceClassName": DRIVER});
        if self.count > 1 {
            exactly["count"] = self.count.into();
        }
        if !selectors.is_empty() {
            exactly["selectors"] = selectors.into();
        }
        json!({"name": name, "exactly": exactly})
    }
}

fn selectors(selector: Option<&Selector>, for_mig: bool) -> Outcome<Option<Vec<Value>>> {
    let condition = selector.map_or(Ok(Condition::Constant(true)), |s| s.condition(for_mig));
    match condition.map_err(|error| Remark::new("", error))? {
        Condition::Constant(matches) => Ok(matches.then(Vec::new)),
        Condition::Expression(expression) => Ok(Some(vec![cel::selector(&expression)?])),
    }
}

/// Renames the classic driver's sharing fields to their current names.
fn sharing(mut sharing: Value) -> Outcome<Value> {
    if remove(&mut sharing, "/mpsConfig", "maxConnections").is_some() {
        return refuse(
            "sharing.mpsConfig.maxConnections",
            "Aliquot has no such setting; set CUDA_DEVICE_MAX_CONNECTIONS in the containers",
        );
    }
    for (block, old, new) in [
        ("timeSlicingConfig", "timeSlice", "interval"),
        (
            "mpsConfig",
            "activeThreadPercentage",
            "defaultActiveThreadPercentage",
        ),
        (
            "mpsConfig",
            "pinnedDeviceMemoryLimit",
            "defaultPerDevicePinnedMemoryLimit",
        ),
    ] {
        // If both names are present, the old one is kept, and is later refused as an unknown field.
        let block = sharing.get_mut(block).and_then(Value::as_object_mut);
        if let Some(block) = block.filter(|block| !block.contains_key(new)) {
            rename(block, old, new);
        }
    }
    Ok(sharing)
}
