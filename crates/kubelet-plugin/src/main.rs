#![forbid(unsafe_code)]

use aliquot_kubelet_plugin::Args;
use clap::Parser;

// The plugin mostly waits, and one thread keeps it small. What blocks has threads of its own.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    aliquot_kubelet_plugin::run(Args::parse()).await
}
