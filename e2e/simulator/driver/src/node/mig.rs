//! Changes to a GPU's MIG mode and instances, and when each is refused.

use nvidia_sim_protocol::{
    ComputeInstance, Fault, Gpu, GpuInstance, InstanceId, MigChange, Model, Profile, Refusal,
};
use serde_json::{Value, json};

use super::{Node, Result, uuid};

/// In the order that they are handed out, which says nothing of an instance's place.
const INSTANCE_IDS: [u32; 7] = [11, 5, 13, 2, 9, 7, 3];

impl Node {
    pub fn change_mig(&mut self, gpu: usize, change: MigChange) -> Result<Value> {
        let card = self.with_mig(gpu)?;
        let is_monitored = card.faults.contains(&Fault::Monitored);
        match change {
            MigChange::CreateComputeInstance { .. } | MigChange::DestroyComputeInstance(_) => {}
            // The host has decided how a guest's GPU is cut.
            _ if card.vgpu => return Err(Refusal::NotSupported),
            MigChange::DestroyGpuInstance(_) if is_monitored => return Err(Refusal::InUse),
            _ => {}
        }
        Ok(match change {
            MigChange::SetMode(enabled) => json!(self.set_mig_mode(gpu, enabled)?),
            MigChange::CreateGpuInstance {
                profile,
                start,
                size,
            } => {
                let profile = card.model.profile_with_id(profile);
                let profile = profile.filter(|profile| profile.shape.size == size);
                create_gpu_instance(card, profile.ok_or(Refusal::Invalid)?, start)?.into()
            }
            MigChange::CreateComputeInstance { gi, slices } => {
                create_compute_instance(card, gi, slices)?.into()
            }
            MigChange::DestroyComputeInstance(id) => self.destroy_compute_instance(gpu, id)?.into(),
            MigChange::DestroyGpuInstance(id) => {
                if !instance(card, id)?.compute_instances.is_empty() {
                    return Err(Refusal::InUse);
                }
                card.mig.instances.retain(|instance| instance.id != id);
                Value::Null
            }
        })
    }

    /// Returns why the mode is only pending, if it is.
    fn set_mig_mode(&mut self, gpu: usize, enabled: bool) -> Result<Option<Refusal>> {
        let card = &self.gpus[gpu];
        let is_held = card.faults.contains(&Fault::Monitored) || !card.drawing.is_empty();
        let in_use = self.ensure_idle(|on| on.gpu == gpu).err();
        let in_use = in_use.or(is_held.then_some(Refusal::InUse));
        let Gpu { mig, model, .. } = &mut self.gpus[gpu];
        if !enabled && !mig.instances.is_empty() {
            return Err(Refusal::InUse);
        }
        mig.pending = enabled;
        let needs_reset = (*model == Model::A100).then_some(Refusal::ResetRequired);
        let obstacle = in_use.or(needs_reset).filter(|_| mig.enabled != enabled);
        if obstacle.is_none() {
            mig.enabled = enabled;
        }
        Ok(obstacle)
    }

    fn destroy_compute_instance(&mut self, gpu: usize, id: InstanceId) -> Result<()> {
        self.gpus[gpu].device(Some(id)).ok_or(Refusal::Invalid)?;
        self.ensure_idle(|on| on.gpu == gpu && on.instance == Some(id))?;
        let parent = instance(&mut self.gpus[gpu], id.gi)?;
        parent.compute_instances.retain(|ci| ci.id != id.ci);
        Ok(())
    }

    pub(super) fn force_mig_mode(&mut self, gpu: usize, enabled: bool) -> Result<()> {
        if self.with_mig(gpu)?.mig.enabled != enabled {
            self.ensure_idle(|on| on.gpu == gpu)?;
            self.gpus[gpu].mig.instances.clear();
        }
        let mig = &mut self.gpus[gpu].mig;
        (mig.enabled, mig.pending) = (enabled, enabled);
        Ok(())
    }

    pub(super) fn create_by_name(
        &mut self,
        gpu: usize,
        name: &str,
        start: u32,
        bare: bool,
    ) -> Result<()> {
        let card = self.with_mig(gpu)?;
        let profile = card.model.profiles().find(|profile| profile.name == name);
        let profile = profile.ok_or(Refusal::Invalid)?;
        let gi = create_gpu_instance(card, profile, start)?;
        if !bare {
            create_compute_instance(card, gi, profile.shape.slices)?;
        }
        Ok(())
    }

    fn with_mig(&mut self, gpu: usize) -> Result<&mut Gpu> {
        let gpu = self.reachable(gpu)?;
        (gpu.model.supports_mig().then_some(gpu)).ok_or(Refusal::NotSupported)
    }
}

fn instance(gpu: &mut Gpu, id: u32) -> Result<&mut GpuInstance> {
    let instance = gpu.mig.instances.iter_mut().find(|gi| gi.id == id);
    instance.ok_or(Refusal::Invalid)
}

fn create_gpu_instance(gpu: &mut Gpu, profile: Profile, start: u32) -> Result<u32> {
    if !gpu.mig.enabled {
        return Err(Refusal::NotSupported);
    }
    if !profile.shape.starts.contains(&start) {
        return Err(Refusal::Invalid);
    }
    let is_in_the_way = |other: &GpuInstance| {
        let its = gpu.model.profile_of(other);
        let overlaps =
            start < other.start + its.shape.size && other.start < start + profile.shape.size;
        overlaps || (profile.has_media_engines() && its.has_media_engines())
    };
    if gpu.mig.instances.iter().any(is_in_the_way) {
        return Err(Refusal::NoRoom);
    }
    let id = INSTANCE_IDS
        .into_iter()
        .find(|&id| gpu.mig.instance(id).is_none());
    let id = id.ok_or(Refusal::NoRoom)?;
    gpu.mig.instances.push(GpuInstance {
        id,
        profile: profile.name.to_owned(),
        start,
        compute_instances: Vec::new(),
    });
    Ok(id)
}

/// As on a real GPU, an instance that is made again in the same way gets the same UUID.
fn create_compute_instance(gpu: &mut Gpu, gi: u32, slices: u32) -> Result<u32> {
    if gpu.faults.contains(&Fault::CreateComputeInstance) {
        return Err(Refusal::NoRoom);
    }
    let (model, parent) = (gpu.model, gpu.uuid.clone());
    let gi = instance(gpu, gi)?;
    let taken: u32 = gi.compute_instances.iter().map(|ci| ci.slices).sum();
    if taken + slices > model.profile_of(gi).shape.slices {
        return Err(Refusal::NoRoom);
    }
    let id = (0..=taken).find(|&id| gi.compute_instances.iter().all(|ci| ci.id != id));
    let id = id.ok_or(Refusal::NoRoom)?;
    let uuid = uuid("MIG", (parent, &gi.profile, gi.start, id, slices));
    gi.compute_instances
        .push(ComputeInstance { id, slices, uuid });
    Ok(id)
}
