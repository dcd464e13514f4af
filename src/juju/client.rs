//! A Juju API client over any open stream. It sets no deadlines: callers do.

use std::collections::BTreeMap;

use futures_util::{FutureExt, SinkExt, StreamExt};
use http::header::{HeaderValue, USER_AGENT};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};

use super::address::Server;
use super::{ANONYMOUS_TAG, ControllerUuid};
use crate::secret::Secret;
use crate::text::excerpt;

/// Room for the full status of a large model.
const MAX_MESSAGE: usize = 32 << 20;

/// A facade, and the versions of it that the caller can speak.
#[derive(Clone, Copy, Debug)]
pub struct Facade {
    pub name: &'static str,
    pub versions: &'static [u32],
}

const ADMIN: Facade = Facade { name: "Admin", versions: &[3] };
pub const PINGER: Facade = Facade { name: "Pinger", versions: &[1] };

/// `user` is a name such as `admin`, not a tag.
pub enum Credentials {
    Anonymous,
    Password {
        user: String,
        password: Secret,
    },
    /// Each element is one array of macaroons, as a cookie holds it.
    Macaroons {
        user: String,
        macaroons: Vec<Value>,
    },
}

/// What a controller says about itself at login.
#[derive(Clone, Debug)]
pub struct Login {
    pub controller: ControllerUuid,
    /// The client-facing addresses of each node.
    pub servers: Vec<Vec<Server>>,
    /// Safe to print.
    pub server_version: String,
}

/// Whatever text comes from the controller is already safe to print.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("the server answered the WebSocket upgrade with HTTP {status}{}", in_brackets(body))]
    UpgradeRefused { status: u16, body: String },
    #[error("the controller closed the connection")]
    Closed,
    #[error("the connection failed: {0}")]
    Transport(String),
    #[error("the controller's reply is not in Juju's format")]
    Malformed,
    #[error("{message}{}", in_brackets(if code == message { "" } else { code }))]
    Juju { message: String, code: String },
    #[error("the controller wants a fresh login")]
    DischargeRequired,
    #[error("the controller offers no version of {0} that this program speaks")]
    NoSharedVersion(&'static str),
}

fn in_brackets(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!(" ({text})") }
}

impl From<tungstenite::Error> for ClientError {
    fn from(error: tungstenite::Error) -> Self {
        use tungstenite::Error::{AlreadyClosed, ConnectionClosed, Http, Io, Protocol};
        use tungstenite::error::ProtocolError::{HandshakeIncomplete, ResetWithoutClosingHandshake};
        match error {
            Http(response) => {
                let body = String::from_utf8_lossy(response.body().as_deref().unwrap_or_default());
                Self::UpgradeRefused { status: response.status().as_u16(), body: excerpt(body.trim(), 200) }
            }
            ConnectionClosed | AlreadyClosed => Self::Closed,
            Protocol(HandshakeIncomplete | ResetWithoutClosingHandshake) => Self::Closed,
            Io(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Self::Closed,
            // Its text would quote the message.
            tungstenite::Error::Utf8(_) => Self::Malformed,
            other => Self::Transport(excerpt(&other.to_string(), 200)),
        }
    }
}

/// The answer to one request.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Reply {
    pub request_id: u64,
    error: String,
    error_code: String,
    response: Option<Box<serde_json::value::RawValue>>,
}

impl Reply {
    pub fn into_result<R: DeserializeOwned>(self) -> Result<R, ClientError> {
        if !self.error.is_empty() {
            let (message, code) = (excerpt(&self.error, 400), excerpt(&self.error_code, 60));
            return Err(ClientError::Juju { message, code });
        }
        // The parser's own error is dropped because it quotes values, which may be secret.
        serde_json::from_str(self.response.as_deref().map_or("{}", |raw| raw.get()))
            .map_err(|_| ClientError::Malformed)
    }
}

pub struct Client<S> {
    socket: WebSocketStream<S>,
    last_request: u64,
    offered: BTreeMap<String, Vec<u32>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Client<S> {
    /// Upgrades to a WebSocket. `host` is the `Host` header, and `path` is `/api` or `/model/<uuid>/api`.
    pub async fn open(stream: S, host: &str, path: &str) -> Result<Self, ClientError> {
        let config = WebSocketConfig::default()
            .read_buffer_size(4096)
            .write_buffer_size(0)
            .max_message_size(Some(MAX_MESSAGE))
            .max_frame_size(Some(MAX_MESSAGE));
        let mut request = format!("wss://{host}{path}").into_client_request()?;
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("cmr-gateway"));
        let (socket, _) = tokio_tungstenite::client_async_with_config(request, stream, Some(config)).await?;
        Ok(Self { socket, last_request: 0, offered: BTreeMap::new() })
    }

    pub async fn login(&mut self, credentials: &Credentials) -> Result<Login, ClientError> {
        let result: LoginResult = self.call(ADMIN, "Login", &login_params(credentials)).await?;
        if result.discharge_required.is_some() || result.bakery_discharge_required.is_some() {
            return Err(ClientError::DischargeRequired);
        }
        let facades = result.facades.into_iter().flatten();
        self.offered = facades.map(|facade| (facade.name, facade.versions.unwrap_or_default())).collect();
        Ok(Login {
            controller: ControllerUuid::from_tag(&result.controller_tag).ok_or(ClientError::Malformed)?,
            servers: result.servers.into_iter().flatten().flatten().collect(),
            server_version: excerpt(&result.server_version, 40),
        })
    }

    /// The highest version that both sides speak. Controllers serve some facades that they do not
    /// list, so for those it is the caller's highest.
    pub fn version(&self, facade: Facade) -> Result<u32, ClientError> {
        let offered = self.offered.get(facade.name);
        let shared = facade.versions.iter().filter(|version| offered.is_none_or(|all| all.contains(version)));
        shared.max().copied().ok_or(ClientError::NoSharedVersion(facade.name))
    }

    /// Makes one call and waits for it. Replies to other requests that arrive meanwhile are dropped.
    pub async fn call<R: DeserializeOwned>(
        &mut self,
        facade: Facade,
        method: &str,
        params: &impl Serialize,
    ) -> Result<R, ClientError> {
        let request_id = self.send(facade, "", method, params).await?;
        loop {
            let reply = self.next_reply().await?;
            if reply.request_id == request_id {
                return reply.into_result();
            }
        }
    }

    /// Starts a call and returns its request id, for [`Self::next_reply`]. `id` names a watcher, or is empty.
    pub async fn send(
        &mut self,
        facade: Facade,
        id: &str,
        method: &str,
        params: &impl Serialize,
    ) -> Result<u64, ClientError> {
        self.last_request += 1;
        let (request_id, version) = (self.last_request, self.version(facade)?);
        let request = Request { request_id, facade: facade.name, version, id, request: method, params };
        let text =
            serde_json::to_string(&request).map_err(|error| ClientError::Transport(error.to_string()))?;
        self.socket.send(Message::text(text)).await?;
        Ok(request_id)
    }

    /// The next reply to any request. Dropping the future loses nothing.
    pub async fn next_reply(&mut self) -> Result<Reply, ClientError> {
        loop {
            match self.socket.next().await.ok_or(ClientError::Closed)?? {
                Message::Close(_) => return Err(ClientError::Closed),
                message @ (Message::Text(_) | Message::Binary(_)) => {
                    return serde_json::from_slice(&message.into_data()).map_err(|_| ClientError::Malformed);
                }
                _ => {}
            }
        }
    }

    /// Says goodbye, if that needs no waiting.
    pub fn close(mut self) {
        let _ = self.socket.close(None).now_or_never();
    }
}

/// There is no `client-version`, because Juju 2.9 restricts callers that name another major version.
fn login_params(credentials: &Credentials) -> Value {
    let (tag, password, macaroons) = match credentials {
        Credentials::Anonymous => (ANONYMOUS_TAG.to_owned(), "", None),
        Credentials::Password { user, password } => (format!("user-{user}"), password.expose(), None),
        Credentials::Macaroons { user, macaroons } => {
            // An external user is known by the macaroons alone.
            let is_external = super::canonical_user(user).contains('@');
            (if is_external { String::new() } else { format!("user-{user}") }, "", Some(macaroons))
        }
    };
    json!({"auth-tag": tag, "credentials": password, "nonce": "", "macaroons": macaroons, "bakery-version": 3})
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Request<'a, P> {
    request_id: u64,
    #[serde(rename = "type")]
    facade: &'a str,
    version: u32,
    #[serde(skip_serializing_if = "str::is_empty")]
    id: &'a str,
    request: &'a str,
    params: &'a P,
}

/// Go writes an empty list as `null`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct LoginResult {
    controller_tag: String,
    server_version: String,
    servers: Option<Vec<Option<Vec<Server>>>>,
    facades: Option<Vec<OfferedFacade>>,
    discharge_required: Option<serde::de::IgnoredAny>,
    bakery_discharge_required: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct OfferedFacade {
    name: String,
    versions: Option<Vec<u32>>,
}

#[cfg(test)]
mod tests {
    use tokio::io::DuplexStream;

    use super::*;

    /// A client whose server answers each request with the next of `replies`, and then returns the requests.
    async fn scripted(replies: Vec<Value>) -> (Client<DuplexStream>, tokio::task::JoinHandle<Vec<Value>>) {
        let (near, far) = tokio::io::duplex(4096);
        let server = tokio::spawn(async move {
            let mut socket = tokio_tungstenite::accept_async(far).await.unwrap();
            let mut requests = Vec::new();
            for reply in replies {
                requests.push(
                    serde_json::from_slice(&socket.next().await.unwrap().unwrap().into_data()).unwrap(),
                );
                socket.send(Message::text(format!("{reply}\n"))).await.unwrap();
            }
            requests
        });
        (Client::open(near, "controller.test:17070", "/api").await.unwrap(), server)
    }

    #[tokio::test]
    async fn calls_use_the_highest_shared_version_and_errors_keep_their_code() {
        let login = json!({
            "controller-tag": "controller-c0ffee00-0000-4000-8000-000000000001",
            "servers": [null, [{"value": "a.test", "port": 1}]],
            "facades": [{"name": "Offers", "versions": [4, 5, 9]}],
        });
        let failure = json!({"request-id": 2, "error": "no\u{1b}", "error-code": "not found"});
        let (mut client, server) = scripted(vec![json!({"request-id": 1, "response": login}), failure]).await;
        assert_eq!(client.login(&Credentials::Anonymous).await.unwrap().servers.len(), 1);

        let offers = Facade { name: "Offers", versions: &[4, 5, 6] };
        let error = client.call::<Value>(offers, "List", &json!({})).await.unwrap_err();
        assert_eq!(error.to_string(), "no\\u{1b} (not found)");
        assert!(client.version(Facade { versions: &[1], ..offers }).is_err());
        assert_eq!(client.version(PINGER).unwrap(), 1);

        let requests = server.await.unwrap();
        assert_eq!(requests[0]["params"]["auth-tag"], ANONYMOUS_TAG);
        assert_eq!(requests[0]["params"].get("client-version"), None);
        assert_eq!(requests[1]["version"], 5);
        assert!(matches!(client.next_reply().await, Err(ClientError::Closed)));
    }

    #[tokio::test]
    async fn a_challenge_is_not_a_login() {
        let challenge = json!({"request-id": 1, "response": {"discharge-required": {"i": "x"}}});
        let (mut client, server) = scripted(vec![challenge]).await;
        let credentials = Credentials::Macaroons { user: "bob@external".into(), macaroons: vec![json!([])] };
        assert!(matches!(client.login(&credentials).await, Err(ClientError::DischargeRequired)));
        assert_eq!(server.await.unwrap()[0]["params"]["auth-tag"], "");
    }
}
