//! Answers each request at once, and knows who has the driver open.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, mem};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nvidia_sim_protocol::{DriverVersion, Failure, Model, Refusal, Request};
use serde_json::{Value, json};

use crate::node::{Caller, Node};
use crate::root::{Files, Root};

pub struct Module {
    root: Root,
    pub node: Node,
    /// Kernels run only when someone asks, for the time since this.
    last_request: Instant,
    /// Present while the driver is loaded.
    installed: Option<Files>,
    /// The connections of NVIDIA's libraries and programs, as opposed to `nvidia-sim`'s own.
    attached: BTreeMap<Caller, UnixStream>,
    /// By the name of the call.
    pub nvml_failures: BTreeMap<String, Failure>,
    nvml_calls: BTreeSet<String>,
}

impl Module {
    pub fn loaded(root: Root, node: Node) -> Result<Self> {
        Ok(Self {
            installed: Some(root.install(&node.state(true))?),
            root,
            node,
            last_request: Instant::now(),
            attached: BTreeMap::new(),
            nvml_failures: BTreeMap::new(),
            nvml_calls: BTreeSet::new(),
        })
    }

    pub fn handle(
        &mut self,
        caller: Caller,
        socket: &UnixStream,
        request: Request,
    ) -> Result<Value, Refusal> {
        self.catch_up();
        let node = &mut self.node;
        match request {
            Request::State => return Ok(json!(node.state(self.installed.is_some()))),
            Request::Load { cards, version } => self.load(cards, version)?,
            Request::Unload { force: false } if !self.attached.is_empty() => {
                return Err(Refusal::InUse);
            }
            Request::Unload { .. } => self.unload(),
            Request::SetFaults { gpu, faults } => node.gpu_mut(gpu)?.faults = faults,
            Request::Preset {
                gpu,
                compute_mode,
                timeslice,
            } => {
                let gpu = node.gpu_mut(gpu)?;
                gpu.compute_mode = compute_mode.unwrap_or(gpu.compute_mode);
                gpu.timeslice = timeslice.unwrap_or(gpu.timeslice);
            }
            Request::Control { gpu, control } => node.control(gpu, control)?,
            Request::FailNvml { call, failure } => {
                self.nvml_failures.remove(&call);
                self.nvml_failures.extend(Some(call).zip(failure));
            }
            Request::ListNvmlCalls => return Ok(json!(self.nvml_calls)),
            Request::Attach if self.installed.is_some() => {
                let socket = socket.try_clone().map_err(|_| Refusal::Unavailable)?;
                self.attached.insert(caller, socket);
            }
            Request::Attach => return Err(Refusal::NotLoaded),
            _ if !self.attached.contains_key(&caller) => return Err(Refusal::NotLoaded),
            Request::SetComputeMode { gpu, mode } => node.set_compute_mode(gpu, mode)?,
            Request::SetTimeslice { gpu, timeslice } => node.set_timeslice(gpu, timeslice)?,
            Request::ChangeMig { gpu, change } => return node.change_mig(gpu, change),
            Request::EnterNvml(call) => {
                let failure = json!(self.nvml_failures.get(&call));
                self.nvml_calls.insert(call);
                return Ok(failure);
            }
            Request::AwaitMig { .. } => {}
            Request::Samples { gpu } => return Ok(json!(node.samples(gpu)?)),
            Request::CountEvents => return Ok(node.events.len().into()),
            Request::AwaitEvent { position, .. } => return Ok(json!(node.events.get(position))),
            Request::TranslatePid(pid) => return Ok(translate(pid, caller.pid).into()),
            Request::OpenContext { gpu, mps } => node.open_context(caller, gpu, mps)?,
            Request::CloseContext { gpu } => node.close_context(caller, gpu),
            Request::Allocate { gpu, bytes } => node.allocate(caller, gpu, bytes)?,
            Request::Free { gpu, bytes } => node.free(caller, gpu, bytes)?,
            Request::SetManaged { gpu, bytes } => node.queue(caller, gpu)?.managed_bytes = bytes,
            Request::Launch { gpu, nanoseconds } => {
                node.queue(caller, gpu)?.backlog += Duration::from_nanos(nanoseconds);
            }
            Request::Backlog { gpu } => {
                return Ok(json!(node.queue(caller, gpu)?.backlog.as_nanos()));
            }
            Request::Available { gpu } => return Ok(node.available(caller, gpu)?.into()),
            Request::StartMpsServer { pid, .. } if pid != caller.pid => {
                return Err(Refusal::ForeignPidNamespace);
            }
            Request::StartMpsServer {
                daemon,
                devices,
                multi_user,
                defaults,
                ..
            } => {
                node.start_server(caller, daemon, devices, multi_user, defaults)?;
            }
            Request::TerminateMpsClient { server, client } => node.terminate(server, client),
        }
        Ok(Value::Null)
    }

    fn load(
        &mut self,
        cards: Option<Vec<Model>>,
        version: Option<DriverVersion>,
    ) -> Result<(), Refusal> {
        if self.installed.is_some() {
            let changes_nothing = cards.is_none() && version.is_none();
            return changes_nothing.then_some(()).ok_or(Refusal::InUse);
        }
        if let Some(version) = version {
            self.node.version = version;
        }
        if let Some(cards) = cards {
            self.node.fit(&cards);
        }
        let installed = self.root.install(&self.node.state(true)).map_err(|error| {
            eprintln!("{error:#}");
            Refusal::NotLoaded
        })?;
        self.installed = Some(installed);
        Ok(())
    }

    pub fn unload(&mut self) {
        self.installed = None;
        self.node.reboot();
        for socket in mem::take(&mut self.attached).into_values() {
            // This fails only if the other end has closed it already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn detach(&mut self, caller: Caller) {
        self.catch_up();
        self.attached.remove(&caller);
        self.node.disconnect(caller);
    }

    /// Runs the kernels up to now. A real driver has also freed a process's GPUs by the time that it
    /// has exited; leaving that to the connection's thread would let the next find them still held.
    fn catch_up(&mut self) {
        let now = Instant::now();
        self.node
            .run(now - mem::replace(&mut self.last_request, now));
        for (caller, _) in self
            .attached
            .extract_if(.., |_, socket| has_hung_up(socket))
        {
            self.node.disconnect(caller);
        }
    }
}

fn has_hung_up(socket: &UnixStream) -> bool {
    // With no events asked for, only a hang-up or an error is reported.
    let mut watched = [PollFd::new(socket.as_fd(), PollFlags::empty())];
    poll(&mut watched, PollTimeout::ZERO) == Ok(1)
}

/// A `viewer` in the node's PID namespace sees every process, and any other only those in its own.
fn translate(pid: u32, viewer: u32) -> Option<u32> {
    let namespace = |process: String| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
    let viewers = namespace(viewer.to_string())?;
    if viewers == namespace("self".into())? {
        return Some(pid);
    }
    namespace(pid.to_string()).filter(|its| *its == viewers)?;
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let pids = status.lines().find(|line| line.starts_with("NSpid:"))?;
    pids.split_whitespace().last()?.parse().ok()
}
