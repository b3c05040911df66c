//! Plays the kernel module: serves the node's state on the driver root's socket, with one thread
//! for each connection, and keeps the driver's files installed while it is loaded.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nvidia_sim_protocol::{Channel, Fault, Refusal, Request, SOCKET};
use serde_json::{Value, json};

use crate::node::{Caller, Node};
use crate::root::{Files, Root};

struct Module {
    root: Root,
    node: Node,
    /// Kernels run only when someone asks, for the time since this.
    last_request: Instant,
    /// Present while the driver is loaded.
    installed: Option<Files>,
    /// The connections of NVIDIA's libraries and programs, as opposed to `nvidia-sim`'s own.
    attached: BTreeMap<Caller, UnixStream>,
}

/// Returns on SIGTERM or SIGINT, with everything that it installed removed.
pub fn run(root: Root, node: Node) -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;

    // The socket comes first, so that whoever finds the libraries can use them.
    let mut socket = Files::default();
    let path = root.path.join(SOCKET);
    let listener = socket.create(&path, |path| UnixListener::bind(path))?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;

    let installed = Some(root.install(&node.state(true))?);
    let module = Arc::new(Mutex::new(Module {
        root,
        node,
        last_request: Instant::now(),
        installed,
        attached: BTreeMap::new(),
    }));
    let shared = module.clone();
    thread::spawn(move || {
        for (connection, stream) in listener.incoming().flatten().enumerate() {
            let module = shared.clone();
            thread::spawn(move || serve(&module, connection, Channel::new(stream)));
        }
    });

    signals.wait()?;
    lock(&module).unload();
    Ok(())
}

fn lock(module: &Mutex<Module>) -> MutexGuard<'_, Module> {
    module.lock().unwrap_or_else(PoisonError::into_inner)
}

fn serve(module: &Mutex<Module>, connection: usize, mut channel: Channel) -> io::Result<()> {
    let (pid, uid) = channel.peer()?;
    let caller = Caller {
        connection,
        pid,
        uid,
    };
    while let Ok(request) = channel.receive() {
        let reply = lock(module).handle(caller, channel.socket(), request);
        if channel.send(&reply).is_err() {
            break;
        }
    }
    lock(module).detach(caller);
    Ok(())
}

fn has_hung_up(socket: &UnixStream) -> bool {
    // With no events asked for, only a hang-up or an error is reported.
    let mut watched = [PollFd::new(socket.as_fd(), PollFlags::empty())];
    poll(&mut watched, PollTimeout::ZERO) == Ok(1)
}

impl Module {
    fn handle(
        &mut self,
        caller: Caller,
        socket: &UnixStream,
        request: Request,
    ) -> Result<Value, Refusal> {
        self.detach_the_dead();
        let node = &mut self.node;
        let now = Instant::now();
        node.run(now - mem::replace(&mut self.last_request, now));
        match request {
            Request::State => return Ok(json!(node.state(self.installed.is_some()))),
            Request::Load => self.load()?,
            Request::Unload => self.unload(),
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
            Request::Attach if self.installed.is_some() => {
                let socket = socket.try_clone().map_err(|_| Refusal::Unavailable)?;
                self.attached.insert(caller, socket);
            }
            Request::Attach => return Err(Refusal::NotLoaded),
            _ if !self.attached.contains_key(&caller) => return Err(Refusal::NotLoaded),
            Request::SetComputeMode { gpu, mode } => {
                node.change(gpu, Fault::SetComputeMode)?.compute_mode = mode
            }
            Request::SetTimeslice { gpu, timeslice } => {
                node.change(gpu, Fault::SetTimeslice)?.timeslice = timeslice
            }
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
                gpus,
                multi_user,
                defaults,
                ..
            } => node.start_server(caller, &gpus, multi_user, defaults)?,
        }
        Ok(Value::Null)
    }

    fn load(&mut self) -> Result<(), Refusal> {
        if self.installed.is_none() {
            let installed = self.root.install(&self.node.state(true)).map_err(|error| {
                eprintln!("{error:#}");
                Refusal::NotLoaded
            })?;
            self.installed = Some(installed);
        }
        Ok(())
    }

    fn unload(&mut self) {
        self.installed = None;
        self.node.reset();
        for socket in mem::take(&mut self.attached).into_values() {
            // This fails only if the other end has closed it already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn detach(&mut self, caller: Caller) {
        self.attached.remove(&caller);
        self.node.disconnect(caller);
    }

    /// A real driver has freed a process's GPUs by the time that process has exited. Leaving it to
    /// the connection's own thread would let the next process find them still held.
    fn detach_the_dead(&mut self) {
        for (caller, _) in self
            .attached
            .extract_if(.., |_, socket| has_hung_up(socket))
        {
            self.node.disconnect(caller);
        }
    }
}
