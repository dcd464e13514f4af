//! Opens an RPC connection and logs in, by Juju's dialling rules.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, timeout};
use tokio_tungstenite::tungstenite;

use super::Connection;
use super::dial::{DIAL_BUDGET, Remote, connect, first_success, no_route};
use crate::sim::{ANONYMOUS, Fault, websocket_config};

const RETRY_DELAY: Duration = Duration::from_millis(500);

impl Remote {
    /// Logs in to a model, or else the controller, as a consumer's workers do: within [`DIAL_BUDGET`].
    pub async fn anonymous(&self, model_uuid: Option<&str>) -> Result<Connection, Fault> {
        let path = model_uuid.map_or_else(|| "/api".to_owned(), |uuid| format!("/model/{uuid}/api"));
        let last_retry = Instant::now() + DIAL_BUDGET - RETRY_DELAY;
        let attempt = async {
            let connection = self.race(&path, last_retry).await?;
            let result = connection.login(ANONYMOUS, "", json!(null)).await?;
            match model_uuid {
                Some(uuid) if result["model-tag"] != format!("model-{uuid}") => {
                    Err(Fault::uncoded("wrong model"))
                }
                _ => Ok(connection),
            }
        };
        timeout(DIAL_BUDGET, attempt).await.map_err(|_| Fault::uncoded("api connection open timed out"))?
    }

    /// Logs in to the controller with a password.
    pub async fn user(&self, name: &str, password: &str) -> Result<Connection, Fault> {
        let connection = self.open("/api").await?;
        connection.login(&format!("user-{name}"), password, json!(null)).await?;
        Ok(connection)
    }

    /// Upgrades and no more, with one attempt at each address.
    pub async fn open(&self, path: &str) -> Result<Connection, Fault> {
        self.race(path, Instant::now()).await
    }

    /// Dials every address at once. The first finished upgrade wins, whether or not its Login would work.
    async fn race(&self, path: &str, last_retry: Instant) -> Result<Connection, Fault> {
        let mut candidates = Vec::new();
        for address in &self.addresses {
            candidates.extend(self.routes.sockets(address).into_iter().map(|socket| (address, socket)));
        }
        fastrand::shuffle(&mut candidates);
        let attempts = candidates.into_iter().map(|(address, socket)| async move {
            loop {
                match self.upgrade(address, socket, path).await {
                    Err(_) if Instant::now() + RETRY_DELAY < last_retry => {
                        tokio::time::sleep(RETRY_DELAY).await
                    }
                    outcome => return outcome,
                }
            }
        });
        first_success(attempts.collect::<Vec<_>>(), || no_route(&self.addresses.join(", "))).await
    }

    async fn upgrade(&self, address: &str, socket: SocketAddr, path: &str) -> Result<Connection, Fault> {
        let tls = self.secure(connect(socket, self.source).await?).await?;
        let url = format!("wss://{address}{path}");
        match tokio_tungstenite::client_async_with_config(url, tls, Some(websocket_config())).await {
            Ok((socket, _)) => Ok(Connection::start(socket, self.only(address))),
            Err(tungstenite::Error::Http(response)) => {
                let body = String::from_utf8_lossy(response.body().as_deref().unwrap_or_default());
                Err(Fault::uncoded(format!("HTTP {}: {}", response.status().as_u16(), body.trim())))
            }
            Err(error) => Err(Fault::uncoded(error)),
        }
    }
}
