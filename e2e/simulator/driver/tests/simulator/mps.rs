//! The MPS daemon with live servers and clients, which NVIDIA's cannot have without a GPU.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{Container, Node, Running, eventually, run_with_input};

const CONTROL: &str = "nvidia-cuda-mps-control";
const MEMORY_LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
const PERCENTAGE: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

struct Daemon<'a> {
    container: Container<'a>,
    process: Running,
}

impl<'a> Daemon<'a> {
    fn on(node: &'a Node) -> Self {
        Self::start(node.container(0), &format!("{CONTROL} -f"))
    }

    fn start(container: Container<'a>, line: &str) -> Self {
        let process = container.start(line);
        eventually("the daemon listens", || container.run(CONTROL).0 == 0);
        Self { container, process }
    }

    fn ask(&self, line: &str) -> String {
        let (status, reply) = run_with_input(&mut self.container.command(CONTROL), line);
        assert_eq!(status, 0, "{reply}");
        reply
    }

    /// Returns the server's PID once it is active, or nothing if it died.
    fn start_server(&self, uid: u32) -> String {
        self.ask(&format!("start_server -uid {uid}"));
        let pid = self.ask("get_server_list");
        eventually("the server settles", || {
            self.ask(&format!("get_server_status {pid}")) != "INITIALIZING"
        });
        self.ask("get_server_list")
    }
}

/// Whether the probe used MPS, its multiprocessors, and the MiB it got beside its context's 256.
fn share(container: &Container) -> Value {
    let gpu = &container.probe()[0];
    json!([gpu["mps"], gpu["multiprocessors"], gpu["allocatedMiB"]])
}

#[test]
fn a_client_can_lower_the_servers_limits_but_not_raise_them() {
    let node = Node::with_gpus("H100:1");
    let daemon = Daemon::on(&node);
    daemon
        .ask("set_default_active_thread_percentage 50\nset_default_device_pinned_mem_limit 0 10G");
    let client = |memory, percentage| {
        node.container(1000)
            .env(MEMORY_LIMIT, memory)
            .env(PERCENTAGE, percentage)
    };
    assert_eq!(share(&node.container(1000)), json!([true, 66, 9984]));
    assert_eq!(share(&client("0=20G", "100")), json!([true, 66, 9984]));
    assert_eq!(
        share(&client(&format!("{}=1024MB", node.uuid(0)), "25")),
        json!([true, 32, 768])
    );
}

#[test]
fn a_limit_on_an_invisible_gpu_cancels_the_memory_limits() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    daemon.ask("set_default_device_pinned_mem_limit 0 1G");
    let client = node.container(1000).env(MEMORY_LIMIT, "0=1G,1=1G");
    assert_eq!(share(&client), json!([true, 40, 14_628]));
}

#[test]
fn ordinals_count_the_daemons_own_gpus() {
    let node = Node::with_gpus("T4:2");
    let container = node.container(0).env("CUDA_VISIBLE_DEVICES", &node.uuid(1));
    let daemon = Daemon::start(container, &format!("{CONTROL} -f"));
    daemon.ask("set_default_device_pinned_mem_limit 0 1G");
    let gpus = node.container(1000).probe();
    assert_eq!(gpus.as_array().unwrap().len(), 1);
    assert_eq!(
        (&gpus[0]["uuid"], &gpus[0]["freeMiB"]),
        (&json!(node.uuid(1)), &json!(768))
    );
}

#[test]
fn defaults_do_not_reach_a_running_server() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    let server = daemon.start_server(1000);
    daemon.ask("set_default_active_thread_percentage 50");
    assert_eq!(
        daemon.ask(&format!("get_active_thread_percentage {server}")),
        "100.0"
    );
    assert_eq!(share(&node.container(1000))[1], 40);
}

#[test]
fn without_the_daemon_a_client_is_unlimited_unless_the_gpu_is_exclusive() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    daemon.start_server(1000);
    let elsewhere = node.path("elsewhere");
    let lost = node
        .container(1000)
        .env("CUDA_MPS_PIPE_DIRECTORY", elsewhere.to_str().unwrap());
    let lost = lost.env(MEMORY_LIMIT, "0=1G").env(PERCENTAGE, "25");
    assert_eq!(share(&lost), json!([false, 40, 14_628]));

    node.sim("set 0 --compute-mode ExclusiveProcess");
    assert_eq!(lost.probe_error(), "CUDA_ERROR_DEVICE_UNAVAILABLE");
    let _clients = [node.container(1000).hold(), node.container(1000).hold()];
    assert_eq!(node.state().mps_servers[0].clients.len(), 2);
}

#[test]
fn a_client_needs_the_servers_shared_memory_only_before_driver_580() {
    let old = Node::start(&["--gpus=T4:1", "--driver-version=570.172.08"]);
    let _daemon = Daemon::on(&old);
    assert_eq!(
        old.container(1000).own_shm().probe_error(),
        "CUDA_ERROR_MPS_CONNECTION_FAILED"
    );

    let new = Node::with_gpus("T4:1");
    let _daemon = Daemon::on(&new);
    assert_eq!(new.container(1000).own_shm().probe()[0]["mps"], true);
}

#[test]
fn another_user_waits_until_the_servers_clients_have_left() {
    let node = Node::with_gpus("T4:1");
    let mut daemon = Daemon::on(&node);
    let first = node.container(1000).hold();
    let mut second = node.container(2000).start("cuda-probe --hold");
    daemon.process.line_with("from user 2000");
    let server = daemon.ask("get_server_list");
    assert_eq!(
        daemon.ask(&format!("get_client_list {server}")),
        first.0.id().to_string()
    );
    drop(first);
    assert_eq!(second.report()[0]["mps"], true);
    assert_eq!(node.state().mps_servers[0].uid, 2000);
}

#[test]
fn a_multi_user_server_takes_every_user() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::start(node.container(0), &format!("{CONTROL} -f -M"));
    let _clients = [node.container(1000).hold(), node.container(2000).hold()];
    assert_eq!(daemon.ask("ps").lines().count(), 3);
}

#[test]
fn a_server_that_cannot_start_is_reported_only_to_its_clients() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    node.sim("fault 0 mps-server");
    assert_eq!(daemon.start_server(0), "");
    assert_eq!(
        node.container(0).probe_error(),
        "CUDA_ERROR_MPS_CONNECTION_FAILED"
    );
}

#[test]
fn a_server_needs_device_nodes_unless_it_is_roots() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::start(
        node.container(0).devices("nvidia-modeset"),
        &format!("{CONTROL} -f"),
    );
    assert_eq!(daemon.start_server(1000), "");
    assert_ne!(daemon.start_server(0), "");
}

#[test]
fn a_server_needs_the_hosts_pid_namespace() {
    let node = Node::with_gpus("T4:1");
    let line = format!("unshare --pid --kill-child --mount-proc {CONTROL} -f");
    assert_eq!(Daemon::start(node.container(0), &line).start_server(0), "");
}

#[test]
fn quit_waits_for_clients_and_then_frees_the_gpu() {
    let node = Node::with_gpus("T4:1");
    let mut daemon = Daemon::on(&node);
    let client = node.container(0).hold();
    std::thread::scope(|scope| {
        scope.spawn(|| daemon.ask("quit"));
        eventually("the daemon is quitting", || {
            daemon.ask("start_server -uid 0").contains("shutting down")
        });
        assert_eq!(
            node.container(0).probe_error(),
            "CUDA_ERROR_MPS_CONNECTION_FAILED"
        );
        assert_eq!(node.state().mps_servers.len(), 1);
        drop(client);
    });
    assert!(daemon.process.0.wait().unwrap().success());
    assert!(node.state().mps_servers.is_empty());
    assert_eq!(fs::read_dir(node.path("shm")).unwrap().count(), 0);
}

#[test]
fn quit_with_a_timeout_does_not_wait_for_clients() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    let _client = node.container(0).hold();
    daemon.ask("quit -t 0");
    assert!(node.state().mps_servers.is_empty());
}

/// A client that has work in flight, and stays after an error.
fn worker(node: &Node) -> Running {
    let worker = node.container(0).start("cuda-probe --until-error --hold");
    eventually("the client works", || {
        let processes = node.state().gpus.remove(0).processes;
        (processes.iter()).any(|process| process.pid == worker.0.id() && process.busy_ms > 500)
    });
    worker
}

#[test]
fn a_client_is_safe_to_kill_only_once_it_is_terminated() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    let (mut first, second) = (worker(&node), worker(&node));
    let (server, pids) = (daemon.ask("get_server_list"), [first.0.id(), second.0.id()]);
    let terminate = |pid| daemon.ask(&format!("terminate_client {server} {pid}"));
    assert_eq!(terminate(1), "Invalid process 1!\n1");
    assert_eq!(terminate(pids[0]), "0");
    assert_eq!(first.line_with("stopped"), "stopped by error 810");
    drop((first, second));
    let state = node.state();
    assert_eq!(state.terminated_clients, [pids[0]]);
    assert_eq!(state.clients_killed_at_work, [pids[1]]);
}

#[test]
fn a_faulted_server_refuses_clients_until_those_it_had_have_exited() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    let mut survivor = worker(&node);
    let status = format!("get_server_status {}", daemon.ask("get_server_list"));
    node.sim("gpu 0 xid 31 --fault-mps");
    assert_eq!(survivor.line_with("stopped"), "stopped by error 700");
    assert_eq!(daemon.ask(&status), "FAULT");
    assert_eq!(
        node.container(0).probe_error(),
        "CUDA_ERROR_MPS_SERVER_NOT_READY"
    );
    drop(survivor);
    assert_eq!(daemon.ask(&status), "ACTIVE");
}

#[test]
fn shutting_a_server_down_by_force_fails_its_clients() {
    let node = Node::with_gpus("T4:1");
    let daemon = Daemon::on(&node);
    let mut client = worker(&node);
    daemon.ask(&format!(
        "shutdown_server {} -f",
        daemon.ask("get_server_list")
    ));
    assert_eq!(client.line_with("stopped"), "stopped by error 806");
    assert_eq!(daemon.ask("get_server_list"), "");
}

#[test]
fn a_daemon_serves_one_mig_instance() {
    let node = Node::with_gpus("H100:1");
    node.sim("gpu 0 enable-mig");
    node.sim("gpu 0 create-instance 1g.10gb 0");
    node.sim("gpu 0 create-instance 3g.40gb 4");
    let uuid = node.state().gpus[0].mig_devices().last().unwrap().uuid;
    let container = node.container(0).env("CUDA_VISIBLE_DEVICES", &uuid);
    let daemon = Daemon::start(container, &format!("{CONTROL} -f"));
    daemon.ask("set_default_active_thread_percentage 50");
    assert_eq!(
        share(&node.container(0)),
        json!([true, 30, 40_448 - 28 - 256])
    );
    assert_eq!(node.state().mps_servers[0].gpus, [uuid]);
}
