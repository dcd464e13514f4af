//! Replies that refer to a secret backend.

use http::StatusCode;

use super::*;
use crate::inspect::{Discharge, Subrequest, Subresponse};

const LISTED: &str = "secret_backends = ['vault.test.:8200']";

fn reference(endpoint: &str, revision_id: &str) -> Value {
    let config = json!({"type": "vault", "params": {"endpoint": endpoint, "token": "t0ken"}});
    json!({
        "content": {"value-ref": {"backend-id": "b", "revision-id": revision_id}},
        "latest-revision": 7,
        "backend-config": {"model-uuid": MODEL, "model-name": "db", "config": config},
    })
}

fn listed() -> Value {
    reference("https://Vault.test:8200", "id-7")
}

fn reply_with(results: &[Value]) -> String {
    json!({"request-id": 9, "response": {"results": results}}).to_string()
}

/// Call 9, for the latest revision of so many secrets.
fn read_of(items: usize) -> String {
    let is_read = |(_, text): &(bool, String)| text.contains("GetSecretContentInfo");
    let mut call = parsed(&transcript(OTHER_CALLS).into_iter().find(is_read).unwrap().1);
    call["request-id"] = 9.into();
    call["params"]["relations"][0]["refresh"] = true.into();
    call["params"]["relations"] = vec![call["params"]["relations"][0].take(); items].into();
    call.to_string()
}

fn asking(extra: &str, items: usize) -> Conversation {
    let mut conversation = Conversation::logged_in(rules(&configuration(extra)), model_path());
    assert_eq!(conversation.request(&stamped(&read_of(items), &TOKEN)), Verdict::Forward);
    conversation
}

impl Conversation {
    /// The indexes of the results that are fetched.
    #[track_caller]
    fn fetches(&mut self, results: &[Value]) -> Vec<usize> {
        let Verdict::Hold { id: 9, requests } = self.reply(&reply_with(results)) else { panic!("not held") };
        let index = |request: &Subrequest| match request {
            Subrequest::Secret(index, _) => *index,
            other => panic!("not a fetch: {other:?}"),
        };
        requests.iter().map(index).collect()
    }

    fn backend_says(&mut self, index: usize, status: u16, body: &str) -> Verdict {
        let answer = Ok((StatusCode::from_u16(status).unwrap(), body.into()));
        self.session.resume(9, Subresponse::Secret(index, answer), self.now, &mut self.seen)
    }
}

#[track_caller]
fn answered(verdict: Verdict) -> Value {
    let Verdict::Answer(text) = verdict else { panic!("not answered: {verdict:?}") };
    parsed(&text)
}

#[test]
fn each_result_of_a_call_has_its_own_outcome() {
    let (plain, unlisted) =
        (json!({"content": {"data": {"a": "b25l"}}}), reference("https://vault.test:8201", "id"));
    let steering = reference("https://vault.test:8200", "../../sys");
    let results = [listed(), plain.clone(), listed(), unlisted.clone(), steering];
    let mut conversation = asking(LISTED, 5);
    assert_eq!(conversation.fetches(&results), [0, 2]);
    assert_eq!(conversation.reply(&reply_with(&results)), Verdict::Discard);
    assert_eq!(conversation.backend_says(2, 404, "{}"), Verdict::Discard);
    assert!(conversation.session.is_busy() && conversation.session.held() > 0);

    let reply = answered(conversation.backend_says(0, 200, r#"{"data":{"password":"dHdv"}}"#));
    let results = &reply["response"]["results"];
    assert_eq!(results[0], json!({"content": {"data": {"password": "dHdv"}}, "latest-revision": 7}));
    assert_eq!((&results[1], &results[3]), (&plain, &unlisted));
    for failed in [&results[2], &results[4]] {
        assert_eq!(failed["error"]["code"], "try again");
        assert!(!failed.to_string().contains("vault.test") && !failed.to_string().contains("t0ken"));
    }
    assert_eq!(conversation.seen.0, ["secret_fetch_failed"; 2]);
    let reads = ["read first 7", "read first 0", "failed first 7", "referred first 7", "failed first 7"];
    assert_eq!(conversation.seen.4, reads);
    assert_eq!((conversation.session.is_busy(), conversation.session.held()), (false, 0));
}

#[test]
fn an_unlisted_backend_passes_untouched() {
    for extra in ["", "secret_backends = ['other.test:8200']"] {
        assert_eq!(asking(extra, 1).reply(&reply_with(&[listed()])), Verdict::Forward);
    }
}

#[test]
fn a_listed_backend_is_hidden_even_when_there_is_nothing_to_fetch() {
    let (mut unknown, mut failed, mut inline) = (listed(), listed(), listed());
    unknown["backend-config"]["config"]["type"] = "other".into();
    failed["error"] = json!({"message": "no"});
    inline["content"] = json!({"data": {"a": "b25l"}});
    let ambiguous = reply_with(&[listed()]).replace(r#""content""#, r#""Backend-Config":{},"content""#);
    let surplus = reply_with(&[listed(), listed()]);
    for reply in [reply_with(&[unknown]), reply_with(&[failed]), reply_with(&[inline]), ambiguous, surplus] {
        let answer = answered(asking(LISTED, 1).reply(&reply)).to_string();
        assert!(
            !answer.contains("t0ken") && !answer.contains("8200") && !answer.contains("id-7"),
            "{answer}"
        );
    }
}

#[test]
fn the_values_of_one_call_fit_in_one_message() {
    let mut conversation = asking(&format!("{LISTED}\n[limits]\nmax_message = '1MiB'"), 2);
    conversation.fetches(&[listed(), listed()]);
    let body = json!({"data": {"a": "dHdv".repeat(150_000)}}).to_string();
    conversation.backend_says(0, 200, &body);
    let results = answered(conversation.backend_says(1, 200, &body))["response"]["results"].take();
    assert!(results[0]["content"]["data"]["a"].is_string());
    assert_eq!(results[1]["error"]["code"], "try again");
}

#[test]
fn a_read_that_gets_no_value_is_recorded_once_with_whoever_asked() {
    let error = |code| reply_with(&[json!({"error": {"message": "no", "code": code}})]);
    for (reply, expected) in [
        (error("unauthorized access"), "refused first 0"),
        (error("not found"), "failed first 0"),
        (r#"{"request-id":9,"error":"no","response":{}}"#.to_owned(), "failed first 0"),
    ] {
        let mut conversation = asking("", 1);
        conversation.reply(&reply);
        conversation.session.abandon("", &mut conversation.seen);
        assert_eq!(conversation.seen.4, [expected]);
    }
    let mut cut = asking("", 1);
    cut.session.abandon("", &mut cut.seen);
    assert_eq!(cut.seen.4, ["failed first 0"]);

    let mut revoked =
        Conversation::logged_in(rules(&configuration("revoked_users = ['alice']")), model_path());
    let forged = Keys::generate().unwrap().sign(&grant()).unwrap();
    for request in [stamped(&read_of(1), &TOKEN), read_of(1), stamped(&read_of(1), &forged)] {
        revoked.refused(&request);
    }
    assert_eq!(revoked.seen.4, ["refused first 0", "refused - 0", "refused - 0"]);
}

#[test]
fn a_challenge_is_recorded_only_if_the_controller_will_not_discharge_it() {
    let is_challenge = |(_, text): &(bool, String)| text.contains("discharge required");
    let mut challenge = parsed(&transcript(DISCHARGE_V2).into_iter().find(is_challenge).unwrap().1);
    challenge["request-id"] = 9.into();
    let (mut passed_on, mut refused) = (asking("renew = false", 1), asking("", 1));
    passed_on.reply(&challenge.to_string());
    refused.reply(&challenge.to_string());
    assert!(passed_on.seen.4.is_empty() && refused.seen.4.is_empty());
    refused.session.resume(9, Subresponse::Discharge(Discharge::Refused), refused.now, &mut refused.seen);
    assert_eq!(refused.seen.4, ["refused first 0"]);
}
