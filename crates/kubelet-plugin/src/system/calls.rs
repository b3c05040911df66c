//! Calls that leave the plugin's one thread: to the API server, and to what blocks.

use std::time::Duration;

use backon::ExponentialBuilder;
use kube::runtime::watcher::ExponentialBackoff;

use crate::error::Error;

const API_TIMEOUT: Duration = Duration::from_secs(10);

/// A failing watch pauses for up to 10 s, jitter included. kube's default grows to a minute, and
/// would leave the node blind for that long after the API server is back.
pub fn watch_backoff() -> ExponentialBackoff {
    let pauses = ExponentialBuilder::new().with_max_delay(Duration::from_secs(5));
    pauses.with_jitter().without_max_times().into()
}

/// Makes one call to the API server, with a deadline.
pub async fn call_api<T>(
    action: &'static str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    let source = match tokio::time::timeout(API_TIMEOUT, call).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(kube::Error::Api(status))) => status.message.into(),
        Ok(Err(error)) => error.into(),
        Err(elapsed) => elapsed.into(),
    };
    Err(Error::Kubernetes { action, source })
}

/// Makes a call that blocks on a thread of its own. It runs to its end even if nobody waits for it.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let ended = tokio::task::spawn_blocking(call).await;
    ended.expect("blocking calls do not panic")
}
