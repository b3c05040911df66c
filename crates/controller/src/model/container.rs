use aliquot_api::Bytes;
use aliquot_dialect::CONTAINER_LIMITS;
use k8s_openapi::api::core::v1::{self as core, PodSpec};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    number: i32,
    protocol: String,
    /// `None` stands for all of the node's addresses.
    address: Option<String>,
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        let addresses = self.address.as_ref().zip(other.address.as_ref());
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && addresses.is_none_or(|(ours, theirs)| ours == theirs)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: String,
    /// `None` if it is left to the image.
    pub user: Option<u32>,
    /// The size limit of the volume that it mounts at `/dev/shm`.
    pub shm: Option<Bytes>,
    /// It runs for as long as its pod, and its spec holds it to less than its request has.
    pub has_own_limits: bool,
    claims: Vec<core::ResourceClaim>,
}

impl Container {
    /// Whether it gets the devices of `request`, in the claim that it knows as `alias`.
    pub fn names(&self, alias: &str, request: &str) -> bool {
        self.claims.iter().any(|claim| {
            let named = claim.request.as_deref().unwrap_or_default();
            claim.name == alias && (named.is_empty() || named == request)
        })
    }
}

pub fn all_containers(spec: &PodSpec) -> impl Iterator<Item = &core::Container> {
    (spec.init_containers.iter().flatten()).chain(&spec.containers)
}

/// Those of the containers that run for as long as the pod does.
pub(super) fn host_ports(spec: &PodSpec) -> Box<[HostPort]> {
    let init = spec.init_containers.iter().flatten();
    let sidecars = init.filter(|init| init.restart_policy.as_deref() == Some("Always"));
    let ports = (sidecars.chain(&spec.containers)).flat_map(|c| c.ports.iter().flatten());
    let on_host = ports.filter_map(|port| {
        Some(HostPort {
            number: port.host_port.filter(|number| *number > 0)?,
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            address: (port.host_ip.clone()).filter(|ip| !ip.is_empty() && ip != "0.0.0.0"),
        })
    });
    on_host.collect()
}

pub(super) fn reads_gpu(spec: &PodSpec) -> bool {
    let variables = all_containers(spec).flat_map(|container| container.env.iter().flatten());
    variables
        .filter_map(|variable| variable.value_from.as_ref()?.field_ref.as_ref())
        .any(|field| aliquot_dialect::reads_gpu_annotation(&field.field_path))
}

pub(super) fn containers(spec: &PodSpec, pod_user: Option<u32>) -> Box<[Container]> {
    let inits = spec.init_containers.as_ref().map_or(0, Vec::len);
    let containers = all_containers(spec)
        .enumerate()
        .filter_map(|(at, container)| {
            let lasts = at >= inits || container.restart_policy.as_deref() == Some("Always");
            let mut env = container.env.iter().flatten();
            let claims = container.resources.as_ref()?.claims.clone()?;
            let context = container.security_context.as_ref();
            Some(Container {
                name: container.name.clone(),
                user: uid(context.and_then(|it| it.run_as_user)).or(pod_user),
                shm: shm_limit(spec, container),
                has_own_limits: lasts && env.any(|variable| variable.name == CONTAINER_LIMITS),
                claims,
            })
        });
    containers.collect()
}

fn shm_limit(spec: &PodSpec, container: &core::Container) -> Option<Bytes> {
    let mut mounts = container.volume_mounts.iter().flatten();
    let mount = mounts.find(|mount| mount.mount_path.trim_end_matches('/') == "/dev/shm")?;
    let mut volumes = spec.volumes.iter().flatten();
    let volume = volumes.find(|volume| volume.name == mount.name)?;
    let limit = volume.empty_dir.as_ref()?.size_limit.as_ref()?;
    limit.0.parse().ok()
}

pub(super) fn uid(run_as_user: Option<i64>) -> Option<u32> {
    run_as_user?.try_into().ok()
}
