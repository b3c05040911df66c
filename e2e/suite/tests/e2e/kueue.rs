//! `deploy/examples/kueue`. The tests play Kueue's part, by the rules in the source of 0.19.

use std::collections::BTreeSet;

use aliquot_api::Bytes;
use aliquot_dialect::{Counts, Dialects};
use aliquot_e2e::{
    DeviceClass, Node, Undo, aliquot, kubectl, kubectl_line, run, skip, until, yaml,
};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use nvidia_sim_protocol::Model;
use serde_json::{Value, json};

use crate::assert_mentions;
use crate::examples::{localize, with_file};

const CONFIGURATION: &str = include_str!("../../../../deploy/examples/kueue/configuration.yaml");
const QUEUES: &str = include_str!("../../../../deploy/examples/kueue/queues.yaml");
const JOBS: &str = include_str!("../../../../deploy/examples/kueue/jobs.yaml");
const DIALECTS: &str = include_str!("../../../../deploy/helm/aliquot/dialects.yaml");

const GPUS: &str = "aliquot.dev/gpu";
const MEMORY: &str = "aliquot.dev/gpu-memory";

fn documents(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(text).expect("it is YAML")
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// What one of a resource is charged as. A name without a transformation stays as it is.
fn outputs(resource: &str) -> Value {
    let all = &yaml(CONFIGURATION)["resources"]["transformations"];
    items(all)
        .find(|one| one["input"] == resource)
        .map_or(json!({resource: 1}), |one| {
            assert_eq!(one["strategy"], "Replace");
            one.get("outputs").cloned().unwrap_or(json!({}))
        })
}

/// Kueue admits no workload that asks for a resource which its ClusterQueue lacks.
#[track_caller]
fn assert_has_quotas(outputs: &Value) {
    let group = &documents(QUEUES)[1]["spec"]["resourceGroups"][0];
    let quotas = items(&group["flavors"][0]["resources"]).map(|quota| quota["name"].clone());
    assert_eq!(Value::from_iter(quotas), group["coveredResources"]);
    for name in outputs.as_object().expect("a map").keys() {
        let mut covered = items(&group["coveredResources"]);
        assert!(covered.any(|one| one == name), "{name} has no quota");
    }
}

#[test]
fn the_configuration_counts_every_dialects_names_in_their_units() {
    let (dialects, written) = (Dialects::built_in(), yaml(DIALECTS));
    let fields = written.as_object().unwrap().values();
    let values = fields.flat_map(|fields| fields.as_object().unwrap().values());
    let texts = values.flat_map(|value| items(value).chain([value]).filter_map(Value::as_str));
    let mut names = BTreeSet::from_iter(texts.map(String::from));
    names.retain(|name| dialects.iter().any(|(_, one)| one.has_name(name)));
    assert!(names.remove("nvidia.com/mig-"));
    let profiles = Model::H100.profiles().map(|it| it.name.replace('+', "."));
    names.extend(profiles.map(|name| format!("nvidia.com/mig-{name}")));

    for name in names {
        let outputs = outputs(&name);
        assert_has_quotas(&outputs);
        let (quota, amount) = match dialects.counts(&name) {
            Some(Counts::Devices | Counts::Instances(_)) => (GPUS, json!(1)),
            Some(Counts::Memory(None)) => (MEMORY, json!(1)),
            Some(Counts::Memory(Some(unit))) => (MEMORY, json!(unit)),
            Some(Counts::Percentage) => (MEMORY, json!(Bytes::mib(810))),
            Some(Counts::Compute) => ("aliquot.dev/gpu-compute", json!(1)),
            None => (GPUS, Value::Null),
        };
        assert_eq!(outputs[quota], amount, "{name}");
    }
}

#[test]
fn a_class_draws_on_one_quota_however_it_is_named() {
    let mappings = &yaml(CONFIGURATION)["resources"]["deviceClassMappings"];
    let classes = documents(JOBS);
    for mapping in items(mappings) {
        let quota = json!({mapping["name"].as_str().unwrap(): 1});
        assert_has_quotas(&quota);
        for class in items(&mapping["deviceClassNames"]).filter_map(Value::as_str) {
            let implicit = format!("deviceclass.resource.kubernetes.io/{class}");
            assert_eq!(outputs(&implicit), quota);
            // Kueue follows this name to the class only where the API server keeps the field, and
            // would then charge a transformation of it as well.
            let own = classes
                .iter()
                .filter(|one| one["metadata"]["name"] == class);
            for name in own.filter_map(|one| one["spec"].get("extendedResourceName")) {
                assert_eq!(*name, mapping["name"]);
            }
        }
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_suspended_job_or_a_gated_pod_takes_no_gpu_and_runs_when_it_is_let_go() {
    let node = Node::lease().with_gpus(4);
    let namespace = node.namespace();
    let mut objects = documents(JOBS);
    let _class = DeviceClass::from_manifest(objects.remove(0));
    // The last Job again, with a wish that becomes a selector.
    let mut old = objects.last().unwrap().clone();
    old["metadata"]["name"] = "converted".into();
    // The other pods may book too much of that GPU's compute, but not of its memory.
    old["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] =
        json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1000});
    old["spec"]["template"]["metadata"]["annotations"] =
        json!({"nvidia.com/use-gpuuuid": node.gpus()[3].uuid});
    let ran = with_file(&old.to_string(), |file| {
        aliquot(&format!("convert -f {file}"))
    });
    assert!(ran.succeeded, "{}", ran.stderr);
    objects.extend(documents(&ran.stdout));

    let mut names = Vec::new();
    for mut object in objects {
        if object["kind"] == "ResourceClaimTemplate" {
            namespace.create::<ResourceClaimTemplate>(object);
            continue;
        }
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        object["metadata"]["labels"].take();
        object["spec"]["suspend"] = true.into();
        localize(&mut object["spec"]["template"]["spec"], &namespace);
        let mut pod = object["spec"]["template"].clone();
        pod["metadata"]["name"] = name.as_str().into();
        pod["spec"]["schedulingGates"] = json!([{"name": "kueue.x-k8s.io/admission"}]);
        namespace.create::<Job>(object);
        namespace.create::<Pod>(pod);
        names.push(name);
    }
    let in_namespace =
        |line: &str| kubectl_line(&format!("--namespace {} {line}", namespace.name()));
    until("the gated pods' claims", || {
        in_namespace("get resourceclaims --output=name")
            .lines()
            .count()
            == names.len()
    });
    // It comes after them, and could not start if they had any part of a GPU.
    let all = namespace.pod("all").gpu(aliquot_e2e::gpu("{}").count(4));
    all.start().delete();
    assert_eq!(namespace.pods().len(), names.len());

    let _jobs = Undo::new(|| drop(in_namespace("delete jobs --all --wait=false")));
    let names = names.join(" ");
    in_namespace(&format!(
        r#"patch jobs {names} --patch {{"spec":{{"suspend":false}}}}"#
    ));
    in_namespace(&format!(
        r#"patch pods {names} --patch {{"spec":{{"schedulingGates":null}}}}"#
    ));
    until("the Jobs' pods", || namespace.pods().len() == 10);
    for pod in namespace.pods() {
        let wanted = pod
            .name()
            .starts_with("converted")
            .then(|| node.gpus()[3].uuid.to_string());
        assert_mentions(&pod.first_line(), &[&wanted.unwrap_or("UUID: GPU-".into())]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn the_workload_of_an_admitted_pod_has_its_limits_and_no_named_claim() {
    const KIND: &str = "workloads.kueue.x-k8s.io";
    if run("kubectl", &["get", "customresourcedefinition", KIND]).is_ok() {
        return skip("it stands in for Kueue, which is installed");
    }
    let create = |object: Value, flags: &[&str]| {
        with_file(&object.to_string(), |file| {
            kubectl(&[&["create", "--output=json", "--filename", file], flags].concat())
        })
    };
    let stand_in = yaml(&format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {KIND}}},
          spec: {{group: kueue.x-k8s.io, scope: Namespaced, names: {{kind: Workload, plural: workloads}},
            versions: [{{name: v1beta2, served: true, storage: true,
              schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]}}}}"
    ));
    create(stand_in, &[]);
    let _kind = Undo::new(|| drop(kubectl(&["delete", "customresourcedefinition", KIND])));
    until("the kind to be served", || {
        run("kubectl", &["get", KIND]).is_ok()
    });

    let namespace = aliquot_e2e::Namespace::on(&[]);
    let pod = namespace
        .pod("a")
        .main("resources: {limits: {aliquot.dev/gpu: 2}}");
    let admitted = json!(namespace.dry_run::<Pod>(pod.manifest()).unwrap().spec);
    // A pod set of the same Workload that Aliquot has no part in.
    let other = json!({"containers": [{"name": "main"}]});
    let workload = json!({
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "Workload",
        "metadata": {"name": "a", "namespace": namespace.name()},
        "spec": {"podSets": [{"template": {"spec": other}}, {"template": {"spec": admitted}}]},
    });
    let stored = yaml(&create(workload, &["--dry-run=server"]));
    let [first, second] = [0, 1].map(|at| &stored["spec"]["podSets"][at]["template"]["spec"]);
    assert_eq!(*first, other);
    assert_eq!(second["containers"], admitted["containers"]);
    assert_eq!(second["resourceClaims"], json!([]));
    assert_eq!(second["overhead"], json!({GPUS: "2"}));
}
