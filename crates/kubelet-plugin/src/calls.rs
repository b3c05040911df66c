//! Calls that leave the plugin's one thread: to the API server, and to what blocks.

use std::time::Duration;

use crate::error::Error;

const API_TIMEOUT: Duration = Duration::from_secs(10);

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
