//! What a session refuses, and what a reload does to it.

use super::*;

const DENIED: &str = "unauthorized access";

fn registration(grant: &Grant) -> String {
    stamped(&line(RELATION, 2), &KEYS.sign(grant).unwrap())
}

fn related() -> Conversation {
    let mut conversation = Conversation::logged_in(rules(&configuration("")), model_path());
    assert_eq!(conversation.request(&registration(&grant())), Verdict::Forward);
    conversation
}

#[test]
fn a_grant_is_good_only_for_what_it_names() {
    let mut conversation = Conversation::logged_in(rules(&configuration("")), model_path());
    for (other, reason) in [
        (Grant { model: STRANGE_UUID.parse().unwrap(), ..grant() }, "grant_mismatch"),
        (Grant { offer: STRANGE_UUID.parse().unwrap(), ..grant() }, "grant_mismatch"),
        (Grant { user: "bob".into(), ..grant() }, "grant_mismatch"),
        (Grant { endpoints: vec!["metrics".into()], ..grant() }, "endpoint_not_granted"),
    ] {
        assert_eq!(conversation.refused(&registration(&other)), (reason, DENIED.into()));
    }
    let foreign = stamped(&line(RELATION, 2), &Keys::generate().unwrap().sign(&grant()).unwrap());
    assert_eq!(conversation.refused(&foreign), ("invalid_grant", DENIED.into()));
    assert!(conversation.session.is_stranger());
}

#[test]
fn a_grant_that_has_passed_is_still_compared_with_each_later_call() {
    let mut conversation = related();
    let watch = stamped(&line(RELATION, 4), &TOKEN);
    assert_eq!(conversation.request(&watch), Verdict::Forward);
    let as_another = watch.replace(r#""request-id":3"#, r#""request-id":4"#).replace("alice", "bob");
    assert_eq!(conversation.refused(&as_another), ("grant_mismatch", DENIED.into()));
}

#[test]
fn macaroons_that_have_passed_do_not_open_another_offer() {
    let (mut conversation, mut request) = (related(), parsed(&registration(&grant())));
    request["request-id"] = json!(7);
    assert_eq!(conversation.request(&request.to_string()), Verdict::Forward);
    request["request-id"] = json!(8);
    assert_eq!(conversation.request(&request.to_string()), Verdict::Forward);
    request["request-id"] = json!(9);
    request["params"]["relations"][0]["offer-uuid"] = json!(STRANGE_UUID);
    assert_eq!(conversation.refused(&request.to_string()), ("grant_mismatch", DENIED.into()));
}

#[test]
fn one_bad_item_refuses_the_whole_call() {
    let mut request = parsed(&stamped(&line(RELATION, 4), &TOKEN));
    let bare = parsed(&line(RELATION, 4))["params"]["args"][0].take();
    request["params"]["args"].as_array_mut().unwrap().push(bare);
    assert_eq!(related().refused(&request.to_string()), ("no_grant", DENIED.into()));
}

#[test]
fn macaroons_in_an_item_are_bounded() {
    let with = |count| {
        let mut request = parsed(&stamped(&line(RELATION, 4), &TOKEN));
        let macaroons = &mut request["params"]["args"][0]["macaroons"];
        *macaroons = json!(vec![macaroons[0].clone(); count]);
        request.to_string()
    };
    assert_eq!(related().request(&with(16)), Verdict::Forward);
    assert_eq!(related().refused(&with(17)), ("malformed", DENIED.into()));
}

#[test]
fn a_method_passes_only_on_its_own_path_and_after_the_login() {
    let rules = rules(&configuration(""));
    let mut newcomer = Conversation::new(rules.clone(), model_path());
    assert_eq!(newcomer.refused(&registration(&grant())).0, "forbidden_method");
    let mut updater = Conversation::logged_in(rules, Path::Controller);
    for request in [registration(&grant()), line(CONSUME_DETAILS, 2), line(RELATION, 0)] {
        assert_eq!(updater.refused(&request), ("forbidden_method", DENIED.into()));
    }
    assert_eq!(related().refused(&line(CONTROLLER_INFO, 5)).0, "forbidden_method");
}

/// A user whose `GetConsumeDetails` is in flight, under id 2.
fn consuming() -> Conversation {
    let mut user = Conversation::new(rules(&configuration("user_logins = true")), Path::Controller);
    user.request(&line(CONSUME_DETAILS, 0));
    user.reply(&line(CONSUME_DETAILS, 1));
    assert_eq!(user.request(&line(CONSUME_DETAILS, 2)), Verdict::Forward);
    user
}

#[test]
fn an_id_in_flight_cannot_be_used_to_take_another_calls_reply() {
    let (mut user, reply) = (consuming(), line(CONSUME_DETAILS, 3));
    assert!(matches!(user.call(2, "Pinger", "Ping"), Verdict::Answer(_)));
    let controller = user.rewritten(&reply)["response"]["results"][0]["external-controller"].take();
    assert_eq!(controller["addrs"], json!([ADVERTISED]));
    assert_eq!(user.reply(&reply), Verdict::Discard);
}

#[test]
fn addresses_in_a_shape_that_cannot_be_rewritten_become_an_error() {
    let reply = consuming().rewritten(r#"{"request-id":2,"response":{"addrs":["10.0.0.1:17070"]}}"#);
    assert_eq!((&reply["error-code"], &reply["response"]), (&json!("try again"), &json!({})));
}

#[test]
fn only_what_is_not_read_may_be_no_json_and_only_from_a_caller_with_a_grant() {
    let call = stamped(&line(RELATION, 4), &TOKEN);
    let unread = call.replacen(r#""macaroons":"#, r#""unread":[01],"macaroons":"#, 1);
    assert_eq!(related().request(&unread), Verdict::Forward);
    let mut stranger = Conversation::logged_in(rules(&configuration("")), model_path());
    assert!(matches!(stranger.request(&unread), Verdict::Close(_)));
    let in_macaroon = call.replacen(r#""macaroons":[{"#, r#""macaroons":[{"unread":[01],"#, 1);
    assert_eq!(related().refused(&in_macaroon), ("malformed", DENIED.into()));
}

#[test]
fn a_message_with_no_usable_id_ends_the_connection() {
    let ping = r#""type":"Pinger","request":"Ping""#;
    for text in ["", "[]", &format!("{{{ping}}}"), &format!(r#"{{"request-id":0,"RequestId":2,{ping}}}"#)] {
        assert!(matches!(related().request(text), Verdict::Close(_)), "{text}");
    }
}

#[test]
fn a_reload_ends_only_the_sessions_that_it_concerns() {
    let reason =
        |text: &str| related().session.adopt(rules(text)).err().map(|refusal| refusal.reason.label());
    let revoking = |id: &str| format!("revoked_ids = ['{id}']\n{}", configuration(""));
    let rewriting =
        |offer: &str| configuration(&format!("[[rewrites]]\noffer = '{offer}'\negress = ['source']"));
    for harmless in [configuration(""), revoking("second"), rewriting(STRANGE_UUID)] {
        assert_eq!(reason(&harmless), None, "{harmless}");
    }
    for (text, expected) in [
        (revoking("first"), "revoked_grant"),
        (configuration("revoked_users = ['alice']"), "revoked_user"),
        (configuration(&format!("allow_offers = ['{STRANGE_UUID}']")), "offer_not_allowed"),
        (configuration("").replace("['127.0.0.1']", "['127.0.0.2']"), "source_not_allowed"),
        (rewriting(OFFER), "reconfigured"),
    ] {
        assert_eq!(reason(&text), Some(expected));
    }
}

#[test]
fn a_changed_advertise_wakes_the_updater_once_whether_or_not_it_is_waiting() {
    let moved = || rules(&configuration("").replace(ADVERTISED, "new.example.com:443"));
    let woken = "{\"request-id\":3,\"response\":{}}\n";
    let (watch, next) = (line(CONTROLLER_INFO, 2), line(CONTROLLER_INFO, 4));

    let mut waiting = Conversation::logged_in(rules(&configuration("")), Path::Controller);
    waiting.request(&watch);
    assert_eq!(waiting.request(&next), Verdict::Discard);
    assert_eq!(waiting.session.adopt(moved()).unwrap(), [woken]);
    assert_eq!(waiting.request(&next), Verdict::Discard);

    let mut busy = Conversation::logged_in(rules(&configuration("")), Path::Controller);
    busy.request(&watch);
    assert!(busy.session.adopt(moved()).unwrap().is_empty());
    assert_eq!(busy.request(&next), Verdict::Answer(woken.into()));
    assert_eq!(busy.request(&next), Verdict::Discard);
}

#[test]
fn address_watchers_are_bounded() {
    let mut updater = Conversation::logged_in(rules(&configuration("")), Path::Controller);
    (0..32).for_each(|_| drop(updater.request(&line(CONTROLLER_INFO, 2))));
    assert_eq!(updater.seen.0, [""; 0]);
    assert_eq!(updater.refused(&line(CONTROLLER_INFO, 2)), ("stranger_calls_in_flight", "try again".into()));
}

#[test]
fn a_refused_offer_watch_fails_in_each_item_with_a_challenge_that_holds_no_macaroon() {
    let request = json!({"request-id": 9, "type": "CrossModelRelations", "request": "WatchOfferStatus",
        "params": {"args": [{"offer-uuid": OFFER}, {"offer-uuid": OFFER}]}});
    let Verdict::Answer(answer) = related().request(&request.to_string()) else { panic!() };
    let message = super::super::credential::no_grant().message();
    let result = json!({"error": {"message": message, "code": "macaroon discharge required"}});
    assert_eq!(parsed(&answer), json!({"request-id": 9, "response": {"results": [result, result]}}));
}

#[test]
fn only_the_firewaller_may_be_early() {
    let request = |method: &str| {
        json!({"request-id": 9, "type": "CrossModelRelations", "request": method,
            "params": {"changes": [{"macaroons": [null]}]}})
        .to_string()
    };
    assert_eq!(
        related().refused(&request("PublishIngressNetworkChanges")),
        ("not_registered", "try again".into())
    );
    assert_eq!(related().refused(&request("PublishRelationChanges")), ("malformed", DENIED.into()));
}

#[test]
fn juju_login_raises_no_alarm_and_is_shown_no_models() {
    let mut user = Conversation::new(rules(&configuration("user_logins = true")), Path::Controller);
    assert!(
        matches!(user.call(7, "Admin", "LoginWithSessionToken"), Verdict::Answer(text) if text.contains(DENIED))
    );
    user.request(&line(CONSUME_DETAILS, 0));
    user.reply(&line(CONSUME_DETAILS, 1));
    for (method, list) in [("ListModels", "user-models"), ("ListModelSummaries", "results")] {
        let Verdict::Answer(answer) = user.call(8, "ModelManager", method) else { panic!() };
        assert_eq!(parsed(&answer), json!({"request-id": 8, "response": {list: []}}));
    }
    assert_eq!(user.seen.0, [""; 0]);
}

#[test]
fn an_admitted_grant_matches_the_user_in_any_case_and_ends_when_its_entry_changes() {
    let id = "a".repeat(32);
    let admitting = |offer: &str| {
        let entry =
            format!("{{ fingerprint = '{id}', model = '{MODEL}', offer = '{offer}', user = 'Alice' }}");
        Conversation::logged_in(rules(&configuration(&format!("admitted = [{entry}]"))), model_path())
    };
    let request =
        registration(&Grant { id: id.clone(), admitted: true, ..grant() }).replace("alice", "Alice");
    assert_eq!(admitting(OFFER).request(&request), Verdict::Forward);
    assert_eq!(admitting(STRANGE_UUID).refused(&request), ("revoked_grant", DENIED.into()));
}

#[test]
fn a_watcher_is_forgotten_only_when_the_controller_has_stopped_it() {
    let mut conversation = related();
    conversation.request(&stamped(&line(RELATION, 4), &TOKEN));
    conversation.reply(&line(RELATION, 5));
    let watcher = conversation.session.watched_offers.keys().next().unwrap().clone();
    for (error, still_watched) in [("unknown watcher id", 1), ("", 0)] {
        let stop =
            json!({"request-id": 9, "type": "RemoteRelationWatcher", "request": "Stop", "id": watcher});
        assert_eq!(conversation.request(&stop.to_string()), Verdict::Forward);
        conversation.reply(&json!({"request-id": 9, "error": error, "response": {}}).to_string());
        assert_eq!(conversation.session.watched_offers.len(), still_watched);
    }
}

/// The session's `Host` is no longer the controller's, unless `extra` makes it an alias.
fn renamed(extra: &str) -> Arc<Rules> {
    rules(
        &configuration("")
            .replace(ADVERTISED, "new.example.com:443")
            .replace("listen", &format!("{extra}\nlisten")),
    )
}

#[test]
fn addresses_are_given_only_under_a_host_that_the_rules_now_in_force_list() {
    let ask = line(CONTROLLER_INFO, 5);
    let mut updater = Conversation::logged_in(renamed(""), Path::Controller);
    assert_eq!(updater.refused(&ask), ("unknown_host", "try again".into()));

    updater.session.adopt(renamed("aliases = ['Gateway.Example.com:443']")).unwrap();
    let Verdict::Answer(answer) = updater.request(&ask) else { panic!() };
    assert_eq!(parsed(&answer)["response"]["results"][0]["addresses"], json!(["new.example.com:443"]));

    updater.session.adopt(renamed("")).unwrap();
    assert_eq!(updater.refused(&ask), ("unknown_host", "try again".into()));

    let mut on_a_model = Conversation::logged_in(renamed(""), model_path());
    assert_eq!(on_a_model.request(&registration(&grant())), Verdict::Forward);
}

#[test]
fn a_users_login_under_another_host_gets_no_address_to_store() {
    let mut user = Conversation::new(renamed("user_logins = true"), Path::Controller);
    user.request(&line(CONSUME_DETAILS, 0));
    assert_eq!(user.rewritten(&line(CONSUME_DETAILS, 1))["response"]["servers"], json!([]));
}

#[test]
fn an_event_is_rewritten_even_if_its_next_was_sent_before_the_watch_was_answered() {
    let rule = format!(
        "[services.pg]\ntargets = ['127.0.0.1:5']\nlisten = '127.0.0.1:6'\nadvertise = 'pg.test:6432'\n\
         allow_from = ['127.0.0.1']\n[[rewrites]]\noffer = '{OFFER}'\nservice = 'pg'\nkeys = ['host']\n\
         from = ['10.0.0.0/24']"
    );
    let watcher = parsed(&line(RELATION, 5))["response"]["results"][0]["watcher-id"].take();
    let next = json!({"request-id": 9, "type": "RemoteRelationWatcher", "request": "Next", "id": watcher});
    let changes = json!({"application-settings": {"host": "10.0.0.20"}});
    let event = json!({"request-id": 9, "response": {"changes": changes}}).to_string();
    let waiting = || {
        let mut conversation = Conversation::logged_in(rules(&configuration(&rule)), model_path());
        conversation.request(&stamped(&line(RELATION, 4), &TOKEN));
        assert_eq!(conversation.request(&next.to_string()), Verdict::Forward);
        conversation
    };
    for is_watch_answered in [true, false] {
        let mut conversation = waiting();
        if is_watch_answered {
            conversation.reply(&line(RELATION, 5));
        }
        let settings = conversation.rewritten(&event)["response"]["changes"]["application-settings"].take();
        assert_eq!(settings, json!({"host": "pg.test"}));
    }
    let mut conversation = waiting();
    conversation.reply(r#"{"request-id":3,"error":"no","response":{}}"#);
    assert_eq!(conversation.rewritten(&event)["error-code"], "try again");
}

#[test]
fn calls_that_wait_for_a_watcher_count_as_held() {
    let mut conversation = related();
    let before = conversation.session.held();
    (10..1010).for_each(|id| assert_eq!(conversation.call(id, "StringsWatcher", "Next"), Verdict::Forward));
    assert!(conversation.session.held() - before > 100_000);
}
