//! Whole conversations through an inspecting session, judged by a second reading of what it lets pass.
//!
//! The input's first line holds the words `observe`, `model` and `local`, or not. Each later line is a request
//! after `>`, or else a reply. `$GRANT` stands for the caveat of a valid grant. A line after `=`
//! is the discharger's answer to the latest renewal, and an empty one its refusal. With `local`, the
//! session has no controller, and the line that follows an anonymous Login is the remembered reply.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::relation_data::RULES;
use crate::access::Access;
use crate::config;
use crate::controller::findings;
use crate::inspect::workload::FindingObserver;
use crate::inspect::{
    Discharge, Event, LoginReply, Observer, Path, RenewalCache, Rules, Session, SharedRules, Subrequest,
    Subresponse, Verdict,
};
use crate::juju::envelope::reply_id;
use crate::juju::json::oracle;
use crate::keys::{Grant, Keys};

const MODEL: &str = "11111111-1111-4111-8111-111111111111";
const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";
const ADVERTISED: &str = "gateway.example.com";
const RELATIONS: &str = "CrossModelRelations";

struct World {
    enforcing: Arc<Rules>,
    observing: Arc<Rules>,
    caveat: String,
    token: String,
}

static WORLD: LazyLock<World> = LazyLock::new(|| {
    let keys = Arc::new(Keys::generate().unwrap());
    let rules = |auth: &str| {
        let text = format!(
            r#"[controllers.prod]
            uuid = "c0c0c0c0-0000-4000-8000-000000000001"
            addresses = ["127.0.0.1:1"]
            ca_cert = "system"
            advertise = ["{ADVERTISED}:443"]
            listen = "127.0.0.1:3"
            allow_from = ["127.0.0.1"]
            user_logins = true
            auth = "{auth}"
            {RULES}"#
        );
        let config = config::parse(&text, "fuzz.toml".as_ref()).unwrap();
        let shared = SharedRules::new(&config, keys.clone(), Access::listed(&config));
        Arc::new(Rules::new(config.controllers["prod"].clone(), shared))
    };
    let grant = Grant {
        id: "fuzz".to_owned(),
        model: MODEL.parse().unwrap(),
        offer: OFFER.parse().unwrap(),
        user: "alice".to_owned(),
        label: None,
        endpoints: Vec::new(),
        admitted: false,
        offer_url: None,
        replaces: None,
        controller: None,
    };
    let token = keys.sign(&grant).unwrap();
    let caveat = format!("declared {} {token}", keys.caveat_key());
    World { enforcing: rules("enforce"), observing: rules("observe"), caveat, token }
});

/// Stands for the log.
#[derive(Default)]
struct Log(RenewalCache, findings::Writer);

impl Observer for Log {
    fn observe(&mut self, event: Event<'_>) {
        if let Event::Refused(refusal) = event {
            assert!(!refusal.detail.contains(&WORLD.token) && !refusal.detail.contains(char::is_control));
        }
    }

    fn may_try_login(&mut self) -> bool {
        true
    }

    fn findings(&mut self) -> &mut dyn FindingObserver {
        &mut self.1
    }

    fn with_renewals(&mut self, work: &mut dyn FnMut(&mut RenewalCache)) {
        work(&mut self.0);
    }
}

pub fn envelope(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n');
    let mode = String::from_utf8_lossy(lines.next().unwrap_or_default());
    let enforces = !mode.contains("observe");
    let rules = if enforces { &WORLD.enforcing } else { &WORLD.observing };
    let path = if mode.contains("model") { Path::Model(MODEL.parse().unwrap()) } else { Path::Controller };
    let mut session =
        Session::new(rules.clone(), path, [127, 0, 0, 1].into(), rules.advertised.addresses[0].clone());
    if mode.contains("local") {
        session = session.without_controller();
    }
    let (mut in_flight, mut renewing, mut log) = (BTreeMap::new(), Vec::new(), Log::default());

    while let Some(line) = lines.next() {
        if let Some(answer) = line.strip_prefix(b"=") {
            let Some(id) = renewing.pop() else { continue };
            let discharge =
                if answer.is_empty() { Discharge::Refused } else { Discharge::Issued(answer.to_vec()) };
            match session
                .resume(id, Subresponse::Discharge(discharge), SystemTime::UNIX_EPOCH, &mut log)
                .joined()
            {
                Verdict::Rewrite(repeated) => assert!(repeated.contains(OFFER) || !enforces),
                _ => drop(in_flight.remove(&id)),
            }
            continue;
        }
        let (is_request, line) = line.strip_prefix(b">").map_or((false, line), |request| (true, request));
        let message = str::from_utf8(line)
            .map_or_else(|_| line.to_vec(), |text| text.replace("$GRANT", &WORLD.caveat).into_bytes());
        let was_stranger = session.is_stranger();
        let verdict = match is_request {
            true => session.request(&message.clone().into(), SystemTime::UNIX_EPOCH, &mut log),
            false => session.reply(&message, SystemTime::UNIX_EPOCH, &mut log),
        };
        let passed = match verdict.joined() {
            Verdict::Splice(_) => unreachable!("it was joined"),
            Verdict::Close(_) => return,
            Verdict::Discard | Verdict::Answers(_) => continue,
            Verdict::Hold { id, requests } if matches!(requests[..], [Subrequest::Login(_)]) => {
                let found =
                    Subresponse::Login(LoginReply::read(lines.next().unwrap_or_default()).map(Arc::new));
                let verdict = session.resume(id, found, SystemTime::UNIX_EPOCH, &mut log);
                let Verdict::Answer(answer) = verdict else { panic!("a held Login ended in {verdict:?}") };
                assert_eq!(reply_id(&answer), Ok(id));
                read_tree(&answer).iter().for_each(|answer| check_reply(answer, "Login"));
                let owed =
                    session.owed_login().and_then(|login| read_tree(str::from_utf8(&login).unwrap()).ok());
                owed.iter().for_each(|login| assert_eq!(check_request(login, enforces), "Login"));
                continue;
            }
            Verdict::Hold { id, .. } => {
                renewing.push(id);
                continue;
            }
            Verdict::Answer(text) => {
                let answer: Value = serde_json::from_str(&text).unwrap();
                let harmless = ["unauthorized access", "try again", "not implemented", "stopped"];
                assert!(
                    answer["error-code"].as_str().is_none_or(|code| harmless.contains(&code)),
                    "{answer}"
                );
                let shows_refusal = answer["response"]["results"][0].is_object();
                assert!(!shows_refusal || is_request && !text.contains(r#""info":"#), "{answer}");
                if is_request && text.contains("cacert") {
                    check_reply(&answer, "ControllerInfo");
                }
                if !is_request {
                    in_flight.remove(&reply_id(&text).unwrap());
                }
                continue;
            }
            Verdict::Forward => String::from_utf8(message.clone()).unwrap(),
            Verdict::Rewrite(text) => {
                assert!(is_json(&text) || !is_json(&String::from_utf8_lossy(&message)));
                text
            }
        };
        if is_request && !is_json(&passed) {
            // The controller ends the connection, having acted on none of it.
            return assert!(!was_stranger && !oracle::is_read_by_go(&passed));
        }
        // serde_json's tree refuses a few things that Go takes, such as lone surrogates.
        let tree = read_tree(&passed);
        if is_request {
            let Ok(request) = tree else { return };
            // Renewed macaroons take the place of those that held the grant.
            let Ok(sent) = read_tree(&String::from_utf8_lossy(&message)) else { return };
            check_request(&request, false);
            let method = check_request(&sent, enforces);
            assert!(in_flight.insert(field(&request, "request-id").as_u64().unwrap(), method).is_none());
        } else {
            let method = in_flight.remove(&reply_id(&passed).unwrap());
            if let (Some(method), Ok(reply)) = (method, tree) {
                check_reply(&reply, &method);
            }
        }
    }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// Ends a key that its object already has, because a [`Map`] would merge the two.
const REPEATED: char = '\u{10ffff}';

fn read_tree(text: &str) -> serde_json::Result<Value> {
    match serde_json::from_str(text)? {
        Value::Object(_) => serde_json::Deserializer::from_str(text).deserialize_map(EveryMember),
        Value::Array(_) => {
            serde_json::from_str::<Vec<&RawValue>>(text)?.iter().map(|raw| read_tree(raw.get())).collect()
        }
        scalar => Ok(scalar),
    }
}

struct EveryMember;

impl<'a> Visitor<'a> for EveryMember {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut members = Map::new();
        while let Some((mut key, raw)) = access.next_entry::<String, &RawValue>()? {
            if members.contains_key(&key) {
                key.push(REPEATED);
            }
            members.insert(key, read_tree(raw.get()).map_err(A::Error::custom)?);
        }
        Ok(members.into())
    }
}

/// The member that Go would read as `name`. Two of them would be an ambiguity that was let through.
fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let fold = |key: &str| {
        key.trim_end_matches(REPEATED).replace('\u{17f}', "s").replace('\u{212a}', "k").to_ascii_lowercase()
    };
    let mut members = object.as_object().into_iter().flatten().filter(|(key, _)| fold(key) == name);
    let first = members.next();
    assert!(members.next().is_none(), "two spellings of {name}");
    first.map_or(&Value::Null, |(_, value)| value)
}

fn list<'a>(object: &'a Value, name: &str) -> &'a [Value] {
    field(object, name).as_array().map_or(&[], Vec::as_slice)
}

/// Returns the method.
fn check_request(request: &Value, enforces: bool) -> String {
    let [facade, method] = ["type", "request"].map(|name| field(request, name).as_str().unwrap());
    let params = field(request, "params");
    let granted = match (facade, method) {
        (RELATIONS, "PublishRelationChanges" | "PublishIngressNetworkChanges") => list(params, "changes"),
        (RELATIONS, "RegisterRemoteRelations" | "WatchConsumedSecretsChanges")
        | ("CrossModelSecrets", "GetSecretContentInfo") => list(params, "relations"),
        (RELATIONS, _) => list(params, "args"),
        ("Admin", "Login") => {
            let tag = field(params, "auth-tag").as_str().unwrap_or_default();
            assert!(tag.is_empty() || tag.starts_with("user-"));
            &[]
        }
        ("ApplicationOffers", _) if method.ends_with("Offers") && !method.starts_with("Destroy") => &[],
        (_, "GetConsumeDetails" | "GetSecretAccessScope" | "Next" | "Stop") | ("Pinger", _) => &[],
        _ => panic!("{facade}.{method} was let through"),
    };
    for item in granted.iter().filter(|_| enforces) {
        assert!(field(item, "macaroons").to_string().contains(&WORLD.token), "no grant in {item}");
    }
    method.to_owned()
}

/// Wherever a client looks for addresses or a CA, it finds the gateway's or none.
fn check_reply(reply: &Value, method: &str) {
    let ca = json!(WORLD.enforcing.advertised.ca_pem);
    let assert_ours = |holder: &Value, addresses: &str, ca_cert: &str| {
        assert!(list(holder, addresses).iter().all(|address| *address == format!("{ADVERTISED}:443")));
        assert!([&ca, &Value::Null].contains(&field(holder, ca_cert)));
    };
    let response = field(reply, "response");
    match method {
        "Login" => {
            for holder in [response, field(reply, "error-info")] {
                let servers = list(holder, "servers").iter().flat_map(|node| node.as_array().unwrap());
                servers.for_each(|server| assert_eq!(server["value"], ADVERTISED));
            }
            assert!([&ca, &Value::Null].contains(&field(field(reply, "error-info"), "ca-cert")));
        }
        "ControllerInfo" => {
            list(response, "results").iter().for_each(|result| assert_ours(result, "addresses", "cacert"));
        }
        "GetConsumeDetails" => list(response, "results")
            .iter()
            .for_each(|result| assert_ours(field(result, "external-controller"), "addrs", "ca-cert")),
        _ => {}
    }
}

#[test]
#[should_panic(expected = "two spellings of auth-tag")]
fn a_repeated_key_is_noticed() {
    let login =
        r#"{"type": "Admin", "request": "Login", "params": {"auth-tag": "machine-0", "auth-tag": ""}}"#;
    check_request(&read_tree(login).unwrap(), false);
}
