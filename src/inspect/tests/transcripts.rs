//! Juju's own bytes, replayed.

use super::*;
use crate::sim::Macaroon;

const ON_A_MODEL: [&str; 4] = [RELATION, OTHER_CALLS, DISCHARGE_V1, DISCHARGE_V2];

/// Returns each reply that was changed, before and after. Every request must pass as it is.
fn replay(lines: &str, extra: &str, path: Path, token: Option<&str>) -> Vec<(Value, Value)> {
    // The recorded consumers made their own discharge requests.
    let mut conversation = Conversation::new(rules(&configuration(&format!("renew = false\n{extra}"))), path);
    let mut changed = Vec::new();
    for (is_request, text) in transcript(lines) {
        if is_request {
            let text = token.map_or(text.clone(), |token| stamped(&text, token));
            assert_eq!(conversation.request(&text), Verdict::Forward, "{text}");
            continue;
        }
        match conversation.reply(&text) {
            Verdict::Forward => {}
            Verdict::Rewrite(new) if parsed(&new) == parsed(&text) => {}
            Verdict::Rewrite(new) => changed.push((parsed(&text), parsed(&new))),
            other => panic!("{other:?} for {text}"),
        }
    }
    assert_eq!(conversation.seen.0, [""; 0]);
    changed
}

/// Asserts that nothing else differs, and returns the new values.
#[track_caller]
fn differences<const N: usize>((before, after): &(Value, Value), pointers: [&str; N]) -> [Value; N] {
    let (mut before, mut after) = (before.clone(), after.clone());
    let new = pointers.map(|pointer| {
        before.pointer_mut(pointer).unwrap().take();
        after.pointer_mut(pointer).unwrap().take()
    });
    assert_eq!(before, after);
    new
}

/// As the simulator reads it, which shares no code with the gateway.
fn token_in(macaroon: &Value) -> String {
    let macaroon = Macaroon::from_json(macaroon.get("m").unwrap_or(macaroon)).unwrap();
    Macaroon::declared(&[macaroon])[KEYS.caveat_key()].clone()
}

#[test]
fn a_login_names_only_the_gateway() {
    let changed = replay(RELATION, "", model_path(), Some(&TOKEN));
    let server = json!({"value": "gateway.example.com", "type": "hostname", "scope": "", "port": 443});
    assert_eq!(differences(&changed[0], ["/response/servers"]), [json!([[server]])]);
}

#[test]
fn the_relation_macaroon_gets_the_grant_and_nothing_else_changes() {
    let changed = replay(RELATION, "", model_path(), Some(&TOKEN));
    assert_eq!(changed.len(), 2);
    let [macaroon] = differences(&changed[1], ["/response/results/0/result/macaroon"]);
    assert_eq!(token_in(&macaroon), *TOKEN);
}

#[test]
fn both_forms_of_every_challenge_get_the_grant() {
    for (lines, challenges) in [(DISCHARGE_V1, 1), (DISCHARGE_V2, 2)] {
        let changed = replay(lines, "", model_path(), Some(&TOKEN));
        assert_eq!(changed.len(), 1 + challenges);
        for reply in &changed[1..] {
            let forms =
                ["/response/results/0/error/info/macaroon", "/response/results/0/error/info/bakery-macaroon"];
            let [bare, wrapped] = differences(reply, forms);
            assert_eq!(bare, *wrapped.get("m").unwrap_or(&wrapped));
            assert_eq!(wrapped.get("cdata"), reply.0.pointer(forms[1]).unwrap().get("cdata"));
            assert_eq!(token_in(&bare), *TOKEN);
        }
    }
}

#[test]
fn the_firewallers_and_the_secrets_calls_pass_untouched() {
    assert_eq!(replay(OTHER_CALLS, "", model_path(), Some(&TOKEN)).len(), 1);
}

#[test]
fn without_a_grant_every_call_that_has_macaroons_is_refused() {
    let requests = ON_A_MODEL.into_iter().flat_map(transcript);
    let with_macaroons: Vec<_> = requests.filter(|(_, text)| text.contains(r#""macaroons":["#)).collect();
    assert_eq!(with_macaroons.len(), 16);
    let mut conversation = Conversation::logged_in(rules(&configuration("")), model_path());
    for (_, request) in with_macaroons {
        let shows_in_status = request.contains("WatchOfferStatus");
        let code = if shows_in_status { "macaroon discharge required" } else { "unauthorized access" };
        assert_eq!(conversation.refused(&request), ("no_grant", code.into()));
    }
}

#[test]
fn a_call_that_passes_without_a_grant_earns_none() {
    for auth in ["auth = 'observe'", "auth = 'off'"] {
        for lines in ON_A_MODEL {
            assert_eq!(replay(lines, auth, model_path(), None).len(), 1, "only the login changes");
        }
    }
}

#[test]
fn the_address_updater_gets_jujus_answers_with_the_gateways_addresses() {
    let mut updater = Conversation::logged_in(rules(&configuration("")), Path::Controller);
    let (mut recorded, mut answers) = (Vec::new(), Vec::new());
    for (is_request, text) in transcript(CONTROLLER_INFO).split_off(2) {
        match is_request.then(|| updater.request(&text)) {
            None => recorded.push(parsed(&text)),
            Some(Verdict::Answer(answer)) => answers.push(parsed(&answer)),
            Some(Verdict::Answers(all)) => answers.extend(all.iter().map(|answer| parsed(answer))),
            Some(other) => assert_eq!(other, Verdict::Discard),
        }
    }
    recorded[1]["response"]["results"] = json!([{"addresses": [ADVERTISED], "cacert": KEYS.ca_pem()}]);
    assert_eq!(answers, recorded);
    assert_eq!(updater.session.held(), 0);
}

#[test]
fn consume_details_name_the_gateway_and_hold_a_new_grant() {
    let changed = replay(CONSUME_DETAILS, "user_logins = true", Path::Controller, None);
    let [addresses, ca, macaroon] = differences(
        &changed[1],
        [
            "/response/results/0/external-controller/addrs",
            "/response/results/0/external-controller/ca-cert",
            "/response/results/0/macaroon",
        ],
    );
    assert_eq!((addresses, ca), (json!([ADVERTISED]), json!(KEYS.ca_pem())));
    let issued = KEYS.verify::<Grant>(&token_in(&macaroon)).unwrap();
    let offer_url = Some("admin/prod.mysql".to_owned());
    assert_eq!(
        issued,
        Grant {
            id: issued.id.clone(),
            endpoints: Vec::new(),
            offer_url,
            controller: CONTROLLER.parse().ok(),
            ..grant()
        }
    );
}
