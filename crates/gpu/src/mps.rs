//! One MPS control daemon and its server.
//!
//! The control program exits 0 whatever it thinks of a command, so every setting is read back.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_api::{Bytes, GpuUuid, Percent};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::installation::MPS_CONTROL;
use crate::programs::run;
use crate::{Error, Programs};

/// The daemon tells nobody when it is up, and is up in about 10 ms.
const POLL: Duration = Duration::from_millis(5);

/// How long the daemon gets to listen, and then to list its server.
const APPEAR_TIMEOUT: Duration = Duration::from_secs(3);

/// How long the server gets to open its GPUs.
const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long `quit` waits for clients, in seconds. There are none unless something went wrong.
const QUIT_SECONDS: u64 = 2;

/// What a daemon serves, and the ceilings that it gives every client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MpsPlan {
    /// Each GPU with its memory limit. Clients number the GPUs in this order.
    pub gpus: BTreeMap<GpuUuid, Option<Bytes>>,
    pub thread_percentage: Option<Percent>,
    /// The clients' UID, or `None` for a multi-user server.
    pub user: Option<u32>,
}

impl MpsPlan {
    /// The variables that make a process a client under these limits, which can only lower the
    /// daemon's. GPUs go by ordinal, because drivers up to 550 ignore a limit that names a UUID.
    pub fn client_env(&self, pipe_dir: &str, log_dir: &str) -> Vec<String> {
        let mut env = vec![
            format!("CUDA_MPS_PIPE_DIRECTORY={pipe_dir}"),
            format!("CUDA_MPS_LOG_DIRECTORY={log_dir}"),
        ];
        if let Some(threads) = self.thread_percentage {
            env.push(format!(
                "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={}",
                threads.get()
            ));
        }
        let limits: Vec<_> = self
            .memory_limits()
            .map(|(gpu, mib)| format!("{gpu}={mib}M"))
            .collect();
        if !limits.is_empty() {
            env.push(format!(
                "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT={}",
                limits.join(",")
            ));
        }
        env
    }

    /// Ordinals and MiB.
    fn memory_limits(&self) -> impl Iterator<Item = (usize, u64)> {
        let limits = self.gpus.values().enumerate();
        limits.filter_map(|(ordinal, limit)| Some((ordinal, (*limit)?.as_mib())))
    }
}

/// A running daemon. Dropping it kills the daemon; [`stop`](Self::stop) ends its server too.
#[derive(Debug)]
pub struct MpsDaemon {
    programs: Programs,
    pipe_dir: PathBuf,
    child: Child,
    /// The latest lines of its output that tell of trouble.
    complaints: watch::Receiver<VecDeque<String>>,
    relays: JoinSet<()>,
}

impl MpsDaemon {
    /// Starts the daemon, sets its limits, and then starts its server, so that no stray process can
    /// take the GPUs first. The daemon's output goes to this process's.
    pub async fn start(
        programs: Programs,
        plan: &MpsPlan,
        pipe_dir: &Path,
        log_dir: &Path,
    ) -> Result<Self, Error> {
        let gpus: Vec<_> = plan.gpus.keys().map(GpuUuid::as_str).collect();
        let mut child = control(&programs, pipe_dir)?
            .arg("-f")
            .args(plan.user.is_none().then_some("-M"))
            .env("CUDA_MPS_LOG_DIRECTORY", log_dir)
            .env("CUDA_VISIBLE_DEVICES", gpus.join(","))
            .spawn()
            .map_err(Error::io("run", MPS_CONTROL))?;

        let (lines, complaints) = watch::channel(VecDeque::new());
        let mut relays = JoinSet::new();
        relays.spawn(relay(child.stdout.take(), tells_of_trouble, lines.clone()));
        relays.spawn(relay(child.stderr.take(), |_| true, lines));

        let pipe_dir = pipe_dir.into();
        let mut daemon = Self {
            programs,
            pipe_dir,
            child,
            complaints,
            relays,
        };
        match daemon.configure(plan).await {
            Ok(()) => Ok(daemon),
            Err(error) => {
                daemon.stop().await;
                Err(error)
            }
        }
    }

    /// Waits until the daemon exits by itself, and returns its last words.
    pub async fn exited(&mut self) -> String {
        // An error here means that the child is gone, too.
        let _ = self.child.wait().await;
        // Its server may keep the pipes open.
        let drained = async { while self.relays.join_next().await.is_some() {} };
        let _ = timeout(Duration::from_millis(100), drained).await;
        self.last_words()
    }

    /// Ends the server and the daemon, by force if need be.
    pub async fn stop(mut self) {
        let quit = async {
            if self.send(&format!("quit -t {QUIT_SECONDS}")).await.is_ok() {
                self.exited().await;
            }
        };
        let _ = timeout(Duration::from_secs(QUIT_SECONDS + 3), quit).await;
        let _ = self.child.kill().await;
    }

    fn last_words(&self) -> String {
        match Vec::from(self.complaints.borrow().clone()) {
            lines if lines.is_empty() => "it gave no reason".into(),
            lines => lines.join("; "),
        }
    }

    async fn configure(&mut self, plan: &MpsPlan) -> Result<(), Error> {
        self.wait_until_listening(plan).await?;
        if let Some(threads) = plan.thread_percentage.map(Percent::get) {
            let command = format!("set_default_active_thread_percentage {threads}");
            self.expect(&command, &[format!("{threads}.0")]).await?;
        }
        for (gpu, mib) in plan.memory_limits() {
            let command = format!("set_default_device_pinned_mem_limit {gpu} {mib}M");
            self.expect(&command, &[String::new()]).await?;
            // From 1 GiB up, the daemon reports only whole GiB.
            let readings = [format!("{mib}M"), format!("{}G", mib / 1024)];
            self.expect(
                &format!("get_default_device_pinned_mem_limit {gpu}"),
                &readings,
            )
            .await?;
        }
        let command = format!("start_server -uid {}", plan.user.unwrap_or(0));
        self.expect(&command, &[String::new()]).await?;
        self.wait_for_server().await
    }

    async fn wait_until_listening(&mut self, plan: &MpsPlan) -> Result<(), Error> {
        let deadline = Instant::now() + APPEAR_TIMEOUT;
        while let Err(error) = self.send("get_server_list").await {
            if !matches!(self.child.try_wait(), Ok(None)) {
                let mut output = self.exited().await;
                if plan.user.is_none() {
                    output.push_str(" (this driver may not support multiUser)");
                }
                return Err(Error::MpsStart {
                    program: "daemon",
                    output,
                });
            }
            if Instant::now() > deadline {
                return Err(error);
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn wait_for_server(&self) -> Result<(), Error> {
        let start = Instant::now();
        loop {
            let servers = self.send("get_server_list").await?;
            let patience = match servers.lines().next() {
                None if self.last_words().contains("exited with status") => Duration::ZERO,
                None => APPEAR_TIMEOUT,
                // Driver 535 does not know this command, and so passes.
                Some(pid) => match self.send(&format!("get_server_status {pid}")).await? {
                    status if status.contains("INITIALIZING") => INITIALIZE_TIMEOUT,
                    status if status.contains("not found") => Duration::ZERO,
                    _ => return Ok(()),
                },
            };
            sleep(POLL).await;
            if start.elapsed() > patience {
                let output = self.last_words();
                return Err(Error::MpsStart {
                    program: "server",
                    output,
                });
            }
        }
    }

    async fn expect(&self, command: &str, replies: &[String]) -> Result<(), Error> {
        match self.send(command).await? {
            reply if replies.contains(&reply) => Ok(()),
            reply => Err(Error::MpsRejected {
                command: command.into(),
                reply,
            }),
        }
    }

    async fn send(&self, command: &str) -> Result<String, Error> {
        let front_end = control(&self.programs, &self.pipe_dir)?;
        run(front_end, command, &format!("{command}\n")).await
    }
}

fn control(programs: &Programs, pipe_dir: &Path) -> Result<Command, Error> {
    let mut command = programs.command(MPS_CONTROL)?;
    command.env("CUDA_MPS_PIPE_DIRECTORY", pipe_dir);
    Ok(command)
}

/// The daemon logs every connection and command, ours included, among its failures.
fn tells_of_trouble(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    ["fail", "error", "exited", "unable"]
        .iter()
        .any(|word| line.contains(word))
}

/// Drops the `[2027-01-02 03:42:43.159 Control 20246] ` with which the daemon starts a line.
fn without_prefix(line: &str) -> &str {
    let parts = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "));
    parts.map_or(line, |(_, message)| message)
}

async fn relay(
    output: Option<impl AsyncRead + Unpin>,
    is_complaint: fn(&str) -> bool,
    complaints: watch::Sender<VecDeque<String>>,
) {
    const KEPT: usize = 3;
    let Some(output) = output else { return };
    let mut lines = BufReader::new(output).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).into_owned();
        println!("{line}");
        if is_complaint(&line) {
            complaints.send_modify(|kept| {
                kept.push_back(without_prefix(&line).into());
                kept.drain(..kept.len().saturating_sub(KEPT));
            });
        }
    }
}
