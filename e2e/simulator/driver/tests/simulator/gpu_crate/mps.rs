//! Starting, stopping and losing an MPS daemon.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use aliquot_api::{Bytes, Percent};
use aliquot_gpu::{Error, MpsDaemon, MpsPlan};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::Pid;

use super::assert_fails_with;
use crate::contract::real_control;
use crate::fixture::{Node, eventually};

const CONTROL: &str = "nvidia-cuda-mps-control";
const PID_FILE: &str = "pipe/nvidia-cuda-mps-control.pid";

/// Gives this thread and its children a `/dev` of their own, as the daemon's container has. The
/// machine's is not touched, and a real GPU in it is out of reach.
fn enter_container(node: &Node) {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
    mount(Some("tmpfs"), "/dev", Some("tmpfs"), MsFlags::empty(), NONE).unwrap();
    let mode = Mode::from_bits_truncate(0o666);
    mknod("/dev/null", SFlag::S_IFCHR, mode, makedev(1, 3)).unwrap();
    for device in fs::read_dir(node.path("root/dev")).unwrap().flatten() {
        symlink(
            device.path(),
            format!("/dev/{}", device.file_name().display()),
        )
        .unwrap();
    }
    fs::create_dir("/dev/shm").unwrap();
    mount(
        Some(&node.path("shm")),
        "/dev/shm",
        NONE,
        MsFlags::MS_BIND,
        NONE,
    )
    .unwrap();
}

/// 25% of the threads, and these limits in MiB on the node's first GPUs.
fn plan(node: &Node, limits: &[u64], user: Option<u32>) -> MpsPlan {
    let limit = |(index, mib): (usize, &u64)| (node.gpu(index), Some(Bytes::mib(*mib)));
    MpsPlan {
        gpus: limits.iter().enumerate().map(limit).collect(),
        thread_percentage: Percent::new(25),
        user,
        root_only: false,
    }
}

/// Returns once the server is up, as the supervisor's start does.
async fn start(node: &Node, plan: &MpsPlan) -> Result<MpsDaemon, Error> {
    enter_container(node);
    let programs = node.programs();
    MpsDaemon::start(programs, plan, &node.path("pipe"), &node.path("")).await
}

fn daemon_is_gone(node: &Node) -> bool {
    !node.path(PID_FILE).exists()
}

#[tokio::test]
async fn the_server_starts_as_the_user_with_each_gpus_own_limit() {
    let node = Node::with_gpus("T4:1,H100:2");
    let plan = plan(&node, &[900, 20_269], Some(1000));
    let daemon = start(&node, &plan).await.unwrap();

    let server = node.state().mps_servers.remove(0);
    assert_eq!((server.uid, server.multi_user), (1000, false));
    assert_eq!(server.gpus.len(), 2);
    assert_eq!(server.defaults.active_thread_percentage, 25.0);
    let limits = BTreeMap::from([(node.uuid(0), 900), (node.uuid(1), 20_269)]);
    assert_eq!(server.defaults.pinned_memory_limits_mib, limits);

    daemon.stop().await;
    assert!(node.state().mps_servers.is_empty() && daemon_is_gone(&node));
}

#[tokio::test]
async fn a_clients_variables_hold_it_below_the_daemons_limits() {
    let node = Node::with_gpus("T4:1");
    let daemon = start(&node, &plan(&node, &[8192], Some(1000)))
        .await
        .unwrap();

    let pipes = node.path("pipe").display().to_string();
    let mut client = node.container(1000);
    for variable in plan(&node, &[1024], Some(1000)).client_env(&pipes, &pipes) {
        let (name, value) = variable.split_once('=').unwrap();
        client = client.env(name, value);
    }
    let gpu = &client.probe()[0];
    assert_eq!((&gpu["mps"], &gpu["freeMiB"]), (&true.into(), &768.into()));
    daemon.stop().await;
}

#[tokio::test]
async fn a_recent_driver_starts_a_multi_user_server() {
    let node = Node::with_gpus("T4:1");
    let daemon = start(&node, &plan(&node, &[1024], None)).await.unwrap();
    assert!(node.state().mps_servers[0].multi_user);
    daemon.stop().await;
}

#[tokio::test]
async fn driver_550_is_said_to_lack_multi_user() {
    let node = Node::start(&["--gpus=T4:1", "--driver-version=550.163.01"]);
    let started = start(&node, &plan(&node, &[1024], None)).await;
    assert_fails_with(started, "may not support multiUser");
}

#[tokio::test]
async fn a_setting_that_the_daemon_ignores_stops_the_start() {
    for (ignored, words) in [
        (
            "set_default_active_thread",
            "`set_default_active_thread_percentage 25` with \"\"",
        ),
        (
            "set_default_device_pinned",
            "`get_default_device_pinned_mem_limit 0` with \"\"",
        ),
    ] {
        let node = Node::with_gpus("T4:1");
        let script = format!(
            r#"[ $# = 0 ] || exec $original "$@"
            read -r line
            case $line in {ignored}*) ;; *) echo "$line" | $original ;; esac"#
        );
        node.wrap_program(CONTROL, &script);
        assert_fails_with(start(&node, &plan(&node, &[1024], Some(0))).await, words);
        assert!(node.state().mps_servers.is_empty() && daemon_is_gone(&node));
    }
}

#[tokio::test]
async fn a_server_that_dies_gives_its_own_reason() {
    let node = Node::with_gpus("T4:1");
    node.sim("fault 0 mps-server");
    let started = start(&node, &plan(&node, &[1024], Some(0))).await;
    assert_fails_with(started, "taking the GPUs");
    assert!(daemon_is_gone(&node));
}

#[tokio::test]
async fn a_dead_server_is_not_waited_for() {
    let node = Node::with_gpus("T4:1");
    node.wrap_program("nvidia-cuda-mps-server", "exit 1");
    // The server is never listed, as when it dies before the first look.
    let script = r#"[ $# = 0 ] || exec $original "$@"
        read -r line
        case $line in get_server_list) printf . >>$original.polls; echo "$line" | $original >/dev/null ;;
        *) echo "$line" | $original ;; esac"#;
    node.wrap_program(CONTROL, script);
    let started = start(&node, &plan(&node, &[1024], Some(0))).await;
    assert_fails_with(started, "exited with status 1");
    let polls = fs::read(node.path(&format!("root/original/{CONTROL}.polls")));
    assert!(polls.unwrap().len() < 50);
}

/// NVIDIA's daemon says this of a server that has found no GPU, in the moment before it exits.
#[tokio::test]
async fn a_server_in_fault_has_not_started() {
    let node = Node::with_gpus("T4:1");
    let script = r#"[ $# = 0 ] || exec $original "$@"
        read -r line
        case $line in get_server_status*) echo FAULT ;; *) echo "$line" | $original ;; esac"#;
    node.wrap_program(CONTROL, script);
    let started = start(&node, &plan(&node, &[1024], Some(0))).await;
    assert_fails_with(started, "the MPS server did not start");
}

#[tokio::test]
async fn a_missing_control_program_is_named() {
    let node = Node::with_gpus("T4:1");
    fs::remove_file(node.path("root/usr/bin").join(CONTROL)).unwrap();
    let started = start(&node, &plan(&node, &[1024], Some(0))).await;
    assert_fails_with(started, "lacks nvidia-cuda-mps-control");
}

#[tokio::test]
async fn a_killed_daemon_is_noticed() {
    let node = Node::with_gpus("T4:1");
    let mut daemon = start(&node, &plan(&node, &[1024], Some(0))).await.unwrap();

    let pid = fs::read_to_string(node.path(PID_FILE))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    daemon.failure().await;
    eventually("the server follows", || node.state().mps_servers.is_empty());
}

#[tokio::test]
async fn a_daemon_goes_on_serving_while_the_drivers_files_are_away() {
    let node = Node::with_gpus("T4:1");
    let mut daemon = start(&node, &plan(&node, &[1024], Some(0))).await.unwrap();
    fs::remove_file(node.path("root/usr/bin").join(CONTROL)).unwrap();

    tokio::time::pause();
    let failure = tokio::time::timeout(Duration::from_secs(60), daemon.failure()).await;
    assert_eq!(failure.ok(), None);
}

/// A node whose control daemon is NVIDIA's own, and whose server says this much and dies.
fn node_with_nvidias_daemon() -> Option<Node> {
    let node = Node::start(&["--gpus=T4:2", "--driver-version=550.163.01"]);
    node.replace_program(CONTROL, &real_control()?);
    node.wrap_program("nvidia-cuda-mps-server", "echo 'no GPU here' >&2; exit 1");
    Some(node)
}

#[tokio::test]
async fn nvidias_daemon_takes_every_setting_and_reports_the_servers_death() {
    let Some(node) = node_with_nvidias_daemon() else {
        return;
    };
    let started = start(&node, &plan(&node, &[900, 20_269], Some(0))).await;
    let error = started.unwrap_err().to_string();
    assert!(error.contains("no GPU here"), "{error}");
    assert!(!error.contains('['), "the log's prefixes are in {error}");
    assert!(daemon_is_gone(&node));
}

#[tokio::test]
async fn nvidias_daemon_of_driver_550_is_said_to_lack_multi_user() {
    let Some(node) = node_with_nvidias_daemon() else {
        return;
    };
    let started = start(&node, &plan(&node, &[1024], None)).await;
    assert_fails_with(started, "may not support multiUser");
}
