//! One RPC connection, from raw messages up to a call that renews its macaroons.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base64::prelude::*;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_util::task::AbortOnDropHandle;

use super::dial::{Remote, Tls};
use crate::sim::{Fault, Macaroon, items, text};

/// The close codes that stand for a close frame with no code, and for no close frame at all.
const NO_CODE: u16 = 1005;
const NO_FRAME: u16 = 1006;
/// No close code. Go reports a reset as an error of its own, not as a missing frame.
const RESET: u16 = 0;
/// Begins the message of a call whose discharge request failed.
pub(super) const NO_DISCHARGE: &str = "cannot get a discharge";

type Socket = WebSocketStream<Tls>;
/// `None` once the connection has ended.
type Pending = Arc<Mutex<Option<HashMap<u64, oneshot::Sender<Value>>>>>;

pub struct Connection {
    /// Holds only the address that was dialled.
    remote: Remote,
    sink: tokio::sync::Mutex<SplitSink<Socket, Message>>,
    pending: Pending,
    last_request: AtomicU64,
    close_code: watch::Receiver<Option<u16>>,
    login_result: Mutex<Value>,
    /// Discharged macaroons, which take the place of stored ones.
    cache: Mutex<HashMap<String, Value>>,
    discharges: AtomicU64,
    /// Shared by the discharge requests that are under way.
    discharging: tokio::sync::RwLock<()>,
    _reader: AbortOnDropHandle<()>,
}

impl Connection {
    pub(super) fn start(socket: Socket, remote: Remote) -> Self {
        let (sink, stream) = socket.split();
        let pending = Arc::new(Mutex::new(Some(HashMap::new())));
        let (closed, close_code) = watch::channel(None);
        Self {
            remote,
            sink: sink.into(),
            _reader: AbortOnDropHandle::new(tokio::spawn(read(stream, pending.clone(), closed))),
            pending,
            last_request: AtomicU64::new(0),
            close_code,
            login_result: Mutex::default(),
            cache: Mutex::default(),
            discharges: AtomicU64::new(0),
            discharging: tokio::sync::RwLock::default(),
        }
    }

    /// Sends any text, and waits for the response to `request_id`.
    pub async fn exchange(&self, request_id: u64, message: String) -> Result<Value, Fault> {
        let (sender, reply) = oneshot::channel();
        self.pending.lock().as_mut().ok_or_else(shut_down)?.insert(request_id, sender);
        // A peer that refuses a message may answer and close before the whole of it is written.
        let _ = self.sink.lock().await.send(Message::text(message)).await;
        Fault::check_reply(reply.await.map_err(|_| shut_down())?)
    }

    /// Waits for the end of the connection, and returns its close code: 1005 for none, 1006 for no frame.
    pub async fn closed(&self) -> u16 {
        let mut code = self.close_code.clone();
        let code = code.wait_for(Option::is_some).await.ok().and_then(|code| *code);
        code.filter(|&code| code != RESET).unwrap_or(NO_FRAME)
    }

    /// The stored address that won the dial.
    pub(super) fn address(&self) -> String {
        self.remote.addresses.concat()
    }

    pub fn is_open(&self) -> bool {
        self.close_code.borrow().is_none()
    }

    /// Whether it ended in a way that Juju takes for a deliberate shutdown.
    pub(super) fn ended_cleanly(&self) -> bool {
        matches!(*self.close_code.borrow(), Some(1000 | 1001 | NO_CODE | NO_FRAME))
    }

    pub async fn login(&self, tag: &str, password: &str, macaroons: Value) -> Result<Value, Fault> {
        let params = json!({
            "auth-tag": tag, "credentials": password, "nonce": "", "macaroons": macaroons,
            "bakery-version": 3, "user-data": "", "client-version": "3.6.0",
        });
        let result = self.call("Admin", "Login", params).await?;
        self.login_result.lock().clone_from(&result);
        Ok(result)
    }

    pub fn login_result(&self) -> Value {
        self.login_result.lock().clone()
    }

    /// The facade's highest version that Login listed, or 0.
    pub(super) fn version(&self, facade: &str) -> u64 {
        let login = self.login_result.lock();
        let listed = items(&login["facades"]).iter().find(|listed| listed["name"] == facade);
        let highest =
            listed.and_then(|listed| items(&listed["versions"]).iter().filter_map(Value::as_u64).max());
        match facade {
            "Admin" => 3,
            "Pinger" => 1,
            _ => highest.unwrap_or(0),
        }
    }

    pub async fn call(&self, facade: &str, method: &str, params: Value) -> Result<Value, Fault> {
        self.request(
            json!({"type": facade, "version": self.version(facade), "request": method, "params": params}),
        )
        .await
    }

    /// Waits for a watcher's next event.
    pub async fn next(&self, facade: &str, watcher_id: &Value) -> Result<Value, Fault> {
        let request =
            json!({"type": facade, "version": 1, "id": watcher_id, "request": "Next", "params": {}});
        Fault::check_item(self.request(request).await?)
    }

    async fn request(&self, mut request: Value) -> Result<Value, Fault> {
        let id = self.last_request.fetch_add(1, Ordering::Relaxed) + 1;
        request["request-id"] = id.into();
        self.exchange(id, format!("{request}\n")).await
    }

    /// Makes a bulk call with one result, and returns that.
    pub async fn call_one(&self, facade: &str, method: &str, params: Value) -> Result<Value, Fault> {
        match items(&self.call(facade, method, params).await?["results"]) {
            [result] => Fault::check_item(result.clone()),
            results => Err(Fault::uncoded(format!("expected 1 result, got {}", results.len()))),
        }
    }

    /// As `juju consume` asks for them.
    pub async fn consume_details(&self, url: &str) -> Result<Value, Fault> {
        let params = json!({"offer-urls": {"offer-urls": [url], "bakery-version": 3}});
        self.call_one("ApplicationOffers", "GetConsumeDetails", params).await
    }

    /// Sends one item of a method that takes macaroons. A challenge is discharged, and the call tried once more.
    ///
    /// The result is cached by relation token, or else by offer, and from then on replaces the item's own
    /// macaroons. That is how offer macaroons turn up on relation calls, and the reverse.
    pub async fn call_renewing(&self, method: &str, item: Value) -> Result<Value, Fault> {
        self.call_counting(method, item, || _ = self.discharges.fetch_add(1, Ordering::Relaxed)).await
    }

    /// `count_discharge` runs before the second try, so whoever sees that call's effect also sees the count.
    pub(super) async fn call_counting(
        &self,
        method: &str,
        mut item: Value,
        count_discharge: impl FnOnce(),
    ) -> Result<Value, Fault> {
        let (facade, array) = match method {
            "GetSecretContentInfo" => ("CrossModelSecrets", "relations"),
            "RegisterRemoteRelations" | "WatchConsumedSecretsChanges" => ("CrossModelRelations", "relations"),
            "PublishRelationChanges" | "PublishIngressNetworkChanges" => ("CrossModelRelations", "changes"),
            _ => ("CrossModelRelations", "args"),
        };
        let cache_key = text(item.get("relation-token").unwrap_or(&item["offer-uuid"])).to_owned();
        if let Some(cached) = self.cache.lock().get(&cache_key) {
            item["macaroons"] = cached.clone();
        }
        let challenge = match self.call_one(facade, method, json!({array: [item]})).await {
            Err(fault) if fault.code == Fault::DISCHARGE_REQUIRED && !fault.info.is_null() => fault,
            outcome => return outcome,
        };
        // These keep the challenge's code however the discharge failed, so a short outage can suspend a relation.
        let keeps_code = method.starts_with("Watch") || method == "RegisterRemoteRelations";
        let code = if keeps_code { Fault::DISCHARGE_REQUIRED } else { "" };
        let under_way = self.discharging.read().await;
        let macaroons = self.discharge(&challenge.info["bakery-macaroon"], None).await;
        drop(under_way);
        let macaroons = macaroons.map_err(|fault| Fault::new(code, format!("{NO_DISCHARGE}: {fault}")))?;
        count_discharge();
        self.cache.lock().insert(cache_key, macaroons.clone());
        item["macaroons"] = macaroons;
        self.call_one(facade, method, json!({array: [item]})).await
    }

    /// Returns a challenge with its bound discharges. `form_token` is what `/auth/form` gave, in base64.
    pub async fn discharge(&self, challenge: &Value, form_token: Option<&str>) -> Result<Value, Fault> {
        let malformed = || Fault::uncoded("malformed macaroon");
        let primary = Macaroon::from_json(challenge).ok_or_else(malformed)?;
        let mut array = vec![primary.to_json()];
        for (location, id) in primary.third_parties() {
            // The stored CA is trusted only for the very address that was dialled.
            let path = location.strip_prefix(&format!("https://{}/", self.address()));
            let path =
                path.ok_or_else(|| Fault::uncoded(format!("{location}: unknown certificate authority")))?;
            let id = BASE64_URL_SAFE_NO_PAD.encode(id);
            let mut fields = vec![("id64", id.as_str())];
            fields.extend(challenge["cdata"][&id].as_str().map(|sealed| ("caveat64", sealed)));
            fields.extend(
                form_token
                    .into_iter()
                    .flat_map(|token| [("token64", token), ("token-kind", "juju_userpass")]),
            );
            let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();

            let (status, body) = self.remote.http("POST", &format!("/{path}/discharge?{query}"), "").await?;
            let body: Value = serde_json::from_str(&body).unwrap_or_default();
            if status != 200 {
                let fault =
                    Fault::new(text(&body["Code"]), format!("HTTP {status}: {}", text(&body["Message"])));
                return Err(Fault { info: body["Info"].clone(), ..fault });
            }
            let mut discharge = Macaroon::from_json(&body["Macaroon"]).ok_or_else(malformed)?;
            discharge.bind_to(&primary);
            array.push(discharge.to_json());
        }
        Ok(array.into())
    }

    /// Waits for the discharge requests that are under way, while no more begin.
    pub(super) async fn finish_discharges(&self) {
        drop(self.discharging.write().await);
    }

    /// How many challenges `call_renewing` discharged since this was last asked.
    pub fn take_discharge_count(&self) -> u64 {
        self.discharges.swap(0, Ordering::Relaxed)
    }
}

async fn read(mut stream: SplitStream<Socket>, pending: Pending, closed: watch::Sender<Option<u16>>) {
    let code = loop {
        match stream.next().await {
            Some(Ok(Message::Close(frame))) => break frame.map_or(NO_CODE, |frame| frame.code.into()),
            Some(Ok(message @ (Message::Text(_) | Message::Binary(_)))) => {
                let Ok(reply) = serde_json::from_slice::<Value>(&message.into_data()) else { break 1007 };
                let id = reply["request-id"].as_u64().unwrap_or(0);
                if let Some(caller) = pending.lock().as_mut().and_then(|pending| pending.remove(&id)) {
                    let _ = caller.send(reply);
                }
            }
            Some(Ok(_)) => {}
            Some(Err(Error::Io(error))) if error.kind() == ErrorKind::ConnectionReset => break RESET,
            Some(Err(_)) | None => break NO_FRAME,
        }
    };
    closed.send_replace(Some(code));
    pending.lock().take();
}

fn shut_down() -> Fault {
    Fault::uncoded("connection is shut down")
}
