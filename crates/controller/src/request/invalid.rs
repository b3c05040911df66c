use aliquot_api::{InvalidConfig, MAX_DEVICES};
use aliquot_selector::InvalidSelector;

/// The limit on all the different selectors of one pod's claims. Kubernetes allows megabytes, which
/// would take seconds to compile.
pub(super) const MAX_CEL_KIB: usize = 64;

/// Why a pod's claims cannot be served, however much room there is.
#[derive(Debug, thiserror::Error)]
pub enum InvalidClaims {
    #[error("claim {0}: {1}")]
    Claim(String, Problem),
    #[error(
        "container {0} names an MPS request beside another GPU request, but a process can reach \
         only one MPS daemon; name one request, with the count of GPUs that it needs"
    )]
    TwoDaemons(String),
    #[error("container {0} names two shares of one GPU")]
    TwoShares(String),
    #[error(
        "container {container} runs as user {user}, but the MPS server of claim {claim} serves user \
         {served} alone; use one runAsUser, or set sharing.mpsConfig.multiUser"
    )]
    User {
        container: String,
        claim: String,
        user: u32,
        served: u32,
    },
    #[error("claim {0} is allocated on another node than the pod, or than its other claims")]
    TwoNodes(String),
    #[error("the selectors of the pod's claims come to more than {MAX_CEL_KIB} KiB")]
    TooMuchCel,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Config(#[from] InvalidConfig),
    #[error("selector: {0}")]
    Selector(#[from] InvalidSelector),
    #[error("the selectors come to more than {MAX_CEL_KIB} KiB")]
    TooMuchCel,
    #[error("DeviceClass {0}: {1}")]
    Class(String, String),
    #[error("DeviceClass {0} is not one of Aliquot's; ask for its devices in a claim of their own")]
    OtherDriver(String),
    #[error("DeviceClass {0} does not exist")]
    NoClass(String),
    #[error("capacity.requests names {0}, but a GPU's only capacity is memory")]
    Capacity(String),
    #[error("capacity.requests and the GpuConfig ask for different amounts of memory")]
    TwoSizes,
    /// The config's error starts with the field, `memory`.
    #[error("capacity.requests.{0}")]
    FixedCapacity(InvalidConfig),
    #[error("a constraint has both matchAttribute and distinctAttribute; give each its own")]
    TwoRelations,
    #[error("Aliquot does not support {0}")]
    Unsupported(&'static str),
    #[error("it asks for more than {MAX_DEVICES} GPUs")]
    TooMany,
}
