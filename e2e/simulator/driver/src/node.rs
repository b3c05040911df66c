//! The kernel module's rules: who may hold a GPU in each compute mode, and how much memory they
//! get. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use nvidia_sim_protocol::{
    CONTEXT_BYTES, ComputeMode, DriverVersion, Fault, Gpu, MIB, Model, MpsClient, MpsDefaults,
    MpsServer, Process, Refusal, State, Timeslice,
};

use crate::engine::{self, Queue};

/// For each GPU of a server, on Volta and later.
const MOST_MPS_CLIENTS: usize = 48;

type Result<T> = std::result::Result<T, Refusal>;

/// One connection to the module.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller {
    pub connection: usize,
    pub pid: u32,
    pub uid: u32,
}

struct Context {
    bytes: u64,
    mps: Option<MpsClient>,
    queue: Queue,
}

pub struct Node {
    version: DriverVersion,
    /// Their memory and processes are worked out only for a [`State`].
    gpus: Vec<Gpu>,
    /// By GPU and owner.
    contexts: BTreeMap<(usize, Caller), Context>,
    servers: BTreeMap<Caller, MpsServer>,
    /// By GPU.
    thrashed: Vec<Duration>,
}

impl Node {
    pub fn new(name: &str, models: &[Model], version: DriverVersion) -> Self {
        // Minors are the indexes rotated by one, so that taking one for the other finds the wrong
        // GPU, or none when there is only one.
        let minors = (0..).take(models.len().max(2)).cycle().skip(1);
        let gpu = |(index, (&model, minor))| Gpu {
            index,
            minor,
            uuid: uuid(name, index),
            model,
            compute_mode: ComputeMode::Default,
            timeslice: Timeslice::Default,
            setting_changes: 0,
            faults: Vec::new(),
            used_mib: 0,
            thrashed_ms: 0,
            processes: Vec::new(),
        };
        Self {
            version,
            gpus: models.iter().zip(minors).enumerate().map(gpu).collect(),
            contexts: BTreeMap::new(),
            servers: BTreeMap::new(),
            thrashed: vec![Duration::ZERO; models.len()],
        }
    }

    pub fn state(&self, loaded: bool) -> State {
        let process = |(owner, context): (&Caller, &Context)| Process {
            pid: owner.pid,
            uid: owner.uid,
            memory_mib: context.bytes.div_ceil(MIB),
            managed_mib: context.queue.managed_bytes.div_ceil(MIB),
            busy_ms: milliseconds(context.queue.done),
            mps: context.mps.is_some(),
        };
        let gpu = |gpu: &Gpu| Gpu {
            used_mib: self.used_bytes(gpu).div_ceil(MIB),
            thrashed_ms: milliseconds(self.thrashed[gpu.index]),
            processes: self.contexts_on(gpu).map(process).collect(),
            ..gpu.clone()
        };
        let server = |server: &MpsServer| {
            let served = self
                .contexts
                .iter()
                .filter(|(_, context)| context.is_served_by(server.pid));
            let clients: BTreeSet<_> = served.map(|((_, owner), _)| owner.pid).collect();
            MpsServer {
                clients: Vec::from_iter(clients),
                ..server.clone()
            }
        };
        State {
            loaded,
            driver_version: self.version.clone(),
            gpus: self.gpus.iter().map(gpu).collect(),
            mps_servers: self.servers.values().map(server).collect(),
        }
    }

    /// Forgets what a real driver forgets when it is unloaded.
    pub fn reset(&mut self) {
        self.contexts.clear();
        self.servers.clear();
        for gpu in &mut self.gpus {
            gpu.compute_mode = ComputeMode::Default;
            gpu.timeslice = Timeslice::Default;
        }
    }

    pub fn gpu_mut(&mut self, gpu: usize) -> Result<&mut Gpu> {
        self.gpus.get_mut(gpu).ok_or(Refusal::NoSuchGpu)
    }

    /// Counts a change to a setting and returns the GPU to make it on, unless it has the fault.
    pub fn change(&mut self, gpu: usize, unless: Fault) -> Result<&mut Gpu> {
        let gpu = self.gpu_mut(gpu)?;
        if gpu.faults.contains(&unless) {
            return Err(Refusal::NotSupported);
        }
        gpu.setting_changes += 1;
        Ok(gpu)
    }

    pub fn start_server(
        &mut self,
        caller: Caller,
        gpus: &[usize],
        multi_user: bool,
        defaults: MpsDefaults,
    ) -> Result<()> {
        let claim = |&index| {
            let gpu = self.gpu(index)?;
            if gpu.faults.contains(&Fault::MpsServer) {
                return Err(Refusal::NotSupported);
            }
            self.admit_holder(gpu)?;
            if self.free_bytes(gpu) < MpsServer::MEMORY_MIB * MIB {
                return Err(Refusal::OutOfMemory);
            }
            Ok(gpu.uuid.clone())
        };
        let server = MpsServer {
            pid: caller.pid,
            uid: caller.uid,
            multi_user,
            gpus: gpus.iter().map(claim).collect::<Result<_>>()?,
            defaults,
            clients: Vec::new(),
        };
        self.servers.insert(caller, server);
        Ok(())
    }

    pub fn open_context(
        &mut self,
        caller: Caller,
        index: usize,
        mps: Option<MpsClient>,
    ) -> Result<()> {
        let gpu = self.gpu(index)?;
        match mps {
            Some(client) => self.admit_client(gpu, client.server)?,
            None => self.admit_holder(gpu)?,
        }
        let mut context = Context {
            bytes: 0,
            mps,
            queue: Queue::default(),
        };
        if self.free_bytes(gpu).min(context.headroom()) < CONTEXT_BYTES {
            return Err(Refusal::OutOfMemory);
        }
        context.bytes = CONTEXT_BYTES;
        self.contexts.insert((index, caller), context);
        Ok(())
    }

    pub fn close_context(&mut self, caller: Caller, gpu: usize) {
        self.contexts.remove(&(gpu, caller));
    }

    pub fn available(&mut self, caller: Caller, gpu: usize) -> Result<u64> {
        let free = self.free_bytes(self.gpu(gpu)?);
        Ok(free.min(self.context(caller, gpu)?.headroom()))
    }

    pub fn allocate(&mut self, caller: Caller, gpu: usize, bytes: u64) -> Result<()> {
        if bytes > self.available(caller, gpu)? {
            return Err(Refusal::OutOfMemory);
        }
        self.context(caller, gpu)?.bytes += bytes;
        Ok(())
    }

    pub fn free(&mut self, caller: Caller, gpu: usize, bytes: u64) -> Result<()> {
        let context = self.context(caller, gpu)?;
        context.bytes = context.bytes.saturating_sub(bytes);
        Ok(())
    }

    pub fn queue(&mut self, caller: Caller, gpu: usize) -> Result<&mut Queue> {
        Ok(&mut self.context(caller, gpu)?.queue)
    }

    /// Lets every GPU work for that long.
    pub fn run(&mut self, time: Duration) {
        for gpu in &self.gpus {
            let room = self.free_bytes(gpu);
            let on_gpu = (self.contexts.iter_mut()).filter(|((index, _), _)| *index == gpu.index);
            let queues = on_gpu.map(|(_, context)| &mut context.queue);
            self.thrashed[gpu.index] += engine::run(queues.collect(), room, time);
        }
    }

    /// Frees everything that the caller holds.
    pub fn disconnect(&mut self, caller: Caller) {
        self.contexts.retain(|(_, owner), _| *owner != caller);
        self.servers.remove(&caller);
    }

    /// Compute modes count ordinary contexts and MPS servers, but not the servers' clients.
    fn admit_holder(&self, gpu: &Gpu) -> Result<()> {
        let is_held = self.servers_on(gpu).next().is_some()
            || self
                .contexts_on(gpu)
                .any(|(_, context)| context.mps.is_none());
        match gpu.compute_mode {
            ComputeMode::Prohibited => Err(Refusal::Unavailable),
            ComputeMode::ExclusiveProcess if is_held => Err(Refusal::Unavailable),
            _ => Ok(()),
        }
    }

    fn admit_client(&self, gpu: &Gpu, server: u32) -> Result<()> {
        if !self.servers_on(gpu).any(|running| running.pid == server) {
            return Err(Refusal::ServerGone);
        }
        let clients = self
            .contexts_on(gpu)
            .filter(|(_, context)| context.is_served_by(server));
        if clients.count() >= MOST_MPS_CLIENTS {
            return Err(Refusal::TooManyClients);
        }
        Ok(())
    }

    fn gpu(&self, gpu: usize) -> Result<&Gpu> {
        self.gpus.get(gpu).ok_or(Refusal::NoSuchGpu)
    }

    fn context(&mut self, caller: Caller, gpu: usize) -> Result<&mut Context> {
        let context = self
            .contexts
            .get_mut(&(gpu, caller))
            .ok_or(Refusal::NoContext)?;
        let is_served = self
            .servers
            .keys()
            .any(|server| context.is_served_by(server.pid));
        if context.mps.is_some() && !is_served {
            return Err(Refusal::ServerGone);
        }
        Ok(context)
    }

    fn contexts_on(&self, gpu: &Gpu) -> impl Iterator<Item = (&Caller, &Context)> {
        let on_gpu = self
            .contexts
            .iter()
            .filter(|((index, _), _)| *index == gpu.index);
        on_gpu.map(|((_, owner), context)| (owner, context))
    }

    fn servers_on(&self, gpu: &Gpu) -> impl Iterator<Item = &MpsServer> {
        self.servers
            .values()
            .filter(|server| server.gpus.contains(&gpu.uuid))
    }

    fn used_bytes(&self, gpu: &Gpu) -> u64 {
        let servers = self.servers_on(gpu).map(|_| MpsServer::MEMORY_MIB * MIB);
        let contexts = self.contexts_on(gpu).map(|(_, context)| context.bytes);
        servers.chain(contexts).sum()
    }

    fn free_bytes(&self, gpu: &Gpu) -> u64 {
        gpu.model.spec().usable_mib() * MIB - self.used_bytes(gpu)
    }
}

impl Context {
    fn is_served_by(&self, server: u32) -> bool {
        self.mps.is_some_and(|client| client.server == server)
    }

    /// What its MPS limit still allows.
    fn headroom(&self) -> u64 {
        let limit = self.mps.and_then(|client| client.memory_limit_mib);
        limit.map_or(u64::MAX, |mib| mib.saturating_mul(MIB) - self.bytes)
    }
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

fn uuid(node: &str, index: usize) -> String {
    let half = |which: u8| {
        // `new` always uses the same keys, unlike the hasher of a map.
        let mut hasher = DefaultHasher::new();
        (node, index, which).hash(&mut hasher);
        hasher.finish()
    };
    let mut digits = format!("{:016x}{:016x}", half(0), half(1));
    for position in [20, 16, 12, 8] {
        digits.insert(position, '-');
    }
    format!("GPU-{digits}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, gpus: usize) -> Node {
        Node::new(name, &vec![Model::H100; gpus], "580.95.05".parse().unwrap())
    }

    fn caller(pid: u32) -> Caller {
        Caller {
            connection: pid as usize,
            pid,
            uid: 0,
        }
    }

    fn start_server(node: &mut Node, pid: u32) -> Result<Option<MpsClient>> {
        let defaults = MpsDefaults {
            active_thread_percentage: 100.0,
            pinned_memory_limits_mib: BTreeMap::new(),
        };
        node.start_server(caller(pid), &[0], false, defaults)?;
        Ok(Some(MpsClient {
            server: pid,
            memory_limit_mib: None,
        }))
    }

    #[test]
    fn minors_are_distinct_and_differ_from_indexes() {
        for count in 1..=8 {
            let gpus = node("a", count).gpus;
            assert!(gpus.iter().all(|gpu| gpu.minor as usize != gpu.index));
            assert_eq!(
                BTreeSet::from_iter(gpus.iter().map(|gpu| gpu.minor)).len(),
                count
            );
        }
    }

    #[test]
    fn uuids_depend_on_the_node_and_the_index_alone() {
        assert_eq!(uuid("a", 0), uuid("a", 0));
        assert_ne!(uuid("a", 0), uuid("a", 1));
        assert_ne!(uuid("a", 0), uuid("b", 0));
    }

    #[test]
    fn a_server_takes_48_clients_at_a_time() {
        let mut node = node("a", 1);
        let client = start_server(&mut node, 100).unwrap();
        for pid in 1..=48 {
            node.open_context(caller(pid), 0, client).unwrap();
        }
        assert_eq!(
            node.open_context(caller(49), 0, client),
            Err(Refusal::TooManyClients)
        );
        node.disconnect(caller(1));
        assert_eq!(node.open_context(caller(49), 0, client), Ok(()));
    }

    #[test]
    fn a_stray_context_locks_servers_out_of_an_exclusive_gpu() {
        let mut node = node("a", 1);
        node.gpus[0].compute_mode = ComputeMode::ExclusiveProcess;
        node.open_context(caller(1), 0, None).unwrap();
        assert_eq!(
            start_server(&mut node, 100).err(),
            Some(Refusal::Unavailable)
        );
    }

    #[test]
    fn clients_fail_once_their_server_is_gone() {
        let mut node = node("a", 1);
        let client = start_server(&mut node, 100).unwrap();
        node.open_context(caller(1), 0, client).unwrap();
        node.disconnect(caller(100));
        assert_eq!(node.allocate(caller(1), 0, MIB), Err(Refusal::ServerGone));
    }
}
