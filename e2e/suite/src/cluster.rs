//! The connection to the cluster, shared by every test in the process.

use std::fmt::Debug;
use std::sync::LazyLock;

use futures::{StreamExt, stream};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::Undo;

/// Where the chart is installed.
pub const SYSTEM_NAMESPACE: &str = "aliquot-system";

/// Enough calls at once to keep an API server busy.
const CONCURRENCY: usize = 32;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime starts"));

/// There is no falling back on `~/.kube/config`, which may name a cluster that matters.
static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    let kubeconfig = Kubeconfig::from_env().expect("KUBECONFIG is readable");
    let kubeconfig = kubeconfig.expect("KUBECONFIG is set");
    block_on(async {
        let options = KubeConfigOptions::default();
        let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
        Client::try_from(config.expect("KUBECONFIG is valid")).expect("a client starts")
    })
});

/// Call this outside [`block_on`], and move the client in.
pub fn client() -> Client {
    CLIENT.clone()
}

/// Runs `future` on the runtime that serves the client.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

pub(crate) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    RUNTIME.spawn(task)
}

#[track_caller]
pub(crate) fn call<T>(request: impl Future<Output = kube::Result<T>>) -> T {
    match block_on(request) {
        Ok(reply) => reply,
        Err(error) => panic!("a call to the API server failed: {error}"),
    }
}

#[track_caller]
pub(crate) fn create<K>(api: &Api<K>, object: Value) -> K
where
    K: Clone + Debug + DeserializeOwned + Serialize,
{
    let object = serde_json::from_value(object).expect("the manifest is of the API's kind");
    call(api.create(&PostParams::default(), &object))
}

/// The object as it would be stored, or why the API server would refuse it.
#[track_caller]
pub fn dry_run<K>(api: &Api<K>, object: Value) -> Result<K, String>
where
    K: Clone + Debug + DeserializeOwned + Serialize,
{
    let object = serde_json::from_value(object).expect("the manifest is of the API's kind");
    let params = PostParams {
        dry_run: true,
        field_manager: None,
    };
    match block_on(api.create(&params, &object)) {
        Err(kube::Error::Api(status)) => Err(status.message),
        other => Ok(call(async { other })),
    }
}

/// Creates a cluster-scoped object, which is deleted when the result is dropped.
#[track_caller]
pub fn create_global<K>(object: Value) -> Undo<'static>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize + 'static,
{
    let api = Api::<K>::all(client());
    let name = create(&api, object).name_any();
    Undo::new(move || drop(call(api.delete_opt(&name, &DeleteParams::default()))))
}

pub async fn create_all<K>(api: &Api<K>, objects: impl IntoIterator<Item = Value>)
where
    K: Clone + Debug + DeserializeOwned + Serialize,
{
    concurrently(objects, async |object| {
        let object = serde_json::from_value(object).expect("the manifest is of the API's kind");
        api.create(&PostParams::default(), &object).await
    })
    .await;
}

pub async fn concurrently<T, Reply>(
    items: impl IntoIterator<Item = T>,
    request: impl AsyncFn(T) -> kube::Result<Reply>,
) {
    let call = async |item| drop(request(item).await.expect("the API server accepts it"));
    stream::iter(items)
        .for_each_concurrent(CONCURRENCY, &call)
        .await;
}

#[track_caller]
pub(crate) fn list<K: Clone + Debug + DeserializeOwned>(api: &Api<K>, labels: &str) -> Vec<K> {
    call(api.list(&ListParams::default().labels(labels))).items
}

/// A name that no other test, and no earlier run, has used.
pub(crate) fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{}", &uuid::Uuid::new_v4().to_string()[..8])
}
