//! The manifests in `deploy/examples`, unchanged but for their image, node and namespace.

use std::fs;
use std::path::Path;

use aliquot_e2e::{DeviceClass, IMAGE, Namespace, Node, Pod, gpu, kubectl, until};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn every_example_runs() {
    let node = Node::lease().with_gpus(4);
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/examples");
    let files: Vec<_> = fs::read_dir(examples).unwrap().collect();
    assert!(!files.is_empty());
    for file in files {
        let path = file.unwrap().path();
        // A directory is for another program, and has tests of its own.
        if path.is_dir() {
            continue;
        }
        eprintln!("Running {}", path.display());
        let mut namespace = node.namespace();
        if path.ends_with("non-root.yaml") {
            namespace = namespace.restricted();
        }
        run(&namespace, &fs::read_to_string(path).unwrap());
    }
}

/// Applies the manifest, and checks that each of its containers prints a GPU. One without pods has
/// to be a budget, of less than four GPUs.
pub fn run(namespace: &Namespace<'_>, manifest: &str) {
    let (_classes, pods) = apply(namespace, manifest);
    if pods.is_empty() {
        until("a budget to be counted", || {
            let status = ["get", "gpubudgets", "--output=jsonpath={..status}"];
            !kubectl(&[&status[..], &["--namespace", namespace.name()]].concat()).is_empty()
        });
        let greedy = namespace.pod("greedy").gpu(gpu("{}").count(4)).create();
        greedy.wait_for_verdict("OverBudget");
    }
    for pod in pods {
        for container in pod.get().spec.expect("a pod has a spec").containers {
            let line = pod.container(&container.name).first_line();
            assert_mentions(&line, &["UUID: GPU-"]);
        }
    }
}

/// Creates the manifest's objects, and waits until its pods exist. Its classes last until dropped.
pub fn apply(namespace: &Namespace<'_>, manifest: &str) -> (Vec<DeviceClass>, Vec<Pod>) {
    let (mut classes, mut objects, mut pods) = (Vec::new(), String::new(), 0);
    for mut object in serde_saphyr::from_multiple::<Value>(manifest).expect("it is YAML") {
        match object["kind"].as_str() {
            Some("DeviceClass") => {
                classes.push(DeviceClass::from_manifest(object));
                continue;
            }
            Some("ResourceClaim" | "ResourceClaimTemplate" | "GpuBudget") => {}
            Some("Pod") => {
                pods += 1;
                localize(&mut object["spec"], namespace);
            }
            Some("Deployment") => {
                pods += object["spec"]["replicas"].as_u64().unwrap_or(1);
                localize(&mut object["spec"]["template"]["spec"], namespace);
            }
            kind => panic!("this test cannot create a {kind:?}"),
        }
        object["metadata"]["namespace"] = namespace.name().into();
        objects += &object.to_string();
    }
    // Unlike a typed client, kubectl refuses a misspelt field.
    with_file(&objects, |file| kubectl(&["create", "--filename", file]));

    until("its pods", || namespace.pods().len() as u64 == pods);
    (classes, namespace.pods())
}

/// Calls `read` with the path of a file that holds `text`.
pub fn with_file<T>(text: &str, read: impl FnOnce(&str) -> T) -> T {
    let file = NamedTempFile::new().expect("a temporary file can be made");
    fs::write(&file, text).expect("it can be written");
    read(&file.path().to_string_lossy())
}

/// Sends a pod to the namespace's node, with an image that is there.
pub fn localize(spec: &mut Value, namespace: &Namespace<'_>) {
    for (label, value) in namespace.node_selector().as_object().expect("a map") {
        spec["nodeSelector"][label] = value.clone();
    }
    for container in spec["containers"].as_array_mut().expect("a list") {
        container["image"] = IMAGE.into();
    }
}
