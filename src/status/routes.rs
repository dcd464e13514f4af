//! One connection to the admin listener, which is read-only.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{
    ALLOW, AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use percent_encoding::percent_decode_str;
use tokio::sync::Semaphore;

use super::model::Status;
use super::{auth, metrics, page};
use crate::access::Access;
use crate::clock::unix_seconds;
use crate::config::{Config, Subject};
use crate::credentials::{History, List, Record};
use crate::keys::Keys;
use crate::net::Stream;
use crate::telemetry::{Reason, Refusals};

const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 32 << 10;
/// The routes whose cost grows with what the gateway holds.
const REPORTS: [&str; 4] = ["/", "/v1/status", "/v1/credentials", "/metrics"];

/// What the routes need of a running gateway. All but `status` and `credentials` are cheap.
pub trait StatusProvider: Send + Sync {
    fn status(&self) -> Status;
    fn credentials(&self) -> List;
    fn history(&self) -> &History;
    /// Started and not draining, whatever the controllers' health.
    fn is_ready(&self) -> bool;
    fn is_draining(&self) -> bool;
    /// Whether the controller has an address that works, or `None` if there is no such controller.
    fn is_controller_healthy(&self, name: &str) -> Option<bool>;
    /// The configuration in force.
    fn config(&self) -> Arc<Config>;
    fn keys(&self) -> Arc<Keys>;
    fn access(&self) -> Arc<Access>;
    fn refusals(&self) -> &Refusals;
}

/// Answers one request and closes, so that no caller can hold a connection for long.
pub async fn serve(stream: Stream, peer: SocketAddr, gateway: Arc<dyn StatusProvider>) {
    // The peer counts too: it may have connected just before a reload moved the listener to loopback.
    let on_loopback = [gateway.config().admin_listen.ip(), peer.ip()].into_iter().all(auth::is_loopback);
    let service = service_fn(|request: Request<Incoming>| {
        let (request, gateway) = (request.map(drop), gateway.clone());
        async move {
            let is_report = REPORTS.contains(&request.uri().path());
            let answer = move || answer(&request, &*gateway, peer, on_loopback);
            let response = if is_report { report(answer).await } else { answer() };
            let headers = [(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
            Ok::<_, Infallible>(headers.into_iter().fold(response, with_header))
        }
    });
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

/// Makes one report at a time, away from the runtime's threads, so that a scrape delays no relay and no probe.
async fn report(make: impl FnOnce() -> Response<String> + Send + 'static) -> Response<String> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let turn = TURN.acquire().await;
    let made = tokio::task::spawn_blocking(move || (make(), drop(turn)).0).await;
    made.unwrap_or_else(|_| response(StatusCode::INTERNAL_SERVER_ERROR, String::new()))
}

/// hyper leaves the body out of the answer to HEAD.
fn answer(
    request: &Request<()>,
    gateway: &dyn StatusProvider,
    peer: SocketAddr,
    on_loopback: bool,
) -> Response<String> {
    let (path, headers) = (request.uri().path(), request.headers());
    if on_loopback && !auth::names_this_machine(headers) {
        let why = "this listener is on loopback: call it localhost or by a loopback address";
        return plain(StatusCode::FORBIDDEN, why);
    }
    if !on_loopback
        && matches!(path, "/" | "/v1/status" | "/v1/credentials" | "/v1/access")
        && let Err(reason) = authenticate(headers, gateway)
    {
        // A browser, and `status`, first ask with no token.
        if headers.contains_key(AUTHORIZATION) {
            gateway.refusals().record("admin", Reason::AdminToken, Some(peer.ip()), &reason);
        }
        let scheme = if path == "/" { r#"Basic realm="cmr-gateway""# } else { "Bearer" };
        let why =
            format!("{reason}; make one with `cmr-gateway token`, and send it as a bearer token or password");
        return with_header(plain(StatusCode::UNAUTHORIZED, &why), (WWW_AUTHENTICATE, scheme));
    }
    let controller = path.strip_prefix("/readyz/").filter(|name| !name.is_empty() && !name.contains('/'));
    let get: &dyn Fn() -> Response<String> = match path {
        "/" => &|| {
            let (List { credentials, warnings, .. }, mut status) = (gateway.credentials(), gateway.status());
            status.warnings.extend(warnings);
            let html =
                page::render(&Status { credentials, ..status }, request.uri().query() == Some(page::PAUSED));
            let response = document("text/html; charset=utf-8", Some(html));
            with_header(response, (CONTENT_SECURITY_POLICY, &page::security_policy()))
        },
        "/v1/status" => &|| json(&gateway.status()),
        "/v1/credentials" => &|| json(&gateway.credentials()),
        "/v1/access" => &|| match subject_in(request.uri().query().unwrap_or_default()) {
            Some(subject) => json(&gateway.access().standing(&subject)),
            None => plain(StatusCode::BAD_REQUEST, "ask for ?id=ID, or ?user=NAME&controller=UUID"),
        },
        "/metrics" => {
            &|| document("text/plain; version=0.0.4; charset=utf-8", metrics::render(gateway.status()).ok())
        }
        "/healthz" => &|| plain(StatusCode::OK, "ok"),
        _ if path == "/readyz" || controller.is_some() => &|| readiness(gateway, controller),
        _ => {
            let routes = "try /, /v1/status, /v1/credentials, /v1/access, /metrics, /healthz, /readyz or /readyz/CONTROLLER";
            return plain(StatusCode::NOT_FOUND, routes);
        }
    };
    match *request.method() {
        Method::GET | Method::HEAD => get(),
        _ => with_header(response(StatusCode::METHOD_NOT_ALLOWED, String::new()), (ALLOW, "GET,HEAD")),
    }
}

fn authenticate(headers: &HeaderMap, gateway: &dyn StatusProvider) -> Result<(), String> {
    let (token, text) = auth::check_token(headers, &gateway.keys(), &gateway.access())?;
    if !token.is_own {
        if !gateway.access().is_known {
            return Err(
                "this pod has not read which tokens are revoked; run `cmr-gateway status` in it".into()
            );
        }
        gateway
            .history()
            .note_used(Record::of_admin_token(&token).signed(&text), unix_seconds(SystemTime::now()));
    }
    Ok(())
}

fn readiness(gateway: &dyn StatusProvider, controller: Option<&str>) -> Response<String> {
    let is_healthy = |name| gateway.is_controller_healthy(&percent_decode_str(name).decode_utf8_lossy());
    match controller.map_or(Some(true), is_healthy) {
        None => plain(StatusCode::NOT_FOUND, "no such controller"),
        Some(false) => plain(StatusCode::SERVICE_UNAVAILABLE, "no healthy address"),
        Some(true) if gateway.is_ready() => plain(StatusCode::OK, "ready"),
        Some(true) if !gateway.access().is_known => {
            plain(StatusCode::SERVICE_UNAVAILABLE, "the revocations are not read yet")
        }
        Some(true) if gateway.is_draining() => plain(StatusCode::SERVICE_UNAVAILABLE, "draining"),
        Some(true) => plain(StatusCode::SERVICE_UNAVAILABLE, "starting; see `cmr-gateway status`"),
    }
}

fn subject_in(query: &str) -> Option<Subject> {
    serde_json::from_value(form_urlencoded::parse(query.as_bytes()).collect()).ok()
}

fn json(value: &impl serde::Serialize) -> Response<String> {
    document("application/json", serde_json::to_string(value).ok().map(|text| text + "\n"))
}

/// `body` is `None` if it could not be encoded.
fn document(content_type: &str, body: Option<String>) -> Response<String> {
    let Some(body) = body else { return response(StatusCode::INTERNAL_SERVER_ERROR, String::new()) };
    with_header(Response::new(body), (CONTENT_TYPE, content_type))
}

fn plain(code: StatusCode, line: &str) -> Response<String> {
    with_header(response(code, format!("{line}\n")), (CONTENT_TYPE, "text/plain; charset=utf-8"))
}

fn response(code: StatusCode, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response
}

fn with_header(mut response: Response<String>, (name, value): (HeaderName, &str)) -> Response<String> {
    response.headers_mut().extend(HeaderValue::from_str(value).ok().map(|value| (name, value)));
    response
}
