//! What NVML says is wrong with a GPU, both in answer to queries and in events.

use std::time::Duration;
use std::{mem, thread};

use aliquot_api::{Gpu, GpuUuid};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, EventSet};
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_IN_PROGRESS,
    NVML_GPU_FABRIC_STATE_NOT_STARTED, nvmlDevice_t, nvmlGpuFabricInfo_t, nvmlGpuFabricInfo_v2_t,
};

use super::{Nvml, call, cannot, struct_version};
use crate::Error;

/// NVML's number for an XID that it cannot name.
const UNKNOWN_XID: u64 = 999;

/// An error that the driver has announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuEvent {
    Xid(u64),
    DoubleBitEcc,
}

/// Receives the events of some GPUs, from the moment that it is created.
pub struct Listener<'a> {
    /// `None` if no GPU has events.
    set: Option<EventSet<'a>>,
    /// A lost GPU cannot be asked for its UUID, so its handle is remembered.
    gpus: Vec<(nvmlDevice_t, GpuUuid)>,
}

impl Nvml {
    /// Listens to each of `gpus` that answers, and that has events at all.
    pub fn listen(&self, gpus: &[GpuUuid]) -> Result<Listener<'_>, Error> {
        let wanted = EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR;
        let mut set = match self.library.create_event_set() {
            Err(NvmlError::NotSupported) => {
                return Ok(Listener {
                    set: None,
                    gpus: Vec::new(),
                });
            }
            other => other.map_err(cannot("listen for events"))?,
        };
        let mut heard = Vec::new();
        for (at, gpu) in gpus.iter().enumerate() {
            if let Ok(device) = self.device(gpu)
                && let Ok(supported) = device.supported_event_types()
                && supported.intersects(wanted)
            {
                match device.register_events(supported & wanted, set) {
                    Ok(larger) => set = larger,
                    // A failure frees the event set, so this starts over without that GPU.
                    Err(_) => return self.listen(&[&gpus[..at], &gpus[at + 1..]].concat()),
                }
                heard.push((handle(&device), gpu.clone()));
            }
        }
        let set = Some(set).filter(|_| !heard.is_empty());
        Ok(Listener { set, gpus: heard })
    }
}

impl Listener<'_> {
    pub fn hears(&self, gpu: &GpuUuid) -> bool {
        self.gpus.iter().any(|(_, heard)| heard == gpu)
    }

    /// Returns `None` if nothing happens in time. An error may mean that some GPU is lost.
    pub fn next(&self, patience: Duration) -> Result<Option<(GpuUuid, GpuEvent)>, Error> {
        let Some(set) = &self.set else {
            thread::sleep(patience);
            return Ok(None);
        };
        let data = match set.wait(patience.as_millis().try_into().unwrap_or(u32::MAX)) {
            Err(NvmlError::Timeout) => return Ok(None),
            other => other.map_err(cannot("wait for events"))?,
        };
        let event = match data.event_data {
            Some(XidError::Value(xid)) => GpuEvent::Xid(xid),
            Some(XidError::Unknown) => GpuEvent::Xid(UNKNOWN_XID),
            None => GpuEvent::DoubleBitEcc,
        };
        let gpu = self
            .gpus
            .iter()
            .find(|(known, _)| *known == handle(&data.device));
        let gpu = match gpu {
            Some((_, gpu)) => gpu.clone(),
            None => GpuUuid::new(
                data.device
                    .uuid()
                    .map_err(cannot("tell whose event it is"))?,
            ),
        };
        Ok(Some((gpu, event)))
    }
}

fn handle(device: &Device<'_>) -> nvmlDevice_t {
    // SAFETY: the handle is only compared with others.
    unsafe { device.handle() }
}

/// Why the GPU cannot be used, if it says so. Older GPUs and drivers support none of these queries.
pub(super) fn ailment(device: &Device<'_>) -> Option<String> {
    let fault = recovery_action(device).or_else(|| failed_rows(device).ok()?);
    fault.map(str::to_owned).or_else(|| missing_fabric(device))
}

/// CUDA fails with error 802 until the fabric manager has registered a GPU that is behind switches.
fn missing_fabric(device: &Device<'_>) -> Option<String> {
    // SAFETY: the structs are plain data, `new` says which version it is, and the handle is live.
    let (state, status) = unsafe {
        let mut new: nvmlGpuFabricInfo_v2_t = mem::zeroed();
        let mut old: nvmlGpuFabricInfo_t = mem::zeroed();
        new.version = struct_version::<nvmlGpuFabricInfo_v2_t>(2);
        // Older drivers lack the first call, and the second is deprecated.
        if call!(
            device,
            nvmlDeviceGetGpuFabricInfoV(device.handle(), (&raw mut new).cast())
        )
        .is_ok()
        {
            (new.state, new.status)
        } else {
            call!(
                device,
                nvmlDeviceGetGpuFabricInfo(device.handle(), &mut old)
            )
            .ok()?;
            (old.state, old.status)
        }
    };
    let cause = match state.into() {
        NVML_GPU_FABRIC_STATE_NOT_STARTED | NVML_GPU_FABRIC_STATE_IN_PROGRESS => {
            "NVIDIA's fabric manager has yet to register it".into()
        }
        NVML_GPU_FABRIC_STATE_COMPLETED => {
            format!("its registration failed: {}", nvml_try(status).err()?)
        }
        _ => return None,
    };
    Some(format!("{}: {cause}", Gpu::NO_FABRIC))
}

fn recovery_action(device: &Device<'_>) -> Option<&'static str> {
    let fields = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)]);
    match fields.ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(1 | 4) => Some("the driver says that it needs a reset"),
        SampleValue::U32(2) => Some("the driver says that the node needs a reboot"),
        SampleValue::U32(3) => Some("the driver says that its peer-to-peer traffic must stop"),
        _ => None,
    }
}

fn failed_rows(device: &Device<'_>) -> Result<Option<&'static str>, NvmlError> {
    let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
    // SAFETY: `device` owns a live handle, and the four pointers outlive the call.
    unsafe {
        call!(
            device,
            nvmlDeviceGetRemappedRows(
                device.handle(),
                &mut corrected,
                &mut uncorrected,
                &mut pending,
                &mut failed
            )
        )
    }?;
    Ok(match (failed, pending) {
        (1.., _) => Some("its memory has faulty rows that cannot be remapped"),
        (_, 1..) if uncorrected > 0 => Some("its memory has faulty rows that only a reset remaps"),
        _ => None,
    })
}
