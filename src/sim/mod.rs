//! Simulated offering and consuming controllers, for `demo`, Compose and tests.
//!
//! They judge the gateway, so they share none of its macaroon, checking or rewriting code. Where they
//! disagree with Juju, they are wrong.

pub(crate) mod command;
mod consumer;
mod data;
mod fault;
mod macaroon;
mod offerer;
mod tcp;

use std::time::{Duration, Instant};

pub use consumer::{
    Connection, Consumer, Counts, DIAL_BUDGET, Relation, RelationView, Remote, Routes, Saas, SaasStatus,
};
pub use data::{Data, Settings};
pub use fault::Fault;
pub use macaroon::Macaroon;
pub use offerer::{
    Call, ExternalSecret, History, Identity, Joined, Model, Offer, Offerer, Redirect, Release, Secret, Space,
    World,
};
pub use tcp::{Port, Server};

/// The name that Juju's clients send and verify, whatever address they dial.
const SERVER_NAME: &str = "juju-apiserver";
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const ANONYMOUS: &str = "user-jujuanonymous";

/// Polls until `probe` finds what it looks for. Gives up after a time that only a failure takes.
pub async fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(found) = probe() {
            return Ok(found);
        }
        anyhow::ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn new_uuid() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// Reads JSON as Go does: a missing string is empty.
fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Reads JSON as Go does: a missing array is empty.
fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn strings(value: &serde_json::Value) -> Vec<String> {
    items(value).iter().map(|item| text(item).to_owned()).collect()
}

/// In Go's order of preference.
fn crypto() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group::*};
    let mut provider = default_provider();
    provider
        .cipher_suites
        .sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider.kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
    provider.into()
}

/// Small buffers, because a soak test holds thousands of connections.
fn websocket_config() -> tokio_tungstenite::tungstenite::protocol::WebSocketConfig {
    tokio_tungstenite::tungstenite::protocol::WebSocketConfig::default()
        .read_buffer_size(4096)
        .write_buffer_size(0)
        .max_frame_size(Some(64 << 20))
}

#[cfg(test)]
mod tests;
