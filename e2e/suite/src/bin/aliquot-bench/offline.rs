//! Files for the commands that need no cluster. They are random, and the same in every run.

use std::fs;
use std::path::Path;

use fastrand::Rng;

use crate::cli::Case;
use crate::mix::SEED;

/// The public trace has this many, and its replay has a limit.
const TRACE_NODES: usize = 1213;

const DEPLOYMENT: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata: {name: NAME, namespace: TEAM}
spec:
  selector: {matchLabels: {app: NAME}}
  template:
    metadata:
      labels: {app: NAME}
    spec:
      containers:
      - name: main
        image: example.com/NAME
";

/// What follows [`DEPLOYMENT`] for each system, and for a workload without GPUs.
const SYSTEMS: [&str; 4] = [
    "        resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: SIZE00, nvidia.com/gpucores: SIZE}}
",
    "        resources: {limits: {cpu: SIZE}}
---
apiVersion: v1
kind: Service
metadata: {name: NAME, namespace: TEAM}
spec: {selector: {app: NAME}, ports: [{port: 80}]}
",
    "        resources: {claims: [{name: gpu}]}
      resourceClaims: [{name: gpu, resourceClaimTemplateName: NAME}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: NAME, namespace: TEAM}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
          selectors:
          - cel:
              expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('SIZEGi')) >= 0
",
    "        resources: {claims: [{name: gpu}]}
      resourceClaims: [{name: gpu, source: {resourceClaimTemplateName: NAME}}]
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuClaimParameters
metadata: {name: NAME, namespace: TEAM}
spec:
  sharing: {strategy: MPS, mpsConfig: {defaultActiveThreadPercentage: SIZE}}
---
apiVersion: resource.k8s.io/v1alpha2
kind: ResourceClaimTemplate
metadata: {name: NAME, namespace: TEAM}
spec:
  spec:
    resourceClassName: gpu.nvidia.com
    parametersRef: {apiGroup: gpu.resource.nvidia.com, kind: GpuClaimParameters, name: NAME}
",
];

/// Writes `size` workloads to convert, and as many nodes to simulate, into `dir`.
pub fn cases(dir: &Path, size: usize) -> Vec<Case> {
    let write = |name: &str, header: &str, count: usize, part: fn(usize, &mut Rng) -> String| {
        let mut rng = Rng::with_seed(SEED);
        let parts = String::from_iter((0..count).map(|number| part(number, &mut rng)));
        let path = dir.join(format!("{size}-{name}"));
        fs::write(&path, header.to_owned() + &parts).expect("the file can be written");
        path.display().to_string()
    };
    let manifests = write("manifests.yaml", "", size, workload);
    let nodes = write(
        "nodes.csv",
        "sn,cpu_milli,memory_mib,gpu,model\n",
        size,
        node,
    );
    let columns = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n";
    let pods = write("pods.csv", columns, 5 * size, pod);

    let convert = format!("convert -f {manifests} --set hami.memoryUnit=1Mi");
    let convert = Case::new(&convert, "gpu.aliquot.dev");
    let simulate = Case::new(
        &format!("simulate --nodes {nodes} --pods {pods}"),
        "Allocated",
    );
    let simulate = simulate.titled("simulate, N nodes");
    vec![
        convert.titled("convert, N workloads"),
        match size {
            ..=TRACE_NODES => simulate.under(5000.0),
            _ => simulate,
        },
    ]
}

fn workload(number: usize, rng: &mut Rng) -> String {
    format!("---\n{DEPLOYMENT}{}", pick(rng, SYSTEMS))
        .replace("NAME", &format!("app-{number}"))
        .replace("TEAM", &format!("team-{}", rng.u8(..40)))
        .replace("SIZE", &rng.u8(5..=60).to_string())
}

fn node(number: usize, rng: &mut Rng) -> String {
    let (gpus, model) = (pick(rng, [2, 4, 8, 8]), pick(rng, ["T4", "A100", "H100"]));
    let cores = pick(rng, [64, 96, 128]);
    format!("node-{number},{cores}000,{},{gpus},{model}\n", cores << 12)
}

fn pod(number: usize, rng: &mut Rng) -> String {
    let (gpus, milli) = match rng.u8(..10) {
        0 => (0, 0),
        1..=5 => (1, 50 * rng.u32(1..=16)),
        _ => (pick(rng, [1, 1, 1, 1, 2, 4]), 1000),
    };
    let (cores, gib) = (rng.u8(1..=12), rng.u32(2..=48));
    let models = pick(rng, ["", "", "", "", "T4", "A100|H100"]);
    format!(
        "pod-{number},{cores}000,{},{gpus},{milli},{models}\n",
        gib << 10
    )
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).expect("there is a choice")
}
