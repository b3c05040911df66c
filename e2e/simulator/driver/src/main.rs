//! The simulated kernel module and NVIDIA's programs, in one binary that acts on its own name.

mod cli;
mod elf;
mod engine;
mod module;
mod mps;
mod node;
mod root;
mod smi;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let program = PathBuf::from(env::args_os().next().unwrap_or_default());
    let result = match program.file_name().and_then(|name| name.to_str()) {
        Some(smi::PROGRAM) => return smi::run(smi::Args::parse()),
        Some(mps::CONTROL_PROGRAM) => mps::control::run(),
        Some(mps::SERVER_PROGRAM) => mps::server::run(),
        _ => cli::run(cli::Args::parse()),
    };
    result.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
