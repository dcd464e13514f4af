//! The messages of the benchmark, shaped like Juju's. Each is the text that follows its request id.

use std::fmt::Display;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

pub const MODEL: &str = "11111111-1111-4111-8111-111111111111";
const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";
pub const RELATION: &str = "bc1d178e-c411-45b1-81f5-81a315267c2d";
const APPLICATION: &str = "fb68298a-18d1-4645-80fd-674a37794e41";
const SIGNATURE: &str = "HCUiFwWPyAHBSu7szJWgJKwRqVfgxuXDOLZXSMNhBkY";
/// The first caveat of the macaroon that the consumer stores.
pub const EXPIRED: &str = "time-before 2001-01-01T00:00:00.123456789Z";
const UNEXPIRED: &str = "time-before 2101-01-01T00:00:00.123456789Z";
pub const SERVICE_HOST: &str = "sink.test";
pub const EGRESS: &str = "203.0.113.7/32";
pub const LARGE: usize = 256 << 10;
/// The size of Juju's write buffer.
const FRAME: usize = 4096;

pub const ID_PREFIX: &[u8] = br#"{"request-id":"#;
/// After answering this call, a controller frees the connection's buffers.
pub const STOP: &str = r#","type":"StringsWatcher","version":1,"id":"2","request":"Stop","params":{}}"#;

/// Binary, which Juju accepts too, so that the load spends no time checking UTF-8.
pub fn frames(id: &[u8], rest: &str) -> impl Iterator<Item = Message> + use<> {
    let message = Bytes::from([ID_PREFIX, id, rest.as_bytes()].concat());
    (0..message.len()).step_by(FRAME).map(move |start| {
        let (kind, end) =
            (if start == 0 { Data::Binary } else { Data::Continue }, message.len().min(start + FRAME));
        Message::Frame(Frame::message(message.slice(start..end), OpCode::Data(kind), end == message.len()))
    })
}

pub fn websocket_config() -> WebSocketConfig {
    WebSocketConfig::default().read_buffer_size(16 << 10).max_frame_size(None)
}

/// tungstenite keeps its buffers at their largest, which over thousands of connections comes to gigabytes.
/// Nothing may be in flight.
pub async fn with_new_buffers<S>(socket: WebSocketStream<S>, role: Role) -> WebSocketStream<S>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    WebSocketStream::from_raw_socket(socket.into_inner(), role, Some(websocket_config())).await
}

pub fn rewrite_rule() -> String {
    format!(
        "[[rewrites]]\noffer = \"{OFFER}\"\nservice = \"sink\"\nfrom = [\"10.0.0.0/8\"]\negress = [\"{EGRESS}\"]\n\
         keys = [\"ingress-address\", \"private-address\", \"endpoints\"]\n"
    )
}

pub fn controller_uuid(number: usize) -> String {
    format!("c0c0c0c0-0000-4000-8000-{number:012}")
}

fn request(facade: &str, method: &str, params: &Value) -> String {
    let watcher = if facade.ends_with("Watcher") { r#""id":"1","# } else { "" };
    format!(",\"type\":\"{facade}\",\"version\":3,{watcher}\"request\":\"{method}\",\"params\":{params}}}\n")
}

pub fn response(response: impl Display) -> String {
    format!(",\"response\":{response}}}\n")
}

pub fn login(user: &str) -> String {
    let params = json!({"auth-tag": format!("user-{user}"), "credentials": "", "macaroons": null, "bakery-version": 3});
    request("Admin", "Login", &params)
}

pub fn login_result(number: usize) -> Value {
    let facades =
        ["CrossModelRelations", "CrossModelSecrets", "NotifyWatcher", "RemoteRelationWatcher", "Pinger"];
    json!({
        "servers": [[{"value": "10.0.0.1", "type": "ipv4", "scope": "local-cloud", "port": 17070}]],
        "controller-tag": format!("controller-{}", controller_uuid(number)),
        "user-info": {"identity": "user-alice"},
        "facades": facades.map(|name| json!({"name": name, "versions": [1, 2, 3]})),
        "server-version": "3.6.0",
    })
}

pub fn get_consume_details() -> String {
    request("ApplicationOffers", "GetConsumeDetails", &json!({"offer-urls": {"offer-urls": ["admin/db.pg"]}}))
}

/// The conditions of a macaroon or a discharge for the offer.
fn caveats(expiry: &str) -> Vec<Value> {
    let conditions = [
        expiry.to_owned(),
        format!("declared source-model-uuid {MODEL}"),
        format!("declared offer-uuid {OFFER}"),
        "declared username alice".to_owned(),
    ];
    conditions.map(|condition| json!({"i": condition})).into()
}

fn macaroon(caveats: &[Value]) -> Value {
    json!({"c": caveats, "l": format!("juju model {MODEL}"), "i64": "AwoQ".repeat(36), "s64": SIGNATURE})
}

pub fn consume_details() -> Value {
    json!({"results": [{
        "offer": {"source-model-tag": format!("model-{MODEL}"), "offer-uuid": OFFER},
        "macaroon": macaroon(&caveats(EXPIRED)),
        "external-controller": {"controller-tag": format!("controller-{}", controller_uuid(0))},
    }]})
}

pub fn challenge() -> Value {
    let third_party =
        json!({"i64": "AwA", "v64": "xQ76".repeat(24), "l": "https://c0.test:17070/offeraccess"});
    let bare = macaroon(&[third_party, json!({"i": UNEXPIRED})]);
    let wrapped = json!({"m": bare, "v": 3, "ns": "std:", "cdata": {"AwA": "A3_I".repeat(120)}});
    let info = json!({"macaroon": bare, "bakery-macaroon": wrapped, "macaroon-path": "/"});
    json!({"results": [{"error": {"message": "expired", "code": "macaroon discharge required", "info": info}}]})
}

pub fn discharge() -> Value {
    let mut caveats = caveats(UNEXPIRED);
    caveats.push(
        json!({"i": "declared relation-key remote-fb68298a18d1464580fd674a37794e41:db postgresql:database"}),
    );
    json!({"Macaroon": {"m": {"c": caveats, "i64": "AwA", "s64": SIGNATURE}, "v": 3, "ns": "std:"}})
}

/// A relation change whose settings hold so many bytes of base64, as a charm's dashboards do.
pub fn change(payload: usize) -> Value {
    let address = "198.51.100.7";
    let unit = json!({"egress-subnets": format!("{address}/32"), "ingress-address": address, "private-address": address});
    json!({
        "relation-token": RELATION,
        "application-token": APPLICATION,
        "life": "",
        "unit-count": 1,
        "application-settings": {"data": "/Td6WFoAAATm1rRG".repeat(payload / 16)},
        "changed-units": [{"unit-id": 0, "settings": unit}],
    })
}

/// A change of 200 units with many short settings, which costs far more to inspect than to send.
fn crowded_change() -> Value {
    let mut change = change(0);
    let mut unit = change["changed-units"][0].take();
    ('a'..='t').for_each(|key| unit["settings"][key.to_string()] = json!("1"));
    change["changed-units"] = json!(vec![unit; 200]);
    change
}

/// The same with a private address in each unit. Changes of different numbers have no address in common.
fn change_with_findings(number: usize) -> Value {
    let mut change = crowded_change();
    for id in 0..200 {
        let (unit, address) = (&mut change["changed-units"][id], format!("10.0.{number}.{id}"));
        unit["unit-id"] = json!(id);
        unit["settings"]["ingress-address"] = json!(address);
    }
    change
}

/// What a consumer that has stored one macaroon sends.
pub struct Calls {
    pub login: String,
    pub watch: String,
    pub publish: String,
    pub publish_large: String,
    pub publish_crowded: String,
    /// Each is another change of the same units, so that what was found in the last is no help.
    pub publish_findings: Vec<String>,
    pub next: String,
    pub wait: String,
}

impl Calls {
    pub fn new(macaroon: &Value) -> Self {
        let granted = |method: &str, key: &str, mut item: Value| {
            item["macaroons"] = json!([macaroon]);
            item["bakery-version"] = json!(3);
            request("CrossModelRelations", method, &json!({key: [item]}))
        };
        let publish = |payload| granted("PublishRelationChanges", "changes", change(payload));
        Self {
            login: login("jujuanonymous"),
            watch: granted("WatchRelationChanges", "args", json!({"relation-token": RELATION})),
            publish: publish(1536_usize.saturating_sub(publish(0).len())),
            publish_large: publish(LARGE),
            publish_crowded: granted("PublishRelationChanges", "changes", crowded_change()),
            publish_findings: (0..16)
                .map(|number| granted("PublishRelationChanges", "changes", change_with_findings(number)))
                .collect(),
            next: request("RemoteRelationWatcher", "Next", &json!({})),
            wait: request("OfferStatusWatcher", "Next", &json!({})),
        }
    }
}
