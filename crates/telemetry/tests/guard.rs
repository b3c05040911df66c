//! The real server and guard on loopback, with a stand-in for the API server's two reviews.
#![cfg(test)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use aliquot_api::{DRIVER, TOKEN_HEADER};
use aliquot_telemetry::Subject;
use axum::http::{Request, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use kube::{Client, Config};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};

const READER: (&str, &str) = ("authorization", "Bearer reader");

struct Well;

impl Subject for Well {
    async fn is_live(&self) -> Result<(), String> {
        Ok(())
    }

    async fn is_ready(&self) -> Result<(), String> {
        Ok(())
    }

    async fn measure(&self, _: &mut Registry) {}
}

/// A token is its user's name. `reader` may get `/metrics`, and `cli`, whose token is for Aliquot
/// alone, may get `/usage`.
#[derive(Default)]
struct ApiServer {
    token_reviews: AtomicUsize,
    is_away: AtomicBool,
    has_revoked: AtomicBool,
}

impl ApiServer {
    fn routes(self: Arc<Self>) -> Router {
        let this = self.clone();
        let tokens = async move |Json(mut review): Json<Value>| {
            this.token_reviews.fetch_add(1, SeqCst);
            let (user, audiences) = (&review["spec"]["token"], &review["spec"]["audiences"]);
            review["status"] = match user.as_str().unwrap() {
                _ if this.is_away.load(SeqCst) => return Err(StatusCode::INTERNAL_SERVER_ERROR),
                "reader" | "tenant" => json!({"authenticated": true, "user": {"username": user}}),
                "cli" if *audiences == json!([DRIVER]) => {
                    json!({"authenticated": true, "user": {"username": user}, "audiences": audiences})
                }
                _ => json!({"user": {}}),
            };
            Ok(Json(review))
        };
        let access = async move |Json(mut review): Json<Value>| {
            let spec = &review["spec"];
            let rights = [("reader", "/metrics"), ("cli", "/usage")];
            let has_right = rights.iter().any(|(user, path)| {
                spec["user"] == *user
                    && spec["nonResourceAttributes"] == json!({"verb": "get", "path": path})
            });
            review["status"] = json!({"allowed": has_right && !self.has_revoked.load(SeqCst)});
            Json(review)
        };
        Router::new()
            .route("/apis/authentication.k8s.io/v1/tokenreviews", post(tokens))
            .route(
                "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                post(access),
            )
    }
}

struct Program {
    address: SocketAddr,
    api: Arc<ApiServer>,
}

fn client(scheme: &str, address: SocketAddr) -> Client {
    let mut config = Config::new(format!("{scheme}://{address}").parse().unwrap());
    (config.accept_invalid_certs, config.default_retry) = (true, false);
    config.root_cert = Some(Vec::new());
    config.try_into().unwrap()
}

async fn serve(routes: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(aliquot_telemetry::serve(listener, routes));
    address
}

impl Program {
    async fn start() -> Self {
        let api = Arc::<ApiServer>::default();
        let client = client("http", serve(api.clone().routes()).await);
        let own = Router::new().route("/usage", get("a tenant's name"));
        let address = serve(aliquot_telemetry::routes(Arc::new(Well), own, client)).await;
        Self { address, api }
    }

    async fn status(&self, scheme: &str, path: &str, (name, value): (&str, &str)) -> u16 {
        let request = Request::get(path).header(name, value).body(Vec::new());
        match client(scheme, self.address)
            .request_text(request.unwrap())
            .await
        {
            Ok(_) => 200,
            Err(kube::Error::Api(status)) => status.code,
            Err(error) => panic!("{error}"),
        }
    }

    async fn scrape(&self) -> u16 {
        self.status("https", "/metrics", READER).await
    }
}

/// The clock is paused only here, since a paused clock would time the calls on real sockets out.
async fn let_passes_lapse() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(121)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn only_the_probes_are_open_and_a_token_opens_only_its_own_paths() {
    let program = Program::start().await;
    let none = ("accept", "*/*");
    for (scheme, path, header, expected) in [
        ("http", "/livez", none, 200),
        ("https", "/readyz", none, 200),
        ("http", "/usage", none, 401),
        ("https", "/usage", none, 401),
        ("https", "/metrics", none, 401),
        ("https", "/metrics/aliquot", none, 401),
        ("https", "/metrics", READER, 200),
        ("http", "/metrics", READER, 403),
        ("https", "/usage", READER, 403),
        ("https", "/metrics", ("authorization", "Basic reader"), 401),
        ("https", "/metrics", ("authorization", "Bearer tenant"), 403),
        ("https", "/metrics", (TOKEN_HEADER, "reader"), 401),
        ("https", "/usage", (TOKEN_HEADER, "cli"), 200),
        ("https", "/usage", ("authorization", "Bearer cli"), 401),
    ] {
        let status = program.status(scheme, path, header).await;
        assert_eq!(status, expected, "{scheme} {path} {header:?}");
    }
}

#[tokio::test]
async fn a_flood_of_bad_tokens_costs_few_reviews_and_keeps_no_scrape_out() {
    let program = Program::start().await;
    assert_eq!([program.scrape().await, program.scrape().await], [200; 2]);
    assert_eq!(program.api.token_reviews.load(SeqCst), 1);
    let_passes_lapse().await;
    let mut last = 0;
    for n in 0..50 {
        let header = (TOKEN_HEADER, &*format!("bad-{n}"));
        last = program.status("https", "/metrics", header).await;
    }
    assert_eq!(last, 429);
    assert!(program.api.token_reviews.load(SeqCst) < 20);
    assert_eq!(program.scrape().await, 200);
}

#[tokio::test]
async fn a_scrape_outlasts_the_api_server_but_not_its_right() {
    let program = Program::start().await;
    assert_eq!(program.scrape().await, 200);
    program.api.is_away.store(true, SeqCst);
    let_passes_lapse().await;
    assert_eq!(program.scrape().await, 200);
    let newcomer = program.status("https", "/usage", (TOKEN_HEADER, "cli"));
    assert_eq!(newcomer.await, 503);

    program.api.is_away.store(false, SeqCst);
    program.api.has_revoked.store(true, SeqCst);
    let_passes_lapse().await;
    assert_eq!(program.scrape().await, 403);
    program.api.is_away.store(true, SeqCst);
    assert_eq!(program.scrape().await, 503);
}

#[tokio::test]
async fn silent_connections_are_closed_to_make_room_for_a_probe() {
    let program = Program::start().await;
    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(program.address).await.unwrap());
    }
    assert_eq!(program.status("http", "/livez", READER).await, 200);
    let ended = tokio::time::timeout(Duration::from_secs(10), silent[0].read_u8()).await;
    assert!(matches!(ended, Ok(Err(_))), "{ended:?}");
}
