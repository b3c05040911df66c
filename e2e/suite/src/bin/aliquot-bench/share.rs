//! A part of one GPU: as a claim asks for it, and as a ledger records it.

use aliquot_api::{API_VERSION, Bytes, DRIVER};
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Strategy {
    Whole,
    TimeSliced,
    Managed,
    Mps,
    /// The smallest profile that covers the share. A resident's lies at this slice.
    Mig(u32),
}

#[derive(Clone, Copy)]
pub struct Share {
    pub strategy: Strategy,
    /// Of both memory and compute.
    pub percent: u64,
    /// The card that kube-scheduler's sizes, and a resident's, are a percentage of.
    pub model: Model,
    pub selects_model: bool,
}

impl Share {
    /// Of any card, though sized for an H100.
    pub const fn new(strategy: Strategy, percent: u64) -> Self {
        Self {
            strategy,
            percent,
            model: Model::H100,
            selects_model: false,
        }
    }

    /// What it consumes of a device in a ResourceSlice.
    pub fn capacity(&self) -> Value {
        json!({"memory": self.memory(), "compute": self.percent.to_string()})
    }

    /// Its `GpuConfig`.
    pub fn config(&self) -> Value {
        let mut config = json!({"apiVersion": API_VERSION, "kind": "GpuConfig"});
        if self.strategy != Strategy::Whole {
            config["memory"] = json!(format!("{}%", self.percent));
            config["compute"] = json!(self.percent);
        }
        match self.strategy {
            Strategy::Whole | Strategy::TimeSliced => {}
            Strategy::Managed => config["managedMemory"] = json!(true),
            Strategy::Mps => config["sharing"] = json!({"strategy": "MPS"}),
            Strategy::Mig(_) => config["mig"] = json!({}),
        }
        config
    }

    /// Its request in a grant, without the GPUs.
    pub fn granted(&self, namespace: &str) -> Value {
        let sharing = json!({"timeSlicing": {"interval": "Default"}});
        let mut request = json!({"name": "gpu", "class": DRIVER, "sharing": sharing});
        match self.strategy {
            Strategy::TimeSliced | Strategy::Mig(_) => {}
            Strategy::Whole => request["whole"] = json!(true),
            Strategy::Managed => request["setsManagedMemory"] = json!(true),
            Strategy::Mps => {
                let audience = json!({"scope": format!("namespace/{namespace}"), "user": 0});
                request["sharing"] = json!({"mps": {"audience": audience, "shmSize": "2Gi"}});
            }
        }
        request
    }

    /// What that request holds of each GPU.
    pub fn booking(&self) -> Value {
        let bookable = Bytes::mib(self.model.spec().usable_mib());
        let mut booking =
            json!({"memory": self.memory(), "bookable": bookable, "compute": self.percent});
        match self.strategy {
            Strategy::Whole | Strategy::TimeSliced | Strategy::Mps => {}
            Strategy::Managed => {
                booking["managed"] = json!({"memory": self.memory(), "quantumSeconds": 30});
            }
            Strategy::Mig(start) => {
                let mut profiles = self.model.profiles();
                let profile =
                    profiles.find(|p| u64::from(p.shape.slices) * 100 / 7 >= self.percent);
                let profile = profile.expect("the model has MIG");
                booking["memory"] = json!(Bytes::mib(profile.memory_mib));
                booking["compute"] = json!(profile.shape.slices * 100 / 7);
                booking["mig"] =
                    json!({"profile": profile.name, "start": start, "size": profile.shape.size});
            }
        }
        booking
    }

    fn memory(&self) -> Bytes {
        Bytes::mib(self.model.spec().usable_mib() * self.percent / 100)
    }
}
