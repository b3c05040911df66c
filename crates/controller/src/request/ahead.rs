//! The checks that the webhook makes on a claim or a class before any pod uses it. They follow the
//! same rules as allocation.

use aliquot_allocator::Subrequest;
use aliquot_api::{DRIVER, GpuConfig, InvalidConfig, MAX_DEVICES, ManagedMemory, Sharing};
use aliquot_selector::Selector;
use k8s_openapi::api::resource::v1::{
    CELDeviceSelector, DeviceClaim, DeviceClaimConfiguration, DeviceRequest, DeviceSelector,
    ExactDeviceRequest, OpaqueDeviceConfiguration,
};
use k8s_openapi::apimachinery::pkg::runtime::RawExtension;
use serde_json::json;

use super::Classes;
use super::claim::{
    alternatives, capacity_requests, config_selectors, configs_for, constraint, only,
    size_selectors, with_capacity,
};
use super::invalid::{MAX_CEL_KIB, Problem};
use crate::model::Class;

#[derive(Debug, thiserror::Error)]
#[error("request {request}: {problem}")]
pub struct InvalidRequest {
    request: String,
    problem: Problem,
}

impl Classes {
    /// Checks each request's config under its class. What may yet change, such as a class that is
    /// missing, is left to allocation.
    pub fn check_configs(&self, spec: &DeviceClaim) -> Result<(), InvalidRequest> {
        for (request, exact) in spec.requests.iter().flatten().flat_map(alternatives) {
            if let Err(problem @ (Problem::Config(_) | Problem::FixedCapacity(_))) =
                self.subrequests_on_any_gpu(spec, &request, exact)
            {
                return Err(InvalidRequest { request, problem });
            }
        }
        Ok(())
    }

    /// Whether any of the claim's requests may be for MPS.
    pub fn asks_for_mps(&self, spec: &DeviceClaim) -> bool {
        let mut requests = spec.requests.iter().flatten().flat_map(alternatives);
        requests.any(|(request, exact)| {
            let read = self.subrequests_on_any_gpu(spec, &request, exact);
            (read.iter().flatten()).any(|it| matches!(it.config.sharing, Sharing::Mps(_)))
        })
    }

    /// Reads a request without its selectors, which could take too long to compile.
    fn subrequests_on_any_gpu(
        &self,
        spec: &DeviceClaim,
        request: &str,
        mut exact: ExactDeviceRequest,
    ) -> Result<Vec<Subrequest>, Problem> {
        exact.selectors = None;
        let configs = configs_for(spec, request)?.into_iter();
        let configs = configs.map(GpuConfig::without_selectors);
        (configs.map(|one| self.subrequest(one, request.into(), &exact))).collect()
    }

    /// Refuses what allocation would refuse, but might never see, since an API server may drop it.
    pub fn check_gated_fields(&self, spec: &DeviceClaim) -> Result<(), Problem> {
        let mut requests = self.own_requests(spec);
        if requests.any(|it| it.derived_attributes.is_some()) {
            return Err(Problem::Unsupported("derivedAttributes"));
        }
        if self.own_requests(spec).next().is_some() {
            for written in spec.constraints.iter().flatten() {
                constraint(written)?;
            }
        }
        Ok(())
    }

    pub fn asks_for_admin_access(&self, spec: &DeviceClaim) -> bool {
        (self.own_requests(spec)).any(|exact| exact.admin_access == Some(true))
    }

    /// The requests and alternatives that name a class of Aliquot's.
    fn own_requests(&self, spec: &DeviceClaim) -> impl Iterator<Item = ExactDeviceRequest> {
        let all = spec.requests.iter().flatten().flat_map(alternatives);
        (all.map(|(_, exact)| exact)).filter(|exact| self.is_ours(&exact.device_class_name))
    }

    /// The claim that means the same without its `capacity.requests`.
    ///
    /// A class that does not exist yet may turn out ours, and other drivers ignore our configs.
    pub fn spell_out_capacity(&self, spec: &DeviceClaim) -> Result<DeviceClaim, InvalidRequest> {
        let mut spelled = spec.clone();
        for written in spelled.requests.iter_mut().flatten() {
            for (at, (request, exact)) in alternatives(&written.clone()).enumerate() {
                let class = self.by_name.get(&exact.device_class_name);
                if class == Some(&Class::Foreign) {
                    continue;
                }
                let is_ours = class.is_some() || exact.device_class_name == DRIVER;
                let own = self.valid(&exact.device_class_name);
                let fixed = &own.map(|own| own.config.clone()).unwrap_or_default();
                match size_config(spec, &request, &exact, fixed) {
                    Ok(config) => config.map(|c| spelled.config.get_or_insert_default().push(c)),
                    Err(problem @ Problem::TwoSizes) => Err(InvalidRequest { request, problem })?,
                    Err(problem) if is_ours => Err(InvalidRequest { request, problem })?,
                    Err(_) => continue,
                };
                for expression in size_selectors(&exact).filter(|_| is_ours) {
                    add_selector(written, at, expression);
                }
            }
        }
        Ok(spelled)
    }
}

/// The config that a request needs beside the claim's own, in order to keep its size.
fn size_config(
    spec: &DeviceClaim,
    request: &str,
    exact: &ExactDeviceRequest,
    class: &GpuConfig,
) -> Result<Option<DeviceClaimConfiguration>, Problem> {
    let Some((_, memory)) = capacity_requests(exact).next() else {
        return Ok(None);
    };
    let mut is_said = true;
    for own in configs_for(spec, request)? {
        is_said &= with_capacity(own.clone(), exact, class)? == own;
    }
    if is_said {
        return Ok(None);
    }
    Ok(Some(DeviceClaimConfiguration {
        requests: Some(vec![request.into()]),
        opaque: Some(OpaqueDeviceConfiguration {
            driver: DRIVER.into(),
            parameters: RawExtension(only("memory", json!(memory))),
        }),
    }))
}

/// `alternative` counts as [`alternatives`] does.
fn add_selector(request: &mut DeviceRequest, alternative: usize, expression: String) {
    let exact = request.exactly.iter_mut().map(|exact| &mut exact.selectors);
    let listed = request.first_available.iter_mut().flatten();
    let mut all = exact.chain(listed.map(|sub| &mut sub.selectors));
    let selectors = all.nth(alternative).expect("it is one of the request's");
    let selectors = selectors.get_or_insert_default();
    let selector = DeviceSelector {
        cel: Some(CELDeviceSelector { expression }),
    };
    if !selectors.contains(&selector) {
        selectors.push(selector);
    }
}

/// Compiles the selectors in a claim's configs, which the API server does not read.
pub fn check_config_selectors(spec: &DeviceClaim) -> Result<(), Problem> {
    let expressions = config_selectors(spec);
    if expressions.iter().map(String::len).sum::<usize>() > MAX_CEL_KIB << 10 {
        return Err(Problem::TooMuchCel);
    }
    for expression in expressions {
        Selector::compile(&expression)?;
    }
    Ok(())
}

/// Refuses a class's config that no claim could complete. It may leave the strategy or the size to
/// its claims.
pub fn check_class_config(config: &GpuConfig) -> Result<(), InvalidConfig> {
    config.check_as_class()?;
    let resolve = |config: &GpuConfig| {
        let of = |count| config.resolve(count, ManagedMemory::default());
        of(1).or_else(|_| of(MAX_DEVICES))
    };
    let mps = GpuConfig::parse(&only("sharing", json!({"strategy": "MPS"})))?;
    let sized = GpuConfig::parse(&only("memory", json!("1Mi")))?;
    let claims = [mps.overridden_by(&sized), mps, sized];
    let mut completed = claims.iter().flat_map(|claim| claim.under_class(config));
    if !completed.any(|config| resolve(&config).is_ok()) {
        resolve(config)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use aliquot_api::API_VERSION;
    use serde_json::Value;

    use super::*;

    fn config(mut fields: Value) -> Value {
        fields["apiVersion"] = API_VERSION.into();
        fields["kind"] = "GpuConfig".into();
        fields
    }

    #[test]
    fn a_class_is_refused_only_if_no_claim_could_complete_it() {
        for (fields, is_valid) in [
            (json!({"maxMemory": "40Gi", "idleTimeout": "2h"}), true),
            (json!({"sharing": {"mpsConfig": {"shmSize": "1Gi"}}}), true),
            (json!({"mig": {}, "sharing": {"strategy": "MPS"}}), true),
            (json!({"memory": "8Gi", "maxMemory": "4Gi"}), false),
            (json!({"compute": 30, "maxMemory": "20%"}), false),
            (json!({"mig": {}, "maxMemory": "4Gi"}), false),
        ] {
            let class = GpuConfig::parse(&config(fields.clone())).unwrap();
            assert_eq!(check_class_config(&class).is_ok(), is_valid, "{fields}");
        }
    }

    fn spell_out(request: Value, config: Value) -> Result<Value, InvalidRequest> {
        let mut classes = Classes::default();
        classes.by_name.insert("theirs".into(), Class::Foreign);
        let spec = serde_json::from_value(json!({"requests": [request], "config": config}));
        let once = classes.spell_out_capacity(&spec.unwrap())?;
        assert_eq!(classes.spell_out_capacity(&once).unwrap(), once);
        Ok(json!(once))
    }

    fn sized(class: &str, capacity: Value) -> Value {
        json!({"name": class, "deviceClassName": class, "capacity": {"requests": capacity}})
    }

    #[test]
    fn each_alternative_that_may_be_ours_gets_its_size() {
        let mut all = sized(DRIVER, json!({"gpu.aliquot.dev/memory": "2Gi"}));
        all["allocationMode"] = "All".into();
        let [theirs, new] = ["theirs", "new"].map(|class| sized(class, json!({"memory": "1Gi"})));
        let nic = sized("nic", json!({"bandwidth": "1G"}));
        let request = json!({"name": "gpu", "firstAvailable": [theirs, new, nic, all]});
        let spelled = spell_out(request, Value::Null).unwrap();

        let configs = spelled["config"].as_array().unwrap().iter();
        let sizes = configs.map(|c| json!([c["requests"][0], c["opaque"]["parameters"]["memory"]]));
        assert_eq!(
            Value::from_iter(sizes),
            json!([["gpu/new", "1Gi"], ["gpu/gpu.aliquot.dev", "2Gi"]])
        );
        let selectors = &spelled["requests"][0]["firstAvailable"][3]["selectors"];
        assert!(selectors.to_string().contains("2Gi"));
    }

    #[test]
    fn a_capacity_that_would_be_misread_is_refused() {
        let parameters = config(json!({"memory": "2Gi"}));
        let configs = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
        for (capacity, reason) in [
            (json!({"memory": "1Gi"}), "different amounts"),
            (json!({"cores": "10"}), "only capacity is memory"),
        ] {
            let request = json!({"name": "gpu", "exactly": sized(DRIVER, capacity)});
            let error = spell_out(request, configs.clone()).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
    }

    #[test]
    fn a_field_that_could_be_dropped_unheeded_is_refused_on_our_classes_alone() {
        let mut classes = Classes::default();
        classes.by_name.insert("theirs".into(), Class::Foreign);
        let ours = Class::Ours(Err("any".into()));
        classes.by_name.insert("ours".into(), ours);
        let derived = json!([{"name": "a.example/b", "expression": "1"}]);
        let both = json!([{"matchAttribute": "a.example/b", "distinctAttribute": "a.example/c"}]);
        for (derived, constraints, field) in [
            (derived, Value::Null, "derivedAttributes"),
            (Value::Null, both, "distinctAttribute"),
        ] {
            let check = |class| {
                let exact = json!({"deviceClassName": class, "derivedAttributes": derived});
                let requests = json!([{"name": "gpu", "exactly": exact}]);
                let spec = json!({"requests": requests, "constraints": constraints});
                classes.check_gated_fields(&serde_json::from_value(spec).unwrap())
            };
            assert!(check("ours").unwrap_err().to_string().contains(field));
            assert!(check("theirs").is_ok());
        }
    }

    #[test]
    fn a_class_may_leave_its_strategy_open_but_not_contradict_itself() {
        let check = |sharing| {
            check_class_config(&GpuConfig::parse(&config(json!({"sharing": sharing}))).unwrap())
        };
        assert!(check(json!({"mpsConfig": {"scope": "Claim"}})).is_ok());
        assert!(check(json!({"timeSlicingConfig": {}})).is_ok());
        assert!(check(json!({"strategy": "TimeSlicing", "mpsConfig": {}})).is_err());
    }

    fn entry(fields: Value) -> Value {
        json!({"opaque": {"driver": DRIVER, "parameters": config(fields)}})
    }

    #[test]
    fn a_capacity_must_agree_with_each_alternative_in_a_config() {
        let spell = |second: Value| {
            let exactly = sized(DRIVER, json!({"memory": "10Gi"}));
            let listed = json!({"firstAvailable": [{"memory": "10Gi"}, second]});
            let request = json!({"name": "gpu", "exactly": exactly});
            spell_out(request, json!([entry(listed)]))
        };
        let error = spell(json!({"memory": "30Gi"})).unwrap_err();
        assert!(error.to_string().contains("different amounts"), "{error}");
        let spelled = spell(json!({"compute": 10})).unwrap();
        let added = &spelled["config"][1]["opaque"]["parameters"];
        assert_eq!(added["memory"], "10Gi");
    }

    #[test]
    fn the_selectors_in_configs_are_compiled_unless_they_are_too_long() {
        let check = |expressions: &[String]| {
            let configs = Value::from_iter(expressions.iter().map(|expression| {
                let selectors = json!([{"cel": {"expression": expression}}]);
                entry(json!({"firstAvailable": [{"selectors": selectors}]}))
            }));
            let spec = serde_json::from_value(json!({"config": configs})).unwrap();
            check_config_selectors(&spec).map_err(|error| error.to_string())
        };
        assert_eq!(check(&["device.driver != ''".into()]), Ok(()));
        let error = check(&["device.driver ==".into()]).unwrap_err();
        assert!(error.contains("syntax"), "{error}");
        let long = Vec::from_iter((0..8).map(|n| format!("{n} == 0 //{:9000}", "")));
        assert!(check(&long).unwrap_err().contains("64 KiB"));
    }
}
