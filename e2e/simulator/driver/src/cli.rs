//! The command line of `nvidia-sim` itself.

use std::iter;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use nvidia_sim_protocol::{
    ComputeMode, Control, Driver, DriverVersion, Failure, Fault, Model, Request, Timeslice, access,
};
use serde::de::DeserializeOwned;

use crate::module;
use crate::node::{MOST_GPUS, Node};
use crate::root::{Layout, Root, Tmpfs};

/// A simulated NVIDIA driver.
#[derive(Parser)]
pub struct Args {
    /// The driver root
    #[arg(long, global = true, default_value = "/run/nvidia/driver")]
    root: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Install the driver root and serve it until SIGTERM
    Run(Run),
    /// Print the node's state as JSON
    State,
    /// Preset a GPU, as an admin might have
    Set {
        /// Index or UUID
        gpu: String,
        /// Default, ExclusiveProcess or Prohibited
        #[arg(long, value_parser = by_name::<ComputeMode>)]
        compute_mode: Option<ComputeMode>,
        /// Default, Short, Medium or Long
        #[arg(long, value_parser = by_name::<Timeslice>)]
        timeslice: Option<Timeslice>,
    },
    /// Replace a GPU's faults; name none to clear them
    Fault {
        /// Index or UUID
        gpu: String,
        /// Any of set-timeslice, set-compute-mode, create-compute-instance, monitored, mps-server,
        /// slow-free and fragile-mps
        #[arg(value_parser = by_name::<Fault>)]
        faults: Vec<Fault>,
    },
    /// Partition, harm or heal a GPU
    Gpu {
        /// Index or UUID
        gpu: String,
        #[command(subcommand)]
        control: Control,
    },
    /// Make a call of NVML fail on every GPU; name no failure to clear it
    Nvml {
        /// As the library exports it, such as nvmlDeviceGetPciInfo_v3
        call: String,
        failure: Option<Failure>,
    },
    /// Remove the driver and its files, unless a process has it open
    Unload {
        /// Fail its open handles instead, as a crash would
        #[arg(long)]
        force: bool,
    },
    /// Bring an unloaded driver back
    Load {
        /// Put these cards in the machine first, such as A100-40:2
        #[arg(long, value_parser = cards)]
        gpus: Option<Cards>,
        /// Install this version instead
        #[arg(long)]
        driver_version: Option<DriverVersion>,
    },
}

#[derive(clap::Args)]
struct Run {
    /// Models and counts, such as H100:2,T4:1
    #[arg(long, value_parser = cards)]
    gpus: Cards,
    #[arg(long, value_enum, default_value = "operator")]
    layout: Layout,
    /// Where to create device nodes [default: ROOT/dev]
    #[arg(long, required_if_eq("layout", "gke"))]
    dev: Option<PathBuf>,
    #[arg(long, default_value = "580.95.05")]
    driver_version: DriverVersion,
    /// The node's name, from which the UUIDs are derived
    #[arg(long, default_value = "node")]
    node: String,
    /// Mount a tmpfs on the root first, since /run often forbids programs and devices
    #[arg(long)]
    tmpfs: bool,
    /// Leave nvidia-uvm unloaded until the root's modprobe loads it, and without device nodes
    #[arg(long)]
    fresh: bool,
}

/// Parses a name as `nvidia-sim state` prints it.
fn by_name<T: DeserializeOwned>(name: &str) -> serde_json::Result<T> {
    serde_json::from_value(name.into())
}

#[derive(Clone)]
struct Cards(Vec<Model>);

fn cards(text: &str) -> Result<Cards> {
    let mut models = Vec::new();
    for entry in text.split(',') {
        let (model, count) = entry.split_once(':').context("expected MODEL:COUNT")?;
        models.extend(iter::repeat_n(
            by_name::<Model>(model)?,
            count.parse::<u8>()?.into(),
        ));
    }
    ensure!(
        models.len() <= MOST_GPUS,
        "a node has at most {MOST_GPUS} GPUs"
    );
    Ok(Cards(models))
}

pub fn run(Args { root, command }: Args) -> Result<()> {
    let connect = || {
        Driver::connect(&root).with_context(|| format!("no simulator serves {}", root.display()))
    };
    let index_of = |name: &str| -> Result<usize> {
        let gpus = connect()?.state()?.gpus;
        access::find_gpu(&gpus, name).with_context(|| format!("there is no GPU {name}"))
    };
    let request = match command {
        Command::Run(run) => return serve(root, run),
        Command::State => {
            println!("{}", serde_json::to_string_pretty(&connect()?.state()?)?);
            return Ok(());
        }
        Command::Set {
            gpu,
            compute_mode,
            timeslice,
        } => Request::Preset {
            gpu: index_of(&gpu)?,
            compute_mode,
            timeslice,
        },
        Command::Fault { gpu, faults } => Request::SetFaults {
            gpu: index_of(&gpu)?,
            faults,
        },
        Command::Nvml { call, failure } => Request::FailNvml { call, failure },
        Command::Unload { force } => Request::Unload { force },
        Command::Load {
            gpus,
            driver_version,
        } => Request::Load {
            version: driver_version,
            cards: gpus.map(|cards| cards.0),
        },
        Command::Gpu { gpu, control } => Request::Control {
            gpu: index_of(&gpu)?,
            control,
        },
    };
    Ok(connect()?.call(&request)?)
}

fn serve(path: PathBuf, run: Run) -> Result<()> {
    let _tmpfs = run.tmpfs.then(|| Tmpfs::mount(&path)).transpose()?;
    let root = Root {
        dev: run.dev.unwrap_or_else(|| path.join("dev")),
        layout: run.layout,
        fresh: run.fresh,
        path,
    };
    module::run(root, Node::new(&run.node, &run.gpus.0, run.driver_version))
}
