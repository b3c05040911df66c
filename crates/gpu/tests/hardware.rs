//! This crate against the machine's own driver, for `make test-gpu`. Nothing here changes a GPU's
//! settings. `DRIVER_ROOT` is the driver's root, if that is not `/`.

#![cfg(test)]

use std::env;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use aliquot_api::{Bytes, Gpu, Percent};
use aliquot_gpu::{ContainerFiles, Installation, MpsDaemon, MpsPlan, Nvml, Programs, Root};

const MOMENT: Duration = Duration::from_millis(300);

/// Prints CUDA's status once it has a context, and again when its input ends.
const IDLE_CLIENT: &str = "
import ctypes, sys
cuda = ctypes.CDLL('libcuda.so.1')
print(cuda.cuInit(0) or cuda.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0))
sys.stdin.read()
print(cuda.cuCtxSynchronize())
";

fn driver() -> Installation {
    let root = env::var("DRIVER_ROOT").unwrap_or("/".into());
    Installation::find(&Root::new(&root, &root)).unwrap()
}

fn first_gpu() -> Gpu {
    let driver = driver();
    let mut inventory = Nvml::open(&driver).unwrap().inventory(&driver).unwrap();
    assert_eq!(inventory.problem, None);
    inventory.gpus.remove(0)
}

fn smi(query: &str) -> String {
    let mut command = Command::new("nvidia-smi");
    command.args(["--id=0", query, "--format=csv,noheader,nounits"]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
#[ignore = "needs a GPU"]
fn the_inventory_agrees_with_nvidia_smi() {
    let gpu = first_gpu();
    println!("\n{gpu:?}");
    assert_eq!(
        smi("--query-gpu=driver_version,uuid,name,compute_cap,memory.total"),
        format!(
            "{}, {}, {}, {}, {}",
            driver().version(),
            gpu.uuid,
            gpu.product_name,
            gpu.cuda_compute_capability,
            gpu.memory.as_mib()
        )
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_driver_has_everything_that_a_container_needs() {
    let driver = driver();
    let nvml = Nvml::open(&driver).unwrap();
    let gpus = [&first_gpu().uuid];
    let files = ContainerFiles::for_gpus(&Root::new("/", "/"), &driver, &nvml, gpus).unwrap();
    assert!(files.devices.iter().all(|node| node.host_path.exists()));
    assert!(files.mounts.iter().all(|mount| mount.host_path.exists()));
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_time_slice_can_be_read() {
    let programs = Programs::new(driver()).unwrap();
    let interval = programs.time_slice(&first_gpu().uuid).await.unwrap();
    assert!(interval.is_some());
}

#[test]
#[ignore = "needs a GPU"]
fn the_mig_profiles_are_those_of_nvidia_smi() {
    let driver = driver();
    let inventory = Nvml::open(&driver).unwrap().inventory(&driver).unwrap();
    let profiles = inventory.mig_profiles.get(&inventory.gpus[0].product_name);
    println!("\n{profiles:?}");
    let mut command = Command::new("nvidia-smi");
    let listing = command.args(["mig", "-i", "0", "-lgip"]).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    assert_eq!(profiles.is_some(), listing.contains(" MIG 1g."));
    for profile in profiles.into_iter().flatten() {
        assert!(listing.contains(&format!(" MIG {} ", profile.name)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_sound_gpu_is_healthy_and_raises_no_event() {
    let gpu = first_gpu();
    assert_eq!(gpu.unhealthy, None);
    let nvml = Nvml::open(&driver()).unwrap();
    let listener = nvml.listen(&[gpu.uuid]).unwrap();
    assert_eq!(listener.next(MOMENT).unwrap(), None);
}

async fn start_mps(gpu: &Gpu, user: Option<u32>, dir: &Path) -> MpsDaemon {
    let plan = MpsPlan {
        gpus: [(gpu.uuid.clone(), Some(Bytes::mib(1536)))].into(),
        thread_percentage: Percent::new(25),
        user,
        root_only: false,
    };
    let programs = Programs::new(driver()).unwrap();
    MpsDaemon::start(programs, &plan, dir, dir).await.unwrap()
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn an_mps_server_starts_leaves_the_bookable_memory_free_and_stops() {
    let gpu = first_gpu();
    let has_server = || smi("--query-compute-apps=name").contains("nvidia-cuda-mps-server");
    let free_mib = || smi("--query-gpu=memory.free").parse::<u64>().unwrap();
    for user in [Some(0), Some(1000), None] {
        let dir = tempfile::tempdir().unwrap();
        let daemon = start_mps(&gpu, user, dir.path()).await;
        let (had_server, left) = (has_server(), free_mib());
        daemon.stop().await;
        assert!(had_server && !has_server(), "user {user:?}");
        assert!(left >= gpu.bookable_memory.as_mib(), "{left} MiB were free");
    }
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn an_mps_client_is_seen_and_can_be_terminated_without_harm_to_the_server() {
    let (gpu, dir) = (first_gpu(), tempfile::tempdir().unwrap());
    let mut daemon = start_mps(&gpu, Some(0), dir.path()).await;
    let mut client = (Command::new("python3").args(["-uc", IDLE_CLIENT]))
        .env("CUDA_MPS_PIPE_DIRECTORY", dir.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
    let mut status = || lines.next().unwrap().unwrap();

    let before = status();
    let activity = Nvml::open(&driver()).unwrap().activity(&gpu.uuid);
    let terminated = daemon.control().terminate_clients(|_| true).await;
    drop(client.stdin.take());
    let after = status();
    client.wait().unwrap();
    let failure = tokio::time::timeout(MOMENT, daemon.failure()).await;
    daemon.stop().await;

    assert!(activity.unwrap().processes[&client.id()].memory_bytes > 0);
    assert_eq!(terminated.unwrap(), [client.id()]);
    assert_eq!([before, after], ["0", "810"]);
    assert_eq!(failure.ok(), None);
}

/// The driver cannot be unloaded for an upgrade while any of its device nodes is open.
#[test]
#[ignore = "needs a GPU"]
fn closing_nvml_lets_go_of_the_driver() {
    let held = || {
        let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let targets = open.filter_map(|fd| fd.path().read_link().ok());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        targets
            .filter(|path| path.to_string_lossy().starts_with("/dev/nvidia"))
            .count()
            + maps.matches("/dev/nvidia").count()
    };
    let (driver, gpu) = (driver(), first_gpu().uuid);
    let nvml = Nvml::open(&driver).unwrap();
    nvml.inventory(&driver).unwrap();
    nvml.activity(&gpu).unwrap();
    nvml.instances(&gpu).unwrap();
    nvml.listen(&[gpu]).unwrap().next(MOMENT).unwrap();
    assert_ne!(held(), 0);
    drop(nvml);
    assert_eq!(held(), 0);
}
