//! The usual mistakes in a pod's manifest, of which Kubernetes says nothing.

use aliquot_api::{GpuAllowance, GpuCatalog};
use aliquot_dialect::{Dialects, SHORT_FORM};
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use kube::{Api, Client};

use crate::output::amounts;

/// Of the limits by which a container asks for a share without a claim.
const OUR_PREFIX: &str = "aliquot.dev/";

fn resources(pod: &Pod) -> impl Iterator<Item = &ResourceRequirements> {
    let containers = pod.spec.iter().flat_map(|spec| {
        let inits = spec.init_containers.iter().flatten();
        spec.containers.iter().chain(inits)
    });
    containers.filter_map(|container| container.resources.as_ref())
}

fn limits(pod: &Pod) -> impl Iterator<Item = &String> {
    resources(pod).flat_map(|resources| resources.limits.iter().flat_map(|limits| limits.keys()))
}

/// Why a pod's limits have not become a claim, if it has any in the short form.
pub fn short_form(pod: &Pod) -> Option<String> {
    let ours = Vec::from_iter(limits(pod).filter(|name| name.starts_with(OUR_PREFIX)));
    let dialects = Dialects::built_in();
    let known = dialects.get(SHORT_FORM)?;
    match ours.iter().find(|name| !known.has_name(name)) {
        Some(name) => Some(format!(
            "Aliquot has no limit {name}. Its limits are {OUR_PREFIX}gpu, gpu-memory, \
             gpu-memory-percentage and gpu-compute"
        )),
        None => ours.first().map(|_| {
            "its aliquot.dev limits were not turned into a claim, because the webhook did not see \
             the pod. Create the pod again"
                .into()
        }),
    }
}

/// The label that would have Aliquot read another system's limits.
pub fn dialect(pod: &Pod) -> Option<String> {
    let dialects = Dialects::built_in();
    let is_known = |name: &&String| dialects.iter().any(|(_, dialect)| dialect.has_name(name));
    let names = Vec::from_iter(limits(pod).filter(is_known));
    let first = names.first()?;
    let fitting = (dialects.iter())
        .filter(|(_, dialect)| names.iter().all(|name| dialect.has_name(name)))
        .map(|(name, _)| format!("{OUR_PREFIX}dialect={name}"));
    let labels = Vec::from_iter(fitting).join(" or ");
    (!labels.is_empty()).then(|| {
        format!(
            "For Aliquot to serve {first}, label the namespace {labels}, and create the pod again"
        )
    })
}

/// For the claim that the pod calls `alias`, if none of its containers gets it.
pub fn unused_claim(pod: &Pod, alias: &str) -> Option<String> {
    let mut used = resources(pod).flat_map(|resources| resources.claims.iter().flatten());
    (!used.any(|claim| claim.name == alias)).then(|| {
        format!(
            "No container names claim {alias}, so none sees its GPUs; give one \
             resources.claims: [{{name: {alias}}}]"
        )
    })
}

/// It goes by the catalog, which any tenant may read.
pub async fn unknown_classes(client: &Client, classes: &[String]) -> Vec<String> {
    let catalogs = Api::<GpuCatalog>::all(client.clone());
    let Ok(catalog) = catalogs.get(GpuCatalog::NAME).await else {
        return Vec::new();
    };
    let is_listed = |name: &String| catalog.spec.classes.iter().any(|class| class.name == *name);
    let unknown = classes.iter().filter(|name| !is_listed(name)).map(|name| {
        format!("Aliquot has no DeviceClass {name}; kubectl aliquot catalog lists those it has")
    });
    unknown.collect()
}

/// `None` too if the namespace's allowance cannot be read.
pub async fn budget_left(client: &Client) -> Option<String> {
    let allowances = Api::<GpuAllowance>::default_namespaced(client.clone());
    let allowance = allowances.get(GpuAllowance::NAME).await.ok()?;
    let left = allowance.spec.remaining.read().ok()?;
    (!left.is_unlimited()).then(|| {
        let left = amounts(left.iter());
        format!("The most that its budgets allow now, for all of its GPUs together, is {left}")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(resources: Value) -> Pod {
        let spec = json!({"containers": [{"name": "a", "resources": resources}]});
        serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap()
    }

    fn limited(name: &str) -> Pod {
        pod(json!({"limits": {"cpu": "1", name: "1"}}))
    }

    #[test]
    fn a_misspelt_limit_is_not_blamed_on_the_webhook() {
        let said = |name| short_form(&limited(name)).unwrap_or_default();
        assert!(said("aliquot.dev/gpumem").contains("no limit aliquot.dev/gpumem"));
        assert!(said("aliquot.dev/gpu-memory").contains("webhook"));
        assert_eq!(said("nvidia.com/gpu"), "");
    }

    #[test]
    fn another_systems_limit_is_given_the_dialects_that_have_it() {
        let said = |name| dialect(&limited(name)).unwrap_or_default();
        assert!(said("nvidia.com/gpu").contains("dialect=hami or aliquot.dev/dialect=nvidia,"));
        assert!(said("nvidia.com/gpumem").contains("dialect=hami,"));
        assert_eq!(said("example.com/fpga"), "");
    }

    #[test]
    fn a_claim_that_no_container_names_is_pointed_out() {
        let pod = pod(json!({"claims": [{"name": "used"}]}));
        assert_eq!(unused_claim(&pod, "used"), None);
        assert!(unused_claim(&pod, "gpu").unwrap().contains("[{name: gpu}]"));
    }
}
