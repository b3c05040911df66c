//! Predicts whether the GPU Operator will unload the driver.
//!
//! The driver's pod labels the node in the same way whenever it starts. Its first container, the
//! driver manager, then keeps the loaded driver if that driver's configuration has the digest that
//! the pod was given. This module makes the same comparison, from the same file.

use std::fs;
use std::mem::replace;

use aliquot_api::Upgrade;
use aliquot_gpu::Root;

use crate::cluster::driver_manager::DriverManager;
use crate::cluster::pods::Listing;

/// Where the driver's pod records the digest of the driver that it has loaded.
const DIGEST_FILE: &str = "run/nvidia/nvidia-driver.state";

/// Exists while the kernel module is loaded.
const MODULE_FILE: &str = "sys/module/nvidia/refcnt";

pub struct Unloading {
    host: Root,
    /// Whether a driver was ever found. Its files can go with its pod, while it stays loaded.
    was_loaded: bool,
    /// The operator has removed the pods that it knows of, and has yet to replace the driver's pod.
    is_announced: bool,
    /// The UID of the driver's pod.
    pod: Option<String>,
    /// That pod's driver manager has marked the node, and has yet to succeed. It takes the mark off
    /// between its tries.
    has_tried: bool,
}

impl Unloading {
    pub fn new(host: Root) -> Self {
        Self {
            host,
            was_loaded: false,
            is_announced: false,
            pod: None,
            has_tried: false,
        }
    }

    /// Whether the driver is to be unloaded. Call this whenever an argument changes.
    pub fn is_due(&mut self, stage: Option<Upgrade>, has_driver: bool, pods: &Listing) -> bool {
        self.was_loaded |= has_driver;
        self.is_announced = match stage {
            Some(Upgrade::Unloading) => true,
            Some(Upgrade::Restarting | Upgrade::Starting) => self.is_announced,
            _ => false,
        };
        let Some(pods) = pods else {
            return self.is_announced;
        };
        let live = pods.values().filter(|pod| pod.ends.is_none());
        let managers = live.filter_map(|pod| Some((&pod.uid, pod.driver_manager.as_ref()?)));
        let (pod, manager) = managers.min_by_key(|(_, it)| it.has_succeeded).unzip();

        // After a boot there is nothing to unload.
        let is_trying = stage == Some(Upgrade::Starting)
            && (self.was_loaded || self.host.resolve(MODULE_FILE).is_some());
        let will_retry = manager.is_some_and(|manager| !manager.has_succeeded);
        let is_same_pod = replace(&mut self.pod, pod.cloned()).as_ref() == pod;
        self.has_tried = is_trying || (self.has_tried && is_same_pod && will_retry);
        self.is_announced || (self.has_tried && !self.may_keep_driver(manager))
    }

    /// If there is no pod yet, the next one may keep the loaded driver, provided that it has a digest.
    fn may_keep_driver(&self, manager: Option<&DriverManager>) -> bool {
        let file = self.host.resolve(DIGEST_FILE);
        let text = file.and_then(|file| fs::read_to_string(file.local()).ok());
        let loaded = text.as_deref().map(str::trim).filter(|it| !it.is_empty());
        loaded.is_some() && manager.is_none_or(|manager| manager.digest.as_deref() == loaded)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use Upgrade::{Restarting, Starting, Validating};
    use k8s_openapi::jiff::Timestamp;
    use serde_json::{Value, json};
    use tempfile::TempDir;

    use super::*;
    use crate::cluster::pods::Pod;

    struct Rig {
        host: TempDir,
        unloading: Unloading,
        has_driver: bool,
        pods: Listing,
    }

    impl Rig {
        /// A node just after its boot.
        fn booted() -> Self {
            let host = TempDir::new().unwrap();
            Self {
                unloading: Unloading::new(Root::new(host.path(), "/")),
                host,
                has_driver: false,
                pods: Some(BTreeMap::new()),
            }
        }

        fn loaded(digest: &str) -> Self {
            let mut rig = Self::booted();
            rig.write("run/nvidia/nvidia-driver.state", &format!("{digest}\n"));
            rig.has_driver = true;
            rig
        }

        fn write(&self, path: &str, text: &str) {
            let path = self.host.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn put(&mut self, uid: &str, pod: Value) -> &mut Pod {
            let pods = self.pods.get_or_insert_default();
            let entry = pods.entry(uid.into()).or_default();
            entry.uid = uid.into();
            entry.driver_manager = DriverManager::of(&serde_json::from_value(pod).unwrap());
            entry
        }

        fn at<const N: usize>(&mut self, stages: [Option<Upgrade>; N]) -> [bool; N] {
            stages.map(|stage| self.unloading.is_due(stage, self.has_driver, &self.pods))
        }
    }

    fn pod(digest: &str) -> Value {
        json!({"spec": {"containers": [], "initContainers": [{
            "name": "k8s-driver-manager",
            "securityContext": {"privileged": true},
            "env": [{"name": "DRIVER_CONFIG_DIGEST", "value": digest}],
        }]}})
    }

    fn exited(mut pod: Value, code: i32) -> Value {
        pod["status"]["initContainerStatuses"] = json!([{
            "name": "k8s-driver-manager", "state": {"terminated": {"exitCode": code}},
        }]);
        pod
    }

    #[test]
    fn a_pod_with_the_loaded_drivers_digest_unloads_nothing_however_often_it_is_replaced() {
        let mut rig = Rig::loaded("1");
        for uid in ["a", "b", "c", "d"] {
            rig.pods = None;
            rig.put(uid, pod("1"));
            let stages = [Some(Restarting), Some(Starting), Some(Restarting), None];
            assert_eq!(rig.at(stages), [false; 4]);
        }
    }

    #[test]
    fn another_digest_unloads_from_the_first_try_until_one_succeeds() {
        let mut rig = Rig::loaded("1");
        rig.put("a", exited(pod("1"), 0));
        rig.put("b", pod("2"));
        assert_eq!(rig.at([None, Some(Starting)]), [false, true]);
        rig.put("b", exited(pod("2"), 1));
        assert_eq!(rig.at([None]), [true]);
        rig.put("b", exited(pod("2"), 0));
        assert_eq!(rig.at([None]), [false]);
    }

    #[test]
    fn an_upgrade_that_is_rolled_back_stops_unloading() {
        let mut rig = Rig::loaded("1");
        rig.put("a", pod("2"));
        assert_eq!(rig.at([Some(Starting)]), [true]);
        rig.put("a", pod("2")).ends = Some(Timestamp::UNIX_EPOCH);
        rig.put("b", pod("1"));
        assert_eq!(rig.at([Some(Starting), None]), [false; 2]);
    }

    #[test]
    fn a_driver_without_a_digest_or_a_forced_reinstall_is_unloaded() {
        let mut forced = pod("1");
        let variables = forced["spec"]["initContainers"][0]["env"].as_array_mut();
        (variables.unwrap()).push(json!({"name": "FORCE_REINSTALL", "value": "true"}));
        for (loaded, pod) in [
            ("", pod("")),
            ("", pod("1")),
            ("", json!({})),
            ("1", forced),
        ] {
            let mut rig = Rig::loaded(loaded);
            rig.put("a", pod);
            assert_eq!(rig.at([Some(Starting)]), [true]);
        }
    }

    #[test]
    fn a_manager_with_the_loaded_drivers_digest_unloads_nothing_however_often_it_fails() {
        let mut rig = Rig::loaded("1");
        rig.put("a", pod("1"));
        for _ in 0..4 {
            let stages = [Some(Starting), Some(Starting), None];
            assert_eq!(rig.at(stages), [false; 3]);
        }
    }

    #[test]
    fn an_upgrade_that_removes_the_operators_gpu_pods_unloads_until_it_is_validated() {
        let mut rig = Rig::loaded("1");
        rig.put("a", exited(pod("1"), 0));
        let stages = [Upgrade::Waiting, Upgrade::Unloading, Restarting, Validating];
        assert_eq!(rig.at(stages.map(Some)), [false, true, true, false]);
    }

    #[test]
    fn nothing_is_unloaded_after_a_boot_until_the_module_is_loaded() {
        let mut rig = Rig::booted();
        rig.put("a", pod("1"));
        assert_eq!(rig.at([Some(Restarting), Some(Starting)]), [false; 2]);
        rig.write("sys/module/nvidia/refcnt", "3\n");
        assert_eq!(rig.at([Some(Starting)]), [true]);
    }

    #[test]
    fn a_mark_that_is_seen_before_its_pod_waits_for_it() {
        let mut rig = Rig::loaded("1");
        assert_eq!(rig.at([Some(Starting)]), [false]);
        rig.put("a", pod("2"));
        assert_eq!(rig.at([Some(Starting)]), [true]);
    }

    #[test]
    fn a_tenants_pod_of_the_same_shape_has_no_say() {
        let mut rig = Rig::loaded("1");
        let mut pretender = pod("2");
        pretender["spec"]["initContainers"][0]["securityContext"]["privileged"] = json!(false);
        rig.put("a", pretender);
        rig.put("b", pod("1"));
        assert_eq!(rig.at([Some(Starting)]), [false]);
    }
}
