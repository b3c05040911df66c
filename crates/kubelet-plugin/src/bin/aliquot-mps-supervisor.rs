#![forbid(unsafe_code)]

use aliquot_kubelet_plugin::supervisor::{self, Args};
use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    supervisor::run(Args::parse()).await
}
