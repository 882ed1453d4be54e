//! The HTTP port, for load balancers, Prometheus and people: health checks, metrics and the
//! dashboard.
//!
//! The health checks ask this node's core, and `metrics` reads it at each scrape. The dashboard's
//! files are built into the binary, and its page fetches an `overview` of the whole cluster, with
//! the namespaces and locks from `contents` and the followers of databases from `followers`.
//!
//! Nothing here changes anything, and every route is behind the gate. Alerts and dashboards depend
//! on the metrics' names, so those must stay.

mod contents;
mod followers;
mod metrics;
mod overview;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use ringkeep_proto::v1::{Error, ErrorCode};

use self::overview::Overview;
use super::Services;
use super::auth::gate::{Post, guard};

/// A core that has not answered for this long is stuck.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(5);
/// Only our own files run, so even markup that got into the page could do nothing.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; frame-ancestors 'none'";

const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("../../../dashboard/index.html")),
    ("/dashboard/style.css", "text/css", include_str!("../../../dashboard/style.css")),
    ("/dashboard/page.js", "text/javascript", include_str!("../../../dashboard/page.js")),
    ("/dashboard/draw.js", "text/javascript", include_str!("../../../dashboard/draw.js")),
    ("/dashboard/format.js", "text/javascript", include_str!("../../../dashboard/format.js")),
    ("/dashboard/patch.js", "text/javascript", include_str!("../../../dashboard/patch.js")),
    ("/dashboard/traffic.js", "text/javascript", include_str!("../../../dashboard/traffic.js")),
];

/// Every route, for the test that tries each.
pub fn paths() -> impl Iterator<Item = &'static str> {
    handlers().into_iter().map(|(path, _)| path)
}

struct Site {
    services: Services,
    overview: Overview,
}

fn handlers() -> Vec<(&'static str, axum::routing::MethodRouter<Arc<Site>>)> {
    let file = |(path, kind, text)| (path, get(([(header::CONTENT_TYPE, kind)], text)));
    let mut handlers = vec![
        ("/livez", get(live)),
        ("/readyz", get(ready)),
        ("/metrics", get(metrics)),
        ("/dashboard/overview.json", get(overview)),
    ];
    handlers.extend(FILES.map(file));
    handlers
}

pub fn routes(services: &Services, is_for_this_machine: bool) -> Router {
    let post: Post = (services.gate.clone(), refuse);
    let router =
        handlers().into_iter().fold(Router::new(), |all, (path, handler)| all.route(path, handler));
    router
        .layer(from_fn_with_state(post, guard))
        .layer(from_fn_with_state(is_for_this_machine, harden))
        .with_state(Arc::new(Site { services: services.clone(), overview: Overview::default() }))
}

fn refuse(error: Error) -> Response {
    let text = format!("{error}\n");
    match error.code() {
        ErrorCode::Unauthenticated => {
            let challenge =
                [(header::WWW_AUTHENTICATE, "Basic realm=\"Ringkeep\", charset=\"UTF-8\"")];
            (StatusCode::UNAUTHORIZED, challenge, text).into_response()
        }
        ErrorCode::PermissionDenied => (StatusCode::FORBIDDEN, text).into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, text).into_response(),
    }
}

async fn harden(State(is_for_this_machine): State<bool>, request: Request, next: Next) -> Response {
    // Any web page could otherwise read an open port on loopback, by pointing its own name there.
    let host =
        request.headers().get(header::HOST).and_then(|h| Authority::try_from(h.as_bytes()).ok());
    let is_local =
        |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_for_this_machine && host.is_some_and(|host| !is_local(host.host())) {
        let message = "without TLS, this port answers only to localhost or an IP address";
        return refuse(Error::new(ErrorCode::PermissionDenied, message));
    }
    let mut response = next.run(request).await;
    response.headers_mut().extend([
        (header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(CONTENT_SECURITY_POLICY)),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}

async fn ask_readiness(site: &Site) -> Result<Result<(), &'static str>, &'static str> {
    let asked = site.services.node.visit(|core, _| Ok(core.readiness()));
    let answer = tokio::time::timeout(LIVENESS_TIMEOUT, asked).await;
    answer.ok().and_then(Result::ok).ok_or("its core does not answer")
}

fn verdict(quality: &str, result: Result<(), &str>) -> (StatusCode, String) {
    match result {
        Ok(()) => (StatusCode::OK, format!("{quality}\n")),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("not {quality}: {cause}\n")),
    }
}

async fn live(State(site): State<Arc<Site>>) -> (StatusCode, String) {
    verdict("live", ask_readiness(&site).await.map(drop))
}

async fn ready(State(site): State<Arc<Site>>) -> (StatusCode, String) {
    verdict("ready", ask_readiness(&site).await.flatten().and(site.services.listener.readiness()))
}

async fn metrics(State(site): State<Arc<Site>>) -> Response {
    let kind =
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    metrics::render(&site.services).await.map_or_else(refuse, |text| (kind, text).into_response())
}

async fn overview(State(site): State<Arc<Site>>) -> Response {
    let kind = [(header::CONTENT_TYPE, "application/json")];
    site.overview
        .json(&site.services)
        .await
        .map_or_else(refuse, |json| (kind, json).into_response())
}
