//! One request, or one of its alternatives.

use aliquot_api::DRIVER;
use serde_json::Value;

use super::NVIDIA;
use super::class::Nvidias;
use super::config::{self, Entry};
use super::selection::Selection;
use crate::cel::quote;
use crate::claim::MOST;
use crate::config::{Config, Device};
use crate::object::{items, remove, text, written};
use crate::report::{Outcome, Remark, Under, refuse};

pub struct Request<'a> {
    /// `request`, or `request/alternative`.
    pub name: String,
    pub field: String,
    /// Its place in `requests`, and in that one's `firstAvailable`.
    pub index: usize,
    pub alternative: Option<usize>,
    pub body: &'a Value,
}

pub struct Converted<'a> {
    pub body: Value,
    pub device: Device,
    pub count: usize,
    /// One for each MIG profile that will do.
    pub configs: Vec<Config>,
    /// The entry of the claim's own `config` that applies to it.
    pub entry: Option<&'a Entry>,
}

/// A claim's requests for NVIDIA's classes, each with its converted form.
pub type Taken<'a> = [(&'a Request<'a>, &'a Converted<'a>)];

/// Each request or alternative of a claim's `devices`, in any version.
pub fn list(devices: &Value) -> Vec<Request<'_>> {
    let mut found = Vec::new();
    for (index, request) in items(&devices["requests"]).iter().enumerate() {
        let (name, field) = (text(&request["name"]), format!("requests[{index}]"));
        let alternatives = items(&request["firstAvailable"]);
        found.extend(alternatives.iter().enumerate().map(|(at, body)| Request {
            name: format!("{name}/{}", text(&body["name"])),
            field: format!("{field}.firstAvailable[{at}]"),
            index,
            alternative: Some(at),
            body,
        }));
        if alternatives.is_empty() {
            let exactly = request.get("exactly");
            found.push(Request {
                name: name.into(),
                field: field + exactly.map_or("", |_| ".exactly"),
                index,
                alternative: None,
                body: exactly.unwrap_or(request),
            });
        }
    }
    found
}

impl Request<'_> {
    pub fn convert<'a>(
        &self,
        class: &Nvidias,
        entries: &'a [Entry],
        warnings: &mut Vec<Remark>,
    ) -> Outcome<Converted<'a>> {
        let field = &self.field;
        let own = self.selection().under(field)?;
        let all = class.selection.and(&own);
        let device = all.device().under(field)?;
        let count = self.count(device).under(field)?;
        let (selectors, memory) = all.translate(device).under(field)?;

        let entry = config::choose(entries, &self.name, device)?;
        let chosen = entry.or(config::choose(&class.configs, "", device)?);
        let sharing = chosen.and_then(|entry| entry.sharing.clone());
        let profiles = all.profiles().under(field)?.into_iter();
        let mut configs: Vec<_> = profiles
            .map(|profile| Config {
                device,
                profile,
                memory,
                sharing: sharing.clone(),
            })
            .collect();

        // NVIDIA lets a claim replace its class's config, but Aliquot does not let a claim
        // contradict it.
        let mut fixed = class
            .converted
            .as_ref()
            .filter(|fixed| fixed.device == device);
        for config in &configs {
            let wanted = config
                .check(count)
                .under(entry.map_or(field, |entry| &entry.field))?;
            let agrees = |fixed: &&Config| {
                let class = fixed.check_for_class().ok();
                let together = class.and_then(|class| wanted.under_class(&class).ok());
                together.as_ref() == Some(&wanted)
            };
            fixed = fixed.filter(agrees);
        }
        let mut body = self.body.clone();
        remove(&mut body, "", "capacity");
        if let Some(fixed) = fixed {
            set_selectors(&mut body, own.translate(device).under(field)?.0);
            if configs == [fixed.clone()] {
                configs = vec![Config::default()];
            }
        } else {
            body["deviceClassName"] = DRIVER.into();
            set_selectors(&mut body, selectors);
            if class.converted.is_some() {
                warnings.push(Remark::new(
                    format!("{field}.deviceClassName"),
                    format!(
                        "the request overrides what its class now fixes, \
                         so it names {DRIVER} and carries the class's selectors"
                    ),
                ));
            }
        }
        Ok(Converted {
            body,
            device,
            count,
            configs,
            entry,
        })
    }

    fn selection(&self) -> Outcome<Selection> {
        let mut selection = Selection::read(&self.body["selectors"])?;
        // NVIDIA's devices cannot be divided, so a capacity request only rules out the smaller
        // devices.
        let requests = self.body["capacity"]["requests"].as_object();
        for (name, least) in requests.into_iter().flatten() {
            let (domain, short) = name.split_once('/').unwrap_or((NVIDIA, name));
            let [domain, short, least] = [domain, short, &written(least)].map(quote);
            let term =
                format!("device.capacity[{domain}][{short}].compareTo(quantity({least})) >= 0");
            selection.push(format!("capacity.requests.{name}"), &term)?;
        }
        Ok(selection)
    }

    /// How many devices it may get.
    fn count(&self, device: Device) -> Outcome<usize> {
        if !self.body["derivedAttributes"].is_null() {
            return refuse("derivedAttributes", "Aliquot does not support them");
        }
        if self.body["allocationMode"] == "All" {
            return match device {
                Device::Gpu => Ok(MOST),
                Device::Mig => refuse(
                    "allocationMode",
                    "Aliquot makes MIG instances on demand, so there is no set of all of them",
                ),
            };
        }
        let count = self.body["count"].as_i64().unwrap_or(1);
        match usize::try_from(count) {
            Ok(count @ 0..=MOST) => Ok(count.max(1)),
            _ => refuse("count", format!("{count} is not between 1 and {MOST}")),
        }
    }
}

fn set_selectors(body: &mut Value, selectors: Vec<Value>) {
    if selectors.is_empty() {
        remove(body, "", "selectors");
    } else {
        body["selectors"] = selectors.into();
    }
}
