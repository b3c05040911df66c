#![forbid(unsafe_code)]

use std::time::Duration;

use aliquot_kubelet_plugin::Args;
use clap::Parser;

/// Idle threads take turns at the periodic calls to the driver. With tokio's default of 10 s, every
/// thread that a burst of pods had started would be used again in time, and would never exit.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(250);

/// How long running calls may delay the exit. A call to the driver may never return.
const LAST_CALLS: Duration = Duration::from_secs(2);

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    // The plugin mostly waits, and one thread keeps it small. Blocking calls get their own threads.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(IDLE_THREAD_LIFE)
        .build()?;
    let result = runtime.block_on(aliquot_kubelet_plugin::run(args));
    runtime.shutdown_timeout(LAST_CALLS);
    result
}
