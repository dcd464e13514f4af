//! A WebSocket client that can leave a message unfinished, and reads only when it is told to.

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use super::Remote;

pub struct Raw(pub WebSocketStream<TlsStream<TcpStream>>);

impl Raw {
    /// Upgrades, and logs in anonymously.
    pub async fn login(remote: &Remote, path: &str) -> anyhow::Result<Self> {
        let url = format!("wss://{}{path}", remote.addresses[0]);
        let config = WebSocketConfig::default().read_buffer_size(4096).write_buffer_size(0);
        let upgraded = tokio_tungstenite::client_async_with_config(url, remote.tls().await?, Some(config));
        let mut raw = Self(upgraded.await?.0);
        raw.call(request(1, "Admin", 3, "Login", json!({"auth-tag": "user-jujuanonymous"}))).await?;
        Ok(raw)
    }

    /// Makes a call with the grant in this offer file, after which the connection is no stranger's.
    pub async fn show_grant(&mut self, details: &Value) -> anyhow::Result<()> {
        self.call(watch_offer(2, json!([offer_item(details)]))).await
    }

    async fn call(&mut self, message: String) -> anyhow::Result<()> {
        self.0.send(Message::text(message)).await?;
        let reply = self.0.next().await.ok_or(anyhow::anyhow!("closed"))??;
        let reply: Value = serde_json::from_slice(&reply.into_data())?;
        anyhow::ensure!(reply["error"].is_null(), "{}", reply["error"]);
        Ok(())
    }

    /// Waits for the close frame, and returns its code and reason.
    pub async fn closed(&mut self) -> (u16, String) {
        loop {
            if let Message::Close(Some(frame)) = self.0.next().await.unwrap().unwrap() {
                return (frame.code.into(), frame.reason.to_string());
            }
        }
    }
}

/// A frame of spaces that leaves its message unfinished, as bytes. Its mask is zero, so it is cheap to make.
pub fn fragment(is_first: bool, length: usize) -> Vec<u8> {
    [&[u8::from(is_first), 0x80 | 127][..], &(length as u64).to_be_bytes(), &[0; 4], &vec![b' '; length]]
        .concat()
}

pub fn request(id: u64, facade: &str, version: u64, method: &str, params: Value) -> String {
    json!({"request-id": id, "type": facade, "version": version, "request": method, "params": params})
        .to_string()
}

pub fn watch_offer(id: u64, items: Value) -> String {
    request(id, "CrossModelRelations", 3, "WatchOfferStatus", json!({"args": items}))
}

/// The item of `WatchOfferStatus` for an offer file.
pub fn offer_item(details: &Value) -> Value {
    json!({"offer-uuid": details["offer"]["offer-uuid"], "macaroons": [details["macaroon"]], "bakery-version": 3})
}
