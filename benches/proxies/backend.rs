//! What stands behind the contenders: controllers that answer from memory, and a sink for bulk TCP.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{FutureExt, SinkExt, StreamExt};
use memchr::memmem;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::messages::{self, ID_PREFIX, LARGE, response};

/// The reply to each request whose envelope holds a certain word, or `None` for one that waits for ever.
type Replies = Vec<(memmem::Finder<'static>, Option<String>)>;

pub async fn start_controller(number: usize, tls: TlsAcceptor) -> Result<SocketAddr> {
    let first_event = json!({"results": [{"watcher-id": "1", "changes": messages::change(0)}]});
    let replies = [
        ("PublishRelationChanges", Some(json!({"results": [{}]}))),
        ("RemoteRelationWatcher", Some(json!({"watcher-id": "", "changes": messages::change(LARGE)}))),
        ("Next", None),
        ("Login", Some(messages::login_result(number))),
        ("WatchRelationChanges", Some(first_event)),
        ("GetConsumeDetails", Some(messages::consume_details())),
        ("WatchControllerInfo", Some(json!({"results": [{"NotifyWatcherId": "1"}]}))),
        ("ControllerInfo", Some(json!({"results": [{"addresses": ["10.0.0.1:17070"], "cacert": ""}]}))),
        ("", Some(json!({}))),
    ];
    let replies = replies.map(|(word, reply)| (memmem::Finder::new(word), reply.as_ref().map(response)));
    let replies = Arc::new(Vec::from(replies));
    serve(move |socket| answer(socket, tls.clone(), replies.clone())).await
}

async fn answer(socket: TcpStream, tls: TlsAcceptor, replies: Arc<Replies>) -> Result<()> {
    let stream = tls.accept(socket).await?;
    let mut socket =
        tokio_tungstenite::accept_async_with_config(stream, Some(messages::websocket_config())).await?;
    loop {
        let next = match socket.next().now_or_never() {
            Some(next) => next,
            None => {
                socket.flush().await?;
                socket.next().await
            }
        };
        let request = next.context("closed")??.into_data();
        let envelope = &request[..request.len().min(128)];
        let Some(rest) = envelope.strip_prefix(ID_PREFIX) else {
            // The gateway's health checks order their keys otherwise, and are too few to need speed.
            let id = serde_json::from_slice::<serde_json::Value>(&request)?["request-id"].to_string();
            if let Some(reply) = reply_to(&request, &replies) {
                socket.feed(messages::with_id(id.as_bytes(), reply)).await?;
            }
            continue;
        };
        if let Some(reply) = reply_to(envelope, &replies) {
            socket
                .feed(messages::with_id(&rest[..memchr::memchr(b',', rest).context("no id")?], reply))
                .await?;
        }
    }
}

fn reply_to<'r>(request: &[u8], replies: &'r Replies) -> Option<&'r str> {
    replies.iter().find(|(word, _)| word.find(request).is_some())?.1.as_deref()
}

/// Reads to the end, then says how much it read.
pub async fn start_sink() -> Result<SocketAddr> {
    serve(|mut socket| async move {
        let (mut buffer, mut total) = (vec![0; 1 << 20], 0);
        while let read @ 1.. = socket.read(&mut buffer).await? {
            total += read as u64;
        }
        Ok(socket.write_u64(total).await?)
    })
    .await
}

async fn serve<F>(handle: impl Fn(TcpStream) -> F + Send + 'static) -> Result<SocketAddr>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let _ = socket.set_nodelay(true);
            tokio::spawn(handle(socket));
        }
    });
    Ok(address)
}
