//! The two simulators against each other, with no gateway.

use serde_json::{Value, json};

use super::*;

mod releases;

const URL: &str = "admin/db.pg";

async fn until(what: &str, condition: impl Fn() -> bool) {
    eventually(what, || condition().then_some(())).await.unwrap();
}

fn consumer_of(offerers: &[&Offerer]) -> Consumer {
    consumer_in(Release::V3_6, offerers)
}

fn consumer_in(release: Release, offerers: &[&Offerer]) -> Consumer {
    let routes = Routes::default();
    offerers.iter().flat_map(|offerer| offerer.addresses()).for_each(|socket| routes.allow(socket));
    Consumer::of_release(release, routes, Duration::from_millis(20))
}

async fn relate(offerer: &Offerer, consumer: &Consumer) -> (Saas, Relation) {
    let saas = consumer.consume(&offerer.consume_details(URL, "alice").unwrap()).unwrap();
    let relation = saas.relate(Data::of_unit_at("192.168.0.7"));
    exchange(offerer, &relation, "first").await;
    (saas, relation)
}

async fn exchange(offerer: &Offerer, relation: &Relation, word: &str) {
    offerer.edit_offer("pg", |offer| offer.data.set("word", word));
    relation.edit(|data| data.set("word", word));
    until("the offerer's data", || relation.view().data.get("word") == Some(word)).await;
    let arrived = |joined: &Joined| joined.data.get("word") == Some(word);
    until("the consumer's data", || offerer.history().relations.get(relation.token()).is_some_and(arrived))
        .await;
}

#[test]
fn signatures_match_a_vector_made_elsewhere() {
    let mut macaroon = Macaroon::mint(b"root-key", b"id-1", "", false);
    macaroon.add_condition("declared username alice");
    assert_eq!(macaroon.to_json()["s64"], "HCUiFwWPyAHBSu7szJWgJKwRqVfgxuXDOLZXSMNhBkY");
    assert!(Macaroon::verify(&[macaroon.clone()], b"root-key", &|_| true));
    assert!(!Macaroon::verify(&[macaroon], b"other-key", &|_| true));
}

#[test]
fn a_discharge_counts_only_when_bound_to_the_final_macaroon() {
    for is_v1 in [true, false] {
        let mut primary = Macaroon::mint(b"root", b"id", "here", is_v1);
        primary.add_third_party(b"shared", b"caveat", "there");
        let mut primary = Macaroon::from_json(&primary.to_json()).unwrap();
        let mut discharge = Macaroon::mint(b"shared", b"caveat", "", is_v1);
        let verifies = |array: &[&Macaroon]| {
            Macaroon::verify(&array.iter().copied().cloned().collect::<Vec<_>>(), b"root", &|_| true)
        };
        assert!(!verifies(&[&primary]) && !verifies(&[&primary, &discharge]));
        discharge.bind_to(&primary);
        assert!(verifies(&[&primary, &discharge]));
        primary.add_condition("declared late yes");
        assert!(!verifies(&[&primary, &discharge]));
    }
}

#[tokio::test]
async fn an_expired_offer_macaroon_crosses_over_to_relation_calls() {
    let offerer = Offerer::start(1).unwrap();
    let (consumer, details) = (consumer_of(&[&offerer]), offerer.consume_details(URL, "alice").unwrap());
    offerer.expire_macaroons();
    exchange(&offerer, &consumer.consume(&details).unwrap().relate(Data::default()), "renewed").await;

    let levels: Vec<bool> =
        (offerer.history().calls_named("CrossModelRelations.WatchRelationsSuspendedStatus").iter())
            .map(|call| call.text.contains("declared relation-key"))
            .collect();
    assert_eq!(levels, [false, true]);
    assert_eq!(consumer.counts(), Counts { logins: 1, discharges: 3, ..Counts::default() });
}

#[tokio::test]
async fn a_forged_macaroon_earns_a_challenge_but_one_for_another_offer_does_not() {
    let offerer = Offerer::start(1).unwrap();
    offerer.edit(|world| _ = world.add_offer("db", "other"));
    let offer = offerer.world().offers.remove(0);
    let remote = Remote::at(offerer.address(0), offerer.ca_pem()).unwrap();
    let watch = async |macaroon: Value| {
        let item = json!({"offer-uuid": offer.uuid, "macaroons": [macaroon]});
        remote.anonymous(Some(&offer.model_uuid)).await.unwrap().call_renewing("WatchOfferStatus", item).await
    };
    let forged = |user: &str| {
        let mut macaroon = Macaroon::mint(b"guess", b"id", "", false);
        macaroon.add_condition(&format!("declared username {user}"));
        macaroon.to_json()
    };
    assert!(watch(forged("alice")).await.is_ok());
    assert!(watch(forged("bob")).await.unwrap_err().message.ends_with("permission denied"));
    let other = offerer.consume_details("admin/db.other", "alice").unwrap();
    assert_eq!(watch(other["macaroon"].clone()).await.unwrap_err().code, Fault::UNAUTHORIZED);
}

#[tokio::test]
async fn a_relation_outlives_each_node_in_every_release() {
    for release in [Release::V2_9, Release::V3_6, Release::V4_0] {
        let offerer = Offerer::start(2).unwrap();
        offerer.edit(|world| world.release = release);
        let consumer = consumer_of(&[&offerer]);
        let (_, relation) = relate(&offerer, &consumer).await;
        for node in 0..2 {
            offerer.stop_node(node).await;
            exchange(&offerer, &relation, &format!("without {node}")).await;
            offerer.start_node(node).unwrap();
        }
        assert!(relation.view().joins >= 2);
    }
}

#[tokio::test]
async fn the_updater_strands_the_consumer_on_addresses_that_it_cannot_reach() {
    let offerer = Offerer::start(1).unwrap();
    let consumer = consumer_of(&[&offerer]);
    let (saas, _) = relate(&offerer, &consumer).await;
    offerer.edit(|world| world.addresses = vec![vec!["10.10.0.5:17070".into()]]);
    until("the overwrite", || saas.controller().unwrap().addresses == ["10.10.0.5:17070"]).await;
    offerer.stop_node(0).await;
    until("no route", || saas.status() == SaasStatus::Error(Fault::uncoded("no route to 10.10.0.5:17070")))
        .await;
}

#[tokio::test]
async fn a_refused_discharge_suspends_and_a_removed_offer_terminates() {
    let offerer = Offerer::start(1).unwrap();
    let consumer = consumer_of(&[&offerer]);
    let details = offerer.consume_details(URL, "alice").unwrap();
    offerer.edit_offer("pg", |offer| offer.consumers.clear());
    offerer.edit(|world| world.macaroon_lifetime = Duration::ZERO);
    let saas = consumer.consume(&details).unwrap();
    saas.relate(Data::default());
    until("the suspension", || consumer.counts().suspensions == 1).await;
    offerer.edit(|world| world.offers.clear());
    until("the termination", || saas.status() == SaasStatus::Terminated).await;
}

#[tokio::test]
async fn a_migrated_model_takes_the_consumer_along() {
    let (old, new) = (Offerer::start(1).unwrap(), Offerer::start(1).unwrap());
    let (model, offer) = (old.world().models.remove(1), old.world().offers.remove(0));
    new.edit(|world| (world.models, world.offers) = (vec![model], vec![offer]));
    let target = Redirect {
        controller_uuid: new.uuid().into(),
        addresses: vec![new.address(0).to_string()],
        ca_pem: new.ca_pem().into(),
    };
    old.edit(|world| world.models[1].migrated_to = Some(target));

    let consumer = consumer_of(&[&old, &new]);
    let saas = consumer.consume(&old.consume_details(URL, "alice").unwrap()).unwrap();
    exchange(&new, &saas.relate(Data::default()), "moved").await;
    assert_eq!(saas.controller().unwrap().ca_pem(), new.ca_pem());
}
