//! An HTTP CONNECT proxy on loopback, which reaches only the targets that a test gives it.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use base64::prelude::*;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

pub struct ConnectProxy {
    pub address: SocketAddr,
    routes: Routes,
    _task: AbortOnDropHandle<()>,
}

type Routes = Arc<Mutex<BTreeMap<String, SocketAddr>>>;

impl ConnectProxy {
    /// `credentials` is the `user:password` to insist on.
    pub async fn start(credentials: Option<&str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, routes) = (listener.local_addr().unwrap(), Routes::default());
        let required =
            credentials.map(|text| format!("Proxy-Authorization: Basic {}", BASE64_STANDARD.encode(text)));
        let served = routes.clone();
        let task = tokio::spawn(async move {
            let mut tunnels = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                tunnels.spawn(serve(client, served.clone(), required.clone()));
            }
        });
        Self { address, routes, _task: AbortOnDropHandle::new(task) }
    }

    /// Lets `CONNECT target` through, to `socket`. Any other target gets 403.
    pub fn route(&self, target: &str, socket: SocketAddr) {
        self.routes.lock().insert(target.to_owned(), socket);
    }
}

async fn serve(client: TcpStream, routes: Routes, required: Option<String>) -> io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    if required.is_some_and(|required| !head.lines().any(|line| line == required)) {
        return client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await;
    }
    let target = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next());
    let Some(socket) = target.and_then(|target| routes.lock().get(target).copied()) else {
        return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n").await;
    };
    let Ok(mut onward) = TcpStream::connect(socket).await else {
        return client.write_all(b"HTTP/1.1 502 Bad Gateway\r\n\r\n").await;
    };
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut onward).await.map(drop)
}
