#![forbid(unsafe_code)]

use std::time::Duration;

use aliquot_kubelet_plugin::Args;
use clap::Parser;

/// Idle threads take turns at the regular calls to the driver. Under tokio's own 10 s, all that a
/// burst of pods had started would get a turn in time, and stay.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(250);

/// How long the calls that are under way may hold the exit up. One to the driver may never return.
const LAST_CALLS: Duration = Duration::from_secs(2);

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    // The plugin mostly waits, and one thread keeps it small. What blocks has threads of its own.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(IDLE_THREAD_LIFE)
        .build()?;
    let result = runtime.block_on(aliquot_kubelet_plugin::run(args));
    runtime.shutdown_timeout(LAST_CALLS);
    result
}
