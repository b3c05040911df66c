//! Opens what every release so far has stored, which is kept in `e2e/stored`.

use std::fs;
use std::path::{Path, PathBuf};

use aliquot_api::{
    AliquotConfig, Allocated, GpuAllowance, GpuBudget, GpuCatalog, NodeAllocationState,
};
use aliquot_gpu::{DeviceNode, MpsPlan};
use json_patch::PatchOperation;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, CheckpointStore, SetupSpec};

/// The objects in every release's file called `name`, each with the path of its file.
fn objects(name: &str) -> Vec<(PathBuf, Value)> {
    let releases = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../e2e/stored"));
    let files = releases.unwrap().map(|dir| dir.unwrap().path().join(name));
    let mut objects = Vec::new();
    for file in files.filter(|file| file.exists()) {
        let list: Vec<Value> = read(&file);
        objects.extend(list.into_iter().map(|object| (file.clone(), object)));
    }
    assert!(!objects.is_empty(), "no release has {name}");
    objects
}

fn read<T: DeserializeOwned>(file: &Path) -> T {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// Fields may be added, but none may be dropped or changed.
fn assert_whole(file: &Path, stored: &Value, written: &Value) {
    let mut losses = json_patch::diff(stored, written).0;
    losses.retain(|change| match change {
        PatchOperation::Add(_) => false,
        // The API server stores 2.0 as 2.
        PatchOperation::Replace(new) if new.value.is_f64() => {
            stored.pointer(new.path.as_str()).and_then(Value::as_f64) != new.value.as_f64()
        }
        _ => true,
    });
    assert_eq!(losses, [], "{}", file.display());
}

fn assert_kept<T: DeserializeOwned + Serialize>(name: &str) {
    for (file, stored) in objects(name) {
        let opened = T::deserialize(&stored).unwrap();
        assert_whole(&file, &stored, &json!(opened));
    }
}

#[test]
fn custom_resources_and_daemons_plans_lose_no_field() {
    assert_kept::<NodeAllocationState>("nodeallocationstate.json");
    assert_kept::<AliquotConfig>("aliquotconfig.json");
    assert_kept::<GpuBudget>("gpubudget.json");
    assert_kept::<GpuCatalog>("gpucatalog.json");
    assert_kept::<GpuAllowance>("gpuallowance.json");
    assert_kept::<MpsPlan>("plan.json");
    assert_kept::<Vec<DeviceNode>>("devices.json");
}

#[test]
fn an_allocation_gives_its_whole_grant_back() {
    for (file, claim) in objects("resourceclaim.json") {
        let devices = &claim["status"]["allocation"]["devices"];
        let held = Allocated::read(serde_json::from_value(devices.clone()).unwrap()).unwrap();
        let stored = &devices["config"][0]["opaque"]["parameters"];
        assert_eq!(json!(held.id), stored["id"]);
        assert_whole(&file, &stored["grant"], &json!(held.grant));
    }
}

#[test]
fn a_checkpoint_loses_no_field_and_its_claims_still_use_its_setups() {
    for (file, stored) in objects("checkpoint.json") {
        let dir = tempfile::tempdir().unwrap();
        let copy = dir.path().join("checkpoint.json");
        fs::write(&copy, stored.to_string()).unwrap();
        let (store, loss) = CheckpointStore::open(dir.path(), dir.path()).unwrap();
        assert_eq!(loss, None);

        let checkpoint = store.read(Checkpoint::clone);
        store.restore(checkpoint.claims.clone()).unwrap();
        assert_whole(&file, &stored, &read(&copy));

        // A release that derived other specs from these claims would undo setups under running pods.
        let specs: Vec<_> = checkpoint.requests().flat_map(SetupSpec::of).collect();
        for setup in checkpoint.setups.values() {
            assert!(
                setup.needs_reset || specs.contains(&setup.spec),
                "{setup:?}"
            );
        }
    }
}
