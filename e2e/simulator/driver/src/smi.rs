//! `nvidia-smi`: the summary, `-L`, a few queries and `compute-policy`, with the real program's messages and exit
//! statuses. Like the real one, it prints its errors on standard output.

use std::ffi::c_uint;
use std::process::ExitCode;

use clap::{ArgGroup, Parser, Subcommand};
use libloading::Library;
use nvidia_sim_protocol::{ComputeMode, Driver, Gpu, MIB, Refusal, Request, Timeslice, access};

pub const PROGRAM: &str = "nvidia-smi";

/// In the order of the numbers that `--set-timeslice` takes.
const TIMESLICES: [Timeslice; 4] = [
    Timeslice::Default,
    Timeslice::Short,
    Timeslice::Medium,
    Timeslice::Long,
];

/// A simulated NVIDIA System Management Interface.
#[derive(Parser)]
#[command(name = PROGRAM)]
pub struct Args {
    /// List the GPUs
    #[arg(short = 'L', long)]
    list_gpus: bool,
    /// Print these fields of each GPU
    #[arg(long, value_delimiter = ',', requires = "format")]
    query_gpu: Vec<Field>,
    #[arg(long, value_parser = ["csv,noheader"])]
    format: Option<String>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Field {
    Uuid,
    ComputeMode,
    #[value(name = "mig.mode.current")]
    MigMode,
}

impl Field {
    fn of(self, gpu: &Gpu) -> &str {
        match (self, gpu.compute_mode) {
            (Self::Uuid, _) => &gpu.uuid,
            (Self::ComputeMode, ComputeMode::Default) => "Default",
            (Self::ComputeMode, ComputeMode::ExclusiveProcess) => "Exclusive_Process",
            (Self::ComputeMode, ComputeMode::Prohibited) => "Prohibited",
            (Self::MigMode, _) if gpu.mig.enabled => "Enabled",
            (Self::MigMode, _) => "Disabled",
        }
    }
}

#[derive(Subcommand)]
enum Command {
    /// Control and list compute policies
    #[command(group(ArgGroup::new("action").required(true)))]
    ComputePolicy {
        /// Indexes or UUIDs [default: every GPU]
        #[arg(short, long, value_delimiter = ',')]
        id: Vec<String>,
        /// List all compute policies
        #[arg(short, long, group = "action")]
        list: bool,
        /// 0=DEFAULT, 1=SHORT, 2=MEDIUM, 3=LONG
        #[arg(long, group = "action", value_parser = clap::value_parser!(u8).range(0..4))]
        set_timeslice: Option<u8>,
    },
}

/// The exit statuses in `nvidia-smi(1)`.
enum Failure {
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    NotLoaded = 9,
    NoLibrary = 12,
    Lost = 15,
}

impl Failure {
    fn message(&self) -> &'static str {
        match self {
            Self::NotSupported => "Not Supported",
            Self::NoPermission => "Insufficient Permissions",
            Self::NotFound => "No devices were found",
            Self::NotLoaded => {
                "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
            }
            Self::Lost => "GPU is lost",
            Self::NoLibrary => "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.",
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotSupported => Self::NotSupported,
            Refusal::NoPermission => Self::NoPermission,
            Refusal::Lost => Self::Lost,
            _ => Self::NotLoaded,
        }
    }
}

pub fn run(args: Args) -> ExitCode {
    let Err(failure) = execute(args) else {
        return ExitCode::SUCCESS;
    };
    println!("{}", failure.message());
    ExitCode::from(failure as u8)
}

fn execute(args: Args) -> Result<(), Failure> {
    let nvml = load_nvml()?;
    // The time slice has no public NVML call, so most things are asked of the module itself.
    let mut driver = Driver::open()?;
    let gpus = driver.visible_gpus()?;
    if gpus.is_empty() {
        return Err(Failure::NotFound);
    }
    match args.command {
        Some(Command::ComputePolicy {
            id, set_timeslice, ..
        }) => {
            let chosen = choose(&gpus, &id)?;
            match set_timeslice {
                Some(number) => set(&mut driver, &chosen, TIMESLICES[usize::from(number)])?,
                None => print_policies(&chosen),
            }
        }
        None if args.list_gpus => print_list(&gpus),
        None if !args.query_gpu.is_empty() => gpus.iter().for_each(|gpu| {
            let fields = args.query_gpu.iter().map(|field| field.of(gpu));
            println!("{}", Vec::from_iter(fields).join(", "));
        }),
        None => print_summary(&nvml, &mut driver, &gpus)?,
    }
    Ok(())
}

fn load_nvml() -> Result<Library, Failure> {
    // SAFETY: the simulated library runs no code when it is loaded.
    let nvml = unsafe { Library::new("libnvidia-ml.so.1") }.map_err(|_| Failure::NoLibrary)?;
    // SAFETY: this is the function's signature in `nvml.h`.
    let init = unsafe { nvml.get::<extern "C" fn() -> c_uint>(b"nvmlInit_v2") };
    match init.map_err(|_| Failure::NoLibrary)?() {
        0 => Ok(nvml),
        _ => Err(Failure::NotLoaded),
    }
}

/// The named GPUs, or all, each with its index among the visible ones.
fn choose<'a>(gpus: &'a [Gpu], ids: &[String]) -> Result<Vec<(usize, &'a Gpu)>, Failure> {
    let named = ids.iter().map(|id| access::find_gpu(gpus, id));
    let named = named.collect::<Option<Vec<_>>>().ok_or(Failure::NotFound)?;
    let all = gpus.iter().enumerate();
    Ok(all
        .filter(|(_, gpu)| named.is_empty() || named.contains(&gpu.index))
        .collect())
}

fn set(driver: &mut Driver, gpus: &[(usize, &Gpu)], timeslice: Timeslice) -> Result<(), Failure> {
    for &(index, &Gpu { index: gpu, .. }) in gpus {
        let what = format!("set timeslice policy with value {timeslice:?} for GPU {index}");
        if let Err(refusal) = driver.call::<()>(&Request::SetTimeslice { gpu, timeslice }) {
            let failure = Failure::from(refusal);
            println!("Failed to {what} : {}", failure.message());
            // `run` ends this line with the reason.
            print!("Failed to set timeslice for requested devices : ");
            return Err(failure);
        }
        println!("Successfully {what}");
    }
    Ok(())
}

fn print_list(gpus: &[Gpu]) {
    for (index, gpu) in gpus.iter().enumerate() {
        let model = gpu.model.spec().name;
        println!("GPU {index}: {model} (UUID: {})", gpu.uuid);
        for (index, device) in gpu.mig_devices().enumerate() {
            let (name, uuid) = (device.name.trim_start_matches(model), &device.uuid);
            println!(" {name:<16} Device {index:>2}: (UUID: {uuid})");
        }
    }
}

fn print_policies(gpus: &[(usize, &Gpu)]) {
    println!("+-------------------------------------+");
    println!("| GPU compute policies:               |");
    println!("| GPU     Name           Value        |");
    println!("|=====================================|");
    for (index, gpu) in gpus {
        let value = format!("{:?}", gpu.timeslice);
        println!("| {index:>3}   Timeslice    {value:>10}       |");
        println!("+-------------------------------------+");
    }
}

/// The used and total MiB, which the real program also gets from NVML by way of `dlsym`.
fn memory(nvml: &Library, index: usize) -> Option<(u64, u64)> {
    type GetHandle = extern "C" fn(c_uint, &mut usize) -> c_uint;
    /// `nvmlMemory_v2_t` is a version, then total, reserved, free and used.
    type GetMemory = extern "C" fn(usize, &mut [u64; 5]) -> c_uint;
    // SAFETY: these are the functions' signatures in `nvml.h`.
    let (get_handle, get_memory) = unsafe {
        (
            nvml.get::<GetHandle>(b"nvmlDeviceGetHandleByIndex_v2")
                .ok()?,
            nvml.get::<GetMemory>(b"nvmlDeviceGetMemoryInfo_v2").ok()?,
        )
    };
    let (mut handle, mut memory) = (0, [40 | 2 << 24, 0, 0, 0, 0]);
    let is_known = get_handle(index.try_into().ok()?, &mut handle) == 0
        && get_memory(handle, &mut memory) == 0;
    is_known.then_some((memory[4] / MIB, memory[1] / MIB))
}

fn print_summary(nvml: &Library, driver: &mut Driver, gpus: &[Gpu]) -> Result<(), Failure> {
    let version = driver.state()?.driver_version;
    let (major, minor) = (version.cuda() / 1000, version.cuda() % 1000 / 10);
    let title = format!(
        "NVIDIA-SMI {version}    Driver Version: {version}    CUDA Version: {major}.{minor}"
    );
    let rule = format!("+{}+", "-".repeat(82));
    let row = |index: &str, name: &str, bus: &str, memory: &str, mode: &str| {
        println!("| {index:>3}  {name:<21} | {bus:<16} | {memory:>19} | {mode:>10} |");
    };
    println!("{rule}\n| {title:<80} |\n{rule}");
    row("GPU", "Name", "Bus-Id", "Memory-Usage", "Compute M.");
    println!("|{}|", "=".repeat(82));
    for (index, gpu) in gpus.iter().enumerate() {
        let spec = gpu.model.spec();
        let memory = memory(nvml, index).map_or("ERR!".into(), |(used, total)| {
            format!("{used}MiB / {total:>5}MiB")
        });
        let mode = match gpu.compute_mode {
            ComputeMode::Default => "Default",
            ComputeMode::Prohibited => "Prohibited",
            ComputeMode::ExclusiveProcess => "E. Process",
        };
        row(
            &index.to_string(),
            spec.name,
            &gpu.pci_bus_id(),
            &memory,
            mode,
        );
    }
    println!("{rule}");
    Ok(())
}
