//! A test's own namespace, and all that it creates there.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::core::v1::{self as core, ServiceAccount};
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::cluster::{call, create, list, unique_name};
use crate::undo::clean_up;
use crate::{Claim, Node, Pod, PodBuilder, Request, claim, client, kubectl, until};

/// Deleted when dropped. It borrows the nodes that its pods may run on, so that it goes first.
pub struct Namespace<'a> {
    name: String,
    nodes: &'a [Node],
}

impl<'a> Namespace<'a> {
    /// A namespace for pods on one node, or on [all of them](Node::lease_all).
    pub fn on(nodes: &'a [Node]) -> Self {
        let name = unique_name("e2e");
        create(&namespaces(), json!({"metadata": {"name": name}}));
        let namespace = Self { name, nodes };
        let accounts = namespace.api::<ServiceAccount>();
        until("the default ServiceAccount", || {
            call(accounts.get_opt("default")).is_some()
        });
        namespace
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Admits only pods that meet the "restricted" Pod Security Standard.
    pub fn restricted(self) -> Self {
        self.label("pod-security.kubernetes.io/enforce=restricted")
    }

    /// Admits claims with `adminAccess`, and has Aliquot serve them.
    pub fn with_admin_access(self) -> Self {
        self.label("resource.kubernetes.io/admin-access=true")
            .label("entitlement.aliquot.dev/admin-access=true")
    }

    /// Has the webhook read another system's resource names.
    pub fn speaking(self, dialect: &str) -> Self {
        self.label(&format!("aliquot.dev/dialect={dialect}"))
    }

    fn label(self, label: &str) -> Self {
        kubectl(&["label", "namespace", &self.name, label]);
        self
    }

    /// A ResourceClaim, which all the pods that name it share.
    pub fn claim(&self, requests: &[Request]) -> Claim {
        self.claim_for(claim::devices(requests))
    }

    /// A ResourceClaim with this `spec.devices`.
    pub fn claim_for(&self, devices: Value) -> Claim {
        let (name, spec) = (unique_name("claim"), json!({"devices": devices}));
        self.create::<ResourceClaim>(json!({"metadata": {"name": name}, "spec": spec}));
        let field = "resourceClaimName";
        Claim { name, field }
    }

    /// A ResourceClaimTemplate, from which each pod gets a claim of its own.
    pub fn template(&self, requests: &[Request]) -> Claim {
        let name = unique_name("gpu");
        let spec = json!({"spec": {"devices": claim::devices(requests)}});
        self.create::<ResourceClaimTemplate>(json!({"metadata": {"name": name}, "spec": spec}));
        let field = "resourceClaimTemplateName";
        Claim { name, field }
    }

    pub fn pod(&self, name: &str) -> PodBuilder<'_> {
        PodBuilder::new(self, name)
    }

    pub fn pods(&self) -> Vec<Pod> {
        let pods = list::<core::Pod>(&self.api(), "");
        pods.iter().map(Pod::new).collect()
    }

    /// What keeps a pod on the leased nodes.
    pub fn node_selector(&self) -> Value {
        match self.nodes {
            [node] => json!({"kubernetes.io/hostname": node.name()}),
            _ => json!({}),
        }
    }

    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(client(), &self.name)
    }

    #[track_caller]
    pub fn create<K>(&self, manifest: Value) -> K
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned + Serialize,
    {
        create(&self.api(), manifest)
    }

    #[track_caller]
    pub fn dry_run<K>(&self, manifest: Value) -> Result<K, String>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned + Serialize,
    {
        crate::dry_run(&self.api(), manifest)
    }

    #[track_caller]
    pub fn get<K>(&self, name: &str) -> K
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned,
    {
        call(self.api().get(name))
    }

    /// Deletes every pod, and waits until they are gone.
    pub fn clear(&self) {
        self.delete_all::<Deployment>();
        self.delete_all::<ReplicaSet>();
        self.delete_all::<StatefulSet>();
        self.delete_all::<DaemonSet>();
        until("the namespace's pods to go", || {
            let pods = list::<core::Pod>(&self.api(), "");
            if pods.iter().any(|p| p.meta().deletion_timestamp.is_none()) {
                self.delete_all::<core::Pod>();
            }
            pods.is_empty()
        });
    }

    fn delete_all<K>(&self)
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned,
    {
        let (now, all) = (DeleteParams::background(), ListParams::default());
        call(self.api::<K>().delete_collection(&now, &all));
    }

    fn describe(&self) {
        let tables = ["get", "pods,resourceclaims", "--output=wide"];
        for command in [&tables[..], &["events"]] {
            let args = [command, &["--namespace", &self.name]].concat();
            eprintln!("{}", kubectl(&args));
        }
        for pod in list::<core::Pod>(&self.api(), "") {
            if let Some(condition) = crate::pod::allocation_condition(&pod) {
                eprintln!("{}: {condition:?}", pod.name_any());
            }
        }
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        let audit = || self.nodes.iter().for_each(Node::audit);
        let audited = (!thread::panicking()).then(|| catch_unwind(AssertUnwindSafe(audit)));
        if !matches!(audited, Some(Ok(()))) {
            clean_up(|| self.describe());
        }
        // Kubernetes takes seconds to get to a namespace's contents, so that is not waited for.
        clean_up(|| {
            call(namespaces().delete_opt(&self.name, &DeleteParams::default()));
            self.clear();
        });
        if let Some(Err(failure)) = audited {
            resume_unwind(failure);
        }
    }
}

fn namespaces() -> Api<core::Namespace> {
    Api::all(client())
}
