//! A pod that exists: waiting on it, and looking around inside it.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use aliquot_api::{CLI_ACCOUNT, CONDITION, DRIVER, HTTP_PORT, TOKEN_HEADER};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{self as core, ContainerState, Event, PodCondition};
use kube::api::{DeleteParams, ListParams, LogParams, Patch};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cluster::{call, unique_name};
use crate::kubectl::{expect, run};
use crate::token::token;
use crate::wait::PATIENCE;
use crate::{CudaGpu, block_on, client, eventually};

/// A pod, and the container that commands run in: the first, unless [another](Self::container) is
/// chosen.
#[derive(Clone)]
pub struct Pod {
    namespace: String,
    name: String,
    container: String,
}

impl Pod {
    pub fn new(pod: &core::Pod) -> Self {
        let spec = pod.spec.as_ref().expect("a pod has a spec");
        Self {
            namespace: pod.namespace().expect("a pod has a namespace"),
            name: pod.name_any(),
            container: spec.containers[0].name.clone(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn container(&self, name: &str) -> Self {
        let container = name.into();
        Self {
            container,
            ..self.clone()
        }
    }

    #[track_caller]
    pub fn get(&self) -> core::Pod {
        call(self.api().get(&self.name))
    }

    /// What one of Aliquot's own pods serves at `path`, to the chart's account that may read it.
    #[track_caller]
    pub fn http_get(&self, path: &str) -> String {
        let (account, path) = match path {
            "/metrics" => ("aliquot-metrics-reader", "/metrics/aliquot"),
            _ => (CLI_ACCOUNT, path),
        };
        let token = token(&self.namespace, account, Some(DRIVER));
        call(self.proxied("https", path, &token))
    }

    /// Asks one of Aliquot's own pods through the API server, with a token that may be empty.
    pub fn proxied(
        &self,
        scheme: &str,
        path: &str,
        token: &str,
    ) -> impl Future<Output = kube::Result<String>> + use<> {
        let (namespace, name) = (&self.namespace, &self.name);
        let url =
            format!("/api/v1/namespaces/{namespace}/pods/{scheme}:{name}:{HTTP_PORT}/proxy{path}");
        let request = http::Request::get(url).header(TOKEN_HEADER, token);
        let (request, client) = (
            request.body(Vec::new()).expect("it is well formed"),
            client(),
        );
        async move { client.request_text(request).await }
    }

    /// The node that it is bound to.
    pub fn node(&self) -> Option<String> {
        self.get().spec?.node_name
    }

    /// Returns the node.
    #[track_caller]
    pub fn wait_until_bound(&self) -> String {
        self.watch("get a node", *PATIENCE, |pod| {
            pod?.spec.as_ref()?.node_name.clone()
        })
    }

    /// Whether all its containers run.
    pub fn is_running(&self) -> bool {
        is_running(&self.get())
    }

    #[track_caller]
    pub fn wait_until_running(&self) {
        self.wait_until_running_for(*PATIENCE);
    }

    #[track_caller]
    pub fn wait_until_running_for(&self, limit: Duration) {
        let exit = |pod: &core::Pod| states(pod).find_map(|state| state.terminated.clone());
        let exit = self.watch("run", limit, |pod| match pod {
            Some(pod) if is_running(pod) => Some(None),
            pod => exit(pod?).map(Some),
        });
        assert!(exit.is_none(), "pod {} exited: {exit:?}", self.name);
    }

    /// Waits until the controller's condition has `reason`, and returns its message.
    #[track_caller]
    pub fn wait_for_verdict(&self, reason: &str) -> String {
        let condition = self.watch(&format!("get the verdict {reason}"), *PATIENCE, |pod| {
            allocation_condition(pod?).filter(|c| c.reason.as_deref() == Some(reason))
        });
        let allocated = reason == "Allocated";
        assert_eq!(condition.status, if allocated { "True" } else { "False" });
        condition.message.unwrap_or_default()
    }

    /// The messages of its events with `reason`.
    pub fn events(&self, reason: &str) -> Vec<String> {
        let fields = format!("involvedObject.name={},reason={reason}", self.name);
        let events = Api::<Event>::namespaced(client(), &self.namespace);
        let events = call(events.list(&ListParams::default().fields(&fields)));
        events.into_iter().filter_map(|e| e.message).collect()
    }

    #[track_caller]
    pub fn wait_for_event(&self, reason: &str) -> String {
        let what = format!("the event {reason} on pod {}", self.name);
        eventually(&what, || self.events(reason).pop())
    }

    /// What the kubelet has reported of failures to prepare its claims.
    pub fn failed_prepares(&self) -> Vec<String> {
        self.events("FailedPrepareDynamicResources")
    }

    #[track_caller]
    pub fn wait_for_failed_prepare(&self) -> String {
        eventually("a failed prepare", || self.failed_prepares().pop())
    }

    /// Has the kubelet try a failed prepare again now, instead of in over a minute.
    pub fn wake(&self) {
        let change = json!({"metadata": {"annotations": {"e2e/woken": unique_name("by")}}});
        // It may be gone.
        let _ =
            block_on((self.api()).patch(&self.name, &Default::default(), &Patch::Merge(change)));
    }

    /// How often its first container has been started again.
    pub fn restarts(&self) -> i32 {
        let statuses = self.get().status.and_then(|s| s.container_statuses);
        statuses.map_or(0, |statuses| statuses[0].restart_count)
    }

    /// Removes the pod from the API server, without waiting for its kubelet.
    pub fn delete_by_force(&self) {
        let at_once = DeleteParams::default().grace_period(0);
        call(self.api().delete_opt(&self.name, &at_once));
    }

    /// Deletes the pod, without waiting.
    pub fn ask_to_end(&self) {
        call(self.api().delete_opt(&self.name, &DeleteParams::default()));
    }

    /// Deletes the pod, and waits until it is gone.
    #[track_caller]
    pub fn delete(self) {
        self.ask_to_end();
        self.watch("go", *PATIENCE, |pod| pod.is_none().then_some(()));
    }

    #[track_caller]
    pub fn log(&self) -> String {
        self.read_log(false)
    }

    /// Waits for the container's first line. The runtime's timestamp comes first, then a space.
    #[track_caller]
    pub fn first_line(&self) -> String {
        self.wait_until_running();
        let line = || Some(self.read_log(true).split_once('\n')?.0.to_owned());
        eventually(&format!("output from pod {}", self.name), line)
    }

    /// Runs a shell script in the container, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        expect(self.try_sh(script))
    }

    pub(crate) fn try_sh(&self, script: &str) -> Result<String, String> {
        let (namespace, container) = (&self.namespace, &self.container);
        let exec = ["exec", "-n", namespace, &self.name, "-c", container];
        run(
            "kubectl",
            &[&exec[..], &["--", "sh", "-ec", script]].concat(),
        )
    }

    /// What the `cuda-probe` that is the container's command saw. Waits for it to start.
    #[track_caller]
    pub fn report(&self) -> Vec<CudaGpu> {
        let line = self.first_line();
        CudaGpu::parse(line.split_once(' ').map_or("", |(_, text)| text))
    }

    /// What a new CUDA process sees.
    #[track_caller]
    pub fn probe(&self) -> Vec<CudaGpu> {
        CudaGpu::parse(&self.sh("cuda-probe"))
    }

    /// What a new CUDA process sees, and how much it can allocate.
    #[track_caller]
    pub fn fill(&self) -> Vec<CudaGpu> {
        CudaGpu::parse(&self.sh("cuda-probe --fill"))
    }

    /// The UUIDs that `nvidia-smi -L` lists.
    #[track_caller]
    pub fn listed_gpus(&self) -> BTreeSet<String> {
        let listing = self.sh("nvidia-smi -L");
        let words = listing.split([' ', ')']).filter(|w| w.starts_with("GPU-"));
        words.map(Into::into).collect()
    }

    /// The size of `/dev/shm`.
    #[track_caller]
    pub fn shm_mib(&self) -> u64 {
        let size = self.sh("df -Pm /dev/shm | awk 'END { print $2 }'");
        size.trim().parse().expect("df prints a size")
    }

    fn api(&self) -> Api<core::Pod> {
        Api::namespaced(client(), &self.namespace)
    }

    #[track_caller]
    fn read_log(&self, timestamps: bool) -> String {
        let params = LogParams {
            container: Some(self.container.clone()),
            timestamps,
            ..LogParams::default()
        };
        call(self.api().logs(&self.name, &params))
    }

    /// A watch rather than a poll, which would take processor time from a benchmark's pods.
    #[track_caller]
    fn watch<T>(
        &self,
        what: &str,
        limit: Duration,
        check: impl Fn(Option<&core::Pod>) -> Option<T>,
    ) -> T {
        let api = self.api();
        let found = block_on(async {
            let changes = watch_object(api, &self.name).default_backoff();
            let mut found = pin!(changes.filter_map(async |pod| check(pod.ok()?.as_ref())));
            tokio::time::timeout(limit, found.next()).await
        });
        match found {
            Ok(Some(value)) => value,
            _ => panic!("pod {} did not {what} within {limit:?}", self.name),
        }
    }
}

pub fn allocation_condition(pod: &core::Pod) -> Option<PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|c| c.type_ == CONDITION).cloned()
}

pub fn is_running(pod: &core::Pod) -> bool {
    states(pod).next().is_some() && states(pod).all(|state| state.running.is_some())
}

fn states(pod: &core::Pod) -> impl Iterator<Item = &ContainerState> {
    let statuses = pod.status.iter().flat_map(|s| &s.container_statuses);
    statuses.flatten().flat_map(|status| &status.state)
}
