//! One JSON message a line over a Unix socket, of either the stream or the packet kind.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Serialize, de::DeserializeOwned};

/// A packet socket discards whatever one read leaves over, so the buffer holds any message whole.
const LONGEST_MESSAGE: usize = 64 << 10;

pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::with_capacity(LONGEST_MESSAGE, socket))
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    /// The other end's PID and UID, as this process's namespaces see them.
    pub fn peer(&self) -> io::Result<(u32, u32)> {
        let peer = getsockopt(self.socket(), PeerCredentials)?;
        Ok((peer.pid().cast_unsigned(), peer.uid()))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_str(&line)?)
    }

    pub fn call<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> io::Result<T> {
        self.send(message)?;
        self.receive()
    }

    pub fn wait_until_closed(&mut self) {
        // A reset connection is as closed as one that ended cleanly.
        let _ = io::copy(&mut self.0, &mut io::sink());
    }
}
