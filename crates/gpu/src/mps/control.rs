//! Commands to a running daemon.
//!
//! The control program exits 0 whatever it thinks of a command, so every reply is checked.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::process::Command;

use crate::installation::MPS_CONTROL;
use crate::programs::run;
use crate::{Error, Programs};

#[derive(Clone, Debug)]
pub struct MpsControl {
    programs: Arc<Programs>,
    pipe_dir: PathBuf,
}

impl MpsControl {
    pub(super) fn new(programs: Programs, pipe_dir: &Path) -> Self {
        Self {
            programs: Arc::new(programs),
            pipe_dir: pipe_dir.into(),
        }
    }

    /// Ends the GPU work of each client whose PID is `chosen`, after which it can be killed without
    /// harm to the others. Returns those PIDs.
    pub async fn terminate_clients(&self, chosen: impl Fn(u32) -> bool) -> Result<Vec<u32>, Error> {
        let Some(server) = self.server().await? else {
            return Ok(Vec::new());
        };
        let clients = self.send(&format!("get_client_list {server}")).await?;
        let clients = clients
            .split_whitespace()
            .filter_map(|pid| pid.parse().ok());
        let mut terminated = Vec::new();
        for client in clients.filter(|client| chosen(*client)) {
            // Any other reply means that the client has left by itself.
            if self
                .send(&format!("terminate_client {server} {client}"))
                .await?
                == "0"
            {
                terminated.push(client);
            }
        }
        Ok(terminated)
    }

    /// The server's PID. There is at most one.
    pub(super) async fn server(&self) -> Result<Option<i32>, Error> {
        let servers = self.send("get_server_list").await?;
        Ok(servers
            .lines()
            .next()
            .and_then(|pid| pid.trim().parse().ok()))
    }

    /// The server's status. Driver 535 does not know this command, and its reply says so instead.
    pub(super) async fn status(&self, server: i32) -> Result<String, Error> {
        self.send(&format!("get_server_status {server}")).await
    }

    pub(super) async fn expect(&self, command: &str, replies: &[String]) -> Result<(), Error> {
        match self.send(command).await? {
            reply if replies.contains(&reply) => Ok(()),
            reply => Err(Error::MpsRejected {
                command: command.into(),
                reply,
            }),
        }
    }

    pub(super) async fn send(&self, command: &str) -> Result<String, Error> {
        run(self.program()?, command, &format!("{command}\n")).await
    }

    pub(super) fn program(&self) -> Result<Command, Error> {
        let mut command = self.programs.command(MPS_CONTROL)?;
        command.env("CUDA_MPS_PIPE_DIRECTORY", &self.pipe_dir);
        Ok(command)
    }
}
