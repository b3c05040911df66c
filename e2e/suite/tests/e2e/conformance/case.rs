//! A node, the GPUs that are taken on it, and a claim, all drawn from one seed.

use std::fmt;

use aliquot_api::{DRIVER, Version};
use aliquot_e2e::FakeNode;
use fastrand::Rng;
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};

use super::bugs::known_bug;
use super::selectors;

/// On a claim that fails, the scheduler tries every order of the GPUs.
const MOST_GPUS: usize = 6;

const MODELS: [Model; 3] = [Model::H100, Model::A100, Model::T4];

const ATTRIBUTES: [&str; 7] = [
    "gpu.aliquot.dev/productName",
    "gpu.aliquot.dev/cudaComputeCapability",
    "gpu.aliquot.dev/index",
    "gpu.aliquot.dev/colour",
    "resource.kubernetes.io/pcieRoot",
    "resource.kubernetes.io/pcieRoot",
    "resource.kubernetes.io/numaNode",
];

pub struct Case {
    pub seed: usize,
    models: Vec<Model>,
    driver_version: &'static str,
    /// The last GPU has no PCIe root.
    gap: bool,
    taken: Vec<usize>,
    /// The claim's `devices`, for Aliquot's class.
    devices: Value,
}

struct Dice {
    rng: Rng,
    /// Whether to use the fields that need `DRAConsumableCapacity`.
    consumable: bool,
}

impl Case {
    pub fn new(seed: usize, consumable: bool) -> Self {
        let rng = Rng::with_seed(seed as u64);
        let mut dice = Dice { rng, consumable };
        let (gpus, usual) = (dice.rng.usize(2..=MOST_GPUS), dice.pick(&MODELS));
        let models = (0..gpus).map(|_| {
            if dice.chance(30) {
                dice.pick(&MODELS)
            } else {
                usual
            }
        });
        let (models, occupied) = (models.collect(), dice.chance(40));
        Self {
            seed,
            models,
            driver_version: dice.pick(&["535.183.01", "580.95.05"]),
            gap: dice.chance(20),
            taken: (0..gpus).filter(|_| occupied && dice.chance(35)).collect(),
            devices: dice.devices(),
        }
    }

    pub fn node(&self, name: &str) -> FakeNode {
        let mut node = FakeNode::new(name, &self.models);
        node.inventory
            .driver
            .as_mut()
            .expect("it has a driver")
            .version = Version::new(self.driver_version);
        if self.gap {
            node.inventory
                .gpus
                .last_mut()
                .expect("it has GPUs")
                .pcie_root = None;
        }
        node
    }

    /// The claim that takes some GPUs beforehand.
    pub fn resident(&self, class: &str) -> Option<Value> {
        let expression = format!("device.attributes['{DRIVER}'].index in {:?}", self.taken);
        let exactly = json!({"deviceClassName": class, "allocationMode": "All",
            "selectors": [{"cel": {"expression": expression}}]});
        (!self.taken.is_empty()).then(|| json!({"requests": [{"name": "gpu", "exactly": exactly}]}))
    }

    pub fn claim(&self, class: &str) -> Value {
        let field = |class| format!(r#""deviceClassName":"{class}""#);
        let text = self
            .devices
            .to_string()
            .replace(&field(DRIVER), &field(class));
        serde_json::from_str(&text).expect("it is still JSON")
    }

    pub fn known_bug(&self) -> Option<&'static str> {
        known_bug(&self.devices, &self.models)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed,
            models,
            driver_version,
            gap,
            taken,
            devices,
        } = self;
        write!(
            f,
            "seed {seed}: {models:?}, driver {driver_version}, gap {gap}, taken {taken:?}"
        )?;
        write!(f, "\n  {devices}")
    }
}

impl Dice {
    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())]
    }

    fn devices(&mut self) -> Value {
        let (mut requests, mut names) = (Vec::new(), Vec::new());
        let count = self.pick(&[1, 1, 1, 2, 2, 3]);
        for name in &["a", "b", "c"][..count] {
            names.push(name.to_string());
            if self.chance(30) {
                let alternatives = ["x", "y", "z"].into_iter().take(self.pick(&[2, 2, 3]));
                let alternatives = alternatives.map(|alternative| {
                    names.push(format!("{name}/{alternative}"));
                    // Beside other requests, whether the scheduler comes upon a later alternative
                    // depends on the order of its search.
                    let mut want = self.want(count == 1 || alternative == "x");
                    want["name"] = json!(alternative);
                    want
                });
                requests
                    .push(json!({"name": name, "firstAvailable": alternatives.collect::<Value>()}));
            } else {
                let mut want = self.want(true);
                want["adminAccess"] = json!(self.chance(15).then_some(true));
                requests.push(json!({"name": name, "exactly": want}));
            }
        }
        let constraints = (0..self.pick(&[0, 0, 0, 1, 1, 2])).map(|_| self.constraint(&names));
        json!({"requests": requests, "constraints": constraints.collect::<Value>()})
    }

    fn want(&mut self, may_fail: bool) -> Value {
        let expressions = if may_fail && self.chance(8) {
            vec![selectors::faulty(&mut self.rng)]
        } else {
            let count = self.pick(&[0, 0, 1, 1, 1, 2]);
            Vec::from_iter((0..count).map(|_| selectors::sound(&mut self.rng)))
        };
        let selectors = expressions
            .iter()
            .map(|text| json!({"cel": {"expression": text}}));
        let mut want =
            json!({"deviceClassName": DRIVER, "selectors": selectors.collect::<Value>()});
        if self.chance(15) {
            want["allocationMode"] = json!("All");
        } else {
            want["count"] = json!(self.pick(&[1, 1, 1, 2, 2, 3]));
        }
        // None is near a card's size, of which Aliquot books a little less than all.
        let memory = self.pick(&["8Gi", "8Gi", "32Gi", "64Gi", "128Gi"]);
        if self.chance(15) && self.consumable {
            want["capacity"] = json!({"requests": {format!("{DRIVER}/memory"): memory}});
        }
        want
    }

    fn constraint(&mut self, names: &[String]) -> Value {
        let relation = match self.chance(35) && self.consumable {
            true => "distinctAttribute",
            false => "matchAttribute",
        };
        let all = self.chance(50);
        let requests: Vec<_> = names.iter().filter(|_| !all && self.chance(60)).collect();
        json!({relation: self.pick(&ATTRIBUTES), "requests": requests})
    }
}
