//! Translates a pod with GPU limits into the same pod naming a claim, and that claim.

use aliquot_api::{Bytes, DRIVER, Memory, Strategy};
use serde_json::{Map, Value, json};

use crate::annotations::PodConfig;
use crate::booking::{Container, strategy_of};
use crate::classes::Classes;
use crate::gpu_request::GpuRequest;
use crate::pod::{self, Role, text};
use crate::requests::Plan;
use crate::{Dialect, Dialects, InvalidPod};

#[derive(Debug)]
pub struct Translation {
    pub pod: Value,
    /// The spec of a ResourceClaim.
    pub claim: Value,
    /// The pod's settings that no longer have any effect.
    pub losses: Vec<String>,
    /// What was taken out of each container, init containers first.
    pub(crate) taken: Vec<Option<Taken>>,
}

/// A container's limits in one dialect.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Taken {
    pub dialect: String,
    pub limits: Map<String, Value>,
    /// The classes that those limits name.
    #[serde(default, skip_serializing_if = "Classes::is_empty")]
    pub classes: Classes,
}

impl Translation {
    /// The resource names that were taken out of its containers.
    pub fn resources(&self) -> impl Iterator<Item = &String> {
        self.taken
            .iter()
            .flatten()
            .flat_map(|taken| taken.limits.keys())
    }
}

/// What has been read from one container.
struct Reading<'a> {
    role: Role,
    spoken: Option<(&'a Dialect, Taken)>,
    gpu_requests: Vec<GpuRequest>,
}

impl<'a> Reading<'a> {
    fn new(
        role: Role,
        container: &Value,
        dialects: &[(&str, &'a Dialect)],
        losses: &mut Vec<String>,
    ) -> Result<Self, InvalidPod> {
        let name = text(&container["name"]);
        let refuse = |problem| InvalidPod::Container {
            container: name.clone(),
            problem,
        };
        check_spelling(container, dialects).map_err(refuse)?;
        let spoken = dialects.iter().filter_map(|(name, dialect)| {
            // A class may have a name that the chosen dialect has too. The dialect comes first.
            let limits = pod::amounts(container, |resource| {
                let owner = dialects.iter().find(|(_, one)| one.has_name(resource));
                owner.is_some_and(|(owner, _)| owner == name)
            });
            let taken = Taken {
                dialect: name.to_string(),
                classes: dialect.classes_in(&limits),
                limits,
            };
            (!taken.limits.is_empty()).then_some((*dialect, taken))
        });
        // A container may have zeros in the other dialect, which were left there for a LimitRange.
        let (asking, silent): (Vec<_>, Vec<_>) =
            spoken.partition(|(_, taken)| !taken.limits.values().all(pod::is_zero));
        let speaks_both = asking.len() > 1;
        let spoken = asking.into_iter().chain(silent).next();
        let mut gpu_requests = Vec::new();
        if let Some((dialect, taken)) = &spoken {
            if speaks_both {
                let problem = format!("use {}'s resource names or ours, not both", taken.dialect);
                return Err(refuse(problem));
            }
            let ignored = dialect.ignored.iter();
            for resource in ignored.filter(|resource| taken.limits.contains_key(*resource)) {
                losses.push(format!(
                    "container {name}: {resource} has no counterpart in Aliquot"
                ));
            }
            dialect.check_class_requests(container).map_err(refuse)?;
            gpu_requests = dialect.read(&taken.limits).map_err(refuse)?;
        }
        Ok(Self {
            role,
            spoken,
            gpu_requests,
        })
    }

    fn dialect(&self) -> Option<&'a Dialect> {
        self.spoken.as_ref().map(|(dialect, _)| *dialect)
    }

    fn share_as_named(&mut self, annotations: &Value) -> Result<(), InvalidPod> {
        if let Some(dialect) = self.dialect()
            && let Some(strategy) = dialect.named_strategy(annotations)?
        {
            self.gpu_requests
                .iter_mut()
                .for_each(|gpu_request| gpu_request.share_by(strategy));
        }
        Ok(())
    }

    fn container(&self, written: &Value, pod: &Value) -> Container<'_> {
        let user = |of: &Value| of["securityContext"]["runAsUser"].as_u64();
        Container {
            role: self.role,
            gpu_requests: &self.gpu_requests,
            user: user(written).or(user(&pod["spec"])).unwrap_or(0),
            has_other_claims: pod::items(&written["resources"]["claims"]).count() > 0,
        }
    }

    /// The memory that it asks for by size, on one GPU.
    fn size(&self) -> Bytes {
        match self
            .gpu_requests
            .first()
            .and_then(|gpu_request| gpu_request.memory)
        {
            Some(Memory::Size(size)) => size,
            _ => Bytes::ZERO,
        }
    }

    fn rewrite(
        &self,
        container: &mut Value,
        claims: impl Iterator<Item = Value>,
        own_limits: Option<Value>,
        pod_size: Bytes,
    ) -> Result<(), InvalidPod> {
        let Some(dialect) = self.dialect() else {
            return Ok(());
        };
        pod::remove_amounts(container, |resource, _| dialect.has_name(resource));
        if self.gpu_requests.is_empty() {
            return Ok(());
        }
        pod::list(&mut container["resources"], "claims")?.extend(claims);
        // These variables go first, so that the container's own can refer to them.
        let env = dialect.env(self.size(), pod_size.max(self.size()));
        let is_new = |entry: &Value| pod::named(&container["env"], &text(&entry["name"])).is_none();
        let env = Vec::from_iter(env.filter(is_new).chain(own_limits));
        if !env.is_empty() {
            pod::list(container, "env")?.splice(..0, env);
        }
        Ok(())
    }
}

impl Dialects {
    /// Reads the short form, and `dialect` beside it, in a pod or a pod template. `reference` is the
    /// entry of `spec.resourceClaims` by which the pod is to name its claim.
    ///
    /// `None` if the pod asks for no GPU in those words.
    pub fn translate(
        &self,
        pod: &Value,
        dialect: Option<&str>,
        reference: &Value,
    ) -> Result<Option<Translation>, InvalidPod> {
        self.translate_as_named(pod, dialect, reference, None)
    }

    /// `names` are those of each container's requests, in a pod that exists and cannot be changed.
    pub(crate) fn translate_as_named(
        &self,
        pod: &Value,
        dialect: Option<&str>,
        reference: &Value,
        names: Option<&[Vec<String>]>,
    ) -> Result<Option<Translation>, InvalidPod> {
        let dialects = self.spoken(dialect)?;
        let mut losses = Vec::new();
        let mut readings = pod::containers(pod)
            .map(|(role, container)| Reading::new(role, container, &dialects, &mut losses))
            .collect::<Result<Vec<_>, _>>()?;
        if readings
            .iter()
            .all(|reading| reading.gpu_requests.is_empty())
        {
            return Ok(None);
        }
        for reading in &mut readings {
            reading.share_as_named(&pod["metadata"]["annotations"])?;
        }
        let alias = text(&reference["name"]);
        if pod::named(&pod["spec"]["resourceClaims"], &alias).is_some() {
            return Err(InvalidPod::AliasTaken(alias));
        }

        // Pod-wide settings are read in the other system's dialect, if any container uses it.
        let taken = readings.iter().map(|r| Some(r.spoken.as_ref()?.1.clone()));
        let taken = Vec::from_iter(taken);
        let is_spoken = |name: &str| taken.iter().flatten().any(|taken| taken.dialect == name);
        let leading = dialects.iter().find(|(name, _)| is_spoken(name));
        let (_, leading) = leading.expect("some container asks for a GPU");
        let pod_config = leading.pod_config(&pod["metadata"]["annotations"], &mut losses)?;
        let containers = readings.iter().zip(pod::containers(pod));
        let containers =
            Vec::from_iter(containers.map(|(reading, (_, one))| reading.container(one, pod)));
        let strategy = leading.strategy(&pod_config);
        let mut plan = Plan::new(&containers, strategy)?;
        if let Some(names) = names
            && (names.iter().enumerate()).any(|(at, names)| *names != plan.names(&[at]))
        {
            plan = Plan::as_named(&containers, strategy, names).ok_or(InvalidPod::Misnamed)?;
        }
        let together = (0..readings.len())
            .filter(|at| readings[*at].dialect().is_some_and(|spoken| spoken.one_gpu));
        let class = leading.device_class.as_deref().unwrap_or(DRIVER);
        let claim = plan.claim(class, &pod_config, plan.names(&Vec::from_iter(together)))?;

        let mut pod = pod.clone();
        let lasting = readings.iter().filter(|reading| reading.role != Role::Init);
        let pod_size = lasting.map(Reading::size).sum();
        for (at, container) in pod::containers_mut(&mut pod).into_iter().enumerate() {
            let requests = plan.names(&[at]).into_iter();
            let claims = requests.map(|request| json!({"name": alias, "request": request}));
            readings[at].rewrite(container, claims, plan.container_limits(at), pod_size)?;
        }
        pod::list(&mut pod["spec"], "resourceClaims")?.push(reference.clone());
        leading.remove_scheduler(&mut pod);
        Ok(Some(Translation {
            pod,
            claim,
            losses,
            taken,
        }))
    }

    /// Removes the dialect's leftover limits and scheduler from a pod that [requests no
    /// GPU](Self::translate), as from a chart with a count of zero. They would keep the pod pending.
    pub fn without_limits(&self, pod: &Value, dialect: Option<&str>) -> Result<Value, InvalidPod> {
        let mut rest = pod.clone();
        // Only with no dialect chosen has the pod been read in that of its own records.
        if dialect.is_none() {
            crate::admitted::remove_claim(&mut rest);
        }
        for (_, dialect) in self.spoken(dialect)? {
            let is_own = |resource: &str| dialect.has_name(resource);
            if pod::containers(pod).any(|(_, one)| !pod::amounts(one, is_own).is_empty()) {
                for container in pod::containers_mut(&mut rest) {
                    pod::remove_amounts(container, |resource, _| is_own(resource));
                }
                dialect.remove_scheduler(&mut rest);
            }
        }
        Ok(rest)
    }
}

/// Refuses a resource in Aliquot's domain that no dialect reads. No node has one, so the pod would
/// stay pending.
fn check_spelling(container: &Value, dialects: &[(&str, &Dialect)]) -> Result<(), String> {
    let is_ours = |name: &str| name.starts_with("aliquot.dev/");
    let known = dialects.iter().flat_map(|(_, dialect)| dialect.names());
    let known = Vec::from_iter(known.filter(|name| is_ours(name)));
    let unknown = pod::amounts(container, |name| {
        is_ours(name) && !dialects.iter().any(|(_, dialect)| dialect.has_name(name))
    });
    match unknown.iter().find(|(_, amount)| !pod::is_zero(amount)) {
        Some((name, _)) => Err(format!("there is no {name}; use {}", known.join(", "))),
        None => Ok(()),
    }
}

impl Dialect {
    /// The strategy for the pod's bookings. A dialect's own DeviceClass may choose MPS, so MPS is
    /// then assumed, since its rules for sharing a booking are safe for the other strategies too.
    fn strategy(&self, pod_config: &PodConfig) -> Strategy {
        let field = |name| self.config.get(name).or(pod_config.config.get(name));
        let of_class = self.device_class.as_ref().map(|_| Strategy::Mps);
        (strategy_of(field).or(of_class)).unwrap_or(Strategy::TimeSlicing)
    }

    fn remove_scheduler(&self, pod: &mut Value) {
        if self.has_scheduler(&text(&pod["spec"]["schedulerName"]))
            && let Some(spec) = pod["spec"].as_object_mut()
        {
            spec.shift_remove("schedulerName");
        }
    }
}
