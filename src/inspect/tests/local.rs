//! What a session answers with no controller.

use super::*;
use crate::inspect::{LoginReply, Subrequest, Subresponse};

fn read(reply: &str) -> Arc<LoginReply> {
    Arc::new(LoginReply::read(reply.as_bytes()).unwrap())
}

fn alone(extra: &str, path: Path) -> Conversation {
    let conversation = Conversation::new(rules(&configuration(extra)), path);
    Conversation { session: conversation.session.without_controller(), ..conversation }
}

/// Makes the recorded Login under another id, and returns what the consumer is told.
fn log_in(conversation: &mut Conversation, remembered: &str) -> Value {
    let login = line(RELATION, 0).replace(r#""request-id":1"#, r#""request-id":7"#);
    let requests = vec![Subrequest::Login(model_path())];
    assert_eq!(conversation.request(&login), Verdict::Hold { id: 7, requests });
    let found = Subresponse::Login(Ok(read(remembered)));
    match conversation.session.resume(7, found, conversation.now, &mut conversation.seen) {
        Verdict::Answer(answer) => parsed(&answer),
        other => panic!("{other:?}"),
    }
}

fn greeted() -> Conversation {
    let mut conversation = alone("", model_path());
    log_in(&mut conversation, &line(RELATION, 1));
    conversation
}

#[test]
fn a_remembered_login_reads_as_the_real_one_does() {
    let mut tied = Conversation::new(rules(&configuration("")), model_path());
    tied.request(&line(RELATION, 0));
    let mut expected = tied.rewritten(&line(RELATION, 1));
    expected["request-id"] = json!(7);
    let mut conversation = alone("", model_path());
    assert_eq!(log_in(&mut conversation, &line(RELATION, 1)), expected);
    assert!(conversation.session.owed_login().unwrap().starts_with(br#"{"request-id":7,"type":"Admin""#));
}

#[test]
fn a_shared_error_keeps_its_code_and_logs_nobody_in() {
    let mut conversation = alone("", model_path());
    let gone = r#"{"request-id":1,"error":"unknown model","error-code":"model not found","response":{}}"#;
    assert_eq!(log_in(&mut conversation, gone)["error-code"], "model not found");
    assert_eq!(conversation.session.owed_login(), None);
    assert_eq!(conversation.refused(&stamped(&line(RELATION, 2), &TOKEN)).0, "forbidden_method");
}

#[test]
fn a_users_login_goes_to_the_controller_and_an_anonymous_one_of_another_version_does_not() {
    let conversation = || alone("user_logins = true", Path::Controller);
    assert_eq!(conversation().request(&line(CONSUME_DETAILS, 0)), Verdict::Forward);
    let other_version = line(RELATION, 0).replace(r#""version":3"#, r#""version":2"#);
    assert_eq!(conversation().refused(&other_version).0, "forbidden_login");
}

#[test]
fn the_real_login_outranks_the_remembered_one_in_all_but_addresses() {
    let real = line(RELATION, 1);
    let tie =
        |real: &str| greeted().session.tie(Some(&read(real))).map_err(|refusal| refusal.reason.rpc_code());
    assert_eq!(tie(&real.replace("203.0.113.10", "203.0.113.11")), Ok(()));
    let moved = r#"{"request-id":1,"error":"moved","error-code":"redirection required","response":{}}"#;
    for other in
        [moved, &real.replace("3.6-rc1", "3.6.1"), &real.replace("[1]", "[2]"), &real.replace(MODEL, OFFER)]
    {
        assert_eq!(tie(other), Err("try again"), "{other}");
    }
}

#[test]
fn pings_are_answered_only_while_there_is_no_connection_to_a_healthy_controller() {
    let mut conversation = greeted();
    assert_eq!(
        conversation.call(2, "Pinger", "Ping"),
        Verdict::Answer("{\"request-id\":2,\"response\":{}}\n".into())
    );
    conversation.session.note_health(false);
    assert!(matches!(conversation.call(3, "Pinger", "Ping"), Verdict::Close(_)));

    // The controller closes a connection that has not pinged for three minutes.
    let mut conversation = greeted();
    conversation.session.tie(Some(&read(&line(RELATION, 1)))).unwrap();
    assert_eq!(conversation.call(2, "Pinger", "Ping"), Verdict::Forward);
}

#[test]
fn a_strangers_calls_on_watchers_need_no_controller() {
    let mut conversation = greeted();
    assert!(matches!(conversation.call(2, "StringsWatcher", "Stop"), Verdict::Answer(_)));
    conversation.call(3, "StringsWatcher", "Next");
    assert!(!conversation.session.is_busy());
}
