use std::path::PathBuf;

use aliquot_api::{DRIVER, HTTP_PORT};

/// Aliquot's kubelet plugin. It runs on each GPU node, as root.
#[derive(Debug, clap::Parser)]
#[command(version)]
pub struct Args {
    /// The node that this runs on.
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,

    /// The namespace for the MPS daemons' Deployments.
    #[arg(long)]
    pub namespace: String,

    /// The image for the MPS daemons: this one.
    #[arg(long)]
    pub image: String,

    /// A path on the host to search for the NVIDIA driver, before the usual ones.
    #[arg(long)]
    pub driver_root: Option<PathBuf>,

    /// Where the host's root directory is mounted.
    #[arg(long, default_value = "/host")]
    pub host_root: PathBuf,

    /// The kubelet's root directory, at the same path here as on the host.
    #[arg(long, default_value = "/var/lib/kubelet")]
    pub kubelet_root: PathBuf,

    /// Where the files of shares and MPS daemons go, at the same path here as on the host.
    #[arg(long, default_value = "/run/aliquot")]
    pub run_dir: PathBuf,

    /// Where the container runtime's CDI directory is mounted.
    #[arg(long, default_value = "/run/cdi")]
    pub cdi_dir: PathBuf,

    /// A Handlebars template for the MPS daemons' Deployments, in place of the built-in one.
    #[arg(long)]
    pub mps_template: Option<PathBuf>,

    /// How long an MPS daemon outlives its last claim, unless its GPUs are needed.
    #[arg(long, default_value_t = 10)]
    pub mps_linger_seconds: u64,

    #[command(flatten)]
    pub health: HealthRules,

    /// The port for probes and metrics.
    #[arg(long, default_value_t = HTTP_PORT)]
    pub http_port: u16,

    #[arg(long, default_value = "info")]
    pub log_level: tracing::Level,
}

#[derive(Clone, Debug, clap::Args)]
pub struct HealthRules {
    /// XIDs that say nothing against a GPU, beside the built-in ones.
    #[arg(long, value_delimiter = ',')]
    pub ignored_xids: Vec<u64>,

    /// XIDs that make a GPU unhealthy, even if they are ignored by default.
    #[arg(long, value_delimiter = ',')]
    pub fatal_xids: Vec<u64>,

    /// How long a GPU must be free of errors before it takes claims again. Each relapse doubles it.
    #[arg(long, default_value_t = 30)]
    pub recovery_seconds: u32,
}

impl Args {
    /// Holds the checkpoint and the DRA socket.
    pub(crate) fn plugin_dir(&self) -> PathBuf {
        self.kubelet_root.join("plugins").join(DRIVER)
    }

    /// Holds the CDI hook. 0.1.0 kept the shim here, and the
    /// CDI specs of its claims still name those files.
    pub(crate) fn hook_dir(&self) -> PathBuf {
        self.plugin_dir().join("shim")
    }

    /// The DRA socket and the registration socket.
    pub(crate) fn sockets(&self) -> [PathBuf; 2] {
        // The kubelet sends the second path, percent-encoded, as the HTTP/2 authority. A `%` is
        // valid there only before an `@`.
        let registration = format!("plugins_registry/{DRIVER}@reg.sock");
        [
            self.plugin_dir().join("dra.sock"),
            self.kubelet_root.join(registration),
        ]
    }

    /// Holds a directory for each MPS daemon.
    pub(crate) fn mps_dir(&self) -> PathBuf {
        self.run_dir.join("mps")
    }
}
