//! A recorded connection, as each end of a gateway with new keys should see it.

use serde_json::{Value, json};

use crate::harness::*;

/// Begins the caveat of a grant.
const GRANT: &str = "declared cmr-gateway-";
/// Where a reply's item can hold a macaroon.
const MACAROON_PLACES: [&str; 4] = [
    "/result/macaroon",
    "/error/info/macaroon",
    "/error/info/bakery-macaroon/m",
    "/error/info/bakery-macaroon",
];

pub struct Recording {
    pub lines: Vec<Line>,
}

#[derive(Clone)]
pub struct Line {
    pub is_request: bool,
    pub text: String,
    pub json: Value,
}

impl Recording {
    pub fn load(name: &str) -> Self {
        let path = format!("{}/tests/wire/full/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
        let line = |line: &str| {
            let line: Value = serde_json::from_str(line).unwrap();
            Line::new(line["dir"] == "to-controller", line["text"].as_str().unwrap().to_owned())
        };
        Self { lines: std::fs::read_to_string(path).unwrap().lines().map(line).collect() }
    }

    /// The result of the login.
    pub fn login(&self) -> &Value {
        &self.lines[1].json["response"]
    }

    /// The first macaroon that the consumer shows.
    pub fn stored_macaroon(&self) -> Macaroon {
        let first = self.lines.iter().find_map(|line| line.item()?.pointer("/macaroons/0"));
        Macaroon::from_json(first.unwrap()).unwrap()
    }

    /// The address that the consumer dialled, which a challenge repeats.
    pub fn host(&self) -> &str {
        let before = self.lines.iter().find_map(|line| line.text.split_once("/offeraccess")).unwrap().0;
        before.rsplit_once("https://").unwrap().1
    }

    /// The keys of the recorded grant are gone, so requests get the caveat of `granted` in its place. Replies that
    /// were recorded on the consumer's side are put back as a controller sends them.
    pub fn regrant(&mut self, granted: &Macaroon) {
        let (old, new) = (grant_caveat(&self.stored_macaroon()), grant_caveat(granted));
        for line in &mut self.lines {
            let mut json = line.json.clone();
            if line.is_request {
                *line = Line::new(true, line.text.replace(&old, &new));
                continue;
            }
            each_macaroon(&mut json, |macaroon| {
                let caveats = if macaroon["c"].is_array() { "c" } else { "caveats" };
                macaroon[caveats]
                    .as_array_mut()
                    .unwrap()
                    .retain(|caveat| !caveat.to_string().contains(GRANT));
            });
            if let Some(host) =
                json.pointer_mut("/response/servers/0/0").filter(|it| it["type"] == "hostname")
            {
                *host = json!({"value": "10.77.1.10", "type": "ipv4", "scope": "local-cloud", "port": 17070});
            }
            if json != line.json {
                *line = Line::new(false, format!("{json}\n"));
            }
        }
    }

    /// The index of the reply to the request at `index`. A watcher's last `Next` has none.
    pub fn reply_to(&self, index: usize) -> Option<usize> {
        self.lines.iter().position(|line| !line.is_request && line.id() == self.lines[index].id())
    }

    /// The index of the request in which the consumer answered this challenge.
    pub fn retry_after(&self, challenge: &Value) -> usize {
        let identifier = |macaroon: &Value| macaroon.get("i64").or(macaroon.get("identifier")).cloned();
        let sent = |line: &Line| identifier(line.item()?.pointer("/macaroons/0")?);
        self.lines.iter().position(|line| sent(line) == identifier(&challenge["macaroon"])).unwrap()
    }
}

impl Line {
    fn new(is_request: bool, text: String) -> Self {
        Self { is_request, json: serde_json::from_str(&text).unwrap(), text }
    }

    pub fn id(&self) -> u64 {
        self.json["request-id"].as_u64().unwrap()
    }

    /// The one item of a bulk request.
    pub fn item(&self) -> Option<&Value> {
        self.json["params"].as_object()?.values().find_map(|array| array.get(0))
    }

    /// The `info` of a challenge.
    pub fn challenge(&self) -> Option<&Value> {
        let error = self.json.pointer("/response/results/0/error")?;
        (error["code"] == Fault::DISCHARGE_REQUIRED).then(|| &error["info"])
    }
}

pub fn grant_caveat(macaroon: &Macaroon) -> String {
    macaroon.conditions().find(|condition| condition.starts_with(GRANT)).unwrap().to_owned()
}

pub fn each_macaroon(reply: &mut Value, mut change: impl FnMut(&mut Value)) {
    for place in MACAROON_PLACES {
        let found = reply.pointer_mut(&format!("/response/results/0{place}"));
        found.filter(|json| json.get("m").is_none()).map(&mut change);
    }
}

/// Splits a request into its macaroons and the rest.
pub fn take_macaroons(request: &mut Value) -> Vec<Macaroon> {
    let arrays = request["params"].as_object_mut().into_iter().flat_map(|params| params.values_mut());
    let taken = arrays.filter_map(|array| array.pointer_mut("/0/macaroons")).map(Value::take).next();
    let taken = taken.unwrap_or_default();
    taken.as_array().into_iter().flatten().map(|json| Macaroon::from_json(json).unwrap()).collect()
}
