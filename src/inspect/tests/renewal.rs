//! Renewal, on the challenges and discharges that Juju's own code made.

use std::time::Duration;

use super::*;
use crate::inspect::{Discharge, Subrequest, Subresponse};
use crate::juju::macaroon::ThirdPartyCaveat;
use crate::telemetry::{Reason, Refusal};

const TRY_AGAIN: &str = "try again";

/// One recorded renewal.
struct Recorded {
    /// With the grant.
    request: String,
    challenge: String,
    query: String,
    discharge: String,
    /// The request as Juju's client repeated it.
    repeated: Value,
    success: String,
}

fn recorded(rpc: &str, http: &str) -> Recorded {
    let messages = transcript(rpc);
    let at = messages.iter().position(|(_, text)| text.contains("discharge required")).unwrap();
    let mut success = parsed(&messages[at + 2].1);
    success["request-id"] = parsed(&messages[at].1)["request-id"].take();
    Recorded {
        request: stamped(&messages[at - 1].1, &TOKEN),
        challenge: messages[at].1.clone(),
        query: line(http, 0).split(['?', ' ']).nth(2).unwrap().to_owned(),
        discharge: line(http, 1).split_once("\r\n\r\n").unwrap().1.to_owned(),
        repeated: parsed(&messages[at + 1].1),
        success: success.to_string(),
    }
}

fn v2() -> Recorded {
    recorded(DISCHARGE_V2, include_str!("../../../tests/wire/discharge-v2-http.jsonl"))
}

fn connected(extra: &str) -> Conversation {
    let now = humantime::parse_rfc3339("2026-12-25T04:27:59Z").unwrap();
    Conversation { now, ..Conversation::logged_in(rules(&configuration(extra)), model_path()) }
}

impl Conversation {
    /// Another connection to the same controller.
    fn reconnected(self, extra: &str) -> Self {
        Self { seen: self.seen, now: self.now, ..connected(extra) }
    }

    #[track_caller]
    fn challenged(&mut self, recorded: &Recorded) -> (u64, String) {
        assert!(!matches!(self.request(&recorded.request), Verdict::Answer(_)));
        match self.reply(&recorded.challenge) {
            Verdict::Hold { id, requests } => match &requests[..] {
                [Subrequest::Discharge(target)] => (id, target.clone()),
                other => panic!("not a discharge: {other:?}"),
            },
            other => panic!("not renewed: {other:?}"),
        }
    }

    #[track_caller]
    fn renew(&mut self, recorded: &Recorded, discharge: Discharge) -> Verdict {
        let (id, _) = self.challenged(recorded);
        self.session.resume(id, Subresponse::Discharge(discharge), self.now, &mut self.seen).joined()
    }

    /// Renews, and has the repeated call succeed.
    #[track_caller]
    fn renewed(mut self, recorded: &Recorded) -> Self {
        assert!(matches!(self.renew(recorded, issued(&recorded.discharge)), Verdict::Rewrite(_)));
        self.reply(&recorded.success);
        self
    }

    fn uses_cache(&mut self, request: &str) -> bool {
        let verdict = self.request(request);
        self.reply(&v2().success);
        matches!(verdict, Verdict::Rewrite(_))
    }
}

fn issued(answer: &str) -> Discharge {
    Discharge::Issued(answer.into())
}

#[track_caller]
fn code(verdict: Verdict) -> String {
    let (Verdict::Answer(text) | Verdict::Rewrite(text)) = verdict else { panic!("{verdict:?}") };
    let reply = parsed(&text);
    let error = &reply["response"]["results"][0]["error"];
    if error.is_object() {
        assert!(error["info"]["bakery-macaroon"].to_string().contains(&*TOKEN), "not stamped: {text}");
    }
    reply.get("error-code").unwrap_or(&error["code"]).as_str().unwrap().to_owned()
}

fn macaroons_of(request: &mut Value) -> &mut Value {
    &mut request["params"].as_object_mut().unwrap().values_mut().next().unwrap()[0]["macaroons"]
}

fn without_grant() -> Recorded {
    let mut request = parsed(&v2().request);
    macaroons_of(&mut request)[0]["c"].as_array_mut().unwrap().pop();
    Recorded { request: request.to_string(), ..v2() }
}

#[test]
fn the_gateway_asks_for_the_discharge_and_repeats_the_call_as_jujus_client_did() {
    for mut recorded in
        [v2(), recorded(DISCHARGE_V1, include_str!("../../../tests/wire/discharge-v1-http.jsonl"))]
    {
        let mut conversation = connected("");
        let (id, target) = conversation.challenged(&recorded);
        let query = target.strip_prefix("/offeraccess/discharge?").unwrap();
        assert_eq!(ThirdPartyCaveat::from_query(query), ThirdPartyCaveat::from_query(&recorded.query));
        assert!(conversation.session.is_busy());
        assert!(conversation.session.held() > recorded.request.len() + recorded.challenge.len());
        assert_eq!(conversation.reply(&recorded.success), Verdict::Discard);

        let Conversation { session, seen, now } = &mut conversation;
        let Verdict::Rewrite(repeated) =
            session.resume(id, Subresponse::Discharge(issued(&recorded.discharge)), *now, seen).joined()
        else {
            panic!("not repeated")
        };
        let mut expected = parsed(&recorded.request);
        *macaroons_of(&mut expected) = macaroons_of(&mut recorded.repeated).take();
        assert_eq!(parsed(&repeated), expected);
        assert!((1..1024).contains(&(conversation.session.held() - recorded.request.len())));
        assert_eq!(conversation.reply(&recorded.success), Verdict::Forward);
        assert_eq!((conversation.session.held(), conversation.seen.1), (0, vec![RenewalOutcome::Renewed]));
    }
}

#[test]
fn in_a_rewritten_call_the_renewed_macaroons_replace_the_calls_own_and_no_copy_of_them() {
    let mut request = parsed(&v2().request);
    let macaroons = macaroons_of(&mut request).take();
    let change = |macaroons: &Value, own: &Value, settings| json!({"changed-units": [{"settings": settings}], "copy": own, "macaroons": macaroons});
    request["request"] = json!("PublishRelationChanges");
    request["params"] = json!({"changes": [change(&macaroons, &macaroons, json!({}))]});
    let mut recorded = Recorded { request: request.to_string(), ..v2() };
    let mut conversation = connected(&format!("[[rewrites]]\noffer = '{OFFER}'\negress = ['10.1.0.7/32']"));
    let Verdict::Rewrite(repeated) = conversation.renew(&recorded, issued(&recorded.discharge)) else {
        panic!("not repeated")
    };
    let expected =
        change(macaroons_of(&mut recorded.repeated), &macaroons, json!({"egress-subnets": "10.1.0.7/32"}));
    assert_eq!(parsed(&repeated)["params"], json!({"changes": [expected]}));
}

#[test]
fn a_discharge_for_another_offer_user_or_model_is_refused_and_not_kept() {
    for (ours, other) in [(OFFER, STRANGE_UUID), (MODEL, STRANGE_UUID), ("alice", "bob"), ("offer-uuid", "x")]
    {
        let mut conversation = connected("");
        let verdict = conversation.renew(&v2(), issued(&v2().discharge.replace(ours, other)));
        assert_eq!(
            (code(verdict).as_str(), conversation.seen.0.pop()),
            ("unauthorized access", Some("grant_mismatch"))
        );
        assert!(!conversation.uses_cache(&v2().request));
    }
}

#[test]
fn with_no_grant_the_discharge_is_held_against_the_rules() {
    let discharge = v2().discharge.replace(OFFER, STRANGE_UUID).replace("alice", "bob");
    let allowing = format!("allow_offers = ['{OFFER}']");
    for (rule, reason) in [(&*allowing, "offer_not_allowed"), ("revoked_users = ['bob']", "revoked_user")] {
        let mut conversation = connected(&format!("auth = 'observe'\n{rule}"));
        assert_eq!(code(conversation.renew(&without_grant(), issued(&discharge))), "unauthorized access");
        assert_eq!(conversation.seen.0, [reason]);
    }
}

#[test]
fn renewed_macaroons_serve_the_same_grant_and_relation_until_just_before_they_expire() {
    let mut conversation = connected("").renewed(&v2()).reconnected("");
    assert!(conversation.uses_cache(&v2().request));

    let token = v2().request.split("\"relation-token\":\"").nth(1).unwrap()[..36].to_owned();
    assert!(!conversation.uses_cache(&v2().request.replace(&token, STRANGE_UUID)));
    let other_grant = KEYS.sign(&Grant { id: "second".into(), ..grant() }).unwrap();
    assert!(!conversation.uses_cache(&v2().request.replace(&*TOKEN, &other_grant)));

    conversation.now += Duration::from_secs(176);
    assert!(conversation.uses_cache(&v2().request));
    conversation.now += Duration::from_secs(2);
    assert!(!conversation.uses_cache(&v2().request));
}

#[test]
fn with_no_grant_they_serve_only_the_same_connection() {
    let mut conversation = connected("auth = 'observe'").renewed(&without_grant());
    assert!(conversation.uses_cache(&without_grant().request));
    assert!(!conversation.reconnected("auth = 'observe'").uses_cache(&without_grant().request));
}

#[test]
fn the_cache_loses_to_a_revocation_and_to_a_denial() {
    let mut revoked = connected("").renewed(&v2()).reconnected("revoked_users = ['alice']");
    assert_eq!(revoked.refused(&v2().request).0, "revoked_user");

    let mut conversation = revoked.reconnected("");
    assert!(matches!(conversation.request(&v2().request), Verdict::Rewrite(_)));
    conversation.reply(&v2().challenge.replace("macaroon discharge required", "unauthorized access"));
    assert!(!conversation.uses_cache(&v2().request));
}

#[test]
fn a_refusal_passes_the_challenge_on_and_silence_is_try_again() {
    let mut conversation = connected("");
    assert_eq!(code(conversation.renew(&v2(), Discharge::Refused)), "macaroon discharge required");
    for _ in 0..5 {
        assert_eq!(
            code(
                conversation.renew(&v2(), Discharge::Failed(Refusal::new(Reason::RenewalFailed, "silence")))
            ),
            TRY_AGAIN
        );
    }
    assert_eq!(conversation.seen.1[..2], [RenewalOutcome::Refused, RenewalOutcome::Failed]);
    assert!(!conversation.session.is_busy());
}

#[test]
fn a_second_challenge_is_try_again_three_times_in_a_row_across_reconnects() {
    let mut conversation = connected("");
    for _ in 0..2 {
        for expected in [TRY_AGAIN, TRY_AGAIN, TRY_AGAIN, "macaroon discharge required"] {
            conversation = conversation.reconnected("");
            conversation.renew(&v2(), issued(&v2().discharge));
            assert_eq!(code(conversation.reply(&v2().challenge)), expected);
        }
        conversation = conversation.renewed(&v2());
    }
}

#[test]
fn a_challenge_is_passed_on_if_it_is_for_jaas_or_one_of_several_or_renewal_is_off() {
    let mut two_items = parsed(&v2().request);
    let items = two_items["params"].as_object_mut().unwrap().values_mut().next().unwrap();
    *items = json!([items[0], items[0]]);
    for (extra, request, challenge) in [
        ("", v2().request, v2().challenge.replace("/offeraccess", "/macaroons")),
        ("", two_items.to_string(), v2().challenge),
        ("renew = false", v2().request, v2().challenge),
    ] {
        let mut conversation = connected(extra);
        assert_eq!(conversation.request(&request), Verdict::Forward);
        assert_eq!(code(conversation.reply(&challenge)), "macaroon discharge required");
        let credential =
            conversation.seen.2.take_passed_on(&ThirdPartyCaveat::from_query(&v2().query).unwrap());
        assert_eq!(credential.unwrap().user(), Some("alice"));
    }
}

#[test]
fn renewed_macaroons_serve_for_three_minutes_whatever_the_controllers_clock_says() {
    let (now, skew) = (connected("").now, Duration::from_secs(300));
    for now in [now + skew, now - skew] {
        let mut conversation = Conversation { now, ..connected("") }.renewed(&v2());
        conversation.now += Duration::from_secs(170);
        assert!(conversation.uses_cache(&v2().request));
        conversation.now += Duration::from_secs(10);
        assert!(!conversation.uses_cache(&v2().request));
    }
}
