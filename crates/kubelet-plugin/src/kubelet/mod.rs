//! The gRPC services that the kubelet calls: [`registration`], [`claims`] and [`health`].

mod claims;
mod health;
mod ping;
mod proto;
mod registration;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use aliquot_api::Inventory;
use anyhow::Context;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;

use self::claims::Dra;
use self::health::HealthStream;
pub use self::ping::ping;
use self::proto::dra::dra_plugin_server::DraPluginServer;
use self::proto::registration::registration_server::RegistrationServer;
use self::proto::{v1, v1alpha1};
use self::registration::Registrar;
pub use self::registration::Registration;
use crate::args::Args;
use crate::counters::Counters;
use crate::error::{Error, already_gone};
use crate::host::HostMachine;
use crate::node::Node;

/// Serves both sockets, and removes them when dropped.
pub async fn serve(
    args: &Args,
    node: Arc<Node<HostMachine>>,
    inventory: watch::Receiver<Inventory>,
    counters: Counters,
    registration: Registration,
) -> anyhow::Result<()> {
    // The DRA socket comes first, because the kubelet dials it as soon as it sees the other.
    let [dra_path, registration_path] = args.sockets();
    let (dra_socket, dra_calls) = Socket::bind(dra_path)?;
    let (_socket, calls) = Socket::bind(registration_path)?;

    let pool = args.node_name.clone();
    let health = HealthStream {
        inventory,
        pool: pool.clone(),
    };
    let dra = Server::builder()
        .add_service(DraPluginServer::new(Dra {
            node,
            pool,
            counters,
        }))
        .add_service(
            v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health.clone()),
        )
        .add_service(v1::dra_resource_health_server::DraResourceHealthServer::new(health));
    let endpoint = dra_socket.0.display().to_string();
    let registrar = RegistrationServer::new(Registrar {
        endpoint,
        registration,
    });
    tokio::try_join!(
        dra.serve_with_incoming(dra_calls),
        Server::builder().serve_with_incoming(registrar, calls),
    )
    .context("cannot serve the kubelet")?;
    Ok(())
}

struct Socket(PathBuf);

impl Socket {
    fn bind(path: PathBuf) -> Result<(Self, UnixListenerStream), Error> {
        let listener = (fs::remove_file(&path).or_else(already_gone))
            .and_then(|()| UnixListener::bind(&path))
            .map_err(Error::io("listen on", &path))?;
        Ok((Self(path), UnixListenerStream::new(listener)))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A failure is harmless, because the next start replaces a socket that is left.
        let _ = fs::remove_file(&self.0);
    }
}
