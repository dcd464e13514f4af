//! A consumer that does as little as it can.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::messages::{self, Calls, MODEL};
use crate::tls::SERVER_NAME;

#[derive(Clone)]
pub struct Front {
    pub address: SocketAddr,
    pub tls: TlsConnector,
    pub controllers: usize,
}

pub struct Connection {
    socket: WebSocketStream<TlsStream<TcpStream>>,
    last_id: u64,
}

impl Front {
    /// Connections are spread over the controllers by their number.
    pub async fn open(&self, number: usize, path: &str) -> Result<Connection> {
        let socket = TcpStream::connect(self.address).await?;
        socket.set_nodelay(true)?;
        let stream = self.tls.connect(SERVER_NAME.try_into()?, socket).await?;
        let url = format!("wss://c{}.test:17070{path}", number % self.controllers);
        let config = Some(messages::websocket_config());
        Ok(Connection {
            socket: tokio_tungstenite::client_async_with_config(url, stream, config).await?.0,
            last_id: 0,
        })
    }

    pub async fn log_in(&self, number: usize, calls: &Calls) -> Result<Connection> {
        let mut connection = self.open(number, &format!("/model/{MODEL}/api")).await?;
        connection.call(&calls.login).await?;
        Ok(connection)
    }

    /// Logged in, with its grant shown and a watcher waiting.
    pub async fn relate(&self, number: usize, calls: &Calls) -> Result<Connection> {
        let mut connection = self.log_in(number, calls).await?;
        connection.call(&calls.watch).await?;
        connection.queue(&calls.wait).await?;
        connection.socket.flush().await?;
        Ok(connection)
    }
}

impl Connection {
    pub async fn queue(&mut self, request: &str) -> Result<()> {
        self.last_id += 1;
        for frame in messages::frames(self.last_id.to_string().as_bytes(), request) {
            self.socket.feed(frame).await?;
        }
        Ok(())
    }

    /// Any error ends the benchmark: a refusal or a challenge is not the call that is to be measured.
    pub async fn reply(&mut self) -> Result<Bytes> {
        self.socket.flush().await?;
        let reply = self.socket.next().await.context("the connection was closed")??.into_data();
        let start = &reply[..reply.len().min(96)];
        ensure!(memchr::memmem::find(start, br#""error":"#).is_none(), "{}", String::from_utf8_lossy(&reply));
        Ok(reply)
    }

    pub async fn call(&mut self, request: &str) -> Result<Bytes> {
        self.queue(request).await?;
        self.reply().await
    }

    /// Frees the load's buffers at both ends.
    pub async fn shrink(mut self) -> Result<Self> {
        self.call(messages::STOP).await?;
        Ok(Self { socket: messages::with_new_buffers(self.socket, Role::Client).await, ..self })
    }

    pub async fn close(mut self) -> Result<()> {
        Ok(self.socket.close(None).await?)
    }
}
