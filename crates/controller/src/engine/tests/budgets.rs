//! Budgets over a tree of namespaces, and what becomes of them when leaders change.

use serde_json::{Value, json};

use super::world::World;
use crate::model::{Allocation, Device};
use crate::model::{Edit, Write};

/// Namespaces `a` and `b` below `org`, which has a budget. `ns` is outside the tree.
pub fn tree(gpus: &[u32], limits: Value) -> World {
    let mut world = World::new(gpus);
    world.put("namespace", "org", json!({}));
    for team in ["a", "b"] {
        adopt(&mut world, team, "org");
    }
    limit(&mut world, "org/total", limits);
    world
}

pub fn limit(world: &mut World, budget: &str, limits: Value) {
    world.put("budget", budget, json!({"spec": {"limits": limits}}));
}

fn adopt(world: &mut World, child: &str, parent: &str) {
    let labels = json!({"aliquot.dev/parent": parent});
    world.put("namespace", child, json!({"metadata": {"labels": labels}}));
}

/// Returns whether the pod got its GPU.
fn ask(world: &mut World, pod: &str, memory: &str) -> bool {
    world.submit(pod, json!({"memory": memory}), json!({}));
    world.settle();
    world.node_of(pod).is_some()
}

fn on(node: &str) -> Value {
    json!({"nodeSelector": {"host": node}})
}

fn grants(world: &World) -> usize {
    world.grants("n0").len() + world.grants("n1").len()
}

#[test]
fn siblings_share_their_parents_budget_and_a_child_can_only_tighten_it() {
    let mut world = tree(&[2], json!({"memory": "40Gi"}));
    limit(&mut world, "a/loose", json!({"memory": "1Ti"}));
    limit(&mut world, "a/tight", json!({"memory": "20Gi"}));
    assert!(ask(&mut world, "a/1", "15Gi") && !ask(&mut world, "a/2", "6Gi"));
    assert!(world.conditions["a/2"].message.contains("a/tight"));
    assert!(ask(&mut world, "b/1", "20Gi") && !ask(&mut world, "b/2", "10Gi"));
    assert_eq!(world.conditions["b/2"].reason, "OverBudget");
    assert_eq!(
        world.conditions["b/2"].message,
        "GpuBudget org/total limits memory to 40Gi, with 35Gi in use; the pod needs 10Gi"
    );
    assert!(ask(&mut world, "outside", "50Gi"));
    let stats = world.stats();
    let waiting = stats.waiting.claims[&crate::model::Reason::OverBudget];
    assert_eq!((waiting, stats.allocations.len()), (2, 3));
}

#[test]
fn budget_is_free_once_the_node_has_let_go_and_goes_to_the_oldest_pod() {
    let mut world = tree(&[1, 1], json!({"gpus": 0.5}));
    assert!(ask(&mut world, "a/first", "50%"));
    world.bind("a/first");
    for pod in ["b/second", "a/third"] {
        world.submit(pod, json!({"memory": "50%"}), on("n1"));
    }
    world.remove("a/first");
    world.settle();
    assert_eq!(world.node_of("b/second"), None);
    world.acknowledge("n0");
    world.settle();
    assert_eq!(world.node_of("b/second"), Some("n1"));
    assert_eq!(world.node_of("a/third"), None);
}

#[test]
fn a_raised_budget_or_a_new_parent_wakes_a_pod_and_a_lowered_one_evicts_nobody() {
    let mut world = tree(&[1], json!({"memory": 0}));
    assert!(!ask(&mut world, "a/1", "10Gi") && !ask(&mut world, "b/1", "10Gi"));
    limit(&mut world, "org/total", json!({"memory": "10Gi"}));
    world.settle();
    assert!(world.node_of("a/1").is_some() && world.node_of("b/1").is_none());
    limit(&mut world, "org/total", json!({"memory": "1Gi"}));
    adopt(&mut world, "b", "ns");
    world.settle();
    assert!(world.node_of("a/1").is_some() && world.node_of("b/1").is_some());
}

#[test]
fn a_namespace_takes_its_use_along_when_it_moves() {
    let mut world = tree(&[1], json!({"memory": "10Gi"}));
    assert!(ask(&mut world, "outside", "10Gi"));
    adopt(&mut world, "ns", "a");
    assert!(!ask(&mut world, "b/1", "10Gi"));
    world.put("namespace", "ns", json!({}));
    world.settle();
    assert!(world.node_of("b/1").is_some());
}

#[test]
fn each_kind_of_claim_counts_at_the_size_that_its_tenant_can_use() {
    let mut world = tree(&[8], json!({"gpus": 8, "classes": {"gpu.aliquot.dev": 9}}));
    world.submit("a/whole", json!({}), json!({}));
    let paged = json!({"memory": "40Gi", "managedMemory": true});
    world.submit("a/paged", paged, json!({}));
    let config = json!({"memory": "8Gi", "compute": 50});
    world.claim("b/shared", json!({"count": 2}), config);
    world.entitle_to_admin_access("org");
    world.entitle_to_admin_access("b");
    world.claim("b/admin", json!({"adminAccess": true}), json!({}));
    for (pod, claim) in [("b/1", "shared"), ("b/2", "shared"), ("b/3", "admin")] {
        world.pod(pod, &[claim], json!({}));
    }
    world.wait(2);
    let status = &world.get("budget", "org/total")["status"];
    let classes = json!({"gpu.aliquot.dev": 4});
    let used = json!({"memory": "136Gi", "compute": 200, "gpus": 2.25, "classes": classes});
    assert_eq!(status["used"], used);
    assert_eq!(status["summary"]["gpus"], "2.25/8");
}

#[test]
fn a_pod_that_is_over_budget_holds_no_gpus_against_others() {
    let mut world = tree(&[1, 1], json!({"gpus": 1}));
    world.submit("small", json!({"memory": "1Gi"}), on("n0"));
    world.settle();
    let urgent = json!({"priority": 9, "nodeSelector": {"host": "n0"}});
    world.submit("a/urgent", json!({}), urgent);
    world.submit("held-off", json!({"memory": "1Gi"}), on("n0"));
    world.settle();
    assert_eq!(world.node_of("held-off"), None);

    world.submit("b/spender", json!({}), on("n1"));
    world.settle();
    assert_eq!(world.conditions["a/urgent"].reason, "OverBudget");
    assert_eq!(world.node_of("held-off"), Some("n0"));
}

#[test]
fn a_fault_in_the_tree_closes_its_subtree_and_no_more_until_it_is_mended() {
    type Fault = fn(&mut World);
    let faults: [(Fault, &str); 6] = [
        (
            |w| limit(w, "a/own", json!({"classes": {"nic": 1}})),
            "no DeviceClass",
        ),
        (|w| adopt(w, "a", "nowhere"), "namespace nowhere"),
        (|w| adopt(w, "a", "below-a"), "cycle"),
        (
            |w| limit(w, "a/own", json!({"memory": "lots"})),
            "spec.limits.memory",
        ),
        (
            |w| limit(w, "a/own", json!("none")),
            "GpuBudget a/own cannot be read",
        ),
        (
            |w| {
                w.edit("namespace", "a", |a| {
                    a["metadata"]["deletionTimestamp"] = json!("2027-01-01T00:00:00Z")
                })
            },
            "being deleted",
        ),
    ];
    for (fault, cause) in faults {
        let mut world = tree(&[1], json!({"memory": "10Gi"}));
        adopt(&mut world, "below-a", "a");
        fault(&mut world);
        assert!(!ask(&mut world, "below-a/1", "1Gi"), "{cause}");
        let condition = &world.conditions["below-a/1"];
        assert!(
            condition.reason == "InvalidBudget" && condition.message.contains(cause),
            "{condition:?}"
        );
        assert!(ask(&mut world, "b/1", "1Gi"), "{cause}");

        adopt(&mut world, "a", "org");
        world.delete("budget", "a/own");
        world.settle();
        assert!(world.node_of("below-a/1").is_some(), "{cause}");
    }
}

#[test]
fn a_pod_that_arrives_before_its_namespace_waits_for_it() {
    let mut world = tree(&[1], json!({"memory": "1Gi"}));
    assert!(!ask(&mut world, "new/1", "1Gi") && !ask(&mut world, "new/2", "1Gi"));
    adopt(&mut world, "new", "org");
    world.settle();
    assert!(world.node_of("new/1").is_some() && world.node_of("new/2").is_none());
}

/// A pod that takes all of the budget, with the write of its grant to `n0` about to be made.
fn about_to_spend() -> World {
    let mut world = tree(&[1, 1], json!({"gpus": 1}));
    world.submit("a/1", json!({}), on("n0"));
    world.decide();
    world
}

/// Gives the budget to a pod on another node, and then lets `late` reach the API server.
fn spend_elsewhere_before(world: &mut World, late: Write) {
    world.remove("a/1");
    world.submit("b/1", json!({}), on("n1"));
    world.settle();
    assert_eq!(world.node_of("b/1"), Some("n1"));
    world.carry_out(late);
}

#[test]
fn an_old_leader_cannot_add_a_grant_that_the_new_one_has_not_counted() {
    let mut world = about_to_spend();
    let late = world.restart().remove(0);
    spend_elsewhere_before(&mut world, late);
    assert_eq!(grants(&world), 1);
}

#[test]
fn nor_can_a_write_that_was_given_up_on() {
    let mut world = about_to_spend();
    let late = world.time_out().unwrap();
    spend_elsewhere_before(&mut world, late);
    assert_eq!(grants(&world), 1);
}

#[test]
fn a_leader_that_sees_anothers_fence_decides_nothing_unless_the_lease_is_its_own() {
    let mut world = tree(&[1], json!({"gpus": 1}));
    world.leads = false;
    world.edit("ledger", "n0", |ledger| {
        ledger["spec"]["fence"] = json!("other")
    });
    world.submit("a/1", json!({}), json!({}));
    let before = world.writes;
    assert!((0..10).all(|_| world.step()));
    assert_eq!(world.writes, before);
    world.leads = true;
    world.settle();
    assert_eq!(world.node_of("a/1"), Some("n0"));
}

#[test]
fn a_new_leader_fences_only_once_a_budget_exists_and_other_pods_do_not_wait_for_that() {
    let mut world = World::new(&[1; 40]);
    let before = world.writes;
    world.restart();
    world.wait(2);
    assert_eq!(world.writes, before);

    world.put("namespace", "org", json!({}));
    limit(&mut world, "org/total", json!({"gpus": 1}));
    world.submit("org/1", json!({}), json!({}));
    world.submit("outside", json!({}), json!({}));
    while world.node_of("outside").is_none() {
        assert!(world.step());
    }
    assert_eq!(world.node_of("org/1"), None);
    world.settle();
    assert!(world.node_of("org/1").is_some());
}

#[test]
fn a_claim_counts_while_its_ledger_is_lost() {
    let mut world = tree(&[1, 1], json!({"gpus": 1}));
    world.submit("a/1", json!({}), on("n0"));
    world.settle();
    world.delete("ledger", "n0");
    assert!(!ask(&mut world, "b/1", "1Gi"));
    world.publish_gpus("n0", 1);
    world.settle();
    assert_eq!((world.grants("n0").len(), grants(&world)), (1, 1));
}

#[test]
fn an_old_leader_cannot_allocate_a_claim_whose_grant_the_new_one_has_freed() {
    let mut world = about_to_spend();
    world.step();
    world.decide();
    let late = world.restart().remove(0);
    assert!(matches!(late, Write::Allocate(_)));
    world.delete("pod", "a/1");
    world.settle();
    world.acknowledge("n0");
    assert!(ask(&mut world, "b/1", "100%"));
    world.carry_out(late);
    assert_eq!(world.node_of("a/1"), None);
}

#[test]
fn a_subtree_that_is_cut_off_still_counts_against_the_budget_that_paid_for_it() {
    let mut world = tree(&[1], json!({"memory": "10Gi"}));
    adopt(&mut world, "leaf", "a");
    assert!(ask(&mut world, "leaf/1", "10Gi"));
    world.delete("namespace", "a");
    assert!(!ask(&mut world, "b/1", "10Gi"));
    world.restart();
    world.settle();
    assert_eq!(world.node_of("b/1"), None);
}

#[test]
fn budget_that_frees_up_wakes_no_pod_that_it_cannot_help() {
    let mut world = tree(&[1], json!({"memory": "10Gi"}));
    assert!(ask(&mut world, "a/1", "1Gi") && ask(&mut world, "a/2", "9Gi"));
    assert!(!ask(&mut world, "b/1", "5Gi"));
    let told = world.conditions["b/1"].clone();
    world.remove("a/1");
    world.settle();
    assert_eq!(
        (world.grants("n0").len(), &world.conditions["b/1"]),
        (1, &told)
    );
}

/// A new leader that cannot write to `n0`, and the write to `n0` that the old one has under way.
fn with_an_unwritable_ledger() -> (World, Write) {
    let mut world = about_to_spend();
    let late = world.restart().remove(0);
    world.refused_ledgers.insert("n0".into());
    world.submit("b/1", json!({}), json!({}));
    world.wait(5);
    assert_eq!(world.node_of("b/1"), None);
    world.wait(10);
    assert_eq!(world.node_of("b/1"), Some("n1"));
    world.refused_ledgers.clear();
    (world, late)
}

#[test]
fn an_unwritable_ledger_stalls_no_other_node_and_a_grant_that_lands_late_is_freed() {
    let (mut world, late) = with_an_unwritable_ledger();
    world.carry_out(late);
    assert_eq!(grants(&world), 2);
    world.settle();
    world.acknowledge("n0");
    world.settle();
    assert_eq!((grants(&world), world.node_of("a/1")), (1, None));

    world.remove("b/1");
    world.settle();
    assert_eq!(world.node_of("a/1"), Some("n0"));
}

#[test]
fn a_late_grant_that_reaches_its_claim_is_taken_back_if_it_overspends() {
    let (mut world, late) = with_an_unwritable_ledger();
    let Write::EditLedger(.., edits) = &late else {
        panic!("{late:?} is no grant");
    };
    let Edit::Add(id, grant) = &edits[0] else {
        panic!("{late:?} is no grant");
    };
    let (request, name) = ("gpu".into(), "gpu-0".into());
    let device = Device {
        request,
        name,
        admin: false,
        tolerations: Vec::new(),
    };
    let allocation =
        Allocation::new("n0".into(), id.clone(), grant).to_json(&[device], Value::Null);
    let uid = &world.get("pod", "a/1")["metadata"]["uid"];
    let status = json!({"allocation": allocation, "reservedFor": [{"resource": "pods", "name": "1", "uid": uid}]});

    world.carry_out(late);
    world.edit("claim", "a/1", |claim| claim["status"] = status);
    world.settle();
    assert_eq!(
        (world.node_of("a/1"), world.node_of("b/1")),
        (None, Some("n1"))
    );
}

#[test]
fn a_node_takes_claims_again_once_its_ledger_can_be_written() {
    let mut world = World::new(&[1]);
    world.refused_ledgers.insert("n0".into());
    world.submit("a", json!({}), json!({}));
    world.wait(20);
    assert!(world.conditions["a"].message.contains("cannot be written"));
    world.refused_ledgers.clear();
    world.wait(3);
    assert_eq!(world.node_of("a"), Some("n0"));
}

#[test]
fn admin_access_takes_an_entitlement_beside_kubernetes_label() {
    let mut world = World::new(&[1]);
    let labels = json!({"resource.kubernetes.io/admin-access": "true"});
    world.put("namespace", "own", json!({"metadata": {"labels": labels}}));
    world.claim("own/admin", json!({"adminAccess": true}), json!({}));
    world.pod("own/admin", &["admin"], json!({}));
    world.settle();
    assert_eq!(world.node_of("own/admin"), None);
    let condition = &world.conditions["own/admin"];
    assert_eq!(condition.reason, "NotEntitled");
    assert!((condition.message).ends_with("entitlement.aliquot.dev/admin-access=true"));

    world.entitle_to_admin_access("own");
    world.settle();
    assert_eq!(world.node_of("own/admin"), Some("n0"));
}
