//! Lists objects from the API server's cache, which spares etcd and is at most a moment behind.
//!
//! In a large cluster, most of a command's time goes into these lists, so each function here fetches
//! and decodes less than the one above it.

use anyhow::Context;
use kube::api::{ListParams, Request};
use kube::{Client, Resource};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::output;

/// The `Accept` header with which kubectl asks for a table.
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

/// A row of `kubectl get`. The first cell is the name.
#[derive(Deserialize)]
pub struct Row<Object> {
    pub cells: Vec<Value>,
    pub object: Object,
}

/// Selects the object of that name, or else all.
pub fn named(name: Option<&str>) -> ListParams {
    ListParams {
        field_selector: name.map(|name| format!("metadata.name={name}")),
        ..ListParams::default()
    }
}

pub async fn whole<K: Resource<DynamicType = ()> + DeserializeOwned>(
    client: &Client,
    namespace: Option<&str>,
    params: ListParams,
) -> anyhow::Result<Vec<K>> {
    partly::<K, K>(client, namespace, params).await
}

/// Decodes only the fields that `T` has. An object that cannot be decoded is left out, with a
/// warning.
pub async fn partly<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
    client: &Client,
    namespace: Option<&str>,
    params: ListParams,
) -> anyhow::Result<Vec<T>> {
    #[derive(Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        items: Option<Vec<&'a RawValue>>,
    }

    let request = Request::new(K::url_path(&(), namespace)).list(&params.match_any())?;
    let text = client
        .request_text(request)
        .await
        .with_context(failed::<K>)?;
    let list: List<'_> = serde_json::from_str(&text).with_context(failed::<K>)?;
    let objects = list.items.into_iter().flatten().filter_map(|item| {
        let warn = |error: &serde_json::Error| {
            let object: Value = serde_json::from_str(item.get()).unwrap_or_default();
            let (kind, name) = (K::kind(&()), &object["metadata"]["name"]);
            output::complain("warning", &format!("{kind} {name} is left out: {error}"));
        };
        serde_json::from_str(item.get()).inspect_err(warn).ok()
    });
    Ok(objects.collect())
}

/// `include` is what each row has of its object: `Metadata` or `None`.
pub async fn rows<K: Resource<DynamicType = ()>, Object: DeserializeOwned>(
    client: &Client,
    namespace: Option<&str>,
    params: ListParams,
    include: &str,
) -> anyhow::Result<Vec<Row<Object>>> {
    #[derive(Deserialize)]
    struct Table<Object> {
        rows: Option<Vec<Row<Object>>>,
    }

    let mut request = Request::new(K::url_path(&(), namespace)).list(&params.match_any())?;
    *request.uri_mut() = format!("{}&includeObject={include}", request.uri()).parse()?;
    request.headers_mut().insert("accept", TABLE.try_into()?);
    let table: Table<Object> = client.request(request).await.with_context(failed::<K>)?;
    Ok(table.rows.unwrap_or_default())
}

pub async fn names<K: Resource<DynamicType = ()>>(
    client: &Client,
    namespace: Option<&str>,
) -> anyhow::Result<Vec<String>> {
    let rows = rows::<K, Option<IgnoredAny>>(client, namespace, named(None), "None").await?;
    let names = rows.iter().filter_map(|row| row.cells.first()?.as_str());
    let mut names = Vec::from_iter(names.map(String::from));
    names.sort();
    Ok(names)
}

fn failed<K: Resource<DynamicType = ()>>() -> String {
    format!("cannot list {}", K::plural(&()))
}
