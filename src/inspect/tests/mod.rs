mod ambiguity;
mod go;
mod local;
mod renewal;
mod secrets;
mod sessions;
mod transcripts;

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::workload::FindingObserver;
use super::{Event, Observer, Path, RenewalCache, RenewalOutcome, Rules, Session, SharedRules, Verdict};
use crate::access::Access;
use crate::config;
use crate::controller::findings;
use crate::juju::json::Json;
use crate::juju::macaroon;
use crate::keys::{Grant, Keys};
use crate::net::HostPort;

// As in tests/wire/.
const CONTROLLER: &str = "c0c0c0c0-0000-4000-8000-000000000001";
const MODEL: &str = "11111111-1111-4111-8111-111111111111";
const OFFER: &str = "0ffe0ffe-0000-4000-8000-000000000001";
const RELATION: &str = include_str!("../../../tests/wire/relation.jsonl");
const OTHER_CALLS: &str = include_str!("../../../tests/wire/other-calls.jsonl");
const DISCHARGE_V1: &str = include_str!("../../../tests/wire/discharge-v1.jsonl");
const DISCHARGE_V2: &str = include_str!("../../../tests/wire/discharge-v2.jsonl");
const CONTROLLER_INFO: &str = include_str!("../../../tests/wire/controller-info.jsonl");
const CONSUME_DETAILS: &str = include_str!("../../../tests/wire/consume-details.jsonl");

const ADVERTISED: &str = "gateway.example.com:443";
const STRANGE_UUID: &str = "99999999-9999-4999-8999-999999999999";

static KEYS: LazyLock<Arc<Keys>> = LazyLock::new(|| Arc::new(Keys::generate().unwrap()));
static TOKEN: LazyLock<String> = LazyLock::new(|| KEYS.sign(&grant()).unwrap());

fn grant() -> Grant {
    Grant {
        id: "first".to_owned(),
        model: MODEL.parse().unwrap(),
        offer: OFFER.parse().unwrap(),
        user: "alice".to_owned(),
        label: None,
        endpoints: vec!["db".to_owned()],
        admitted: false,
        offer_url: None,
        replaces: None,
        controller: None,
    }
}

/// `extra` continues the controller's table.
fn configuration(extra: &str) -> String {
    format!(
        "[controllers.prod]\nuuid = '{CONTROLLER}'\naddresses = ['127.0.0.1:1']\nca_cert = 'system'\n\
         advertise = ['{ADVERTISED}']\nlisten = '127.0.0.1:2'\nallow_from = ['127.0.0.1']\n{extra}"
    )
}

fn rules(text: &str) -> Arc<Rules> {
    let config = config::parse(text, "test.toml".as_ref()).unwrap();
    let shared = SharedRules::new(&config, KEYS.clone(), Access::listed(&config));
    Arc::new(Rules::new(config.controllers["prod"].clone(), shared))
}

fn model_path() -> Path {
    Path::Model(MODEL.parse().unwrap())
}

/// Each message, and whether it is a request.
fn transcript(lines: &str) -> Vec<(bool, String)> {
    let message = |line: Value| (line["dir"] == "to-controller", line["text"].as_str().unwrap().to_owned());
    lines.lines().map(parsed).map(message).collect()
}

fn line(lines: &str, index: usize) -> String {
    transcript(lines).swap_remove(index).1
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// The request as a consumer would send it whose macaroons came through the gateway.
fn stamped(request: &str, token: &str) -> String {
    let mut json = Json::parse(request).unwrap();
    let params = json.fields().unwrap().fields("params").unwrap().unwrap();
    for key in ["args", "relations", "changes"] {
        for item in params.list(key).unwrap() {
            if let Some(primary) = item.fields().unwrap().list("macaroons").unwrap().first_mut() {
                macaroon::declare(primary, KEYS.caveat_key(), token).unwrap();
            }
        }
    }
    format!("{json}\n")
}

/// The reasons of the refusals, how renewals ended, the cache, the findings and the secrets read.
#[derive(Default)]
struct Seen(Vec<&'static str>, Vec<RenewalOutcome>, RenewalCache, findings::Writer, Vec<String>);

impl Observer for Seen {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Refused(refusal) => self.0.push(refusal.reason.label()),
            Event::Renewal(outcome, _) => self.1.push(outcome),
            Event::SecretRead(read, reader, result) => {
                let grant = reader.grant.map_or("-", |grant| &grant.id);
                self.4.push(format!("{} {grant} {}", result.label(), read.revision.unwrap_or(0)));
            }
            _ => {}
        }
    }

    fn findings(&mut self) -> &mut dyn FindingObserver {
        &mut self.3
    }

    fn with_renewals(&mut self, work: &mut dyn FnMut(&mut RenewalCache)) {
        work(&mut self.2);
    }

    fn may_try_login(&mut self) -> bool {
        true
    }
}

struct Conversation {
    session: Session,
    seen: Seen,
    now: SystemTime,
}

impl Conversation {
    fn new(rules: Arc<Rules>, path: Path) -> Self {
        Self {
            session: Session::new(
                rules,
                path,
                [127, 0, 0, 1].into(),
                HostPort::parse(ADVERTISED, None).unwrap(),
            ),
            seen: Seen::default(),
            now: SystemTime::UNIX_EPOCH,
        }
    }

    fn logged_in(rules: Arc<Rules>, path: Path) -> Self {
        let mut conversation = Self::new(rules, path);
        assert_eq!(conversation.request(&line(RELATION, 0)), Verdict::Forward);
        conversation.reply(&line(RELATION, 1));
        conversation
    }

    fn request(&mut self, text: &str) -> Verdict {
        self.session.request(&text.to_owned().into(), self.now, &mut self.seen).joined()
    }

    fn reply(&mut self, text: &str) -> Verdict {
        self.session.reply(text.as_bytes(), self.now, &mut self.seen)
    }

    fn call(&mut self, id: u64, facade: &str, method: &str) -> Verdict {
        self.request(&json!({"request-id": id, "type": facade, "request": method}).to_string())
    }

    #[track_caller]
    fn rewritten(&mut self, reply: &str) -> Value {
        match self.reply(reply) {
            Verdict::Rewrite(text) => parsed(&text),
            other => panic!("not rewritten: {other:?}"),
        }
    }

    /// The reason and the error code.
    #[track_caller]
    fn refused(&mut self, request: &str) -> (&'static str, String) {
        match self.request(request) {
            Verdict::Answer(answer) => {
                let answer = parsed(&answer);
                let code =
                    answer.get("error-code").unwrap_or(&answer["response"]["results"][0]["error"]["code"]);
                (self.seen.0.pop().unwrap(), code.as_str().unwrap().to_owned())
            }
            other => panic!("not refused: {other:?}"),
        }
    }
}
