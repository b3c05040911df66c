//! Serves HTTPS and plain HTTP on one port, with a bounded number of connections.
//!
//! Plain HTTP is for the probes. The [`Guard`](crate::Guard) takes no token that came over it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::serve::Listener;
use axum_server::tls_rustls::RustlsConfig;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

/// These two bound the memory and the file descriptors that callers can tie up.
const MOST_CONNECTIONS: usize = 256;
const LONGEST_HEAD: usize = 32 << 10;

/// The first byte of a TLS handshake, which starts no HTTP request.
const HANDSHAKE: u8 = 0x16;

/// Who is at the other end. Every request has this among its extensions.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: IpAddr,
    pub uses_tls: bool,
}

/// Listens on all of the pod's addresses, whichever families it has.
pub async fn listen(port: u16) -> io::Result<TcpListener> {
    let any: [SocketAddr; 2] = [
        (Ipv6Addr::UNSPECIFIED, port).into(),
        (Ipv4Addr::UNSPECIFIED, port).into(),
    ];
    TcpListener::bind(&any[..]).await
}

/// Returns only if it cannot make its certificate.
pub async fn serve(mut listener: TcpListener, routes: Router) -> io::Result<()> {
    let tls = self_signed().await?;
    let routes = routes.with_state(());
    let mut tasks = JoinSet::new();
    let mut open: Vec<(IpAddr, AbortHandle)> = Vec::new();
    loop {
        let (stream, from) = Listener::accept(&mut listener).await;
        while tasks.try_join_next().is_some() {}
        open.retain(|(_, task)| !task.is_finished());
        // An old connection is dropped, because refusing the new one would let anyone shut the
        // kubelet's probes out.
        if open.len() >= MOST_CONNECTIONS {
            open.remove(oldest_of_the_busiest(&open)).1.abort();
        }
        let connection = accept(stream, from.ip(), tls.clone(), routes.clone());
        open.push((from.ip(), tasks.spawn(connection)));
        // A flood of connections must leave the thread to the program's other work.
        tokio::task::yield_now().await;
    }
}

/// Makes a self-signed certificate, as Kubernetes' own components do when they are given none.
async fn self_signed() -> io::Result<TlsAcceptor> {
    let made = rcgen::generate_simple_self_signed(["aliquot".into()]).map_err(io::Error::other)?;
    let (certificate, key) = (made.cert.der().to_vec(), made.signing_key.serialize_der());
    let config = RustlsConfig::from_der(vec![certificate], key).await?;
    let mut config = Arc::unwrap_or_clone(config.get_inner());
    // HTTP/2 would let one connection carry any number of requests at once.
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// The position of the first connection of the address that has the most.
fn oldest_of_the_busiest<T>(open: &[(IpAddr, T)]) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    for (address, _) in open {
        *counts.entry(address).or_default() += 1;
    }
    let newest_first = (0..open.len()).rev();
    let found = newest_first.max_by_key(|at| counts[&open[*at].0]);
    found.expect("some connection is open")
}

async fn accept(
    stream: TcpStream,
    address: IpAddr,
    tls: TlsAcceptor,
    routes: Router,
) -> io::Result<()> {
    // Nagle's algorithm would hold an answer back for 40 ms.
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    let uses_tls = first == [HANDSHAKE];
    let peer = Peer { address, uses_tls };
    match uses_tls {
        true => answer(Box::new(tls.accept(stream).await?), peer, routes).await,
        false => answer(Box::new(stream), peer, routes).await,
    }
}

/// This trait lets the programs hold one copy of the HTTP server's code for both kinds of stream.
trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn answer(stream: Box<dyn Stream>, peer: Peer, routes: Router) -> io::Result<()> {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let connection = http1::Builder::new()
        .max_buf_size(LONGEST_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    connection.await.map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_with_the_most_connections_loses_its_oldest() {
        let open = [1, 2, 3, 2, 2, 1].map(|host| (IpAddr::from([127, 0, 0, host]), ()));
        assert_eq!(oldest_of_the_busiest(&open), 1);
    }
}
