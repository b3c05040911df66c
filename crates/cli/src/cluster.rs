//! Reaches the cluster that kubectl would, with kubectl's flags.

use std::path::PathBuf;

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::completion;

/// The flags that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct Connection {
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME", add = completion::contexts())]
    context: Option<String>,
    /// The namespace, in place of the context's
    #[arg(short, long, global = true, value_name = "NAME", value_parser = name, add = completion::namespaces())]
    pub namespace: Option<String>,
    /// The user or service account to act as
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
}

impl Connection {
    /// A client whose default namespace is `--namespace`, or else the context's.
    pub async fn client(&self) -> anyhow::Result<Client> {
        Ok(self.config().await?.try_into()?)
    }

    pub async fn config(&self) -> anyhow::Result<Config> {
        let mut config = if self.kubeconfig.is_none() && self.context.is_none() {
            // Only `Config::infer` falls back on a pod's service account.
            let config = Config::infer().await;
            config.context("found no cluster; set KUBECONFIG or pass --kubeconfig")?
        } else {
            let options = KubeConfigOptions {
                context: self.context.clone(),
                ..KubeConfigOptions::default()
            };
            Config::from_custom_kubeconfig(self.kubeconfig()?, &options).await?
        };
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        if self.impersonate.is_some() {
            config.auth_info.impersonate.clone_from(&self.impersonate);
        }
        Ok(config)
    }

    pub fn kubeconfig(&self) -> anyhow::Result<Kubeconfig> {
        let file = self
            .kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        file.context("cannot read the kubeconfig")
    }
}

/// The flag `-A`, for commands about GPUs. GPUs belong to no namespace, so the flag is the default.
#[derive(clap::Args)]
pub struct Namespaces {
    /// Show all namespaces' claims, as without -n
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

impl Namespaces {
    pub fn only<'a>(&self, connection: &'a Connection) -> Option<&'a str> {
        connection
            .namespace
            .as_deref()
            .filter(|_| !self.all_namespaces)
    }
}

/// Parses an object's name, which goes into URLs and selectors as it is.
pub fn name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.len() <= 253
        && text.chars().all(is_allowed);
    is_name
        .then(|| text.to_owned())
        .ok_or("a name has up to 253 lower-case letters, digits, dashes and dots")
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.is_forbidden())
}

pub fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = object.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true))
}
