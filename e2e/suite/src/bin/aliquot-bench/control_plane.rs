//! Runs a job on a control plane of its own, which has no nodes, and the shipped controller there.
//!
//! A job has to share the control plane's namespaces, so this program starts a copy of itself in them.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use aliquot_e2e::SYSTEM_NAMESPACE;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::times::promptly;
use crate::usage::{cpu_millis, wait_until_quiet};
use crate::{allocate, cli, scale};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../cluster/with-control-plane");

#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    Allocate(allocate::Case),
    Scale(scale::Args),
    Cli(cli::Args),
}

/// The script sets the variables.
#[derive(clap::Args)]
pub struct Args {
    job: String,
    #[arg(long, env)]
    controller_kubeconfig: PathBuf,
    #[arg(long, env)]
    cluster_dir: PathBuf,
}

impl Args {
    /// Stops Kubernetes, but not etcd, as `e2e/cluster/api-server` does from outside.
    pub fn while_stopped(&self, work: impl FnOnce()) {
        let mark = self.cluster_dir.join("api-stopped");
        File::create(&mark).expect("the cluster's directory can be written");
        let pid = fs::read_to_string(self.cluster_dir.join("pids/api-server"));
        let pid = pid.ok().and_then(|pid| pid.trim().parse().ok());
        let pid = Pid::from_raw(pid.expect("the API server has a PID"));
        kill(pid, Signal::SIGKILL).expect("the API server runs");
        promptly("its clients to go", || cpu_millis("kube-scheduler") == 0.0);
        work();
        fs::remove_file(mark).expect("the mark is there");
        // They start once the API server is ready.
        promptly("its clients", || cpu_millis("kube-scheduler") > 0.0);
        wait_until_quiet();
    }
}

/// Every job's control plane is configured alike.
pub fn run<Outcome: DeserializeOwned>(job: &Job) -> Outcome {
    eprintln!("==> {job:?}");
    let mut command = Command::new(SCRIPT);
    command.env("FEATURE_GATES", "DRAConsumableCapacity=true");
    command.arg(program("aliquot-bench")).arg("job");
    command.arg(json!(job).to_string()).stderr(Stdio::inherit());
    let output = command.output().expect("the script starts");
    assert!(output.status.success(), "the job failed");
    serde_json::from_slice(&output.stdout).expect("a job prints its outcome")
}

/// The other side of [`run`].
pub fn serve(args: &Args) {
    let outcome = match serde_json::from_str(&args.job).expect("it is a job") {
        Job::Allocate(case) => json!(allocate::measure(&case, args)),
        Job::Scale(size) => json!(scale::measure(&size, args)),
        Job::Cli(size) => json!(cli::measure(&size, args)),
    };
    println!("{outcome}");
}

/// One of the workspace's programs, from the same build as this one.
pub fn program(name: &str) -> PathBuf {
    let own = env::current_exe().expect("this program has a path");
    own.with_file_name(name)
}

/// A replica under the controller's own service account. It is killed when dropped.
pub struct Controller {
    process: Child,
    log: PathBuf,
}

impl Controller {
    /// Returns once it has read the whole cluster.
    pub fn lead(plane: &Args) -> Self {
        let controller = Self::stand_by(plane, "first");
        controller.wait_for("read the cluster");
        controller
    }

    /// Returns once it waits for the Lease.
    pub fn stand_by(plane: &Args, identity: &str) -> Self {
        let log = format!("log/aliquot-controller-{identity}.log");
        let log = plane.cluster_dir.join(log);
        let process = Command::new(program("aliquot-controller"))
            .args(["--namespace", SYSTEM_NAMESPACE, "--identity", identity])
            .arg("--http-port=0")
            .env("KUBECONFIG", &plane.controller_kubeconfig)
            .stdout(File::create(&log).expect("the log can be written"))
            .spawn()
            .expect("the controller starts");
        let controller = Self { process, log };
        controller.wait_for("waiting to lead");
        controller
    }

    /// Returns once it has ended.
    pub fn end(mut self, signal: Signal) {
        let pid = Pid::from_raw(self.process.id().cast_signed());
        kill(pid, signal).expect("the controller runs");
        self.process.wait().expect("it is a child");
    }

    pub fn peak_mib(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()));
        let status = status.expect("the controller runs");
        let line = status.lines().find(|line| line.starts_with("VmHWM"));
        let kib = line.and_then(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
        kib.expect("the controller runs") / 1024.0
    }

    fn wait_for(&self, message: &str) {
        let log = || fs::read_to_string(&self.log).expect("the log can be read");
        promptly(&format!("{message:?} in {:?}", self.log), || {
            log().contains(message)
        });
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
