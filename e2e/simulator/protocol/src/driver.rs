//! A connection to the simulated kernel module. It plays the part of an open device file: closing
//! it frees the process's contexts and memory.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Channel, ComputeMode, Control, DriverVersion, Failure, Fault, Gpu, MigChange, Model,
    MpsDefaults, State, Target, Timeslice, access,
};

/// Relative to the driver root. The persistence daemon's socket is the one writable part of a real
/// driver that CDI specs mount into containers.
pub const SOCKET: &str = "run/nvidia-persistenced/socket";

/// A `gpu` that is a number is an index into [`State::gpus`]. The reply is `()` unless a variant
/// says otherwise.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Replies with the [`State`].
    State,
    Load {
        /// Other cards to put in the machine first.
        cards: Option<Vec<Model>>,
        /// Another version to install.
        version: Option<DriverVersion>,
    },
    /// Refused while the driver is open anywhere, unless it is forced.
    Unload {
        force: bool,
    },
    SetFaults {
        gpu: usize,
        faults: Vec<Fault>,
    },
    Preset {
        gpu: usize,
        compute_mode: Option<ComputeMode>,
        timeslice: Option<Timeslice>,
    },
    Control {
        gpu: usize,
        control: Control,
    },
    /// With no failure, the call works again.
    FailNvml {
        call: String,
        failure: Option<Failure>,
    },
    /// Replies with the names of the NVML calls that have been made.
    ListNvmlCalls,
    /// Replies with the failure that the call is to have, if any, once it does not hang.
    EnterNvml(String),
    /// Ties the connection to the loaded driver: unloading closes it.
    Attach,
    SetComputeMode {
        gpu: usize,
        mode: ComputeMode,
    },
    SetTimeslice {
        gpu: usize,
        timeslice: Timeslice,
    },
    /// Takes the GPU's delay, after waiting for its earlier changes.
    ChangeMig {
        gpu: usize,
        change: MigChange,
    },
    /// Replies once the change that is under way has been made.
    AwaitMig {
        gpu: usize,
    },
    /// Replies with the GPU's [`Samples`](crate::Samples).
    Samples {
        gpu: usize,
    },
    /// Replies with how many events there have been.
    CountEvents,
    /// Replies with the event at this position, or with none if it does not come in time.
    AwaitEvent {
        position: usize,
        timeout: Duration,
    },
    /// Replies with what the caller's PID namespace calls this process, if it has it.
    TranslatePid(u32),
    OpenContext {
        gpu: Target,
        mps: Option<MpsClient>,
    },
    CloseContext {
        gpu: Target,
    },
    Allocate {
        gpu: Target,
        bytes: u64,
    },
    Free {
        gpu: Target,
        bytes: u64,
    },
    /// Managed memory takes none of the GPU's until kernels run.
    SetManaged {
        gpu: Target,
        bytes: u64,
    },
    /// Queues work, which runs while the caller goes on.
    Launch {
        gpu: Target,
        nanoseconds: u64,
    },
    /// Replies with the nanoseconds of the caller's work that have yet to run.
    Backlog {
        gpu: Target,
    },
    /// Replies with the bytes that the caller's context could still allocate.
    Available {
        gpu: Target,
    },
    StartMpsServer {
        /// As the server's own PID namespace has it.
        pid: u32,
        daemon: u32,
        devices: Vec<Target>,
        multi_user: bool,
        defaults: MpsDefaults,
    },
    TerminateMpsClient {
        server: u32,
        client: u32,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MpsClient {
    /// The server's PID.
    pub server: u32,
    pub memory_limit_mib: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the driver is not loaded")]
    NotLoaded,
    #[error("no such GPU")]
    NoSuchGpu,
    #[error("the process has no context on the GPU")]
    NoContext,
    #[error("changing a setting needs CAP_SYS_ADMIN")]
    NoPermission,
    #[error("the GPU does not support this")]
    NotSupported,
    #[error("the GPU is busy or unavailable")]
    Unavailable,
    #[error("out of memory")]
    OutOfMemory,
    #[error("the MPS server is gone")]
    ServerGone,
    #[error("the MPS server has as many clients as it can take")]
    TooManyClients,
    #[error("the MPS server is not in the host's PID namespace")]
    ForeignPidNamespace,
    #[error("the MPS server is in FAULT")]
    ServerNotReady,
    #[error("the MPS client was terminated")]
    Terminated,
    #[error("a fault ended the context")]
    Faulted,
    #[error("the GPU has fallen off the bus")]
    Lost,
    #[error("no such profile, placement or instance")]
    Invalid,
    #[error("the GPU has no room there")]
    NoRoom,
    #[error("it is in use")]
    InUse,
    #[error("the GPU must be reset first")]
    ResetRequired,
}

pub struct Driver(Channel);

impl Driver {
    /// Connects as the simulator's operator, which works while the driver is unloaded too.
    pub fn connect(root: &Path) -> io::Result<Self> {
        Ok(Self(Channel::new(UnixStream::connect(root.join(SOCKET))?)))
    }

    /// Opens the driver whose root holds the calling code. In a container that root is `/`.
    pub fn open() -> Result<Self, Refusal> {
        let file = own_file().ok_or(Refusal::NotLoaded)?;
        let root = file.ancestors().find(|dir| dir.join(SOCKET).exists());
        let mut driver = root
            .filter(|_| access::can_open_control_device())
            .and_then(|root| Self::connect(root).ok())
            .ok_or(Refusal::NotLoaded)?;
        driver.call::<()>(&Request::Attach)?;
        Ok(driver)
    }

    pub fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Refusal> {
        let is_setting = matches!(
            request,
            Request::SetComputeMode { .. }
                | Request::SetTimeslice { .. }
                | Request::ChangeMig { .. }
        );
        if is_setting && !access::is_admin() {
            return Err(Refusal::NoPermission);
        }
        self.0.call(request).map_err(|_| Refusal::NotLoaded)?
    }

    pub fn state(&mut self) -> Result<State, Refusal> {
        self.call(&Request::State)
    }

    /// The GPUs that this process may open, in NVML's order, with the instances that it may.
    pub fn visible_gpus(&mut self) -> Result<Vec<Gpu>, Refusal> {
        let mut gpus = self.state()?.gpus;
        gpus.retain(access::can_open);
        gpus.iter_mut().for_each(access::hide_closed_instances);
        Ok(gpus)
    }

    pub fn wait_until_unloaded(&mut self) {
        self.0.wait_until_closed();
    }
}

/// The library or program that this code is part of. The memory map has its real path, whereas the
/// loader knows only the symlink that it followed, which may be gone by now.
pub fn own_file() -> Option<PathBuf> {
    let address = (own_file as *const ()).addr();
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let path = &line[line.find('/')?..];
        (hex(start)?..hex(end)?)
            .contains(&address)
            .then(|| path.into())
    })
}
