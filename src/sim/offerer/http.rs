//! A node's HTTPS port: the WebSocket upgrade, the two dischargers and the login form.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::bakery::Bakery;
use super::{Origin, State, World, session};
use crate::sim::macaroon::decode_base64;
use crate::sim::{SERVER_NAME, text, websocket_config};

const MAX_BODY: usize = 1 << 20;

type Answer = (StatusCode, Value);

pub(super) async fn serve(
    state: Arc<State>,
    acceptor: TlsAcceptor,
    node: usize,
    tcp: TcpStream,
) -> io::Result<()> {
    let tls = acceptor.accept(tcp).await?;
    // Without this name Juju presents another certificate, which no client accepts.
    if tls.get_ref().1.server_name() != Some(SERVER_NAME) {
        return Ok(());
    }
    let upgrade = Mutex::new(None);
    // Whether a request is being answered, once there has been one.
    let is_busy = watch::Sender::new(None);
    let service = hyper::service::service_fn(|request| async {
        let is_first = is_busy.send_replace(Some(true)).is_none();
        let response = route(&state, node, &upgrade, request).await;
        state.history.lock().http_connections += u64::from(is_first && upgrade.lock().is_none());
        is_busy.send_replace(Some(false));
        response
    });
    let connection = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(tls), service);
    tokio::select! {
        outcome = connection.with_upgrades() => outcome.map_err(io::Error::other)?,
        () = idle_too_long(&state, is_busy.subscribe()) => return Ok(()),
    }

    if let Some((upgrade, origin)) = upgrade.into_inner() {
        let stream = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
        let socket = WebSocketStream::from_raw_socket(stream, Role::Server, Some(websocket_config())).await;
        session::serve(&state, origin, socket).await;
    }
    Ok(())
}

/// As in Go, the limit applies between requests, and not before the first.
async fn idle_too_long(state: &State, mut is_busy: watch::Receiver<Option<bool>>) {
    while is_busy.wait_for(|is_busy| *is_busy == Some(false)).await.is_ok() {
        let limit = state.world.borrow().idle_connection_timeout;
        if timeout(limit, is_busy.changed()).await.is_err() {
            return;
        }
    }
}

async fn route(
    state: &State,
    node: usize,
    upgrade: &Mutex<Option<(OnUpgrade, Origin)>>,
    mut request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let origin = Origin { node, host: host.to_owned(), path: request.uri().path().to_owned() };
    if (origin.path == "/api" || origin.model_uuid().is_some())
        && let Ok(response) = create_response_with_body(&request, Full::default)
    {
        *upgrade.lock() = Some((hyper::upgrade::on(&mut request), origin));
        return Ok(response);
    }

    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_BODY).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let query = head.uri.query().unwrap_or_default();
    state.history.lock().record(&origin, head.method.to_string(), query);
    let form = form_urlencoded::parse(query.as_bytes()).chain(form_urlencoded::parse(&body));
    let form = Form(form.map(|(key, value)| (key.into_owned(), value.into_owned())).collect());
    let (status, answer) = match (head.method.as_str(), origin.path.as_str()) {
        ("POST", "/offeraccess/discharge") => {
            hold(state, &form).await;
            let mut error = None;
            // No watcher need wake for this.
            state.world.send_if_modified(|world| {
                error = world.discharge_errors.pop();
                false
            });
            error.map_or_else(
                || discharge(state, &form, false),
                |error| failure(StatusCode::INTERNAL_SERVER_ERROR, "", &error),
            )
        }
        ("POST", "/auth/discharge") => discharge(state, &form, true),
        ("POST", "/auth/form") => check_password(state, &body),
        ("GET", "/offeraccess/publickey" | "/auth/publickey") => {
            (StatusCode::OK, json!({"PublicKey": BASE64_STANDARD.encode([0; 32])}))
        }
        _ => failure(StatusCode::NOT_FOUND, "not found", "no such path"),
    };
    let mut response = Response::new(Full::from(answer.to_string()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}

impl Origin {
    pub(super) fn model_uuid(&self) -> Option<&str> {
        self.path.strip_prefix("/model/")?.strip_suffix("/api")
    }
}

struct Form(BTreeMap<String, String>);

impl Form {
    /// A field comes as text, or as base64 under its name with `64` added.
    fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        let plain = self.0.get(name).map(|plain| plain.as_bytes().to_vec());
        plain.or_else(|| decode_base64(self.0.get(&format!("{name}64"))?))
    }
}

async fn hold(state: &State, form: &Form) {
    let is_held = |world: &World| {
        let bakery = Bakery::new(&state.identity, world);
        let open = || bakery.open(&form.bytes("id")?, form.bytes("caveat").as_deref());
        world.holds_relation_discharges && open().is_some_and(|it| it.declared.contains_key("relation-key"))
    };
    let mut world = state.world.subscribe();
    if is_held(&world.borrow()) {
        state.history.lock().held_discharges += 1;
        let _ = world.wait_for(|world| !world.holds_relation_discharges).await;
    }
}

/// For an offer, this asks only whether the named user may consume it, and never who is calling.
fn discharge(state: &State, form: &Form, is_login: bool) -> Answer {
    let world = state.world.borrow();
    let bakery = Bakery::new(&state.identity, &world);
    let id = form.bytes("id").unwrap_or_default();
    let Some(condition) = bakery.open(&id, form.bytes("caveat").as_deref()) else {
        return failure(StatusCode::BAD_REQUEST, "bad request", "cannot decode the caveat");
    };
    let claim = |key: &str| condition.declared.get(key).map_or("", String::as_str);
    let user = claim("username");
    if is_login && form.bytes("token") != Some(bakery.form_token(user).into_bytes()) {
        let (status, mut body) = failure(StatusCode::UNAUTHORIZED, "interaction required", "log in first");
        body["Info"] = json!({"InteractionMethods": {"juju_userpass": {"url": "/auth/form"}}});
        return (status, body);
    }
    if !is_login && !world.offer(claim("offer-uuid")).is_ok_and(|offer| offer.admits(user)) {
        state.history.lock().refused_discharges += 1;
        return failure(StatusCode::INTERNAL_SERVER_ERROR, "", "permission denied");
    }
    state.history.lock().discharges += 1;
    (StatusCode::OK, json!({"Macaroon": bakery.discharge(&id, &condition)}))
}

fn check_password(state: &State, body: &[u8]) -> Answer {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let (user, password) = (text(&body["form"]["user"]), text(&body["form"]["password"]));
    let world = state.world.borrow();
    if world.users.get(user).is_none_or(|known| known != password) {
        return failure(StatusCode::UNAUTHORIZED, "", "invalid entity name or password");
    }
    let token = Bakery::new(&state.identity, &world).form_token(user);
    (StatusCode::OK, json!({"token": {"kind": "juju_userpass", "value": BASE64_STANDARD.encode(token)}}))
}

fn failure(status: StatusCode, code: &str, message: &str) -> Answer {
    (status, json!({"Code": code, "Message": message}))
}
