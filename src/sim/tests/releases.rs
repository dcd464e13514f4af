//! Where Juju's releases differ, and where a failure shows.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const RELEASES: [Release; 3] = [Release::V2_9, Release::V3_6, Release::V4_0];

fn is_error(status: &SaasStatus) -> bool {
    matches!(status, SaasStatus::Error(_))
}

#[tokio::test]
async fn a_cut_discharge_of_a_relation_watch_suspends_except_in_4_0() {
    for release in RELEASES {
        let offerer = Offerer::start(1).unwrap();
        offerer
            .edit(|world| (world.expires_relation_macaroons, world.holds_relation_discharges) = (true, true));
        let consumer = consumer_in(release, &[&offerer]);
        let saas = consumer.consume(&offerer.consume_details(URL, "alice").unwrap()).unwrap();
        let relation = saas.relate(Data::default());
        until("the request", || offerer.history().held_discharges == 1).await;
        offerer.stop_node(0).await;
        offerer.edit(|world| world.holds_relation_discharges = false);
        offerer.start_node(0).unwrap();
        exchange(&offerer, &relation, "healed").await;
        assert_eq!(consumer.counts().suspensions, u64::from(release != Release::V4_0), "{release:?}");
        assert!(!relation.view().suspended);
    }
}

#[tokio::test]
async fn a_publish_that_is_challenged_twice_suspends_and_in_4_0_for_good() {
    for release in RELEASES {
        let offerer = Offerer::start(1).unwrap();
        let consumer = consumer_in(release, &[&offerer]);
        let (_, relation) = relate(&offerer, &consumer).await;
        offerer.expire_macaroons();
        offerer.edit(|world| world.macaroon_lifetime = Duration::ZERO);
        relation.edit(|data| data.set("word", "late"));
        until("the suspension", || relation.view().suspended).await;
        offerer.edit(|world| world.macaroon_lifetime = Duration::from_secs(180));

        let (saas, _) = relate(&offerer, &consumer).await;
        assert_eq!(saas.shown_status(), SaasStatus::Active);
        if release == Release::V4_0 {
            until("the restart", || consumer.counts().logins >= 3).await;
            assert_eq!((relation.view().suspended, relation.view().joins), (true, 1));
        } else {
            until("the resumption", || !relation.view().suspended).await;
        }
    }
}

#[tokio::test]
async fn a_refused_discharge_of_the_offer_shows_and_suspends_nothing() {
    for release in RELEASES {
        let offerer = Offerer::start(1).unwrap();
        let (consumer, details) = (consumer_in(release, &[&offerer]), offerer.consume_details(URL, "alice"));
        offerer.edit_offer("pg", |offer| offer.consumers.clear());
        offerer.expire_macaroons();
        let saas = consumer.consume(&details.unwrap()).unwrap();
        saas.relate(Data::default());
        until("the error", || is_error(&saas.shown_status())).await;
        assert!(consumer.counts().is_unharmed() && offerer.history().refused_discharges > 0);
    }
}

#[tokio::test]
async fn a_plain_refusal_never_shows_and_a_failed_dial_not_in_4_0() {
    for release in RELEASES {
        let offerer = Offerer::start(1).unwrap();
        offerer.edit(|world| _ = world.add_offer("db", "other"));
        let mut details = offerer.consume_details(URL, "alice").unwrap();
        details["macaroon"] = offerer.consume_details("admin/db.other", "alice").unwrap()["macaroon"].take();
        let consumer = consumer_in(release, &[&offerer]);
        let saas = consumer.consume(&details).unwrap();
        until("the refusal", || saas.status() == SaasStatus::Error(Fault::denied())).await;
        assert_eq!(saas.shown_status(), SaasStatus::Connecting);

        offerer.stop_node(0).await;
        let address = offerer.address(0).to_string();
        let is_dial = |status| matches!(status, SaasStatus::Error(fault) if fault.message.contains(&address));
        until("a failed dial", || is_dial(saas.status())).await;
        assert_eq!(is_error(&saas.shown_status()), release != Release::V4_0, "{release:?}");
    }
}

#[tokio::test]
async fn a_mere_removal_of_an_address_reaches_only_2_9() {
    for release in RELEASES {
        let offerer = Offerer::start(2).unwrap();
        let consumer = consumer_in(release, &[&offerer]);
        let saas = consumer.consume(&offerer.consume_details(URL, "alice").unwrap()).unwrap();
        let waits = || offerer.history().calls_named("NotifyWatcher.Next").len();
        until("the updater", || waits() == 1).await;
        offerer.edit(|world| world.addresses.truncate(1));
        until("the updater's verdict", || waits() == 2).await;
        let stored = || saas.controller().unwrap().addresses;
        assert_eq!(stored().len(), if release == Release::V2_9 { 1 } else { 2 }, "{release:?}");

        offerer.edit(|world| world.addresses.push(vec!["new.test:17070".into()]));
        until("the new list", || stored() == offerer.world().addresses.concat()).await;
    }
}

#[tokio::test]
async fn consuming_again_depends_on_the_release() {
    // The offer and name of a second `Consume`, whether the first SAAS has been terminated, and what results.
    for (release, offer, name, is_terminated, code, held) in [
        (Release::V3_6, "a", "second", false, "", &["a", "a"][..]),
        (Release::V3_6, "b", "first", false, "", &["a"]),
        (Release::V3_6, "b", "first", true, "", &["b"]),
        (Release::V4_0, "a", "first", false, "", &["a"]),
        (Release::V4_0, "a", "second", false, "", &["a"]),
        (Release::V4_0, "b", "first", false, "already exists", &["a"]),
        (Release::V4_0, "b", "first", true, "already exists", &["a"]),
    ] {
        let west = Offerer::start(1).unwrap();
        west.edit(|world| world.release = release);
        let path = format!("/model/{}/api", west.world().models[1].uuid);
        let connection = Remote::at(west.address(0), west.ca_pem()).unwrap().open(&path).await.unwrap();
        connection.login("user-admin", "admin-password", json!(null)).await.unwrap();
        let consume = async |offer: &str, name: &str, address: &str| {
            let controller = json!({"controller-tag": "prod", "addrs": [address]});
            let item =
                json!({"offer-uuid": offer, "application-alias": name, "external-controller": controller});
            connection.call_one("Application", "Consume", json!({"args": [item]})).await
        };
        consume("a", "first", "old.test:17070").await.unwrap();
        west.history().terminated_saas.extend(is_terminated.then(|| "first".to_owned()));
        let fault = consume(offer, name, "new.test:17070").await.err();

        let history = west.history();
        assert_eq!(fault.map(|fault| fault.code).unwrap_or_default(), code);
        assert_eq!(history.saas.values().map(|saas| text(&saas["offer-uuid"])).collect::<Vec<_>>(), held);
        assert_eq!(history.external_controllers["prod"]["addrs"][0], "new.test:17070");
    }
}

#[tokio::test]
async fn an_http_connection_is_kept_alive_until_it_is_idle() {
    let offerer = Offerer::start(1).unwrap();
    offerer.edit(|world| world.idle_connection_timeout = Duration::from_millis(200));
    let mut tls = Remote::at(offerer.address(0), offerer.ca_pem()).unwrap().tls().await.unwrap();
    tls.write_all(&b"GET /offeraccess/publickey HTTP/1.1\r\nHost: a\r\n\r\n".repeat(2)).await.unwrap();
    let mut answers = Vec::new();
    let _ = tokio::time::timeout(WAIT_TIMEOUT, tls.read_to_end(&mut answers)).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&answers).matches("200 OK").count(), 2);
    assert_eq!(offerer.history().http_connections, 1);
}
