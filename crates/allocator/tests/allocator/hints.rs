//! Whatever an explanation says would fit does, once a user has written it into the claim.

use aliquot_allocator::{Cluster, ConfigSources, Count, Node, Pod, Subrequest};
use aliquot_api::{
    Allowance, CORDONED_ANNOTATION, Inventory, ManagedMemory, Measure, Restrictions,
};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::arbitrary::{any_inventory, any_subrequest, with_some_mig};
use crate::cluster::*;
use crate::properties::seeded;

/// A request, as its claim, its class and the cluster's settings have it.
#[derive(Clone, Debug)]
struct Request {
    count: usize,
    all: bool,
    config: Value,
    class: Value,
    managed_by_default: bool,
}

impl Request {
    /// `None` if the controller would refuse it.
    fn resolve(&self) -> Option<Subrequest> {
        let sources = ConfigSources {
            config: parse(self.config.clone()),
            class: parse(self.class.clone()),
            managed_memory: ManagedMemory {
                enabled: self.managed_by_default,
                ..ManagedMemory::default()
            },
        };
        let mut subrequest = resolved(self.count, sources).ok()?;
        if self.all {
            subrequest.count = Count::All;
        }
        Some(subrequest)
    }

    /// Edits the request as a reader of `message` would. `None` if the message suggests nothing.
    fn following(&self, message: &str) -> Option<Self> {
        let after = |start: &str| {
            let (_, rest) = message.split_once(start)?;
            rest.split([',', ' ']).next()
        };
        let mut edited = self.clone();
        let count = ["A count of ", ", on each of ", ", on "].map(after);
        if let Some(count) = count.into_iter().flatten().next() {
            (edited.count, edited.all) = (count.parse().expect("a count"), false);
        }
        if let Some(memory) = after("would fit now is memory ") {
            edited.config["memory"] = memory.into();
            edited.config["compute"] = after(", compute ").into();
        } else if let Some(profile) = after("profile that would fit now is ") {
            edited.config["mig"] = json!({"profile": profile});
            edited.config["memory"] = Value::Null;
            edited.config["compute"] = Value::Null;
        }
        message.contains("would fit now").then_some(edited)
    }
}

fn any_way_of_sharing(mig: f64) -> impl Strategy<Value = Value> {
    let mps = |config| json!({"sharing": {"strategy": "MPS", "mpsConfig": config}});
    let shared = vec![
        json!({}),
        json!({}),
        json!({}),
        json!({"managedMemory": true}),
        json!({"sharing": {"timeSlicingConfig": {"interval": "Long"}}}),
        mps(json!({})),
        mps(json!({"defaultActiveThreadPercentage": 60})),
        mps(json!({"defaultPinnedDeviceMemoryLimit": "20Gi"})),
        mps(json!({"defaultPerDevicePinnedMemoryLimit": {"1": "12Gi"}})),
    ];
    let cut = vec![json!({"mig": {}}), json!({"mig": {"profile": "7g.80gb"}})];
    (select(shared), weighted(mig, select(cut))).prop_map(|(shared, cut)| cut.unwrap_or(shared))
}

prop_compose! {
    fn any_request(mig: f64)(
        way in any_way_of_sharing(mig),
        memory in weighted(0.8, select(vec!["90%", "100%", "40Gi", "79Gi", "200Gi"])),
        compute in weighted(0.4, select(vec![60, 95, 100])),
        (count, all) in (select(vec![1, 1, 1, 2, 2, 3, 5]), prop::bool::weighted(0.1)),
        (class_has_way, class_has_size) in (prop::bool::weighted(0.3), prop::bool::weighted(0.2)),
        managed_by_default in prop::bool::weighted(0.3),
    ) -> Request {
        let (mut config, mut class) = (json!({}), json!({}));
        *(if class_has_way { &mut class } else { &mut config }) = way;
        let sized = if class_has_size { &mut class } else { &mut config };
        (sized["memory"], sized["compute"]) = (memory.into(), compute.into());
        Request { count, all, config, class, managed_by_default }
    }
}

fn any_allowance() -> impl Strategy<Value = Allowance> {
    let limit = prop_oneof![
        (1..200_u64).prop_map(|gib| (Measure::Memory, gib << 10)),
        (0..250_u64).prop_map(|compute| (Measure::Compute, compute)),
        (1..12_u64).prop_map(|quarters| (Measure::Gpus, quarters * Measure::ONE_GPU / 4)),
        (1..4_u64).prop_map(|units| (Measure::Class("any".into()), units)),
    ];
    vec(limit, 0..3).prop_map(Allowance::from_iter)
}

fn cordoned(node: Node, gpus: &str) -> Node {
    let annotations = [(CORDONED_ANNOTATION.into(), gpus.into())].into();
    node.restricted(&Restrictions::of(&annotations))
}

/// Nodes with tenants, and then perhaps with their cordons.
fn occupied(nodes: &[(Inventory, Vec<Subrequest>, &str)], has_cordons: bool) -> Cluster {
    let mut all = Cluster::default();
    for (inventory, tenants, cordon) in nodes {
        let id = all.add_node();
        all.set_gpus(id, Node::new(inventory, []));
        for tenant in tenants {
            let tenant = pod(std::slice::from_ref(tenant));
            if let Some(placement) = all.place_among(&tenant, &[id], |_| true) {
                book(&mut all, &placement);
            }
        }
        if has_cordons {
            all.set_gpus(id, cordoned(all.gpus(id).clone(), cordon));
        }
    }
    all
}

#[test]
fn every_hint_can_be_allocated() {
    let cases = with_some_mig(|mig| {
        let cordon = select(vec!["", "", "", "0", "0,1"]);
        let node = (any_inventory(mig), vec(any_subrequest(mig), 0..7), cordon);
        let beside = weighted(0.25, any_subrequest(mig));
        (vec(node, 1..=3), any_request(mig), beside, any_allowance())
    });
    let kinds = ["A count of", "largest share", "largest profile", "Uncordon"];
    let seen = kinds.map(|_| std::cell::Cell::new(0));
    let outcome =
        TestRunner::new(seeded(4000)).run(&cases, |(nodes, request, beside, allowance)| {
            let asking = |request: &Request| {
                let beside = beside.clone().map(|subrequest| named("beside", subrequest));
                let subrequests = Vec::from_iter([request.resolve()?].into_iter().chain(beside));
                let allowance = allowance.clone();
                Some(Pod {
                    allowance,
                    ..pod(&subrequests)
                })
            };
            let cluster = &mut occupied(&nodes, true);
            let Some(pod) = asking(&request).filter(|pod| cluster.place(pod, |_| true).is_none())
            else {
                return Ok(());
            };
            let message = cluster.explain(&pod, |_| true).to_string();
            if !message.starts_with("request gpu ") {
                return Ok(());
            }
            for (kind, times) in kinds.iter().zip(&seen) {
                times.set(times.get() + usize::from(message.contains(kind)));
            }
            if let Some(edited) = request.following(&message) {
                let placed = asking(&edited).and_then(|pod| cluster.place(&pod, |_| true));
                prop_assert!(placed.is_some(), "{message}");
            }
            if occupied(&nodes, false).place(&pod, |_| true).is_some() {
                let (_, wait) = message.split_once("until").unwrap_or(("", "service"));
                prop_assert!(wait.contains("service"), "{message}");
            } else {
                prop_assert!(!message.contains("Uncordon"), "{message}");
            }
            Ok(())
        });
    outcome.unwrap();
    // Without this check, an allocator that suggested nothing would pass.
    assert!(seen.iter().all(|times| times.get() >= 30), "{seen:?}");
}

fn told(nodes: &mut Cluster, pod: &Pod) -> String {
    let message = run_pod(nodes, pod).expect_err("it fits").to_string();
    message.rsplit(". ").next().expect("a sentence").into()
}

#[test]
fn a_hint_is_the_most_that_the_request_could_have() {
    let tenant = one_gpu(json!({"memory": "70Gi"}));
    let paging = one_gpu(json!({"memory": "140Gi", "managedMemory": true}));
    for (tenant, request, allowance, offer) in [
        (&tenant, one_gpu(json!({})), None, "10Gi, compute 99"),
        (
            &tenant,
            n_gpus(2, json!({})),
            None,
            "10Gi, compute 99, on 1 GPU",
        ),
        (&paging, paging.clone(), None, "20Gi, compute 99"),
        (
            &tenant,
            one_gpu(json!({"memory": "20Gi"})),
            Some((Measure::Compute, 35)),
            "10Gi, compute 35",
        ),
        (
            &tenant,
            one_gpu(json!({"memory": "20Gi"})),
            Some((Measure::Compute, 0)),
            "10Gi, without compute",
        ),
    ] {
        let nodes = &mut cluster([node(&[80])]);
        run(nodes, std::slice::from_ref(tenant)).unwrap();
        let mut pod = pod(&[request]);
        pod.allowance = allowance.into_iter().collect();
        let offer = format!("The largest share that would fit now is memory {offer}");
        assert_eq!(told(nodes, &pod), offer);
    }
    let nodes = &mut cluster([node(&[40, 16, 24]), node(&[60])]);
    let two = told(nodes, &pod(&[n_gpus(2, json!({"memory": "70Gi"}))]));
    assert!(
        two.ends_with("24Gi, compute 100, on each of 2 GPUs"),
        "{two}"
    );
}

#[test]
fn uncordoning_is_offered_only_where_it_would_be_enough() {
    let whole = pod(&[one_gpu(json!({}))]);
    let nodes = &mut cluster([cordoned(node(&[80, 80]), "1")]);
    run_pod(nodes, &whole).unwrap();
    assert_eq!(
        told(nodes, &whole),
        "Uncordoning GPUs would make room for the pod"
    );

    let mut ailing = inventory(&[80, 80]);
    ailing.gpus[1].unhealthy = Some("XID 79".into());
    let nodes = &mut cluster([cordoned(Node::new(&ailing, []), "1")]);
    run_pod(nodes, &whole).unwrap();
    assert_eq!(
        told(nodes, &whole),
        "Nothing would fit until a GPU is back in service or another claim lets go"
    );
}
