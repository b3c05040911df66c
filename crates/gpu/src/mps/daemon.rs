//! One MPS control daemon and its server: starting them, watching them and ending them.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use aliquot_api::{GpuUuid, Percent};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::process::Child;
use tokio::time::{Instant, sleep, timeout};

use super::output::Output;
use super::{MpsControl, MpsPlan};
use crate::installation::MPS_CONTROL;
use crate::{Error, Programs};

/// The daemon is polled because it does not announce that it is up, which takes about 10 ms.
const POLL: Duration = Duration::from_millis(2);

/// How long the daemon gets to listen, and then to list its server.
const APPEAR_TIMEOUT: Duration = Duration::from_secs(3);

/// How long the server gets to open its GPUs.
const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long `quit` waits for clients, in seconds. There are none unless something went wrong.
const QUIT_SECONDS: u64 = 2;

/// How often a server is asked for its state while its log has no complaint.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

const EXIT_POLL: Duration = Duration::from_millis(200);

/// A running daemon. Dropping it kills the daemon; [`stop`](Self::stop) ends its server too.
#[derive(Debug)]
pub struct MpsDaemon {
    control: MpsControl,
    child: Child,
    output: Output,
    /// This is `None` until the server has started.
    server: Option<Server>,
}

/// The daemon's child process. It is held by a descriptor, so a reused PID is not mistaken for it.
#[derive(Debug)]
struct Server {
    pid: i32,
    process: OwnedFd,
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
        let control = MpsControl::new(programs, pipe_dir);
        let gpus: Vec<_> = plan.gpus.keys().map(GpuUuid::as_str).collect();
        let mut child = (control.program()?)
            .arg("-f")
            .args(plan.user.is_none().then_some("-M"))
            .env("CUDA_MPS_LOG_DIRECTORY", log_dir)
            .env("CUDA_VISIBLE_DEVICES", gpus.join(","))
            .spawn()
            .map_err(Error::io("run", MPS_CONTROL))?;
        let output = Output::of(&mut child);
        let mut daemon = Self {
            control,
            child,
            output,
            server: None,
        };
        match daemon.configure(plan).await {
            Ok(()) => Ok(daemon),
            Err(error) => {
                daemon.stop().await;
                Err(error)
            }
        }
    }

    pub fn control(&self) -> MpsControl {
        self.control.clone()
    }

    /// Waits until the daemon can no longer serve its clients, and says why.
    pub async fn failure(&mut self) -> String {
        let server = self
            .server
            .as_ref()
            .expect("a daemon that started has a server");
        let mut was_silent = false;
        let what = loop {
            tokio::select! {
                biased;
                _ = self.child.wait() => break "the MPS daemon exited",
                () = server.exit() => break "the MPS server exited",
                _ = timeout(CHECK_INTERVAL, self.output.complaint()) => {}
            }
            match self.control.status(server.pid).await {
                Ok(status) if status.contains("FAULT") => {
                    break "a client caused a fatal GPU fault in the MPS server";
                }
                // When the driver's pod ends, the control program goes, but the driver may stay loaded.
                Err(Error::Incomplete { .. }) => {}
                Err(_) if was_silent => break "the MPS daemon stopped answering",
                status => was_silent = status.is_err(),
            }
        };
        self.output.drain().await;
        format!("{what}: {}", self.output.last_words())
    }

    /// Ends the server and the daemon, by force if need be.
    pub async fn stop(mut self) {
        let quit = async {
            if self
                .control
                .send(&format!("quit -t {QUIT_SECONDS}"))
                .await
                .is_ok()
            {
                // An error here means that the child is gone, too.
                let _ = self.child.wait().await;
            }
        };
        let _ = timeout(Duration::from_secs(QUIT_SECONDS + 3), quit).await;
        let _ = self.child.kill().await;
        // A server that outlived its daemon would keep the next one off the GPUs.
        if let Some(server) = self.server
            && pidfd_send_signal(&server.process, Signal::KILL).is_ok()
        {
            let _ = timeout(APPEAR_TIMEOUT, server.exit()).await;
        }
    }

    async fn configure(&mut self, plan: &MpsPlan) -> Result<(), Error> {
        self.wait_until_listening(plan).await?;
        if let Some(threads) = plan.thread_percentage.map(Percent::get) {
            let command = format!("set_default_active_thread_percentage {threads}");
            self.control
                .expect(&command, &[format!("{threads}.0")])
                .await?;
        }
        for (gpu, mib) in plan.memory_limits() {
            let command = format!("set_default_device_pinned_mem_limit {gpu} {mib}M");
            self.control.expect(&command, &[String::new()]).await?;
            // From 1 GiB up, the daemon reports only whole GiB.
            let readings = [format!("{mib}M"), format!("{}G", mib / 1024)];
            self.control
                .expect(
                    &format!("get_default_device_pinned_mem_limit {gpu}"),
                    &readings,
                )
                .await?;
        }
        let command = format!("start_server -uid {}", plan.user.unwrap_or(0));
        self.control.expect(&command, &[String::new()]).await?;
        self.server = Some(self.wait_for_server().await?);
        Ok(())
    }

    async fn wait_until_listening(&mut self, plan: &MpsPlan) -> Result<(), Error> {
        let deadline = Instant::now() + APPEAR_TIMEOUT;
        while let Err(error) = self.control.server().await {
            if !matches!(self.child.try_wait(), Ok(None)) {
                self.output.drain().await;
                let mut output = self.output.last_words();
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

    async fn wait_for_server(&self) -> Result<Server, Error> {
        let start = Instant::now();
        loop {
            let patience = match self.control.server().await? {
                None if self.output.last_words().contains("exited with status") => Duration::ZERO,
                None => APPEAR_TIMEOUT,
                Some(pid) => match self.control.status(pid).await? {
                    status if status.contains("INITIALIZING") => INITIALIZE_TIMEOUT,
                    status if status.contains("not found") => Duration::ZERO,
                    // The server is about to exit, so this waits for it to log its reason.
                    status if status.contains("FAULT") => APPEAR_TIMEOUT,
                    _ => {
                        return Server::open(pid)
                            .map_err(Error::io("watch", format!("/proc/{pid}")));
                    }
                },
            };
            sleep(POLL).await;
            if start.elapsed() > patience {
                let output = self.output.last_words();
                return Err(Error::MpsStart {
                    program: "server",
                    output,
                });
            }
        }
    }
}

impl Server {
    fn open(pid: i32) -> io::Result<Self> {
        let raw = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
        let process = pidfd_open(raw, PidfdFlags::empty())?;
        Ok(Self { pid, process })
    }

    async fn exit(&self) {
        let has_exited = || {
            let mut process = [PollFd::new(&self.process, PollFlags::IN)];
            poll(&mut process, Some(&Timespec::default())) == Ok(1)
        };
        while !has_exited() {
            sleep(EXIT_POLL).await;
        }
    }
}
