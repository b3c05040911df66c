//! Shares that borrow memory, and lose it to the claims that it belongs to.

use aliquot_e2e::{Claim, Local, Namespace, Node, Pod, gpu, until};

use crate::assert_mentions;

/// Its container has a second process at work, which dies with it.
const BORROWER: &str = "command: [sh, -c, 'cuda-probe --until-error >/dev/null & sleep 1; \
    exec cuda-probe --fill --until-error --hold']";

/// A borrower that has filled the GPU and keeps it busy, as its container's first process.
struct Scene<'a> {
    namespace: &'a Namespace<'a>,
    owners: Claim,
    borrower: Pod,
}

impl<'a> Scene<'a> {
    fn new(namespace: &'a Namespace<'a>, uuid: &str, strategy: &str) -> Self {
        let config = |sizes| format!("{{{sizes}, sharing: {{strategy: {strategy}}}}}");
        let borrower = namespace.pod(&format!("borrower-{}", strategy.to_lowercase()));
        let borrower = borrower.gpu(gpu(&config("memory: 1Gi, maxMemory: 100%")).on(uuid));
        let borrower = borrower.main(BORROWER);
        Self {
            namespace,
            owners: namespace.template(&[gpu(&config("memory: 4Gi")).on(uuid)]),
            borrower: borrower.create(),
        }
    }

    /// A pod that has yet to allocate, once the borrower has.
    fn owner(&self, name: &str) -> Pod {
        let owner = self.namespace.pod(name).claim(&self.owners).start();
        let seen = self.borrower.report().remove(0);
        assert!(seen.total_mib - seen.limit_mib() <= 2048, "{seen:?}");
        owner
    }

    fn assert_reported(&self) {
        let event = self.borrower.wait_for_event("MemoryReclaimed");
        assert_mentions(&event, &["a process was ended"]);
        until("the borrower to end", || !self.borrower.is_running());
        assert_mentions(
            &self.borrower.log(),
            &["aliquot: ending", "memory of 1024Mi"],
        );
    }
}

/// Stops the GPU's largest process, and returns its PID.
fn stop_borrower(node: &Node, uuid: &str) -> u32 {
    let processes = node.driver_gpu(uuid).processes.into_iter();
    let largest = processes.max_by_key(|process| process.memory_mib);
    let pid = largest.expect("the borrower runs").pid;
    node.sh(&format!("kill -STOP {pid}"));
    pid
}

#[test]
#[ignore = "needs a cluster"]
fn a_borrower_is_ended_for_the_owner_and_harms_no_other_mps_client() {
    let node = Node::lease().with_gpus(2);
    let [sliced, served] = [0, 1].map(|index| node.gpus()[index].uuid.to_string());
    let _fragile = node.fault(&served, "fragile-mps");
    let namespace = node.namespace();
    let scenes = [(&sliced, "TimeSlicing"), (&served, "MPS")];
    let scenes = scenes.map(|(uuid, strategy)| Scene::new(&namespace, uuid, strategy));
    let bystander = namespace.pod("bystander").claim(&scenes[1].owners);
    let bystander = bystander
        .main("command: [cuda-probe, --until-error]")
        .start();
    bystander.report();

    for (scene, name) in scenes.iter().zip(["sliced", "served"]) {
        assert_eq!(scene.owner(name).fill()[0].limit_mib(), 4096);
    }
    scenes.iter().for_each(Scene::assert_reported);
    assert!(bystander.is_running() && !bystander.log().contains("stopped"));
    let metrics = node.plugin_get("/metrics");
    assert!(!metrics.contains("aliquot_memory_reclaims_total 0\n"));
    assert_mentions(&metrics, &["aliquot_memory_reclaims_total"]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_stopped_borrower_is_ended_without_the_plugin_and_one_that_cannot_wake_by_it() {
    let Some(local) = Local::cluster() else {
        return;
    };
    let node = Node::lease();
    let uuid = node.gpus()[0].uuid.to_string();
    let _fragile = node.fault(&uuid, "fragile-mps");
    for (strategy, has_plugin) in [("TimeSlicing", false), ("MPS", false), ("MPS", true)] {
        let namespace = node.namespace();
        let scene = Scene::new(&namespace, &uuid, strategy);
        let owner = scene.owner("owner");
        let pid = stop_borrower(&node, &uuid);
        let plugin = node.plugin();
        let paused = (!has_plugin).then(|| local.pause(&plugin));
        if has_plugin {
            // Without its bell it is as deaf as one that a debugger holds.
            local.sh(&node, &format!("rm /run/aliquot/shares/{uuid}/*.bell"));
        }
        assert_eq!(owner.fill()[0].limit_mib(), 4096);
        drop(paused);
        scene.assert_reported();
        let driver = node.driver();
        assert_eq!(driver.terminated_clients.contains(&pid), strategy == "MPS");
        assert!(!driver.clients_killed_at_work.contains(&pid));
        namespace.clear();
    }
}
