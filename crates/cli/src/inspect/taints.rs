//! The DeviceTaintRules that bear on Aliquot's GPUs.

use aliquot_allocator::CompiledRule;
use aliquot_api::{Taint, TaintRule};
use aliquot_selector::Selector;
use anyhow::Context;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

use crate::ledgers::Ledger;
use crate::lists;

/// Each rule, with its name.
#[derive(Default)]
pub struct Rules(Vec<(String, CompiledRule)>);

#[derive(Serialize)]
pub struct GpuTaint {
    #[serde(flatten)]
    pub taint: Taint,
    /// The name of its DeviceTaintRule.
    pub rule: String,
}

impl Rules {
    pub async fn read(client: &Client) -> anyhow::Result<Self> {
        let rules = list(client).await.context("cannot list devicetaintrules")?;
        let rules = Vec::from_iter(rules.into_iter().map(|it| (it.name_any(), it.into())));
        let names_a_class = |(_, rule): &(_, TaintRule)| {
            (rule.device_selector.as_ref()).is_some_and(|it| it.device_class_name.is_some())
        };
        let classes = match rules.iter().any(names_a_class) {
            true => lists::whole(client, None, ListParams::default()).await?,
            false => Vec::new(),
        };
        Ok(Self::new(rules, &classes))
    }

    pub fn new(rules: Vec<(String, TaintRule)>, classes: &[DeviceClass]) -> Self {
        let selectors = |name: &str| {
            let class = classes.iter().find(|class| class.name_any() == name)?;
            let all = class.spec.as_ref()?.selectors.iter().flatten();
            (all.map(|it| Selector::compile(&it.cel.as_ref()?.expression).ok())).collect()
        };
        let compiled = (rules.into_iter())
            .filter_map(|(name, rule)| Some((name, CompiledRule::new(&rule, selectors)?)));
        Self(compiled.collect())
    }

    pub fn on(&self, ledger: &Ledger, gpu: &aliquot_api::Gpu) -> Vec<GpuTaint> {
        let driver = ledger.status.inventory.driver.as_ref();
        let rules = (self.0.iter())
            .filter(|(_, rule)| rule.reaches(ledger.node()) && rule.selects(driver, gpu));
        let taints = rules.map(|(name, rule)| GpuTaint {
            taint: rule.taint.clone(),
            rule: name.clone(),
        });
        taints.collect()
    }
}

/// Lists the DeviceTaintRules. The list is empty if the API server does not serve them.
async fn list(client: &Client) -> kube::Result<Vec<DynamicObject>> {
    for version in TaintRule::apis() {
        let api = Api::<DynamicObject>::all_with(client.clone(), &version);
        match api.list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            listed => return Ok(listed?.items),
        }
    }
    Ok(Vec::new())
}
