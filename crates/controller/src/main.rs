#![forbid(unsafe_code)]

use aliquot_controller::Args;
use clap::Parser;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    aliquot_controller::run(Args::parse()).await
}
