use std::future::pending;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{Method, StatusCode, Uri};
use axum::{Json, Router};
use tokio::time::sleep;

use super::*;

#[derive(Clone, Copy)]
enum Fault {
    Fails,
    Hangs,
}

/// An API server with one Lease. Its watches never answer.
#[derive(Clone)]
struct Server {
    lease: Arc<Mutex<Value>>,
    fault: Arc<Mutex<Option<Fault>>>,
}

impl Server {
    fn new() -> Self {
        let lease = json!({"metadata": {"name": LEASE, "resourceVersion": "1"}});
        Self {
            lease: Arc::new(Mutex::new(lease)),
            fault: Arc::default(),
        }
    }

    fn candidate(&self, identity: &str) -> Candidate {
        let server = self.clone();
        let answer = move |method, uri, body| server.clone().answer(method, uri, body);
        let client = Client::new(Router::new().fallback(answer), "");
        Candidate::new(client, "system", identity)
    }

    fn set_fault(&self, fault: Option<Fault>) {
        *self.fault.lock().unwrap() = fault;
    }

    async fn answer(
        self,
        method: Method,
        uri: Uri,
        body: Bytes,
    ) -> Result<Json<Value>, StatusCode> {
        let fault = *self.fault.lock().unwrap();
        match fault {
            Some(Fault::Fails) => return Err(StatusCode::INTERNAL_SERVER_ERROR),
            None if uri.path().ends_with(LEASE) => {}
            _ => pending().await,
        }
        let mut lease = self.lease.lock().unwrap();
        if method == Method::PATCH {
            let patch: Value = serde_json::from_slice(&body).unwrap();
            let version = lease["metadata"]["resourceVersion"].clone();
            if patch["metadata"]["resourceVersion"] != version {
                return Err(StatusCode::CONFLICT);
            }
            json_patch::merge(&mut lease, &patch);
            let version: u64 = version.as_str().unwrap().parse().unwrap();
            lease["metadata"]["resourceVersion"] = json!((version + 1).to_string());
        }
        Ok(Json(lease.clone()))
    }
}

#[tokio::test(start_paused = true)]
async fn renewals_that_fail_or_hang_are_repeated_within_the_lease() {
    for (fault, seconds) in [(Fault::Fails, 9), (Fault::Hangs, 5)] {
        let server = Server::new();
        let term = server.candidate("a").acquire().await;
        server.set_fault(Some(fault));
        sleep(Duration::from_secs(seconds)).await;
        server.set_fault(None);

        let other = server.candidate("b");
        assert!(timeout(4 * LEASE_DURATION, other.acquire()).await.is_err());
        assert!(term.is_current());
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_cannot_renew_stops_before_its_lease_runs_out_and_can_lead_again() {
    for fault in [Fault::Fails, Fault::Hangs] {
        let server = Server::new();
        let candidate = server.candidate("a");
        let (term, started) = (candidate.acquire().await, Instant::now());
        server.set_fault(Some(fault));
        term.until_over().await;
        assert!(started.elapsed() < LEASE_DURATION && !term.is_current());

        server.set_fault(None);
        assert!(candidate.acquire().await.is_current());
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_lease_is_taken_stops_and_leaves_it_alone() {
    let server = Server::new();
    let candidate = server.candidate("a");
    let term = candidate.acquire().await;
    server.lease.lock().unwrap()["spec"]["holderIdentity"] = json!("b");
    let taken = server.lease.lock().unwrap().clone();

    timeout(2 * RETRY_PERIOD, term.until_over()).await.unwrap();
    candidate.resign().await;
    assert_eq!(*server.lease.lock().unwrap(), taken);
}

#[tokio::test(start_paused = true)]
async fn the_next_leader_waits_out_the_lease_unless_it_was_released() {
    for (resigns, wait) in [(false, LEASE_DURATION), (true, Duration::ZERO)] {
        let server = Server::new();
        let first = server.candidate("a");
        drop(first.acquire().await);
        if resigns {
            first.resign().await;
        }
        let started = Instant::now();
        server.candidate("b").acquire().await;
        assert_eq!(started.elapsed().as_secs(), wait.as_secs());
    }
}
