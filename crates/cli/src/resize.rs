//! `resize`: asks for another size in a claim's annotations, and waits for the answer in its status.

use std::time::Duration;

use aliquot_api::{
    Allocated, Grant, Memory, Percent, ResizeRequest, ResizeState, ResizeStatus, ShareSize,
};
use anyhow::{Context, anyhow, bail, ensure};
use clap::ArgGroup;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::cluster::{self, Connection};
use crate::{completion, output, pods};

/// The claim is polled rather than watched, so that the command needs only `get` and `patch`.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(group = ArgGroup::new("size").required(true).multiple(true))]
pub struct Args {
    /// The pod, as NAME or pod/NAME
    #[arg(value_parser = pod_name, add = completion::pods())]
    pod: String,
    /// The memory on each of its GPUs, such as 20Gi or 25%
    #[arg(long, group = "size", value_name = "SIZE")]
    memory: Option<Memory>,
    /// The percentage of each GPU's time
    #[arg(long, group = "size", value_name = "PERCENT")]
    compute: Option<Percent>,
    /// The claim, if the pod has several: its name, or what the pod calls it
    #[arg(long, value_name = "NAME", add = completion::claims())]
    claim: Option<String>,
    /// How long to wait for the answer
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    timeout: u16,
}

/// A claim that Aliquot has allocated, as it was last read.
struct Claim {
    name: String,
    version: Option<String>,
    request: ResizeRequest,
    held: Allocated,
    status: Option<ResizeStatus>,
}

fn pod_name(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        None => cluster::name(text),
        Some(("pod" | "pods" | "po", name)) => cluster::name(name),
        Some(_) => Err("name one pod, and give its namespace with -n; \
             a workload's pods are resized one at a time"),
    }
}

pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let client = connection.client().await?;
    let namespace = client.default_namespace().to_owned();
    let pod = Api::<Pod>::default_namespaced(client.clone());
    let pod = (pod.get(&args.pod).await)
        .with_context(|| format!("cannot read the pod in namespace {namespace}"))?;
    let api = Api::default_namespaced(client);
    let deadline = Instant::now() + Duration::from_secs(args.timeout.into());

    let mut before = choose(&api, &pod, args.claim.as_deref()).await?;
    let request = loop {
        let request = before.request_for(args);
        if before.annotate(&api, &request).await? {
            break request;
        }
        ensure!(Instant::now() < deadline, "the claim keeps changing");
        before = before.read_again(&api).await?;
    };

    let (name, mut pause) = (&before.name, SHORTEST_PAUSE);
    loop {
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause + pause / 4);
        let now = before.read_again(&api).await?;
        let status = now.status.as_ref().filter(|it| it.request == request);
        let is_late = Instant::now() >= deadline;
        let cause = match status.map(|it| &it.state) {
            Some(ResizeState::Done) => {
                let [old, new] = [&before, &now].map(|it| size_of(&it.held.grant));
                return output::print(&match old == new {
                    true => format!("pod/{} already has {new}", args.pod),
                    false => format!("pod/{} resized from {old} to {new}", args.pod),
                });
            }
            Some(ResizeState::InProgress { .. }) if is_late => bail!(
                "node {} has not answered; claim {name} will be resized, or not, when it does. \
                 kubectl aliquot explain shows which",
                now.held.node
            ),
            Some(ResizeState::InProgress { .. }) => continue,
            Some(ResizeState::Refused { message }) => message,
            None if now.request != request => bail!("someone else is resizing claim {name}"),
            None if is_late => {
                "the controller has not answered; see the pod's events, and kubectl aliquot explain"
            }
            None => continue,
        };
        let refusal = format!(
            "pod {} keeps {}: {cause}",
            args.pod,
            size_of(&now.held.grant)
        );
        let is_withdrawn = now.request != request
            || (now.annotate(&api, &before.standing_request()).await)
                .with_context(|| refusal.clone())?;
        if is_withdrawn {
            return Err(anyhow!(refusal));
        }
    }
}

/// The pod's only claim of Aliquot's, or the one that is `named`.
async fn choose(api: &Api<ResourceClaim>, pod: &Pod, named: Option<&str>) -> anyhow::Result<Claim> {
    let mut claims = Vec::<Claim>::new();
    for entry in pods::claims(pod) {
        if let Some(name) = pods::claim_name(pod, entry)
            && named.is_none_or(|named| named == name || named == entry.name)
            && claims.iter().all(|it| it.name != name)
        {
            claims.extend(Claim::read(api, name).await?);
        }
    }
    let pod = pod.name_any();
    let names = Vec::from_iter(claims.iter().map(|it| it.name.as_str())).join(", ");
    ensure!(
        claims.len() <= 1,
        "pod {pod} has several claims; choose one with --claim: {names}"
    );
    claims.pop().with_context(|| {
        let claim = named.map_or("no claim".into(), |name| format!("no claim {name}"));
        format!(
            "pod {pod} has {claim} that Aliquot has allocated; see kubectl aliquot explain {pod}"
        )
    })
}

impl Claim {
    /// `None` unless it exists, and Aliquot has allocated it.
    async fn read(api: &Api<ResourceClaim>, name: &str) -> anyhow::Result<Option<Self>> {
        let claim = api.get_opt(name).await;
        let claim = claim.with_context(|| format!("cannot read ResourceClaim {name}"))?;
        Ok(claim.and_then(|claim| {
            let (held, status) = Allocated::current(claim.status.as_ref()?)?;
            Some(Self {
                name: name.into(),
                version: claim.resource_version(),
                request: ResizeRequest::of(claim.annotations()),
                held,
                status,
            })
        }))
    }

    async fn read_again(&self, api: &Api<ResourceClaim>) -> anyhow::Result<Self> {
        let now = Self::read(api, &self.name).await?;
        (now.filter(|now| now.held.id == self.held.id))
            .with_context(|| format!("claim {} has given up its GPUs", self.name))
    }

    /// What the flags leave out stays as it is, even if an annotation that was refused says otherwise.
    fn request_for(&self, args: &Args) -> ResizeRequest {
        let size = match &self.status {
            Some(status) if self.held.grant.resize.is_none() => status.size,
            _ => self.request.size().unwrap_or_default(),
        };
        ResizeRequest {
            id: Some(Timestamp::now().to_string()),
            ..ResizeRequest::from(ShareSize {
                memory: args.memory.or(size.memory),
                compute: args.compute.or(size.compute),
            })
        }
    }

    /// What to go back to after a refusal. A request that had been refused would be decided again.
    fn standing_request(&self) -> ResizeRequest {
        match &self.status {
            Some(status)
                if status.request == self.request
                    && matches!(status.state, ResizeState::Refused { .. }) =>
            {
                status.size.into()
            }
            _ => self.request.clone(),
        }
    }

    /// Returns false if the claim has changed since it was read.
    async fn annotate(
        &self,
        api: &Api<ResourceClaim>,
        request: &ResizeRequest,
    ) -> anyhow::Result<bool> {
        let metadata =
            json!({"resourceVersion": self.version, "annotations": request.annotations()});
        let patch = Patch::Merge(json!({"metadata": metadata}));
        match api
            .patch_metadata(&self.name, &PatchParams::default(), &patch)
            .await
        {
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
            written => (written.map(|_| true))
                .with_context(|| format!("cannot annotate claim {}", self.name)),
        }
    }
}

/// The size of a grant on each of its GPUs, without a resize that is under way.
fn size_of(grant: &Grant) -> String {
    let grant = grant.before_resize();
    let mut sizes = Vec::from_iter(grant.bookings().map(|(_, booking)| {
        let memory = booking.managed.map_or(booking.memory, |it| it.memory);
        let (memory, compute) = (Some(Memory::Size(memory)), booking.compute);
        ShareSize { memory, compute }.to_string()
    }));
    sizes.dedup();
    sizes.join(", ")
}
