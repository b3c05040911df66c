//! Why a pod's limits cannot become a claim.

use aliquot_api::{InvalidConfig, MAX_DEVICES};

#[derive(Debug, thiserror::Error)]
pub enum InvalidPod {
    #[error("container {container}: {problem}")]
    Container { container: String, problem: String },
    #[error("annotation {annotation}: {problem}")]
    Annotation { annotation: String, problem: String },
    #[error("LimitRange {range}: {problem}")]
    LimitRange { range: String, problem: String },
    #[error("the pod's limits and annotations make an invalid GpuConfig: {0}")]
    Config(#[from] InvalidConfig),
    #[error("the pod asks for {0} GPUs or shares, but a claim holds at most {MAX_DEVICES}")]
    TooMany(u64),
    #[error("{0} of the pod's containers ask for GPUs, but at most {1} may")]
    TooManyContainers(usize, usize),
    #[error("spec.resourceClaims has an entry named {0} already; give that one another name")]
    AliasTaken(String),
    #[error("the requests that the pod's containers name do not match their recorded limits")]
    Misnamed,
    #[error(
        "the pod is a copy of one that asked for {0}, which no DeviceClass of Aliquot's has as its \
         name now"
    )]
    ClassGone(String),
    #[error(
        "Kueue charges nothing for this pod's GPUs, since its containers' {0} add up to 0; \
         write that count in each container that asks for memory or compute"
    )]
    Uncharged(String),
    #[error("there is no dialect {name:?}; there are {known}")]
    NoDialect { name: String, known: String },
    #[error("{0} is not a list")]
    NotAList(&'static str),
}
