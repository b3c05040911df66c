//! What each dialect's numbers mean.

use aliquot_dialect::Dialects;
use serde_json::json;

use crate::{assert_refused, pod, requests, translate, try_translate, yaml};

/// A dialect, a container's limits, and the requests that they make.
const MEANINGS: &str = "
aliquot  | aliquot.dev/gpu: 2 | {count: 2}
aliquot  | aliquot.dev/gpu-memory: 10Gi | {memory: 10Gi}
aliquot  | aliquot.dev/gpu-compute: 25 | {memory: 25%, compute: 25}
aliquot  | aliquot.dev/gpu-memory-percentage: 30, aliquot.dev/gpu: 2 | {memory: 30%, count: 2}
aliquot  | aliquot.dev/gpu-memory: 4Gi, aliquot.dev/gpu-max-memory: 30Gi | {memory: 4Gi, maxMemory: 30Gi}
aliquot  | aliquot.dev/gpu-memory: 4Gi, aliquot.dev/gpu-max-memory: 0 | {memory: 4Gi}
hami     | aliquot.dev/gpu-memory: 1Gi | {memory: 1Gi}
hami     | nvidia.com/gpu: 1 | {}
hami     | nvidia.com/gpu: 2, nvidia.com/gpumem: 5k | {memory: 5000Mi, count: 2}
hami     | nvidia.com/gpumem: 1024, nvidia.com/gpucores: 0 | {memory: 1Gi}
hami     | nvidia.com/gpucores: 30 | {memory: 100%, compute: 30}
hami     | nvidia.com/gpumem: 1024, nvidia.com/gpucores: 300 | {memory: 1Gi, compute: 100}
hami     | nvidia.com/gpumem-percentage: 100 | {}
hami     | nvidia.com/gpumem-percentage: 20, nvidia.com/gpumem: 1024 | {memory: 1Gi}
hami     | nvidia.com/gpumem-percentage: 20, nvidia.com/gpumem: 0 | {memory: 20%}
volcano  | volcano.sh/vgpu-memory-percentage: 20, volcano.sh/vgpu-memory: 9 | {memory: 20%}
volcano  | volcano.sh/vgpu-memory: 9, volcano.sh/vgpu-cores: 5 | {memory: 9Mi, compute: 5}
gpushare | aliyun.com/gpu-mem: '3' | {memory: 3Gi}
nvshare  | nvshare.com/gpu: 1 | {memory: 100%, managedMemory: true}
nvidia   | nvidia.com/gpu: 8 | {count: 8}
nvidia   | nvidia.com/mig-1g.10gb: 2 | {mig: {profile: 1g.10gb}, count: 2}";

const MISTAKES: &str = "
hami     | nvidia.com/gpumem: 16Gi | in units of 1Mi; write a plain number, such as 16384
gpushare | aliyun.com/gpu-mem: 4Gi | in units of 1Gi; write a plain number, such as 4
hami     | nvidia.com/gpumem-percentage: 101 | is not a whole percentage
hami     | nvidia.com/gpu: 0.5 | main: nvidia.com/gpu: \"0.5\" is not a whole number
hami     | nvidia.com/gpu: -1 | is not a whole number
hami     | nvidia.com/gpu: 1, aliquot.dev/gpu-memory: 1Gi | not both
nvidia   | nvidia.com/gpu.shared: 1 | write a size such as aliquot.dev/gpu-memory
nvidia   | nvidia.com/gpu: 9E | at most 32
aliquot  | aliquot.dev/gpu-memory: 4096 | is less than 1Mi
aliquot  | aliquot.dev/gpu-memory: 4GB | has a unit that Kubernetes does not know
aliquot  | aliquot.dev/gpu-compute: 101 | is not a whole percentage
aliquot  | aliquot.dev/gpu-memory: 1Gi, aliquot.dev/gpu-memory-percentage: 5 | not both
aliquot  | aliquot.dev/gpu-memory-percentage: 100, aliquot.dev/gpu-max-memory: 30Gi | gpu-max-memory cannot go with a whole GPU
aliquot  | aliquot.dev/gpu-max-memory: 30Gi | gpu-max-memory needs aliquot.dev/gpu-memory
aliquot  | aliquot.dev/gpu: 1, aliquot.dev/gpu-max-memory: 30Gi | gpu-max-memory needs aliquot.dev/gpu-memory
aliquot  | aliquot.dev/gpu-memory: 4Gi, aliquot.dev/gpu-max-memory: 2Gi | maxMemory: 2Gi is less than
hamii    | nvidia.com/gpu: 1 | there is no dialect \"hamii\"";

fn rows(table: &str) -> impl Iterator<Item = [&str; 3]> {
    table.trim().lines().map(|line| {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        cells.try_into().expect("a row has three cells")
    })
}

#[test]
fn limits_mean_what_they_did_in_their_system() {
    for [dialect, limits, request] in rows(MEANINGS) {
        let claim = translate(dialect, &pod(limits)).claim;
        assert_eq!(requests(&claim), json!([yaml(request)]), "{limits}");
    }
}

#[test]
fn a_mistake_is_refused_with_its_fix() {
    for [dialect, limits, reason] in rows(MISTAKES) {
        assert_refused(dialect, &pod(limits), reason);
    }
}

#[test]
fn a_pod_that_asks_for_nothing_in_its_dialect_is_left_alone() {
    for limits in [
        "cpu: 1",
        "aliyun.com/gpu-mem: 1",
        "nvidia.com/gpumem: 0",
        "nvidia.com/gpu: 0, nvidia.com/gpumem: 100",
    ] {
        assert!(try_translate("hami", &pod(limits)).unwrap().is_none());
    }
}

#[test]
fn a_resource_without_a_counterpart_is_removed_and_named() {
    let translation = translate("hami", &pod("nvidia.com/gpu: 1, nvidia.com/priority: 0"));
    assert!(translation.losses[0].contains("nvidia.com/priority"));
    assert!(!translation.pod.to_string().contains("nvidia.com"));
}

#[test]
fn an_admin_can_change_names_and_units() {
    let overrides = yaml("volcano: {memory: example.com/vram, memoryUnit: 10Mi}");
    let (pod, reference) = (pod("example.com/vram: 100"), json!({"name": "gpu"}));
    let dialects = Dialects::new(&overrides).unwrap();
    let translation = dialects.translate(&pod, Some("volcano"), &reference);
    let claim = translation.unwrap().unwrap().claim;
    assert_eq!(requests(&claim), yaml("[{memory: 1000Mi}]"));
}

#[test]
fn a_faulty_dialect_is_refused_by_field() {
    for (overrides, field) in [
        ("hami: {memoryUnit: 1MB}", "dialects.hami.memoryUnit"),
        ("hami: {memroy: a}", "dialects.hami.memroy"),
        ("mine: {config: {memory: 0}}", "dialects.mine.config"),
        (
            "gpushare: {memoryUnit: 2Gi}",
            "dialects.gpushare.memoryUnit",
        ),
    ] {
        let error = Dialects::new(&yaml(overrides)).unwrap_err().to_string();
        assert!(error.starts_with(field), "{error}");
    }
}

#[test]
fn a_mig_profile_gets_its_own_spelling_back() {
    for (name, profile) in [("1g.10gb.me", "1g.10gb+me"), ("1g.10gb.shared", "1g.10gb")] {
        let translation = translate("nvidia", &pod(&format!("nvidia.com/mig-{name}: 1")));
        assert_eq!(requests(&translation.claim)[0]["mig"]["profile"], profile);
    }
}
