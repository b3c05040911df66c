//! Watches DeviceTaintRules in whichever version the API server serves, if it serves any.
//!
//! That can change whenever the API server restarts, so it is found out again after any error.

use std::future::ready;
use std::time::Duration;

use aliquot_api::{Guarded, TaintRule};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use kube::api::{DynamicObject, ListParams};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client};
use tokio::time::sleep;

/// How long a rule can go unseen after its API has been switched on.
const WHILE_NOT_SERVED: Duration = Duration::from_secs(10);

const AFTER_ERROR: Duration = Duration::from_secs(2);

type Rule = Guarded<DynamicObject>;

type Watched = watcher::Result<Event<Rule>>;

/// An API that is not served reads as an empty list. One that cannot be reached reads as nothing,
/// so the rules that are known stay in force.
pub fn events(client: Client) -> impl Stream<Item = Watched> {
    let attempts = stream::repeat(client).then(async |client| match served(client).await {
        Ok(Some(api)) => until_error(watcher(api, watcher::Config::default())),
        Ok(None) => then_pause([Event::Init, Event::InitDone].map(Ok), WHILE_NOT_SERVED),
        Err(error) => then_pause([Err(watcher::Error::InitialListFailed(error))], AFTER_ERROR),
    });
    attempts.flatten()
}

async fn served(client: Client) -> kube::Result<Option<Api<Rule>>> {
    for version in TaintRule::apis() {
        let api = Api::all_with(client.clone(), &version);
        match api.list(&ListParams::default().limit(1)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            listed => return listed.map(|_| Some(api)),
        }
    }
    Ok(None)
}

/// Ends after its first error.
fn until_error(
    events: impl Stream<Item = Watched> + Send + 'static,
) -> BoxStream<'static, Watched> {
    let events = stream::try_unfold(events.boxed(), async |mut events| {
        Ok(events.try_next().await?.map(|event| (event, events)))
    });
    events.chain(then_pause([], AFTER_ERROR)).boxed()
}

fn then_pause<const N: usize>(
    events: [Watched; N],
    pause: Duration,
) -> BoxStream<'static, Watched> {
    let pause = stream::once(async move { sleep(pause).await }).filter_map(|()| ready(None));
    stream::iter(events).chain(pause).boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::Router;
    use axum::http::{StatusCode, Uri};
    use kube::ResourceExt;
    use serde_json::json;
    use tokio::time::timeout;

    use super::*;

    /// Serves one rule, named after the version. Its watches end every second.
    async fn answer(version: &str, uri: Uri) -> (StatusCode, String) {
        let refusal = |code: StatusCode| {
            let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure",
                "message": "no", "reason": "", "code": code.as_u16()});
            (code, format!("{status}\n"))
        };
        if version == "forbidden" {
            return refusal(StatusCode::FORBIDDEN);
        }
        if uri.path() != format!("/apis/resource.k8s.io/{version}/devicetaintrules") {
            return refusal(StatusCode::NOT_FOUND);
        }
        if uri.query().is_some_and(|query| query.contains("watch=")) {
            sleep(Duration::from_secs(1)).await;
            return (StatusCode::OK, String::new());
        }
        let items = json!([{"metadata": {"name": version}, "spec": {}}]);
        let list = json!({"metadata": {"resourceVersion": "1"}, "items": items});
        (StatusCode::OK, list.to_string())
    }

    /// The names in the next full list, unless none comes within a minute.
    async fn next_list(events: &mut BoxStream<'static, Watched>) -> Option<String> {
        let list = async {
            let mut names = String::new();
            loop {
                match events.next().await.unwrap() {
                    Ok(Event::InitApply(rule)) => names += &rule.name_any(),
                    Ok(Event::InitDone) => return names,
                    _ => {}
                }
            }
        };
        timeout(Duration::from_secs(60), list).await.ok()
    }

    #[tokio::test(start_paused = true)]
    async fn rules_are_followed_as_their_api_comes_and_changes_and_goes() {
        let version = Arc::new(Mutex::new(""));
        let served = version.clone();
        let server = Router::new().fallback(move |uri| answer(*served.lock().unwrap(), uri));
        let mut events = events(Client::new(server, "")).boxed();
        for (served, listed) in [
            ("none", Some("")),
            ("v1alpha3", Some("v1alpha3")),
            ("v1beta2", Some("v1beta2")),
            ("forbidden", None),
            ("v1", Some("v1")),
            ("none", Some("")),
        ] {
            *version.lock().unwrap() = served;
            assert_eq!(next_list(&mut events).await.as_deref(), listed, "{served}");
        }
    }
}
