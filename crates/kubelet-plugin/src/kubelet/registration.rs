//! How the kubelet learns of the plugin, and whether the kubelet that runs now has.

use std::fs::File;
use std::os::unix::fs::FileExt;

use aliquot_api::DRIVER;
use tokio::sync::watch;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};
use tracing::{error, info};

use super::proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, registration_server,
};

#[derive(Clone, Default)]
pub struct Registration(watch::Sender<State>);

#[derive(Default)]
enum State {
    #[default]
    Awaited,
    Refused(String),
    /// Holds a file of the kubelet's process under `/proc`, if the plugin can see that process.
    /// Reads of it fail once the kubelet has exited, even if its PID is used again.
    Accepted(Option<File>),
}

impl Registration {
    /// A kubelet tells nobody when it exits, and the next one knows no plugin until it has asked.
    pub fn check(&self) -> Result<(), String> {
        match &*self.0.borrow() {
            State::Awaited => Err("the kubelet has not registered the plugin".into()),
            State::Refused(why) => Err(format!("the kubelet refused the plugin: {why}")),
            State::Accepted(Some(kubelet)) if kubelet.read_at(&mut [0], 0).is_err() => {
                Err("the kubelet has restarted, and has not registered the plugin again".into())
            }
            State::Accepted(_) => Ok(()),
        }
    }

    fn accept(&self, kubelet_pid: Option<i32>) {
        let kubelet = kubelet_pid.and_then(|pid| File::open(format!("/proc/{pid}/comm")).ok());
        info!(kubelet_pid, "registered with the kubelet");
        self.0.send_replace(State::Accepted(kubelet));
    }
}

pub struct Registrar {
    pub endpoint: String,
    pub registration: Registration,
}

#[tonic::async_trait]
impl registration_server::Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: [
                "v1.DRAPlugin",
                "v1.DRAResourceHealth",
                "v1alpha1.DRAResourceHealth",
            ]
            .map(String::from)
            .into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let peer = status.extensions().get::<UdsConnectInfo>();
        let kubelet_pid = peer.and_then(|peer| peer.peer_cred?.pid());
        let status = status.into_inner();
        if status.plugin_registered {
            self.registration.accept(kubelet_pid);
        } else {
            error!(
                error = status.error,
                "the kubelet refused to register the plugin"
            );
            (self.registration.0).send_replace(State::Refused(status.error));
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_registration_ends_with_the_kubelet_that_made_it() {
        let registration = Registration::default();
        assert!(registration.check().is_err());

        let mut kubelet = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        registration.accept(Some(kubelet.id().cast_signed()));
        assert_eq!(registration.check(), Ok(()));

        // `wait` closes the child's input, which makes it exit.
        kubelet.wait().unwrap();
        assert!(registration.check().unwrap_err().contains("restarted"));

        registration.accept(Some(std::process::id().cast_signed()));
        assert_eq!(registration.check(), Ok(()));
    }

    #[test]
    fn a_kubelet_in_another_pid_namespace_is_taken_at_its_word() {
        let registration = Registration::default();
        // The kernel gives 0 for a peer that the caller cannot see.
        registration.accept(Some(0));
        assert_eq!(registration.check(), Ok(()));
    }
}
