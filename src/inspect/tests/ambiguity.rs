//! Whatever is let through, a reader with Go's rules sees as what was checked.

use std::cell::Cell;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::value::RawValue;

use super::go::{self, Variable};
use super::*;

const CASES: u32 = 6000;

/// A message that can hold any key, as often as it likes. Keys and scalars are JSON text.
#[derive(Clone)]
enum Tree {
    Scalar(String),
    Array(Vec<Tree>),
    Object(Vec<(String, Tree)>),
}

#[derive(Clone, Debug)]
struct Mutation {
    member: Index,
    spelling: Index,
    hostile_value: Option<Index>,
    /// Where a second member goes, if the first is to stay.
    twin: Option<Index>,
}

impl Tree {
    fn of(text: &str) -> Self {
        if let Some(members) = go::members(text) {
            return Self::Object(
                members.iter().map(|(key, value)| (key.clone(), Self::of(value.get()))).collect(),
            );
        }
        match serde_json::from_str::<Vec<&RawValue>>(text) {
            Ok(elements) => Self::Array(elements.iter().map(|element| Self::of(element.get())).collect()),
            Err(_) => Self::Scalar(text.to_owned()),
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Scalar(text) => text.clone(),
            Self::Array(elements) => {
                format!("[{}]", elements.iter().map(Self::text).collect::<Vec<_>>().join(","))
            }
            Self::Object(members) => {
                let members = members.iter().map(|(key, value)| format!("\"{key}\":{}", value.text()));
                format!("{{{}}}", members.collect::<Vec<_>>().join(","))
            }
        }
    }

    fn member_count(&self) -> usize {
        match self {
            Self::Scalar(_) => 0,
            Self::Array(elements) => elements.iter().map(Self::member_count).sum(),
            Self::Object(members) => members.iter().map(|(_, value)| 1 + value.member_count()).sum(),
        }
    }

    /// Applies it to the member that is `skipped` places on, depth first.
    fn mutate(&mut self, skipped: &mut usize, mutation: &Mutation) -> bool {
        let members = match self {
            Self::Scalar(_) => return false,
            Self::Array(elements) => return elements.iter_mut().any(|each| each.mutate(skipped, mutation)),
            Self::Object(members) => members,
        };
        for index in 0..members.len() {
            if *skipped == 0 {
                let (key, value) = &members[index];
                let value = mutation.hostile_value.map_or(value.clone(), |choice| hostile(value, choice));
                let member = (respell(key, mutation.spelling), value);
                match mutation.twin {
                    Some(place) => members.insert(place.index(members.len() + 1), member),
                    None => members[index] = member,
                }
                return true;
            }
            *skipped -= 1;
            if members[index].1.mutate(skipped, mutation) {
                return true;
            }
        }
        false
    }
}

fn respell(key: &str, choice: Index) -> String {
    if key.contains('\\') || !key.is_ascii() {
        return key.to_owned();
    }
    let spellings = [
        key.to_owned(),
        key.to_uppercase(),
        key.replace('s', "\u{17f}").replace('k', "\u{212a}"),
        key.bytes().map(|byte| format!("\\u{byte:04x}")).collect(),
        key.to_uppercase().bytes().map(|byte| format!("\\u{byte:04X}")).collect(),
    ];
    choice.get(&spellings).clone()
}

/// The same value as an intruder or a leak would have it, or an empty one.
fn hostile(value: &Tree, choice: Index) -> Tree {
    let swaps = [
        ("alice", "mallory"),
        (OFFER, STRANGE_UUID),
        (MODEL, STRANGE_UUID),
        ("\"db\"", "\"admin\""),
        ("cmr-gateway-", "other-"),
        ("\"CrossModel", "\"Client"),
        ("\"Watch", "\"Destroy"),
        ("user-jujuanonymous", "machine-0"),
    ];
    let text = value.text();
    let swapped =
        swaps.into_iter().filter(|(from, _)| text.contains(from)).map(|(from, to)| text.replace(from, to));
    let candidates: Vec<_> = swapped.chain(["null", "[{}]", "\"x\""].map(String::from)).collect();
    Tree::of(&candidates[choice.index(candidates.len())])
}

/// Hands `judge` mutants of the samples. It says whether one passed, and a fair share must go each way.
fn explore(samples: &[String], judge: impl Fn(usize, &str) -> bool) {
    let mutation = (any::<Index>(), any::<Index>(), any::<Option<Index>>(), any::<Option<Index>>()).prop_map(
        |(member, spelling, hostile_value, twin)| Mutation { member, spelling, hostile_value, twin },
    );
    let strategy = (0..samples.len(), prop::collection::vec(mutation, 1..3), prop::bool::weighted(0.05));
    let config =
        Config { cases: CASES, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let (trees, passed) = (samples.iter().map(|text| Tree::of(text)).collect::<Vec<_>>(), Cell::new(0));
    let outcome = TestRunner::new(config).run(&strategy, |(sample, mutations, has_trailer)| {
        let mut tree = trees[sample].clone();
        for mutation in &mutations {
            tree.mutate(&mut mutation.member.index(tree.member_count()), mutation);
        }
        let trailer = if has_trailer { r#"{"type":"Client"}"# } else { "" };
        passed.set(passed.get() + u32::from(judge(sample, &(tree.text() + trailer))));
        Ok(())
    });
    outcome.unwrap();
    assert!((CASES / 10..CASES * 9 / 10).contains(&passed.get()), "{} passed", passed.get());
}

fn let_through(verdict: Verdict, original: &str) -> Option<Variable> {
    match verdict {
        Verdict::Forward => Some(Variable::of(original)),
        Verdict::Rewrite(text) => Some(Variable::of(&text)),
        Verdict::Splice(_) => unreachable!("it was joined"),
        Verdict::Answer(_)
        | Verdict::Answers(_)
        | Verdict::Hold { .. }
        | Verdict::Discard
        | Verdict::Close(_) => None,
    }
}

#[test]
fn a_call_that_passes_stays_within_its_grant() {
    let requests = [RELATION, OTHER_CALLS, DISCHARGE_V1, DISCHARGE_V2].into_iter().flat_map(transcript);
    let requests = requests.filter(|(_, text)| text.contains(r#""type":"CrossModel"#));
    let samples: Vec<_> = requests.map(|(_, text)| stamped(&text, &TOKEN)).collect();
    // With the rule, some requests are written anew.
    let rewrite = format!("[[rewrites]]\noffer = '{OFFER}'\negress = ['10.1.0.7/32']");
    for rules in [rules(&configuration("")), rules(&configuration(&rewrite))] {
        explore(&samples, |sample, mutant| {
            let verdict = Conversation::logged_in(rules.clone(), model_path()).request(mutant);
            let Some(request) = let_through(verdict, mutant) else { return false };
            let original = parsed(&samples[sample]);
            assert_eq!(request.field("request-id").number(), original["request-id"]);
            assert_eq!(request.field("type").text(), original["type"]);
            assert_eq!(request.field("request").text(), original["request"]);
            let key = original["params"].as_object().unwrap().keys().next().unwrap();
            for item in request.field("params").raw().field(key).elements() {
                assert_within_grant(&item, original["request"].as_str().unwrap());
            }
            true
        });
    }
}

fn assert_within_grant(item: &Variable, method: &str) {
    assert!(["", OFFER].contains(&item.field("offer-uuid").text().as_str()));
    if method == "RegisterRemoteRelations" {
        assert_eq!(item.field("local-endpoint-name").text(), "db");
    }
    if method.starts_with("GetSecret") {
        assert!(item.field("uri").text().starts_with(&format!("secret://{MODEL}/")));
    }
    if method == "GetSecretAccessScope" {
        return;
    }
    let conditions: Vec<_> = item.field("macaroons").elements().iter().flat_map(conditions).collect();
    assert!(conditions.contains(&format!("declared {} {}", KEYS.caveat_key(), *TOKEN)));
    for (key, value) in [("username", "alice"), ("offer-uuid", OFFER), ("source-model-uuid", MODEL)] {
        let mut declared =
            conditions.iter().filter_map(|each| each.strip_prefix(&format!("declared {key} ")));
        assert!(declared.all(|other| other == value), "{key}");
    }
}

/// The bakery takes declarations from every caveat that has no location.
fn conditions(macaroon: &Variable) -> Vec<String> {
    let caveats = [macaroon.field("c").elements(), macaroon.field("caveats").elements()].concat();
    let local =
        caveats.iter().filter(|caveat| (caveat.field("l").text() + &caveat.field("cl").text()).is_empty());
    let condition = |caveat: &Variable| {
        let decoded = URL_SAFE_NO_PAD.decode(caveat.field("i64").text()).unwrap_or_default();
        caveat.field("i").text() + &caveat.field("cid").text() + &String::from_utf8_lossy(&decoded)
    };
    local.map(condition).collect()
}

#[test]
fn a_login_that_passes_is_anonymous() {
    let rules = rules(&configuration(""));
    let sample = line(RELATION, 0).replace(r#""nonce":"""#, r#""nonce":"","token":"""#);
    explore(&[sample], |_, mutant| {
        let verdict = Conversation::new(rules.clone(), model_path()).request(mutant);
        let Some(request) = let_through(verdict, mutant) else { return false };
        let params = request.field("params").raw();
        assert_eq!(params.field("auth-tag").text(), "user-jujuanonymous");
        assert!(params.field("token").text().is_empty() && params.field("macaroons").elements().is_empty());
        true
    });
}

#[test]
fn no_spelling_of_a_reply_shows_go_the_controllers_addresses() {
    let rules = rules(&configuration("user_logins = true"));
    let replies = [(CONTROLLER_INFO, 1), (CONSUME_DETAILS, 3)];
    let earlier = replies.map(|(lines, index)| transcript(lines)[..index].to_vec());
    explore(&replies.map(|(lines, index)| line(lines, index)), |sample, mutant| {
        let mut conversation = Conversation::new(rules.clone(), Path::Controller);
        for (is_request, text) in &earlier[sample] {
            let _ = if *is_request { conversation.request(text) } else { conversation.reply(text) };
        }
        let Some(reply) = let_through(conversation.reply(mutant), mutant) else { return false };
        let response = reply.field("response").raw();
        for server in response.field("servers").elements().iter().flat_map(Variable::elements) {
            assert_eq!(server.field("value").text(), "gateway.example.com");
        }
        for result in response.field("results").elements() {
            let external = result.field("external-controller");
            assert!(external.field("addrs").elements().iter().all(|address| address.text() == ADVERTISED));
            assert!(["", KEYS.ca_pem()].contains(&external.field("ca-cert").text().as_str()));
        }
        conversation.seen.0.is_empty()
    });
}
