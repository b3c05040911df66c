//! kube-scheduler and Aliquot must agree on which claims can be satisfied.
//!
//! Each case has a fake node of its own, whose GPUs are in a ledger for Aliquot and in a
//! ResourceSlice for the scheduler. `CONFORMANCE_CASES` and `CONFORMANCE_SEED` choose the cases.

mod bugs;
mod case;
mod selectors;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use aliquot_api::{Attribute, AttributeValue, CONDITION, DRIVER};
use aliquot_e2e::{DeviceClass, FakeNode, Fleet, Namespace, Node, block_on, create_all, within};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};

use self::case::Case;

/// The name of the driver, and of the class, that the scheduler allocates for.
const REFERENCE: &str = "conformance.example.com";

/// How many cases, and so nodes, exist at a time.
const BATCH: usize = 240;

/// For a whole batch, on a busy machine.
const DEADLINE: Duration = Duration::from_secs(90);

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

#[test]
#[ignore = "needs a cluster"]
fn aliquot_satisfies_the_claims_that_the_scheduler_does_and_no_others() {
    // Other tests' pods would wait behind these in the scheduler's queue.
    let nodes = Node::lease_all();
    let node = &nodes[0];
    let _class = DeviceClass::of_driver(REFERENCE);
    let consumable = keeps_capacity_requests(&node.namespace());
    let first = setting("CONFORMANCE_SEED", 0);
    let cases = (first..).map(|seed| Case::new(seed, consumable));
    let mut excluded = BTreeMap::<_, usize>::new();
    let cases = cases.filter(|case| {
        let bug = case.known_bug();
        bug.map(|bug| *excluded.entry(bug).or_default() += 1)
            .is_none()
    });
    let cases = Vec::from_iter(cases.take(setting("CONFORMANCE_CASES", BATCH)));
    eprintln!("Excluded for the scheduler's bugs: {excluded:#?}");

    let satisfied: usize = cases.chunks(BATCH).map(|cases| compare(node, cases)).sum();
    eprintln!(
        "Agreed on {} claims, {satisfied} of them satisfiable",
        cases.len()
    );
    assert!(
        cases.len() < BATCH / 2 || (cases.len() / 5..cases.len() * 4 / 5).contains(&satisfied),
        "the cases are too one-sided to prove much"
    );
}

/// Returns how many of the claims both satisfy.
fn compare(real: &Node, cases: &[Case]) -> usize {
    let fleet = Fleet::new(real, cases.len(), |n, name| cases[n].node(name));
    fleet.publish(REFERENCE, fleet.nodes.iter().map(|n| (n, devices(n))));
    let namespace = real.namespace().with_admin_access();

    let residents = submit(&namespace, &fleet, cases, "resident", Case::resident);
    within(DEADLINE, || {
        let bound = outcomes(&namespace).into_values().filter(|o| *o == Ok(()));
        let missing = residents - bound.count();
        (missing == 0)
            .then_some(())
            .ok_or(format!("{missing} residents are not bound"))
    });

    submit(&namespace, &fleet, cases, "case", |c, class| {
        Some(c.claim(class))
    });
    within(DEADLINE, || {
        let outcomes = outcomes(&namespace);
        let (mut satisfied, mut report) = (0, String::new());
        for case in cases {
            match [REFERENCE, DRIVER].map(|class| outcomes.get(&name("case", case, class))) {
                [Some(Ok(())), Some(Ok(()))] => satisfied += 1,
                [Some(Err(_)), Some(Err(_))] => {}
                [theirs, ours] => {
                    report += &format!("\n\n{case}\n  scheduler: {theirs:?}\n  Aliquot: {ours:?}");
                }
            }
        }
        report
            .is_empty()
            .then_some(satisfied)
            .ok_or(format!("they disagree:{report}"))
    })
}

fn name(role: &str, case: &Case, class: &str) -> String {
    format!("{role}-{}.{class}", case.seed)
}

/// For each case and each class, a pod on the case's node with the claim that `devices` gives.
/// Returns how many pods that makes.
fn submit(
    namespace: &Namespace<'_>,
    fleet: &Fleet,
    cases: &[Case],
    role: &str,
    devices: impl Fn(&Case, &str) -> Option<Value>,
) -> usize {
    let (mut claims, mut pods) = (Vec::new(), Vec::new());
    for (case, node) in cases.iter().zip(&fleet.nodes) {
        for class in [REFERENCE, DRIVER] {
            let Some(devices) = devices(case, class) else {
                continue;
            };
            let name = name(role, case, class);
            claims.push(json!({"metadata": {"name": name}, "spec": {"devices": devices}}));
            let pod = namespace.pod(&name).among(fleet).requiring_node(&node.name);
            let pod = pod.spec(&format!(
                "resourceClaims: [{{name: gpu, resourceClaimName: {name}}}]"
            ));
            pods.push(pod.main("resources: {claims: [{name: gpu}]}").manifest());
        }
    }
    let count = pods.len();
    block_on(create_all(&namespace.api::<ResourceClaim>(), claims));
    block_on(create_all(&namespace.api::<Pod>(), pods));
    count
}

/// For each pod that its allocator has dealt with: that it is bound, or why it is not.
fn outcomes(namespace: &Namespace<'_>) -> HashMap<String, Result<(), String>> {
    let pods =
        block_on(namespace.api::<Pod>().list(&ListParams::default())).expect("pods can be listed");
    let outcomes = pods.into_iter().filter_map(|pod| {
        let name = pod.name_any();
        if pod.spec?.node_name.is_some() {
            return Some((name, Ok(())));
        }
        let verdict = match name.ends_with(DRIVER) {
            true => CONDITION,
            false => "PodScheduled",
        };
        let mut conditions = pod.status?.conditions?.into_iter();
        let refusal = conditions.find(|c| c.type_ == verdict && c.status == "False")?;
        Some((name, Err(refusal.message?)))
    });
    outcomes.collect()
}

/// Whole GPUs. Their attributes keep Aliquot's domain, so that both get the very same selectors.
fn devices(node: &FakeNode) -> Value {
    let driver = node.inventory.driver.as_ref().expect("it has a driver");
    let devices = node.inventory.gpus.iter().map(|gpu| {
        let attributes = Attribute::ALL.into_iter().filter_map(|attribute| {
            let value = match attribute.of(driver, gpu)? {
                AttributeValue::String(text) => json!({"string": text}),
                AttributeValue::Int(number) => json!({"int": number}),
                AttributeValue::Version([a, b, c]) => json!({"version": format!("{a}.{b}.{c}")}),
            };
            let (domain, name) = attribute.name();
            Some((format!("{domain}/{name}"), value))
        });
        json!({
            "name": gpu.device_name(),
            "attributes": attributes.collect::<Value>(),
            "capacity": {format!("{DRIVER}/memory"): {"value": gpu.memory}},
        })
    });
    devices.collect()
}

/// Without `DRAConsumableCapacity`, the API server drops those and `distinctAttribute`.
fn keeps_capacity_requests(namespace: &Namespace<'_>) -> bool {
    let exactly = json!({"deviceClassName": DRIVER, "capacity": {"requests": {"memory": "1Gi"}}});
    let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}});
    let stored: ResourceClaim =
        namespace.create(json!({"metadata": {"name": "gpu"}, "spec": spec}));
    json!(stored.spec)["devices"]["requests"][0]["exactly"]["capacity"].is_object()
}
