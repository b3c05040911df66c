//! `explain`: why a pod waits, or where it runs and under which limits.
//!
//! The reasons are the allocator's own, which the controller keeps in the pod's condition, and the
//! limits are in the pod's claims. So rights to one namespace are enough; more rights add the state
//! of the plugins, and the names of other tenants' pods that are waited for.

mod claims;
mod classes;
mod draw;
mod hints;
mod limits;
mod outages;
mod rollout;
mod target;
mod victims;
mod workload;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;

use self::claims::{Claims, GrantedShare};
use self::classes::OtherClasses;
use self::limits::Finding;
use self::rollout::Rollout;
use self::target::Target;
use self::workload::Workload;
use crate::cluster::Connection;
use crate::output::Output;
use crate::{completion, pods};

#[derive(clap::Args)]
pub struct Args {
    /// Its name, or a workload that it belongs to, such as deploy/web
    #[arg(add = completion::pods())]
    pod: Target,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    namespace: String,
    pod: String,
    /// The workload that was asked about.
    workload: Option<Workload>,
    /// Parts of Aliquot that do not work. No other reason can be trusted while there is one.
    outages: Vec<String>,
    state: State,
    node: Option<String>,
    /// The message's reason in one word, as in a condition.
    reason: Option<String>,
    message: Option<String>,
    /// The pods that have yet to leave the node where room is being made.
    leaving: Vec<String>,
    /// Likely mistakes in the manifest, or what to request instead.
    hints: Vec<String>,
    rollout: Option<Rollout>,
    shares: Vec<GrantedShare>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum State {
    /// The pod requests nothing from Aliquot.
    NoClaims,
    Waiting,
    /// The pod has its GPUs, but is not running yet.
    Starting,
    Running,
    Ending,
    Ended,
}

pub async fn run(args: &Args, connection: &Connection) -> anyhow::Result<()> {
    let client = connection.client().await?;
    let (pod, workload) = args.pod.read(&client).await?;
    let claims = claims::read(&client, &pod).await?;
    let classes = claims.unallocated_classes.clone();
    let mut explanation = Explanation::new(&pod, claims);
    explanation.workload = workload;
    if matches!(explanation.state, State::NoClaims | State::Starting) && pods::node(&pod).is_none()
    {
        if let Some(finding) = limits::find(&client, &pod).await {
            explanation.note_limits(finding);
        }
        let other_classes = classes::other_classes(&client, &limits::class_names(&pod)).await;
        explanation.note_class_limits(other_classes);
    }
    if !matches!(explanation.state, State::NoClaims | State::Ended) {
        explanation.outages = outages::find(&client, explanation.node.as_deref()).await;
    }
    match (explanation.state, explanation.reason.as_deref()) {
        (_, Some("NoRoom" | "OverQuota")) => explanation.rollout = Rollout::of(&client, &pod).await,
        (_, Some("OverBudget")) => {
            explanation.hints.extend(hints::budget_left(&client).await);
            explanation.rollout = Rollout::of(&client, &pod).await;
        }
        (_, Some("Unanswered" | "InvalidClaim")) => {
            let other_classes = classes::other_classes(&client, &classes).await;
            explanation.note_classes(&pod, other_classes, classes.len());
        }
        (_, Some("NoClaim")) => {
            let is_failure = |reason: &str| reason == "FailedResourceClaimCreation";
            (explanation.hints).extend(pods::last_warning(&client, &pod, is_failure).await);
        }
        (_, Some("Preempting")) => explanation.leaving = victims::find(&client, &pod).await,
        // The kubelet reports a claim that it cannot prepare only in an event.
        (State::Starting, _) if pods::node(&pod).is_some() => {
            let warning = pods::last_warning(&client, &pod, |reason| {
                reason.starts_with("Failed") && reason != "FailedScheduling"
            });
            explanation.message = warning.await.or(explanation.message);
        }
        _ => {}
    }
    args.output.show(&explanation, draw::draw)
}

impl Explanation {
    fn new(pod: &Pod, claims: Claims) -> Self {
        let is_unallocated = !claims.unallocated_classes.is_empty();
        let said =
            |reason: &str, message: String| (State::Waiting, Some(reason.into()), Some(message));
        let (state, reason, message) = match (pods::phase(pod), pods::refusal(pod)) {
            ("Succeeded" | "Failed", _) => (State::Ended, None, None),
            _ if pod.metadata.deletion_timestamp.is_some() => (State::Ending, None, None),
            ("Pending", _) if !claims.missing.is_empty() => {
                said("NoClaim", claims.missing.join(". "))
            }
            ("Pending", Some(refusal)) if is_unallocated || is_missed(pod) => (
                State::Waiting,
                refusal.reason.clone(),
                refusal.message.clone(),
            ),
            ("Pending", _) if is_unallocated => said("Unanswered", unanswered(pod)),
            _ if claims.granted.is_empty() => (State::NoClaims, None, None),
            ("Pending", _) => (State::Starting, None, untried(pod).or(pods::trouble(pod))),
            _ => (State::Running, None, None),
        };
        let granted_on = claims.granted.first().map(|granted| granted.node.as_str());
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            workload: None,
            leaving: Vec::new(),
            outages: Vec::new(),
            state,
            node: pods::node(pod).or(granted_on).map(Into::into),
            reason,
            message,
            hints: claims.hints,
            rollout: None,
            shares: claims.granted,
        }
    }

    fn note_limits(&mut self, finding: Finding) {
        match finding {
            Finding::Stuck(cause) => self.waits_for("NoClaim", cause),
            Finding::Foreign(advice) => self.hints.push(advice),
        }
    }

    fn note_class_limits(&mut self, other_classes: OtherClasses) {
        self.hints.extend(other_classes.unknown);
        if !other_classes.missing.is_empty() {
            self.waits_for("NoClass", other_classes.missing.join(". "));
        }
    }

    /// `named` is how many classes the pod's unallocated claims name in all.
    fn note_classes(&mut self, pod: &Pod, other_classes: OtherClasses, named: usize) {
        self.hints.extend(other_classes.unknown);
        if self.reason.as_deref() != Some("Unanswered") || !gates(pod).is_empty() {
            self.hints.extend(other_classes.missing);
        } else if !other_classes.missing.is_empty() {
            self.waits_for("NoClass", other_classes.missing.join(". "));
        } else if other_classes.other_drivers.len() == named {
            self.waits_for("OtherDriver", other_classes.other_drivers.join(". "));
        }
    }

    fn waits_for(&mut self, reason: &str, message: String) {
        self.state = State::Waiting;
        (self.reason, self.message) = (Some(reason.into()), Some(message));
    }
}

/// Whether the controller has found that the pod's limit on a class did not become a claim.
fn is_missed(pod: &Pod) -> bool {
    let reason = pods::refusal(pod).and_then(|refusal| refusal.reason.as_deref());
    reason == Some("NoClaim") && pods::node(pod).is_none()
}

/// Says which scheduler the pod waits for, if it is on no node and no scheduler has refused it.
fn untried(pod: &Pod) -> Option<String> {
    let name = pod.spec.as_ref()?.scheduler_name.as_deref()?;
    (pods::node(pod).is_none() && pods::unmet(pod, "PodScheduled").is_none())
        .then(|| format!("its scheduler, {name}, has yet to bind it"))
}

fn gates(pod: &Pod) -> Vec<&str> {
    let gates = (pod.spec.iter()).flat_map(|spec| spec.scheduling_gates.iter().flatten());
    gates.map(|gate| gate.name.as_str()).collect()
}

/// Why the controller may have said nothing about a pod whose claims are not allocated.
fn unanswered(pod: &Pod) -> String {
    let gates = gates(pod);
    if !gates.is_empty() {
        return format!(
            "it gets none while it has scheduling gates: {}",
            gates.join(", ")
        );
    }
    let scheduler =
        pods::unmet(pod, "PodScheduled").and_then(|condition| condition.message.as_deref());
    format!(
        "Aliquot's controller has not answered. It passes over pods that lack a volume. \
         The scheduler says: {}",
        scheduler.unwrap_or("nothing yet")
    )
}

#[cfg(test)]
mod tests {
    use aliquot_api::{CONDITION, DRIVER, GrantId};
    use serde_json::{Value, json};

    use super::*;
    use crate::ledgers::fixture;
    use crate::output::Screen;

    fn explain(spec: Value, status: Value, claims: Claims) -> Explanation {
        let pod = json!({"metadata": {"namespace": "web", "name": "serve"}, "spec": spec, "status": status});
        Explanation::new(&serde_json::from_value(pod).unwrap(), claims)
    }

    fn shown(explanation: &Explanation) -> String {
        Screen::snapshot(false, |screen| draw::draw(explanation, screen))
    }

    fn unallocated() -> Claims {
        Claims {
            unallocated_classes: vec![DRIVER.into()],
            ..Claims::default()
        }
    }

    #[test]
    fn a_surge_pod_that_waits_without_a_leader() {
        let message = "claim serve-gpu asks for memory 40Gi, which no node has free. GPUs ruled out: \
            2 not matched by its selectors, 3 shared in another mode, 11 short of memory. The largest \
            share that would fit now is memory 20Gi, compute 25. Nodes ruled out: 1 tainted";
        let condition =
            json!({"type": CONDITION, "status": "False", "reason": "NoRoom", "message": message});
        let mut explanation = explain(
            json!({"containers": []}),
            json!({"conditions": [condition]}),
            unallocated(),
        );
        explanation.outages.push(outages::NO_LEADER.into());
        explanation.rollout = Some(Rollout {
            kind: "Deployment",
            name: "serve".into(),
            old_pods: 2,
            stuck: true,
        });
        insta::assert_snapshot!(shown(&explanation));
    }

    #[test]
    fn a_pod_that_runs() {
        let grants = fixture::ledgers().remove(0).spec.grants;
        let granted = ["serve-1", "large-1", "tune"]
            .map(|id| GrantedShare::all("node-1", &grants[&GrantId::new(id)], &[]));
        let claims = Claims {
            granted: granted.into_iter().flatten().collect(),
            ..Claims::default()
        };
        let spec = json!({"containers": [], "nodeName": "node-1"});
        insta::assert_snapshot!(shown(&explain(spec, json!({"phase": "Running"}), claims)));
    }

    #[test]
    fn a_pod_that_has_gpus_and_no_node_waits_for_its_scheduler() {
        let grants = fixture::ledgers().remove(0).spec.grants;
        let claims = Claims {
            granted: GrantedShare::all("node-1", &grants[&GrantId::new("tune")], &[]),
            ..Claims::default()
        };
        let spec = json!({"containers": [], "schedulerName": "volcano"});
        assert!(shown(&explain(spec, json!({}), claims)).contains("scheduler, volcano, has yet"));
    }

    #[test]
    fn a_class_is_blamed_only_if_it_is_known_to_be_the_cause() {
        let with_class = |gates: Value, exists| {
            let pod = json!({"spec": {"containers": [], "schedulingGates": gates}});
            let pod = serde_json::from_value(pod).unwrap();
            let mut other_classes = OtherClasses::default();
            other_classes.add("smlal", exists, &["small".into()]);
            let mut explanation = Explanation::new(&pod, unallocated());
            explanation.note_classes(&pod, other_classes, 1);
            explanation
        };
        assert_eq!(
            with_class(json!([]), Some(false)).reason.unwrap(),
            "NoClass"
        );

        let forbidden = with_class(json!([]), None);
        assert_eq!(forbidden.reason.unwrap(), "Unanswered");
        let hint = "Unless another driver has it, there is no DeviceClass smlal; the nearest";
        assert!(forbidden.hints[0].starts_with(hint));

        for (exists, hints) in [(None, 1), (Some(false), 1), (Some(true), 0)] {
            let gated = with_class(json!([{"name": "example.com/queue"}]), exists);
            assert!(gated.message.unwrap().contains("example.com/queue"));
            assert_eq!(gated.hints.len(), hints);
        }
    }

    #[test]
    fn a_pod_whose_limit_on_a_class_was_missed_waits_for_the_controllers_reason() {
        let condition =
            json!({"type": CONDITION, "status": "False", "reason": "NoClaim", "message": "missed"});
        let status = json!({"conditions": [condition]});
        let missed = explain(json!({"containers": []}), status, Claims::default());
        assert_eq!(missed.state, State::Waiting);
        assert_eq!(missed.message.unwrap(), "missed");
    }

    #[test]
    fn a_pod_that_the_controller_passes_over_is_still_explained() {
        let gated = json!({"containers": [], "schedulingGates": [{"name": "example.com/queue"}]});
        assert!(shown(&explain(gated, json!({}), unallocated())).contains("example.com/queue"));

        let plain = explain(json!({"containers": []}), json!({}), Claims::default());
        assert_eq!(plain.state, State::NoClaims);
    }
}
