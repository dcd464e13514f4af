//! One connection to the admin listener.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, StatusCode, Uri};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;

use super::{StatusProvider, access, metrics, page};
use crate::net::Stream;

const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 32 << 10;

#[derive(Clone)]
struct Caller {
    source: Arc<dyn StatusProvider>,
    on_loopback: bool,
}

/// Answers one request and closes, so that no caller can hold a connection for long.
pub async fn serve(stream: Stream, peer: SocketAddr, source: Arc<dyn StatusProvider>) {
    // The peer counts too: it may have connected just before a reload moved the listener to loopback.
    let on_loopback = [source.config().admin_listen.ip(), peer.ip()].into_iter().all(access::is_loopback);
    let service = TowerToHyperService::new(router(Caller { source, on_loopback }));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    if let Ok(Err(error)) = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await {
        tracing::debug!(%peer, %error, "an admin connection failed");
    }
}

fn router(caller: Caller) -> Router {
    Router::new()
        .route("/", get(status_page))
        .route("/v1/status", get(status_json))
        .route_layer(from_fn_with_state(caller.clone(), require_token))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/readyz/{controller}", get(controller_readiness))
        .route("/metrics", get(prometheus))
        .fallback((
            StatusCode::NOT_FOUND,
            "try /, /v1/status, /metrics, /healthz, /readyz or /readyz/CONTROLLER\n",
        ))
        .layer(from_fn_with_state(caller.clone(), guard_against_browsers))
        .with_state(caller)
}

async fn guard_against_browsers(State(caller): State<Caller>, request: Request, next: Next) -> Response {
    let mut response = if caller.on_loopback && !access::names_this_machine(request.headers()) {
        (StatusCode::FORBIDDEN, "this listener is on loopback: call it localhost or by a loopback address\n")
            .into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn require_token(
    State(Caller { source, on_loopback }): State<Caller>,
    request: Request,
    next: Next,
) -> Response {
    if !on_loopback
        && let Err(reason) =
            access::check_token(request.headers(), &source.keys(), &source.config().revoked_ids)
    {
        let scheme = if request.uri().path() == "/" { r#"Basic realm="cmr-gateway""# } else { "Bearer" };
        let body = format!(
            "{reason}; make one with `cmr-gateway token`, and send it as a bearer token or password\n"
        );
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, scheme)], body).into_response();
    }
    next.run(request).await
}

async fn readiness(State(caller): State<Caller>) -> (StatusCode, &'static str) {
    if caller.source.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    }
}

async fn controller_readiness(
    State(caller): State<Caller>,
    Path(name): Path<String>,
) -> (StatusCode, &'static str) {
    match caller.source.is_controller_healthy(&name) {
        None => (StatusCode::NOT_FOUND, "no such controller\n"),
        Some(false) => (StatusCode::SERVICE_UNAVAILABLE, "no healthy address\n"),
        Some(true) => readiness(State(caller)).await,
    }
}

async fn prometheus(State(caller): State<Caller>) -> Result<impl IntoResponse, StatusCode> {
    let text = metrics::render(caller.source.status()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

async fn status_json(State(caller): State<Caller>) -> Result<impl IntoResponse, StatusCode> {
    let json =
        serde_json::to_string(&caller.source.status()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "application/json")], json + "\n"))
}

async fn status_page(State(caller): State<Caller>, uri: Uri) -> impl IntoResponse {
    let html = page::render(&caller.source.status(), uri.query() == Some(page::PAUSED));
    ([(CONTENT_SECURITY_POLICY, page::security_policy())], Html(html))
}
