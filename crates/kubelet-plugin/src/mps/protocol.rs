//! What the plugin and a supervisor say to each other: one line of JSON each way.
//!
//! A daemon outlives an upgrade of the plugin, so later plugins must keep speaking this.

use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answered once the state is neither `Starting` nor `Restarting`.
    Wait,
    /// Answered once the state is not `Ready`.
    Watch,
    /// Answered once the GPU work of some clients of the pod or container with this ID has ended.
    Terminate { cgroup: String, clients: Clients },
    /// Answered once the daemon has exited and its clients' files are gone. A new one then starts.
    Reset,
    /// Answered once the daemon and its server have exited, for good.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Clients {
    /// The clients that neither catch, ignore nor block SIGTERM.
    #[serde(rename = "Unprepared")]
    WithoutHandler,
    All,
    /// Those that die with the process of this PID. Only a supervisor that lets clients borrow knows
    /// this.
    Process(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Starting,
    Ready,
    /// It was ready, and then failed for this reason.
    Restarting(String),
    Failed(String),
    Stopped,
}

/// Fails if no supervisor listens on `socket`, or if it exits before it answers.
pub async fn ask(socket: &Path, command: Command) -> io::Result<State> {
    let mut stream = UnixStream::connect(socket).await?;
    send(&mut stream, &command).await?;
    receive(&mut stream).await
}

pub async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    stream.write_all(line.as_bytes()).await
}

pub async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}
