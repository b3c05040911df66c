//! The program in an MPS daemon's container. It keeps the daemon running with its limits, and tells
//! the plugin how that is going.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_gpu::{Installation, MpsControl, MpsDaemon, MpsPlan, Programs, Root};
use anyhow::Context;
use futures::StreamExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnixListenerStream;
use tracing::{info, warn};

use super::dir::DaemonDir;
use super::protocol::{Clients, Command, State, receive, send};
use super::{devices, mounts};
use crate::error::{already_gone, chain};
use crate::system::process::Process;

const RESTART_DELAY: Duration = Duration::from_secs(1);

/// How often to look for a plan that the plugin has yet to write, as after a reboot.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// How many clients are terminated at a time. Each takes a run of the control program.
const CONCURRENT_EXITS: usize = 8;

/// Runs one MPS control daemon for Aliquot's kubelet plugin.
#[derive(Debug, clap::Parser)]
#[command(version)]
pub struct Args {
    /// Where the daemon's directory is mounted.
    #[arg(long)]
    dir: PathBuf,

    /// Where the NVIDIA driver's root is.
    #[arg(long)]
    driver_root: PathBuf,
}

struct Supervisor {
    dir: DaemonDir,
    driver_root: Root,
    state: watch::Sender<State>,
    control: watch::Sender<Option<MpsControl>>,
    stop: Notify,
    resets: mpsc::Sender<Reset>,
}

/// Takes the outcome of a [`Command::Reset`].
type Reset = oneshot::Sender<io::Result<()>>;

/// What follows one run of the daemon.
enum Next {
    Retry,
    Reset(Reset),
    Stop,
}

/// Runs until SIGTERM, even once the daemon is stopped: exiting would only restart the container.
pub async fn run(args: Args) -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let dir = DaemonDir(args.dir);
    // The plugin writes the plan last, after the tmpfs. Meanwhile SIGTERM still ends the process.
    while !dir.plan().exists() {
        sleep(LOOK_INTERVAL).await;
    }
    mounts::shared_with_clients(&dir).context("cannot mount the shared directories")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (resets, asked_to_reset) = mpsc::channel(1);
    let supervisor = Supervisor {
        dir,
        driver_root: Root::new(&args.driver_root, &args.driver_root),
        state: watch::Sender::new(State::Starting),
        control: watch::Sender::default(),
        stop: Notify::new(),
        resets,
    };

    // This listens before it reads the plan, and the plugin removes the plan before it calls. So
    // a plugin that finds nobody listening knows that no daemon will start.
    let calls = listen(&supervisor.dir.socket(), 0o600).context("cannot listen for the plugin")?;
    let answer = UnixListenerStream::new(calls).for_each_concurrent(None, |call| async {
        if let Ok(call) = call {
            // The plugin hangs up on a wait that takes too long.
            let _ = supervisor.answer(call).await;
        }
    });
    let terminated = async {
        terminate.recv().await;
        supervisor.stop.notify_one();
    };
    tokio::select! {
        () = answer => {}
        _ = async { tokio::join!(supervisor.supervise(asked_to_reset), terminated) } => {}
    }
    Ok(())
}

fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    fs::remove_file(path).or_else(already_gone)?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}

/// Ends the GPU work of each client that calls and of those that die with it, and then hangs up. A
/// borrower calls before it ends itself. The kernel says who is calling, so no client can name another.
async fn terminate_callers(exits: UnixListener, control: MpsControl) {
    let terminate = async |call: io::Result<UnixStream>| {
        let Ok(call) = call else {
            return sleep(LOOK_INTERVAL).await;
        };
        let pid = call.peer_cred().ok().and_then(|peer| peer.pid());
        let is_doomed = |client| {
            let both = Process::find(client).zip(pid);
            both.is_some_and(|(client, caller)| client.dies_with(caller.cast_unsigned()))
        };
        match control.terminate_clients(is_doomed).await {
            Ok(pids) => info!(?pids, "terminated MPS clients that had borrowed memory"),
            Err(error) => warn!(pid, error = chain(&error), "cannot terminate a borrower"),
        }
    };
    let calls = UnixListenerStream::new(exits);
    calls.for_each_concurrent(CONCURRENT_EXITS, terminate).await;
}

impl Supervisor {
    async fn answer(&self, mut call: UnixStream) -> io::Result<()> {
        let is_answer: fn(&State) -> bool = match receive(&mut call).await? {
            Command::Wait => |state| !matches!(state, State::Starting | State::Restarting(_)),
            Command::Watch => |state| *state != State::Ready,
            Command::Terminate { cgroup, clients } => {
                self.terminate(&cgroup, clients).await;
                |_| true
            }
            Command::Reset => {
                let (reset, outcome) = oneshot::channel();
                self.resets.send(reset).await.map_err(io::Error::other)?;
                outcome.await.map_err(io::Error::other)??;
                |_| true
            }
            Command::Stop => {
                self.stop.notify_one();
                |state| *state == State::Stopped
            }
        };
        let mut states = self.state.subscribe();
        let state = states
            .wait_for(is_answer)
            .await
            .map_err(io::Error::other)?
            .clone();
        send(&mut call, &state).await
    }

    async fn terminate(&self, cgroup: &str, clients: Clients) {
        let Some(control) = self.control.borrow().clone() else {
            return;
        };
        let chosen = |pid| {
            Process::find(pid).is_some_and(|process| {
                process.is_in(cgroup)
                    && match clients {
                        Clients::WithoutHandler => !process.handles_sigterm(),
                        Clients::All => true,
                        Clients::Process(doomed) => process.dies_with(doomed),
                    }
            })
        };
        match control.terminate_clients(chosen).await {
            Ok(pids) if pids.is_empty() => {}
            Ok(pids) => info!(cgroup, ?pids, "terminated MPS clients"),
            Err(error) => warn!(
                cgroup,
                error = chain(&error),
                "cannot terminate MPS clients"
            ),
        }
    }

    async fn supervise(&self, mut resets: mpsc::Receiver<Reset>) {
        while self.dir.plan().exists() {
            let mut next = self.run_daemon(&mut resets).await;
            if let Next::Retry = next {
                next = (timeout(RESTART_DELAY, self.order(&mut resets)).await).unwrap_or(next);
            }
            match next {
                Next::Retry => {}
                Next::Reset(outcome) => {
                    info!("starting the MPS daemon afresh");
                    self.state.send_replace(State::Starting);
                    let dirs = [self.dir.pipe(), self.dir.log(), self.dir.shm()];
                    // Nobody may be listening: a plugin that gives up waiting replaces this pod.
                    let _ = outcome.send(dirs.iter().try_for_each(|dir| empty(dir)));
                }
                Next::Stop => break,
            }
        }
        info!("the MPS daemon is stopped");
        self.state.send_replace(State::Stopped);
    }

    async fn order(&self, resets: &mut mpsc::Receiver<Reset>) -> Next {
        tokio::select! {
            biased;
            () = self.stop.notified() => Next::Stop,
            Some(outcome) = resets.recv() => Next::Reset(outcome),
        }
    }

    /// Returns once the daemon has exited.
    async fn run_daemon(&self, resets: &mut mpsc::Receiver<Reset>) -> Next {
        let start = async {
            let exits =
                listen(&self.dir.exit_socket(), 0o666).context("cannot listen for clients")?;
            anyhow::Ok((exits, self.start().await?))
        };
        let (exits, mut daemon) = match start.await {
            Ok(started) => started,
            Err(error) => {
                let error = chain(error.as_ref());
                warn!(error, "cannot start the MPS daemon");
                self.state.send_replace(State::Failed(error));
                return Next::Retry;
            }
        };
        info!("the MPS daemon is ready");
        self.control.send_replace(Some(daemon.control()));
        self.state.send_replace(State::Ready);
        let control = daemon.control();
        let next = tokio::select! {
            () = terminate_callers(exits, control) => Next::Retry,
            reason = daemon.failure() => {
                warn!(reason, "restarting the MPS daemon");
                self.state.send_replace(State::Restarting(reason));
                Next::Retry
            }
            order = self.order(resets) => order,
        };
        daemon.stop().await;
        next
    }

    async fn start(&self) -> anyhow::Result<MpsDaemon> {
        let plan: MpsPlan = serde_json::from_slice(&fs::read(self.dir.plan())?)?;
        let driver = Installation::find(&self.driver_root)?;
        devices::create_listed(&self.dir)?;
        let start = async |plan: &MpsPlan| -> anyhow::Result<MpsDaemon> {
            // A client may have left something in the place of one of the daemon's files.
            empty(&self.dir.pipe())?;
            let programs = Programs::new(driver.clone())?;
            Ok(MpsDaemon::start(programs, plan, &self.dir.pipe(), &self.dir.log()).await?)
        };

        // NVIDIA does not say which drivers have a multi-user daemon, so it is tried.
        if let Some(for_all) = plan.opened_to_all_users() {
            match start(&for_all).await {
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(aliquot_gpu::Error::MpsStart {
                            program: "daemon",
                            ..
                        })
                    ) =>
                {
                    info!(error = chain(error.as_ref()), "serving root alone");
                }
                started => {
                    let daemon = started?;
                    fs::write(self.dir.multi_user(), "")?;
                    return Ok(daemon);
                }
            }
        }
        fs::remove_file(self.dir.multi_user()).or_else(already_gone)?;
        start(&plan).await
    }
}

/// Empties `dir` without following any link, even one that a client swaps in meanwhile.
fn empty(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
    }
    Ok(())
}
