//! The messages of the benchmark, shaped like Juju's. Each is the text that follows its request id.

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

pub const MODEL: &str = "11111111-1111-4111-8111-111111111111";
const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";
const RELATION: &str = "bc1d178e-c411-45b1-81f5-81a315267c2d";
const APPLICATION: &str = "fb68298a-18d1-4645-80fd-674a37794e41";
pub const LARGE: usize = 256 << 10;

pub const ID_PREFIX: &[u8] = br#"{"request-id":"#;

/// Binary, which Juju accepts too, so that the load spends no time checking UTF-8.
pub fn with_id(id: &[u8], rest: &str) -> Message {
    Message::binary([ID_PREFIX, id, rest.as_bytes()].concat())
}

pub fn websocket_config() -> WebSocketConfig {
    WebSocketConfig::default().read_buffer_size(16 << 10)
}

pub fn controller_uuid(number: usize) -> String {
    format!("c0c0c0c0-0000-4000-8000-{number:012}")
}

fn request(facade: &str, method: &str, params: &Value) -> String {
    let watcher = if facade.ends_with("Watcher") { r#""id":"1","# } else { "" };
    format!(",\"type\":\"{facade}\",\"version\":3,{watcher}\"request\":\"{method}\",\"params\":{params}}}\n")
}

pub fn response(response: &Value) -> String {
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

pub fn consume_details() -> Value {
    let caveats = [
        "time-before 2027-01-01T00:00:00.123456789Z".to_owned(),
        format!("declared source-model-uuid {MODEL}"),
        format!("declared offer-uuid {OFFER}"),
        "declared username alice".to_owned(),
    ];
    json!({"results": [{
        "offer": {"source-model-tag": format!("model-{MODEL}"), "offer-uuid": OFFER},
        "macaroon": {
            "c": caveats.map(|condition| json!({"i": condition})),
            "l": format!("juju model {MODEL}"),
            "i64": "AwoQ".repeat(36),
            "s64": "HCUiFwWPyAHBSu7szJWgJKwRqVfgxuXDOLZXSMNhBkY",
        },
        "external-controller": {"controller-tag": format!("controller-{}", controller_uuid(0))},
    }]})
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

/// What a consumer that holds one macaroon sends.
pub struct Calls {
    pub login: String,
    pub watch: String,
    pub publish: String,
    pub publish_large: String,
    pub publish_crowded: String,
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
            next: request("RemoteRelationWatcher", "Next", &json!({})),
            wait: request("OfferStatusWatcher", "Next", &json!({})),
        }
    }
}
