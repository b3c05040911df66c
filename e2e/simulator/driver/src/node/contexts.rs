//! Who may hold a device in each compute mode, and how much memory and time they get.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nvidia_sim_protocol::{
    CONTEXT_BYTES, ComputeMode, Fault, MIB, MpsClient, MpsServer, Process, Refusal, Samples, Target,
};

use super::{Caller, Node, Result, milliseconds};
use crate::engine::{self, Queue, SAMPLE_PERIOD};

const SLOW_FREE_TIME: Duration = Duration::from_millis(500);

pub struct Context {
    bytes: u64,
    mps: Option<MpsClient>,
    queue: Queue,
    /// What every call gets once the context is beyond use. It keeps its memory until it is closed.
    ended: Option<Refusal>,
}

impl Node {
    pub fn open_context(
        &mut self,
        caller: Caller,
        target: Target,
        mps: Option<MpsClient>,
    ) -> Result<()> {
        let free = self.free_bytes(target)?;
        match mps {
            Some(client) => self.admit_client(caller, target, client.server)?,
            None => self.admit_holder(target)?,
        }
        let mut context = Context {
            bytes: 0,
            mps,
            queue: Queue::default(),
            ended: None,
        };
        if free.min(context.headroom()) < CONTEXT_BYTES {
            return Err(Refusal::OutOfMemory);
        }
        context.bytes = CONTEXT_BYTES;
        self.contexts.insert((target, caller), context);
        Ok(())
    }

    pub fn close_context(&mut self, caller: Caller, target: Target) {
        self.contexts.remove(&(target, caller));
    }

    pub fn available(&mut self, caller: Caller, target: Target) -> Result<u64> {
        let free = self.free_bytes(target)?;
        Ok(free.min(self.context(caller, target)?.headroom()))
    }

    pub fn allocate(&mut self, caller: Caller, target: Target, bytes: u64) -> Result<()> {
        if bytes > self.available(caller, target)? {
            return Err(Refusal::OutOfMemory);
        }
        self.context(caller, target)?.bytes += bytes;
        Ok(())
    }

    pub fn free(&mut self, caller: Caller, target: Target, bytes: u64) -> Result<()> {
        let context = self.context(caller, target)?;
        context.bytes = context.bytes.saturating_sub(bytes);
        Ok(())
    }

    pub fn queue(&mut self, caller: Caller, target: Target) -> Result<&mut Queue> {
        Ok(&mut self.context(caller, target)?.queue)
    }

    /// Lets every device work for that long.
    pub fn run(&mut self, mut time: Duration) {
        self.unfreed.retain_mut(|(_, _, left)| {
            *left = left.saturating_sub(time);
            !left.is_zero()
        });
        while time >= self.until_sample {
            self.work(self.until_sample);
            self.sample();
            time -= self.until_sample;
            self.until_sample = SAMPLE_PERIOD;
        }
        self.work(time);
        self.until_sample -= time;
    }

    pub fn samples(&self, gpu: usize) -> Result<Samples> {
        let meter = self.meters.get(gpu).ok_or(Refusal::NoSuchGpu)?;
        Ok(meter.read(SAMPLE_PERIOD - self.until_sample))
    }

    /// Ends a sample period. An MPS server is credited with its clients' work.
    fn sample(&mut self) {
        let mut busy = vec![BTreeMap::new(); self.meters.len()];
        for ((on, owner), context) in &mut self.contexts {
            context.queue.sample();
            if context.queue.utilization > 0 {
                let pid = context.server().unwrap_or(owner.pid);
                *busy[on.gpu].entry(pid).or_default() += context.queue.utilization;
            }
        }
        (self.meters.iter_mut().zip(&busy)).for_each(|(meter, busy)| meter.sample(busy));
    }

    fn work(&mut self, time: Duration) {
        let busy = self
            .contexts
            .iter()
            .filter(|(_, context)| context.is_busy());
        for target in BTreeSet::from_iter(busy.map(|((target, _), _)| *target)) {
            let room = self.free_bytes(target).unwrap_or(0);
            let on_it = self
                .contexts
                .iter_mut()
                .filter(|((on, _), _)| *on == target);
            let queues = Vec::from_iter(on_it.map(|(_, context)| &mut context.queue));
            let backlog: Duration = queues.iter().map(|queue| queue.backlog).sum();
            let meter = &mut self.meters[target.gpu];
            match target.instance {
                Some(instance) => {
                    *meter.instances.entry(instance.gi).or_default() += backlog.min(time)
                }
                None => meter.worked += backlog.min(time),
            }
            self.thrashed[target.gpu] += engine::run(queues, room, time);
        }
    }

    /// Frees everything that the caller holds.
    pub fn disconnect(&mut self, caller: Caller) {
        let held = self
            .contexts
            .extract_if(.., |(_, owner), _| *owner == caller);
        let mut was_at_work = false;
        for ((on, _), context) in Vec::from_iter(held) {
            let is_at_work = context.mps.is_some() && context.is_busy();
            was_at_work |= is_at_work;
            if self.gpus[on.gpu].faults.contains(&Fault::SlowFree) {
                self.unfreed.push((on, context.bytes, SLOW_FREE_TIME));
            }
            if is_at_work && self.gpus[on.gpu].faults.contains(&Fault::FragileMps) {
                self.fault_servers(on.gpu, on.partition().1, false);
            }
        }
        if was_at_work {
            self.clients_killed_at_work.push(caller.pid);
        }
        self.leave_mps(caller);
    }

    pub(super) fn processes(&self, gpu: usize) -> Vec<Process> {
        let on_gpu = self.contexts.iter().filter(|((on, _), _)| on.gpu == gpu);
        let process = |((on, owner), context): (&(Target, Caller), &Context)| Process {
            pid: owner.pid,
            uid: owner.uid,
            memory_mib: context.bytes.div_ceil(MIB),
            managed_mib: context.queue.managed_bytes.div_ceil(MIB),
            busy_ms: milliseconds(context.queue.done),
            utilization: context.queue.utilization,
            server: context.server(),
            instance: on.instance,
        };
        on_gpu.map(process).collect()
    }

    /// Compute modes count ordinary contexts and MPS servers, but not the servers' clients.
    pub(super) fn admit_holder(&self, target: Target) -> Result<()> {
        let is_held = self.served().any(|on| on == target)
            || (self.contexts.iter())
                .any(|((on, _), context)| *on == target && context.mps.is_none());
        match self.gpus[target.gpu].compute_mode {
            _ if target.instance.is_some() => Ok(()),
            ComputeMode::Prohibited => Err(Refusal::Unavailable),
            ComputeMode::ExclusiveProcess if is_held => Err(Refusal::Unavailable),
            _ => Ok(()),
        }
    }

    pub(super) fn ensure_idle(&self, is_chosen: impl Fn(Target) -> bool) -> Result<()> {
        let mut held = self.served().chain(self.contexts.keys().map(|(on, _)| *on));
        (!held.any(is_chosen)).then_some(()).ok_or(Refusal::InUse)
    }

    pub(super) fn used_bytes(&self, is_chosen: impl Fn(Target) -> bool) -> u64 {
        let servers = self.served().map(|on| (on, MpsServer::MEMORY_MIB * MIB));
        let contexts = (self.contexts.iter()).map(|((on, _), context)| (*on, context.bytes));
        let unfreed = self.unfreed.iter().map(|(on, bytes, _)| (*on, *bytes));
        let chosen = (servers.chain(contexts).chain(unfreed)).filter(|(on, _)| is_chosen(*on));
        chosen.map(|(_, bytes)| bytes).sum()
    }

    pub(super) fn free_bytes(&self, target: Target) -> Result<u64> {
        let used = self.used_bytes(|on| on.partition() == target.partition());
        Ok(self.device(target)?.usable_mib * MIB - used)
    }

    fn context(&mut self, caller: Caller, target: Target) -> Result<&mut Context> {
        let context = (self.contexts.get_mut(&(target, caller))).ok_or(Refusal::NoContext)?;
        context.ended.map_or(Ok(context), Err)
    }
}

impl Context {
    pub fn server(&self) -> Option<u32> {
        self.mps.map(|client| client.server)
    }

    /// Drops its work, and fails its calls from now on with the first reason that it was given.
    pub fn end(&mut self, reason: Refusal) {
        self.ended.get_or_insert(reason);
        self.queue.backlog = Duration::ZERO;
    }

    fn is_busy(&self) -> bool {
        !self.queue.backlog.is_zero()
    }

    /// What its MPS limit still allows.
    fn headroom(&self) -> u64 {
        let limit = self.mps.and_then(|client| client.memory_limit_mib);
        limit.map_or(u64::MAX, |mib| mib.saturating_mul(MIB) - self.bytes)
    }
}
