//! A controller that says what a test tells it to. By itself it answers only health checks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::harness::*;

pub type Socket = WebSocketStream<TokioIo<Upgraded>>;

pub struct Scripted {
    pub server: Server,
    /// Connections to a model.
    pub sockets: mpsc::UnboundedReceiver<Socket>,
    pub discharges: mpsc::UnboundedReceiver<Discharge>,
}

/// A request that waits for its answer.
pub struct Discharge {
    pub form: BTreeMap<String, String>,
    pub answer: oneshot::Sender<Value>,
}

struct Desk {
    uuid: String,
    sockets: mpsc::UnboundedSender<Socket>,
    discharges: mpsc::UnboundedSender<Discharge>,
}

impl Scripted {
    pub fn start(identity: &Identity) -> Self {
        let (sockets, discharges) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let desk =
            Arc::new(Desk { uuid: identity.uuid.clone(), sockets: sockets.0, discharges: discharges.0 });
        let acceptor = identity.acceptor().unwrap();
        let server = Server::start(Port::ANY_ON_LOOPBACK, move |tcp| {
            let (desk, accepting) = (desk.clone(), acceptor.accept(tcp));
            async move {
                let service = hyper::service::service_fn(|request| route(desk.clone(), request));
                let http = hyper::server::conn::http1::Builder::new();
                let connection = http.serve_connection(TokioIo::new(accepting.await?), service);
                connection.with_upgrades().await.map_err(std::io::Error::other)
            }
        });
        Self { server: server.unwrap(), sockets: sockets.1, discharges: discharges.1 }
    }
}

async fn route(desk: Arc<Desk>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    if let Ok(response) = create_response_with_body(&request, Full::default) {
        tokio::spawn(async move {
            let is_check = request.uri().path() == "/api";
            let Ok(upgraded) = hyper::upgrade::on(request).await else { return };
            let socket = WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Server, None).await;
            if is_check { answer_checks(socket, &desk.uuid).await } else { drop(desk.sockets.send(socket)) }
        });
        return Ok(response);
    }
    let (head, body) = request.into_parts();
    assert_eq!((head.method.as_str(), head.uri.path()), ("POST", "/offeraccess/discharge"));
    let body = body.collect().await.unwrap().to_bytes();
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let form = form_urlencoded::parse(query).into_owned().chain(form_urlencoded::parse(&body).into_owned());
    let (answer, answered) = oneshot::channel();
    let _ = desk.discharges.send(Discharge { form: form.collect(), answer });
    let body = Full::from(answered.await.unwrap_or_default().to_string());
    Ok(Response::builder().header(header::CONTENT_TYPE, "application/json").body(body).unwrap())
}

/// It lists no address, so the gateway learns none to dial.
async fn answer_checks(mut socket: Socket, uuid: &str) {
    while let Some(Ok(message)) = socket.next().await {
        let Ok(request) = serde_json::from_slice::<Value>(&message.into_data()) else { continue };
        let response = match request["request"].as_str() {
            Some("Login") => {
                json!({"controller-tag": format!("controller-{uuid}"), "servers": [], "facades": []})
            }
            _ => json!({}),
        };
        let reply = json!({"request-id": request["request-id"], "response": response});
        let _ = socket.send(Message::text(reply.to_string())).await;
    }
}
