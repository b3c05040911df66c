//! Plays the kernel module: serves the node's state on the driver root's socket, with one thread
//! for each connection, and keeps the driver's files installed while it is loaded.

mod requests;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nvidia_sim_protocol::{Channel, Failure, Refusal, Request, SOCKET};
use serde_json::Value;

use crate::node::{Caller, MOST_GPUS, Node};
use crate::root::{Files, Root};
use requests::Module;

/// The module, and what callers wait on without holding it.
struct Shared {
    module: Mutex<Module>,
    controlled: Condvar,
    /// By GPU, each held for as long as a change to its MIG takes.
    mig_changes: [Mutex<()>; MOST_GPUS],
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

    let shared = Arc::new(Shared {
        module: Mutex::new(Module::loaded(root, node)?),
        controlled: Condvar::new(),
        mig_changes: Default::default(),
    });
    let serving = shared.clone();
    thread::spawn(move || {
        for (connection, stream) in listener.incoming().flatten().enumerate() {
            let shared = serving.clone();
            thread::spawn(move || shared.serve(connection, Channel::new(stream)));
        }
    });

    signals.wait()?;
    lock(&shared.module).unload();
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn serve(&self, connection: usize, mut channel: Channel) -> io::Result<()> {
        let (pid, uid) = channel.peer()?;
        let caller = Caller {
            connection,
            pid,
            uid,
        };
        while let Ok(request) = channel.receive() {
            let reply = self.reply(caller, channel.socket(), request);
            if channel.send(&reply).is_err() {
                break;
            }
        }
        lock(&self.module).detach(caller);
        Ok(())
    }

    /// Does any waiting that the request takes, and has the module answer it.
    fn reply(
        &self,
        caller: Caller,
        socket: &UnixStream,
        request: Request,
    ) -> Result<Value, Refusal> {
        let turn_on = |gpu: usize| self.mig_changes.get(gpu).map(lock);
        let handle = |request| lock(&self.module).handle(caller, socket, request);
        match request {
            Request::ChangeMig { gpu, .. } => {
                let _turn = turn_on(gpu);
                self.delay_change(gpu)?;
                handle(request)
            }
            Request::AwaitMig { gpu } => {
                drop(turn_on(gpu));
                handle(request)
            }
            Request::AwaitEvent { position, timeout } => {
                let is_early = |module: &mut Module| module.node.events.len() <= position;
                let module = lock(&self.module);
                drop(
                    self.controlled
                        .wait_timeout_while(module, timeout, is_early),
                );
                handle(request)
            }
            Request::EnterNvml(ref call) => {
                let hangs =
                    |module: &mut Module| module.nvml_failures.get(call) == Some(&Failure::Hang);
                drop(self.controlled.wait_while(lock(&self.module), hangs));
                handle(request)
            }
            Request::Control { .. } | Request::FailNvml { .. } => {
                handle(request).inspect(|_| self.controlled.notify_all())
            }
            _ => handle(request),
        }
    }

    /// Lasts for the GPU's delay, which a control can shorten meanwhile.
    fn delay_change(&self, gpu: usize) -> Result<(), Refusal> {
        let (start, mut module) = (Instant::now(), lock(&self.module));
        loop {
            let mig = &mut module.node.gpu_mut(gpu)?.mig;
            let left = Duration::from_millis(mig.delay_ms).saturating_sub(start.elapsed());
            mig.changing = !left.is_zero();
            if !mig.changing {
                return Ok(());
            }
            let woken = self.controlled.wait_timeout(module, left);
            (module, _) = woken.unwrap_or_else(PoisonError::into_inner);
        }
    }
}
