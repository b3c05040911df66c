//! Calls the plugin's own DRA service as the kubelet does. Connecting alone would prove little,
//! since the kernel accepts connections for a server that is stuck.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use axum::http::Request;
use prost::bytes::Bytes;
use tokio::net::UnixStream;

use super::proto::dra::dra_plugin_server::SERVICE_NAME;

/// This is shorter than the timeouts of the kubelet's probes.
const TIMEOUT: Duration = Duration::from_secs(2);

/// gRPC's frame for a message with no fields: not compressed, and of length 0.
const NO_CLAIMS: Bytes = Bytes::from_static(&[0; 5]);

/// Asks the service at `socket` to prepare an empty list of claims.
pub async fn ping(socket: &Path) -> anyhow::Result<()> {
    let exchange = async {
        let stream = UnixStream::connect(socket).await?;
        let (client, connection) = h2::client::handshake(stream).await?;
        tokio::select! {
            answered = prepare_nothing(client) => answered,
            _ = connection => bail!("the connection was closed"),
        }
    };
    let answer = tokio::time::timeout(TIMEOUT, exchange).await;
    answer.context("the DRA service does not answer")?
}

async fn prepare_nothing(mut client: h2::client::SendRequest<Bytes>) -> anyhow::Result<()> {
    let uri = format!("http://localhost/{SERVICE_NAME}/NodePrepareResources");
    let request = Request::post(uri).header("content-type", "application/grpc");
    let (response, mut body) = client.send_request(request.body(())?, false)?;
    body.send_data(NO_CLAIMS, true)?;
    // A call that fails has a status, and no message.
    let message = response.await?.into_body().data().await;
    message.context("the DRA service refuses calls")??;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;
    use tokio_stream::wrappers::UnixListenerStream;
    use tonic::transport::Server;
    use tonic::{Request, Response, Status};

    use super::super::proto::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
    use super::super::proto::dra::{Claims, PrepareResults, UnprepareResults};
    use super::*;

    enum Service {
        Sound,
        Failing,
        Stuck,
    }

    #[tonic::async_trait]
    impl DraPlugin for Service {
        async fn node_prepare_resources(
            &self,
            _: Request<Claims>,
        ) -> Result<Response<PrepareResults>, Status> {
            match self {
                Self::Sound => Ok(Response::new(PrepareResults::default())),
                Self::Failing => Err(Status::internal("broken")),
                Self::Stuck => std::future::pending().await,
            }
        }

        async fn node_unprepare_resources(
            &self,
            _: Request<Claims>,
        ) -> Result<Response<UnprepareResults>, Status> {
            unreachable!("a ping unprepares nothing")
        }
    }

    async fn ping_of(service: Service) -> Result<(), String> {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("dra.sock");
        let calls = UnixListenerStream::new(UnixListener::bind(&socket).unwrap());
        tokio::spawn(Server::builder().serve_with_incoming(DraPluginServer::new(service), calls));
        ping(&socket).await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn only_a_service_that_carries_a_call_out_passes() {
        assert_eq!(ping_of(Service::Sound).await, Ok(()));
        assert!(ping_of(Service::Failing).await.is_err());
        assert_eq!(
            ping_of(Service::Stuck).await.unwrap_err(),
            "the DRA service does not answer"
        );
    }
}
