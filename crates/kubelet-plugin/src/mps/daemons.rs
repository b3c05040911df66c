//! Starts and stops MPS daemons from the plugin's side. Each step can run twice.

use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_api::Bytes;
use aliquot_gpu::MpsPlan;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Client;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::deployments::{Deployments, Obstacle, deployment_name};
use super::dir::{DaemonDir, Devices};
use super::protocol::{Clients, Command, State, ask};
use super::template::Template;
use crate::error::{Error, already_gone};
use crate::system::calls::blocking;

/// How often to try the socket of a supervisor whose pod is starting.
const DIAL_INTERVAL: Duration = Duration::from_millis(2);

/// How often to ask Kubernetes whether that pod has failed. Most start before the first time.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Daemons {
    deployments: Deployments,
    dirs: PathBuf,
    template: Result<Template, String>,
    /// The Node that owns the daemons' Deployments, while it exists.
    owner: watch::Sender<Option<OwnerReference>>,
}

impl Daemons {
    pub fn new(
        client: Client,
        namespace: &str,
        dirs: PathBuf,
        template: Result<Template, String>,
    ) -> Self {
        Self {
            deployments: Deployments::new(client, namespace),
            dirs,
            template,
            owner: watch::Sender::default(),
        }
    }

    /// The Node owns each daemon, since no plugin may be left to delete it once the Node is gone.
    /// No daemon is made without a Node, because the garbage collector would delete it at once.
    pub fn set_owner(&self, node: Option<OwnerReference>) {
        self.owner.send_replace(node);
    }

    pub fn dir(&self, id: &str) -> DaemonDir {
        DaemonDir(self.dirs.join(id))
    }

    /// Creates the daemon's Deployment, without waiting for its pod. A running daemon is left as it
    /// is, even if the template has changed.
    pub async fn launch(
        &self,
        id: &str,
        scope: &str,
        plan: &MpsPlan,
        driver_root: &Path,
    ) -> Result<(), Error> {
        if UnixStream::connect(self.dir(id).socket()).await.is_ok() {
            return Ok(());
        }

        let template = self
            .template
            .as_ref()
            .map_err(|problem| failure(id, problem.clone()))?;
        let mut deployment = template.render(id, scope, plan, &self.dir(id), driver_root)?;
        let owner = self.owner.borrow().clone().ok_or(Error::NoNode)?;
        deployment.metadata.owner_references = Some(vec![owner]);
        let refusal = self.deployments.create(&deployment).await?;
        refusal.map_or(Ok(()), |reason| Err(failure(id, reason)))
    }

    /// Tells the supervisor what to run. The supervisor waits until it has been told.
    pub async fn instruct(
        &self,
        id: &str,
        plan: MpsPlan,
        devices: Devices,
        shm_size: Bytes,
    ) -> Result<(), Error> {
        let dir = self.dir(id);
        blocking(move || dir.create(&plan, &devices, shm_size)).await
    }

    /// Learns that the daemon is ready from its supervisor, which knows long before Kubernetes does.
    pub async fn wait_until_ready(&self, id: &str, deadline: Instant) -> Result<(), Error> {
        let socket = self.dir(id).socket();
        let answer = async {
            loop {
                match ask(&socket, Command::Wait).await {
                    Ok(State::Ready) => return Ok(()),
                    Ok(State::Failed(reason)) => return Err(failure(id, reason)),
                    _ => sleep(DIAL_INTERVAL).await,
                }
            }
        };
        let mut delay = "its pod has not started".to_owned();
        let obstacle = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                match self.deployments.obstacle(id).await {
                    Ok(Some(Obstacle::Permanent(reason))) => return failure(id, reason),
                    Ok(Some(Obstacle::Transient(reason))) => delay = reason,
                    Ok(None) | Err(_) => {}
                }
            }
        };
        tokio::select! {
            ready = answer => return ready,
            error = obstacle => return Err(error),
            () = tokio::time::sleep_until(deadline) => {}
        }
        Err(failure(id, format!("it was not ready in time: {delay}")))
    }

    /// Returns once the daemon is not serving its clients, with the reason.
    pub async fn failure(&self, id: &str) -> String {
        match ask(&self.dir(id).socket(), Command::Watch).await {
            Ok(State::Restarting(reason) | State::Failed(reason)) => reason,
            _ => format!("the pod of MPS daemon {} stopped", deployment_name(id)),
        }
    }

    /// Ends the GPU work of a pod's or a container's clients. A daemon that does not answer has none.
    pub async fn terminate(&self, id: &str, cgroup: &str, clients: Clients) {
        let (socket, cgroup) = (self.dir(id).socket(), cgroup.to_owned());
        let terminate = ask(&socket, Command::Terminate { cgroup, clients });
        let _ = timeout(STOP_TIMEOUT, terminate).await;
    }

    /// Restarts an idle daemon in its pod, with nothing of its clients' left. Returns whether it did.
    pub async fn reset(&self, id: &str) -> bool {
        let answer = timeout(STOP_TIMEOUT, ask(&self.dir(id).socket(), Command::Reset)).await;
        matches!(answer, Ok(Ok(_)))
    }

    /// Shrinks the tmpfs after claims have left, unless their files still fill it.
    pub async fn shrink(&self, id: &str, shm_size: Bytes) {
        let dir = self.dir(id);
        let _ = blocking(move || dir.resize(shm_size)).await;
    }

    /// Returns once the daemon has let go of its GPUs and cannot start again.
    pub async fn stop(&self, id: &str) -> Result<(), Error> {
        let dir = self.dir(id);
        let removed = tokio::fs::remove_file(dir.plan())
            .await
            .or_else(already_gone);
        removed.map_err(Error::io("remove", dir.plan()))?;
        // A call that fails is fine: without a supervisor there is no daemon.
        let stopped = timeout(STOP_TIMEOUT, ask(&dir.socket(), Command::Stop)).await;
        self.deployments.delete(id).await?;
        if stopped.is_err() {
            return Err(failure(id, "it does not stop".into()));
        }
        blocking(move || dir.remove()).await
    }

    /// Stops each daemon that has a pod on `node`, and whose ID is `chosen`.
    pub async fn stop_all(&self, node: &str, chosen: impl Fn(&str) -> bool) -> Result<(), Error> {
        for id in self.deployments.on_node(node).await? {
            if chosen(&id) {
                self.stop(&id).await?;
            }
        }
        Ok(())
    }
}

fn failure(id: &str, reason: String) -> Error {
    Error::Daemon {
        name: deployment_name(id),
        reason,
    }
}
