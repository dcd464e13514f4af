//! Rewrites and findings, on any text as a setting and on any JSON as an event.

use std::sync::LazyLock;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::config::{self, Config, Rewrite};
use crate::controller::findings::Store;
use crate::inspect::workload::{self, Coverage, EventContext, FindingObserver};
use crate::juju::json::{Json, JsonError, ParsePlan};

const SERVICE: &str = "gateway.example.com";

pub const RULES: &str = r#"
[services.db]
targets = ["127.0.0.1:1"]
listen = "127.0.0.1:2"
advertise = "gateway.example.com:7"
allow_from = ["127.0.0.1"]

[[rewrites]]
offer = "0ffe0ffe-0000-4000-8000-000000000001"
service = "db"
keys = ["endpoints", "ingress-address"]
from = ["10.1.0.0/16", "203.0.113.20", "fd00::/16", "pg.db.svc", "tempo:4317"]
egress = ["10.1.0.7/32", "source"]
egress_keys = ["egress-subnets", "egress_subnet"]
"#;

static IN_FORCE: LazyLock<Vec<Rewrite>> = LazyLock::new(|| parse(RULES).rewrites);
static CONFIG: LazyLock<Config> = LazyLock::new(|| parse(RULES));
static DRY: LazyLock<Vec<Rewrite>> = LazyLock::new(|| parse(&format!("{RULES}dry_run = true")).rewrites);

type Direction = fn(&mut Json<'_>, &EventContext<'_>, &mut dyn FindingObserver) -> Result<bool, JsonError>;

pub fn rewrite(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let findings = Store::default();
    let event = json!({"application-settings": {"endpoints": text, "other": text}}).to_string();
    let new: Value =
        serde_json::from_str(&pass(workload::towards_consumer, &event, &IN_FORCE, &findings).unwrap())
            .unwrap();
    assert_eq!(new["application-settings"]["other"], text);
    assert_only_hosts_changed(text, new["application-settings"]["endpoints"].as_str().unwrap());

    let secret = json!({"content": {"data": {"endpoints": BASE64_STANDARD.encode(text)}}}).to_string();
    let new: Value =
        serde_json::from_str(&pass(workload::secret, &secret, &IN_FORCE, &findings).unwrap()).unwrap();
    let new = BASE64_STANDARD.decode(new["content"]["data"]["endpoints"].as_str().unwrap()).unwrap();
    assert_only_hosts_changed(text, str::from_utf8(&new).unwrap());

    let adding: [Direction; 2] = [workload::towards_offerer, workload::ingress_networks];
    for direction in [workload::towards_consumer, workload::secret].into_iter().chain(adding) {
        pass(direction, text, &IN_FORCE, &findings);
        for rules in [&DRY[..], &[]] {
            if let Ok(mut json) = Json::parse(text) {
                assert_eq!(inspect(direction, &mut json, rules, &findings), Ok(false));
            }
        }
    }
    for direction in adding {
        if let Some(once) = pass(direction, text, &IN_FORCE, &findings) {
            assert_eq!(pass(direction, &once, &IN_FORCE, &findings), Some(once));
        }
    }
    // A skimmed event may be no JSON at all.
    for direction in [workload::towards_consumer, workload::towards_offerer] {
        if let Ok(mut json) = Json::skim(text, &ParsePlan::TOP) {
            let _ = inspect(direction, &mut json, &IN_FORCE, &findings);
        }
    }
    let mut pasted = RULES.to_owned();
    for finding in findings.status(&CONFIG, SystemTime::UNIX_EPOCH) {
        assert!(finding.summary.len() < 16 << 10 && !finding.summary.contains(char::is_control));
        pasted.extend(finding.snippet);
    }
    parse(&pasted);
}

fn parse(text: &str) -> Config {
    config::parse(text, "fuzz.toml".as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

fn inspect(
    direction: Direction,
    json: &mut Json<'_>,
    rules: &[Rewrite],
    findings: &Store,
) -> Result<bool, JsonError> {
    let (offer, source) = (IN_FORCE[0].offer, [198, 51, 100, 7].into());
    let context =
        EventContext { offer, source, rules, coverage: &Coverage::default(), now: SystemTime::UNIX_EPOCH };
    direction(json, &context, &mut findings.writer("prod".into()))
}

/// What would be passed on, which must be JSON.
fn pass(direction: Direction, event: &str, rules: &[Rewrite], findings: &Store) -> Option<String> {
    let mut json = Json::parse(event).ok()?;
    let is_changed = inspect(direction, &mut json, rules, findings).ok()?;
    let passed = if is_changed { json.to_string() } else { event.to_owned() };
    serde_json::from_str::<serde::de::IgnoredAny>(&passed).unwrap();
    Some(passed)
}

/// With the characters of addresses left out, the two are the same.
fn assert_only_hosts_changed(old: &str, new: &str) {
    let rest = |text: &str| text.replace(|c: char| c.is_ascii_alphanumeric() || ".:[]".contains(c), "");
    assert_eq!(rest(old), rest(new));
    assert!(old == new || new.contains(SERVICE));
}
