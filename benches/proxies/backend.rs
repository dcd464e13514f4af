//! What stands behind the contenders: controllers that answer from memory, and a sink for bulk TCP.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use bytes::Bytes;
use cmr_gateway::internal::sim::{Port, Server};
use futures_util::{FutureExt, SinkExt, StreamExt, TryFutureExt};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use memchr::memmem::{self, Finder};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::messages::{self, ID_PREFIX, response};

/// A call's macaroons are this near to its end.
const TAIL: usize = 2048;
const COUNTED: usize = 1 << 20;

/// Each open WebSocket holds a clone.
static OPEN: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// To all controllers together.
pub fn open_websockets() -> usize {
    Arc::strong_count(&OPEN) - 1
}

pub struct Controller {
    /// The reply to each request whose envelope holds a certain word, or `None` for one that waits for ever.
    replies: Vec<(Finder<'static>, Option<String>)>,
    /// A word that only the stored macaroon holds, and the reply to a call with that.
    challenge: Option<(Finder<'static>, String)>,
    /// How many the gateway added to the latest call of over [`COUNTED`] bytes.
    pub egress_networks: Arc<AtomicUsize>,
}

impl Controller {
    /// `event` is the JSON of every relation event but the first.
    pub fn new(number: usize, event: &str) -> Self {
        let first_event = json!({"results": [{"watcher-id": "1", "changes": messages::change(0)}]});
        let replies = [
            ("PublishRelationChanges", Some(response(json!({"results": [{}]})))),
            (
                "RemoteRelationWatcher",
                Some(response(format_args!(r#"{{"watcher-id":"","changes":{event}}}"#))),
            ),
            ("Next", None),
            ("Login", Some(response(messages::login_result(number)))),
            ("WatchRelationChanges", Some(response(first_event))),
            ("GetConsumeDetails", Some(response(messages::consume_details()))),
            ("WatchControllerInfo", Some(response(json!({"results": [{"NotifyWatcherId": "1"}]})))),
            (
                "ControllerInfo",
                Some(response(json!({"results": [{"addresses": ["10.0.0.1:17070"], "cacert": ""}]}))),
            ),
            ("", Some(response(json!({})))),
        ];
        let challenge = Some((Finder::new(messages::EXPIRED), response(messages::challenge())));
        let replies = replies.map(|(word, reply)| (Finder::new(word), reply)).into();
        Self { replies, challenge, egress_networks: Arc::default() }
    }

    pub fn never_challenging(self) -> Self {
        Self { challenge: None, ..self }
    }

    pub fn start(self, tls: TlsAcceptor) -> io::Result<Server> {
        let controller = Arc::new(self);
        Server::start(Port::ANY_ON_LOOPBACK, move |socket| {
            controller.clone().answer(socket, tls.clone()).map_err(io::Error::other)
        })
    }

    async fn answer(self: Arc<Self>, socket: TcpStream, tls: TlsAcceptor) -> Result<()> {
        let mut stream = BufReader::with_capacity(4, tls.accept(socket).await?);
        if stream.fill_buf().await? == b"POST" {
            let discharge = hyper::service::service_fn(|_| async {
                Ok::<_, Infallible>(http::Response::new(Full::<Bytes>::from(
                    messages::discharge().to_string(),
                )))
            });
            let server = hyper::server::conn::http1::Builder::new();
            return Ok(server.serve_connection(TokioIo::new(stream), discharge).await?);
        }
        let mut socket =
            tokio_tungstenite::accept_async_with_config(stream, Some(messages::websocket_config())).await?;
        let _counted = OPEN.clone();
        loop {
            let next = match socket.next().now_or_never() {
                Some(next) => next,
                None => {
                    socket.flush().await?;
                    socket.next().await
                }
            };
            let request = next.context("closed")??.into_data();
            let parsed;
            let (id, envelope) = match request.strip_prefix(ID_PREFIX) {
                Some(rest) => {
                    (&rest[..memchr::memchr(b',', rest).context("no id")?], &rest[..rest.len().min(128)])
                }
                // The gateway's health checks order their keys otherwise, and are too few to need speed.
                None => {
                    parsed = serde_json::from_slice::<serde_json::Value>(&request)?["request-id"].to_string();
                    (parsed.as_bytes(), &request[..])
                }
            };
            if request.len() > COUNTED {
                self.egress_networks.store(memmem::find_iter(&request, messages::EGRESS).count(), Relaxed);
            }
            let reply = self.reply_to(envelope, &request[request.len().saturating_sub(TAIL)..]);
            for frame in reply.into_iter().flat_map(|reply| messages::frames(id, reply)) {
                socket.feed(frame).await?;
            }
            if request.ends_with(messages::STOP.as_bytes()) {
                socket.flush().await?;
                socket = messages::with_new_buffers(socket, Role::Server).await;
            }
        }
    }

    fn reply_to(&self, envelope: &[u8], tail: &[u8]) -> Option<&str> {
        match &self.challenge {
            Some((expired, challenge)) if expired.find(tail).is_some() => Some(challenge),
            _ => self.replies.iter().find(|(word, _)| word.find(envelope).is_some())?.1.as_deref(),
        }
    }
}

/// Reads to the end, then says how much it read.
pub fn start_sink(address: SocketAddr) -> io::Result<Server> {
    Server::start(address, |mut socket| async move {
        let (mut buffer, mut total) = (vec![0; 1 << 20], 0);
        while let read @ 1.. = socket.read(&mut buffer).await? {
            total += read as u64;
        }
        socket.write_u64(total).await
    })
}
