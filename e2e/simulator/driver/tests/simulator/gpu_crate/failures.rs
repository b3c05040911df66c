//! Each of NVML's calls failing in each way, and the cards on which some always do.

use std::collections::BTreeSet;
use std::time::Duration;

use aliquot_api::{Bytes, Gpu, MigMode, MigPlacement};
use aliquot_gpu::{ComputeMode, ContainerFiles, Error, Nvml, Root};
use nvidia_sim_protocol::{Driver, Failure, Model, Request};

use crate::fixture::Node;

/// Without these there is no GPU to name, to size or to give to a container.
const NEEDED: [&str; 8] = [
    "nvmlInit_v2",
    "nvmlSystemGetDriverVersion",
    "nvmlDeviceGetCount_v2",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetHandleByUUID",
    "nvmlDeviceGetUUID",
    "nvmlDeviceGetMinorNumber",
    "nvmlDeviceGetMemoryInfo_v2",
];

const FAILURES: [Failure; 5] = [
    Failure::NotSupported,
    Failure::InvalidArgument,
    Failure::NoPermission,
    Failure::FunctionNotFound,
    Failure::Unknown,
];

impl Node {
    fn operator(&self) -> Driver {
        Driver::connect(&self.path("root")).unwrap()
    }

    fn nvml_calls(&self) -> BTreeSet<String> {
        self.operator().call(&Request::ListNvmlCalls).unwrap()
    }

    fn fail(&self, call: &str, failure: Option<Failure>) {
        let call = call.into();
        let request = Request::FailNvml { call, failure };
        self.operator().call::<()>(&request).unwrap();
    }
}

fn small_instance() -> MigPlacement {
    MigPlacement {
        profile: "1g.10gb".into(),
        start: 0,
        size: 1,
    }
}

/// What the plugin asks of NVML to offer the first GPU and to time-slice it.
fn offer_and_share(node: &Node) -> Result<Vec<Gpu>, Error> {
    let driver = node.find_driver()?;
    let nvml = Nvml::open(&driver)?;
    let gpus = nvml.inventory(&driver)?.gpus;
    if let Some(Gpu { uuid, .. }) = gpus.first() {
        ContainerFiles::for_gpus(&Root::new(node.path("host"), "/"), &driver, &nvml, [uuid])?;
        nvml.activity(uuid)?;
        assert_eq!(nvml.compute_mode(uuid)?, ComputeMode::Default);
        nvml.set_mig_mode(uuid, false)?;
        nvml.set_compute_mode(uuid, ComputeMode::Default)?;
        // The plugin listens again after an error, and holds it against no GPU.
        let listener = nvml.listen(std::slice::from_ref(uuid));
        let _ = listener.and_then(|listener| listener.next(Duration::ZERO));
    }
    Ok(gpus)
}

#[test]
fn no_call_that_only_describes_a_gpu_takes_it_off_offer() {
    let node = Node::with_gpus("H100:2,T4:1");
    node.sim("gpu 1 enable-mig");
    node.sim("gpu 1 create-instance 3g.40gb 4");
    let container = node
        .container(1000)
        .env("CUDA_VISIBLE_DEVICES", &node.uuid(0));
    let _busy = container.devices("nvidia[!-]* nvidia-uvm*").hold();
    offer_and_share(&node).unwrap();
    let calls = node.nvml_calls();
    assert!(NEEDED.iter().all(|call| calls.contains(*call)), "{calls:?}");

    let mut wrong = Vec::new();
    for call in &calls {
        for failure in FAILURES {
            node.fail(call, Some(failure));
            let gpus = offer_and_share(&node).unwrap_or_default();
            let offered = gpus.iter().filter(|gpu| gpu.unhealthy.is_none()).count();
            let is_hosts_memory = call.contains("MemoryInfo") && failure == Failure::NotSupported;
            let is_needed = NEEDED.contains(&call.as_str()) && !is_hosts_memory;
            if offered != if is_needed { 0 } else { 3 } {
                wrong.push(format!("{call}, {failure:?}: {offered} offered"));
            }
        }
        node.fail(call, None);
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn each_call_of_an_instances_life_is_a_refusal_when_it_fails_and_can_be_made_again() {
    let node = Node::with_gpus("H100:1");
    let (nvml, gpu, at) = (node.open_nvml(), node.gpu(0), small_instance());
    let (host, driver) = (
        Root::new(node.path("host"), "/"),
        node.find_driver().unwrap(),
    );
    let life = || {
        nvml.set_mig_mode(&gpu, true)?;
        nvml.create_instance(&gpu, &at)?;
        nvml.instance_uuid(&gpu, &at)?;
        ContainerFiles::default().add_instance(&host, &driver, &nvml, &gpu, &at)?;
        nvml.destroy_instance(&gpu, &at)?;
        nvml.set_mig_mode(&gpu, false)
    };
    let at_start = node.nvml_calls();
    life().unwrap();
    for call in node.nvml_calls().difference(&at_start) {
        for failure in FAILURES {
            node.fail(call, Some(failure));
            assert!(life().expect_err(call).is_refusal(), "{call}, {failure:?}");
            node.fail(call, None);
            life().expect(call);
        }
    }
    node.sim("gpu 0 lose");
    assert!(!life().unwrap_err().is_refusal());
}

#[test]
fn a_gpu_whose_instances_cannot_be_listed_has_none_cut_from_it() {
    let node = Node::with_gpus("H100:1");
    node.sim("gpu 0 enable-mig");
    for failure in ["no-permission", "not-supported"] {
        node.sim(&format!(
            "nvml nvmlDeviceGetGpuInstancePossiblePlacements_v2 {failure}"
        ));
        let mig = node.inventory().gpus.remove(0).mig.unwrap();
        assert_eq!((mig.mode, mig.refusal.is_some()), (MigMode::On, true));
    }
}

#[test]
fn a_gpu_without_compute_modes_is_time_sliced_and_not_offered_for_mps() {
    let node = Node::with_gpus("T4:1");
    assert_eq!(node.inventory().gpus[0].no_mps, None);
    node.sim("nvml nvmlDeviceGetComputeMode not-supported");
    node.sim("nvml nvmlDeviceSetComputeMode not-supported");
    assert!(offer_and_share(&node).unwrap()[0].no_mps.is_some());
}

#[test]
fn a_gb10_offers_most_of_the_hosts_memory_and_is_sampled() {
    let node = Node::with_gpus("GB10:1");
    let gpu = offer_and_share(&node).unwrap().remove(0);
    let host = Model::GB10.spec().total_mib;
    assert_eq!(gpu.memory, Bytes::mib(host));
    assert!((host * 3 / 4..host * 7 / 8).contains(&gpu.bookable_memory.as_mib()));

    let _busy = node.container(1000).hold();
    node.sim(&format!("gpu 0 draw {} 44", std::process::id()));
    let activity = node.open_nvml().activity(&gpu.uuid).unwrap();
    assert_eq!(activity.memory_bytes >> 20, 256 + 44);
    let drawing = activity.processes.iter().filter(|(_, it)| it.only_draws);
    assert_eq!(
        Vec::from_iter(drawing.map(|(pid, _)| *pid)),
        [std::process::id()]
    );
}

#[test]
fn a_vgpu_is_offered_as_its_host_cut_it() {
    let node = Node::with_gpus("H100:2");
    node.sim("gpu 1 enable-mig");
    node.sim("gpu 1 create-instance 1g.10gb 0");
    node.sim("gpu 0 virtualize");
    node.sim("gpu 1 virtualize");
    let gpus = offer_and_share(&node).unwrap();
    let [whole, cut] = [0, 1].map(|at| gpus[at].mig.clone().unwrap());
    assert_eq!((whole.mode, cut.mode), (MigMode::Off, MigMode::On));
    assert_eq!(cut.instances, [small_instance()]);
    assert!(cut.refusal.unwrap().contains("vGPU"));

    let nvml = node.open_nvml();
    nvml.set_mig_mode(&node.gpu(1), true).unwrap();
    nvml.create_instance(&node.gpu(1), &small_instance())
        .unwrap();
}

#[test]
fn a_gpu_waits_for_its_fabric_on_old_and_new_drivers() {
    let node = Node::with_gpus("H100:1");
    for missing in ["nvmlDeviceGetGpuFabricInfo", "nvmlDeviceGetGpuFabricInfoV"] {
        node.fail(missing, Some(Failure::FunctionNotFound));
        for (state, words) in [
            ("not-started", "yet to"),
            ("in-progress", "yet to"),
            ("failed", "failed"),
        ] {
            node.sim(&format!("gpu 0 fabric {state}"));
            assert_eq!(
                node.container(1000).probe_error(),
                "CUDA_ERROR_SYSTEM_NOT_READY"
            );
            let why = node.inventory().gpus.remove(0).unhealthy.unwrap();
            assert!(
                why.starts_with(Gpu::NO_FABRIC) && why.contains(words),
                "{why}"
            );
        }
        node.sim("gpu 0 fabric ready");
        assert_eq!(node.inventory().gpus[0].unhealthy, None);
        node.fail(missing, None);
    }
}
