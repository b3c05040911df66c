//! Utilisation: from the driver's samples, or in MIG mode from an H100's performance counters (GPM).

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_ulonglong};
use std::time::{Duration, Instant, UNIX_EPOCH};

use nvidia_sim_protocol::{MOST_SAMPLES, Model, Period, Request, Samples};
use nvml_wrapper_sys::bindings::{self as sys, nvmlDevice_t as Device};

use crate::error::{Error, Status};
use crate::session::{Session, with};
use crate::{Out, put, put_list};

/// `nvml.h` asks for two readings to be further apart than this.
const REFRESH_PERIOD: Duration = Duration::from_millis(100);

/// What an `nvmlGpmSample_t` points to: when it was filled, and the instance's busy time by then.
type Reading = Option<(Instant, Duration)>;

/// The periods that ended after `last_seen`, oldest first, each with its end. Times are in microseconds
/// since the epoch.
fn periods(session: &Session, device: Device, last_seen: u64) -> Result<Vec<(u64, Period)>, Error> {
    let gpu = session.gpu(device)?;
    if gpu.mig.enabled {
        return Err(Error::NotSupported);
    }
    let samples: Samples = session.call(&Request::Samples { gpu: gpu.index })?;
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let end = |period: &Period| u64::try_from((now - period.age).as_micros()).unwrap_or(0);
    let all = samples.periods.into_iter().rev().map(|it| (end(&it), it));
    Ok(all.filter(|(end, _)| *end > last_seen).collect())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(
    device: Device,
    out: Out<sys::nvmlUtilization_t>,
) -> Status {
    with(|session| {
        let gpu = periods(session, device, 0)?
            .pop()
            .map_or(0, |(_, it)| it.percent);
        put(out, sys::nvmlUtilization_t { gpu, memory: 0 })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetSamples(
    device: Device,
    kind: sys::nvmlSamplingType_t,
    last_seen: c_ulonglong,
    value_type: Out<sys::nvmlValueType_t>,
    count: Option<&mut c_uint>,
    buffer: *mut sys::nvmlSample_t,
) -> Status {
    with(|session| {
        let periods = periods(session, device, last_seen)?;
        if kind != sys::nvmlSamplingType_enum_NVML_GPU_UTILIZATION_SAMPLES {
            return Err(Error::NotSupported);
        }
        put(
            value_type,
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT,
        )?;
        if buffer.is_null() {
            *count.ok_or(Error::InvalidArgument)? = MOST_SAMPLES;
            return Ok(());
        }
        if periods.is_empty() {
            return Err(Error::NotFound);
        }
        let samples = periods.iter().map(|(end, period)| sys::nvmlSample_t {
            timeStamp: *end,
            sampleValue: sys::nvmlValue_t {
                uiVal: period.percent,
            },
        });
        // SAFETY: the caller's array has room for `count` entries.
        unsafe { put_list(buffer, count, samples.collect()) }
    })
}

/// Each process gets one sample, with its mean since `last_seen`.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    device: Device,
    buffer: *mut sys::nvmlProcessUtilizationSample_t,
    count: Option<&mut c_uint>,
    last_seen: c_ulonglong,
) -> Status {
    with(|session| {
        let periods = periods(session, device, last_seen)?;
        // The real driver asks for room for all of its buffer, however few samples there are.
        if buffer.is_null() {
            *count.ok_or(Error::InvalidArgument)? = MOST_SAMPLES;
            return Err(Error::InsufficientSize);
        }
        let mut busy = BTreeMap::<u32, (u64, u32)>::new();
        for (end, period) in &periods {
            if let Some(pid) = period.pid {
                let (last, sum) = busy.entry(pid).or_default();
                (*last, *sum) = (*end, *sum + period.percent);
            }
        }
        let (mut samples, length) = (Vec::new(), crate::narrow(periods.len())?);
        for (pid, (last, sum)) in busy {
            let pid: Option<u32> = session.call(&Request::TranslatePid(pid))?;
            samples.extend(pid.map(|pid| sys::nvmlProcessUtilizationSample_t {
                pid,
                timeStamp: last,
                smUtil: sum / length,
                memUtil: 0,
                encUtil: 0,
                decUtil: 0,
            }));
        }
        if samples.is_empty() {
            return Err(Error::NotFound);
        }
        // SAFETY: the caller's array has room for `count` entries.
        unsafe { put_list(buffer, count, samples) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmSampleAlloc(out: Out<Box<Reading>>) -> Status {
    with(|_| put(out, Box::new(None)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmSampleFree(sample: Option<Box<Reading>>) -> Status {
    with(|_| sample.map(drop).ok_or(Error::InvalidArgument))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpmMigSampleGet(
    device: Device,
    id: c_uint,
    sample: Option<&mut Reading>,
) -> Status {
    with(|session| {
        let gpu = session.gpu(device)?;
        if gpu.model != Model::H100 || gpu.vgpu {
            return Err(Error::NotSupported);
        }
        gpu.mig.instance(id).ok_or(Error::InvalidArgument)?;
        let mut samples: Samples = session.call(&Request::Samples { gpu: gpu.index })?;
        let busy = samples.instances.remove(&id).unwrap_or_default();
        *sample.ok_or(Error::InvalidArgument)? = Some((Instant::now(), busy));
        Ok(())
    })
}

/// The one metric that it knows is the part of the time in which the instance was busy.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlGpmMetricsGet(query: Option<&mut sys::nvmlGpmMetricsGet_t>) -> Status {
    with(|_| {
        let query = query.ok_or(Error::InvalidArgument)?;
        if query.version != sys::NVML_GPM_METRICS_GET_VERSION {
            return Err(Error::ArgumentVersionMismatch);
        }
        // SAFETY: a sample is null, or came from `nvmlGpmSampleAlloc` and has not been freed.
        let read = |sample: sys::nvmlGpmSample_t| unsafe { *sample.cast::<Reading>().as_ref()? };
        let both = read(query.sample1).zip(read(query.sample2));
        let ((start, before), (end, after)) = both.ok_or(Error::InvalidArgument)?;
        if end - start <= REFRESH_PERIOD {
            return Err(Error::InvalidArgument);
        }
        for metric in query.metrics.iter_mut().take(query.numMetrics as usize) {
            metric.value = 100.0 * after.saturating_sub(before).div_duration_f64(end - start);
            metric.nvmlReturn = match metric.metricId {
                sys::nvmlGpmMetricId_t_NVML_GPM_METRIC_GRAPHICS_UTIL => 0,
                _ => Error::NotSupported as Status,
            };
        }
        Ok(())
    })
}
