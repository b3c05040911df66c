//! Pod manifests.

use serde_json::{Value, json};

use crate::manifest::{merge, push};
use crate::{Claim, Fleet, Namespace, Pod, Request, SlowStorage, yaml};

/// Has a shell, BusyBox and `cuda-probe`.
pub const IMAGE: &str = "localhost/aliquot-demo:dev";

/// As PID 1, a plain `sleep` would ignore SIGTERM.
const IDLE: &str = "trap exit TERM; echo started; sleep infinity & wait";

/// A pod on the namespace's nodes. Its first container, `main`, prints one line and then idles.
#[must_use]
pub struct PodBuilder<'a> {
    namespace: &'a Namespace<'a>,
    metadata: Value,
    spec: Value,
}

impl<'a> PodBuilder<'a> {
    pub(crate) fn new(namespace: &'a Namespace<'a>, name: &str) -> Self {
        let spec = json!({
            "nodeSelector": namespace.node_selector(),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "resourceClaims": [],
            "containers": [container("main", &[])],
        });
        Self {
            namespace,
            metadata: json!({"name": name}),
            spec,
        }
    }

    /// Gives `main` a claim of its own, from a new template.
    pub fn gpu(self, request: impl Into<Request>) -> Self {
        let template = self.namespace.template(&[request.into()]);
        self.claim(&template)
    }

    /// Gives `main` all of a claim.
    pub fn claim(mut self, claim: &Claim) -> Self {
        let claims = &mut self.spec["containers"][0]["resources"]["claims"];
        push(claims, claim.all());
        self.declare(claim)
    }

    /// Adds a claim to the pod, for [other containers](Self::container) to list.
    pub fn declare(mut self, claim: &Claim) -> Self {
        let entry = json!({"name": claim.name, claim.field: claim.name});
        push(&mut self.spec["resourceClaims"], entry);
        self
    }

    pub fn container(mut self, name: &str, claims: &[Value]) -> Self {
        push(&mut self.spec["containers"], container(name, claims));
        self
    }

    /// Makes `main` a CUDA process that keeps its contexts. [`Pod::report`] reads what it saw.
    pub fn holding(self) -> Self {
        self.main("command: [cuda-probe, --hold]")
    }

    /// Like [`holding`](Self::holding), and it keeps all the memory that it can get.
    pub fn filling(self) -> Self {
        self.main("command: [cuda-probe, --fill, --hold]")
    }

    /// Gives the pod a volume of its own, for which the scheduler waits before it binds the pod.
    pub fn volume(self, storage: &SlowStorage) -> Self {
        self.spec(&format!(
            "volumes: [{{name: disk, ephemeral: {{volumeClaimTemplate: {{spec: {{
                storageClassName: {}, accessModes: [ReadWriteOnce],
                resources: {{requests: {{storage: 1Gi}}}}}}}}}}}}]",
            storage.class
        ))
    }

    pub fn user(self, uid: u32) -> Self {
        self.spec(&format!("securityContext: {{runAsUser: {uid}}}"))
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.metadata["labels"][key] = value.into();
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.metadata["annotations"][key] = value.into();
        self
    }

    /// Sends it to fake nodes instead, where no kubelet is there to end it gracefully.
    pub fn among(mut self, fleet: &Fleet) -> Self {
        self.spec["nodeSelector"] = fleet.node_selector();
        self.spec["tolerations"] = fleet.tolerations();
        self.spec("terminationGracePeriodSeconds: 0")
    }

    /// Lets the scheduler look at no other node.
    pub fn requiring_node(self, node: &str) -> Self {
        self.spec(&format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution:
                {{nodeSelectorTerms: [{{matchFields:
                    [{{key: metadata.name, operator: In, values: [{node}]}}]}}]}}}}}}"
        ))
    }

    /// Merges YAML into the pod's `spec`.
    pub fn spec(mut self, fields: &str) -> Self {
        merge(&mut self.spec, yaml(fields));
        self
    }

    /// Merges YAML into the container `main`.
    pub fn main(mut self, fields: &str) -> Self {
        merge(&mut self.spec["containers"][0], yaml(fields));
        self
    }

    pub fn manifest(self) -> Value {
        json!({"metadata": self.metadata, "spec": self.spec})
    }

    /// A Deployment, StatefulSet or DaemonSet of such pods, which has the pod's name. So has the
    /// pods' label `app`.
    pub fn workload(mut self, replicas: usize) -> Value {
        let name = self.metadata["name"].take();
        self.metadata["labels"]["app"] = name.clone();
        json!({"metadata": {"name": name}, "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": self.spec("restartPolicy: Always").manifest(),
        }})
    }

    #[track_caller]
    pub fn create(self) -> Pod {
        Pod::new(&self.namespace.create(self.manifest()))
    }

    /// Creates the pod, and waits until it runs.
    #[track_caller]
    pub fn start(self) -> Pod {
        let pod = self.create();
        pod.wait_until_running();
        pod
    }
}

fn container(name: &str, claims: &[Value]) -> Value {
    json!({
        "name": name,
        "image": IMAGE,
        "command": ["sh", "-c", IDLE],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": {"claims": claims},
    })
}
