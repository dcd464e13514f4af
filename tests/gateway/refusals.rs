//! Bad input gets Juju's answer and one log line. The controller never sees it, and nobody else notices.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

/// Goes into every bad message, so that it can be looked for at the controller.
const MARK: &str = "must-not-arrive";

/// A scene with a working relation as the bystander.
struct Trial {
    scene: Scene,
    bystander: Relation,
    reasons: Vec<&'static str>,
}

impl Trial {
    async fn start(extra: &str) -> Self {
        let scene = Scene::start(extra).await;
        let (_, bystander) = scene.relate().await;
        Self { scene, bystander, reasons: Vec::new() }
    }

    /// Sends `message` as request 2, and expects it to be refused on a connection that stays usable.
    async fn refuses(&mut self, message: String, reason: &'static str) {
        let connection = self.scene.connect().await;
        let fault = connection.exchange(2, message.clone()).await.unwrap_err();
        assert_eq!(fault.code, Fault::UNAUTHORIZED, "{message}: {fault}");
        connection.call("Pinger", "Ping", json!({})).await.unwrap();
        self.reasons.push(reason);
    }

    async fn refuses_macaroons(&mut self, macaroons: Value, reason: &'static str) {
        self.refuses_items(&[self.item(macaroons)], reason).await;
    }

    /// The refusal of an offer's watcher is a challenge with no macaroon, which `juju status` shows. On any other
    /// call that would suspend the relation.
    async fn refuses_items(&mut self, items: &[Value], reason: &'static str) {
        let connection = self.scene.connect().await;
        let answer = connection.exchange(2, watch_offer(json!(items))).await.unwrap();
        let results = answer["results"].as_array().unwrap();
        assert_eq!(results.len(), items.len());
        for error in results.iter().map(|result| &result["error"]) {
            assert!(error["code"] == Fault::DISCHARGE_REQUIRED && error["info"].is_null(), "{error}");
        }
        connection.call("Pinger", "Ping", json!({})).await.unwrap();
        self.reasons.push(reason);

        let params = json!({"relations": items});
        self.refuses(request("CrossModelRelations", 3, "RegisterRemoteRelations", params), reason).await;
    }

    async fn closes_on(&mut self, message: String, reason: &'static str) {
        let connection = self.scene.connect().await;
        connection.exchange(2, message).await.unwrap_err();
        assert_eq!(connection.closed().await, 1011);
        self.reasons.push(reason);
    }

    fn item(&self, macaroons: Value) -> Value {
        json!({"offer-uuid": self.scene.offer().uuid, "macaroons": macaroons, "bakery-version": 3})
    }

    fn bare_macaroon(&self) -> Value {
        self.scene.offerer.consume_details(OFFER_URL, "alice").unwrap()["macaroon"].take()
    }

    async fn finish(self) {
        let Scene { offerer, gateway, consumer } = &self.scene;
        exchange(offerer, &self.bystander, "undisturbed").await;
        assert_eq!(consumer.counts(), Counts { logins: 1, ..Counts::default() });
        let arrived = offerer.history().calls.iter().find(|call| format!("{call:?}").contains(MARK)).cloned();
        assert!(arrived.is_none(), "{arrived:?}");

        until("the log", || gateway.logged("refused").len() >= self.reasons.len()).await;
        let logged: Vec<_> = gateway.logged("refused").iter().map(|line| line["reason"].clone()).collect();
        assert_eq!(logged, self.reasons);
    }
}

fn request(facade: &str, version: u64, method: &str, params: Value) -> String {
    json!({"request-id": 2, "type": facade, "version": version, "request": method, "params": params, "mark": MARK})
        .to_string()
}

fn watch_offer(items: Value) -> String {
    request("CrossModelRelations", 3, "WatchOfferStatus", json!({"args": items}))
}

fn with_condition(macaroon: &Value, condition: &str) -> Value {
    let mut macaroon = Macaroon::from_json(macaroon).unwrap();
    macaroon.add_condition(condition);
    macaroon.to_json()
}

fn grant_key(macaroon: &Value) -> String {
    let declared = Macaroon::declared(&[Macaroon::from_json(macaroon).unwrap()]);
    declared.into_keys().find(|key| key.starts_with("cmr-gateway-")).unwrap()
}

#[tokio::test]
async fn missing_forged_and_foreign_grants() {
    let mut trial = Trial::start("").await;
    let (bare, granted) = (trial.bare_macaroon(), trial.scene.grant().await["macaroon"].take());
    let (key, token) = (grant_key(&granted), grant_in(&granted).unwrap());
    let stamped = |token: &str| json!([with_condition(&bare, &format!("declared {key} {token}"))]);
    trial.refuses_macaroons(json!([bare]), "no_grant").await;
    trial.refuses_macaroons(json!([]), "no_grant").await;

    let other_gateway = Folder::new(&controller("prod", &trial.scene.offerer, "")).await;
    let foreign = other_gateway.grant("prod", OFFER_URL, &[]).await["macaroon"].take();
    let foreign_token = grant_in(&foreign).unwrap();
    trial.refuses_macaroons(json!([foreign]), "no_grant").await;
    trial.refuses_macaroons(stamped(&foreign_token), "invalid_grant").await;
    let forged =
        format!("{}.{}", token.rsplit_once('.').unwrap().0, foreign_token.rsplit_once('.').unwrap().1);
    trial.refuses_macaroons(stamped(&forged), "invalid_grant").await;
    let admin_token = trial.scene.gateway.folder.succeed(&["token"]).await;
    trial.refuses_macaroons(stamped(admin_token.trim()), "invalid_grant").await;

    // One bad item spoils the call.
    let items = [trial.item(json!([granted])), trial.item(json!([bare]))];
    trial.refuses_items(&items, "no_grant").await;
    trial.finish().await;
}

#[tokio::test]
async fn a_grant_used_for_another_offer_model_or_user() {
    let mut trial = Trial::start("").await;
    trial.scene.offerer.edit(|world| {
        world.add_offer("db", "neighbour");
        world.add_offer("elsewhere", "distant");
    });
    let folder = trial.scene.gateway.folder.clone();
    for url in ["admin/db.neighbour", "admin/elsewhere.distant"] {
        let macaroon = folder.grant("prod", url, &[]).await["macaroon"].take();
        trial.refuses_macaroons(json!([macaroon]), "grant_mismatch").await;
    }
    let granted = trial.scene.grant().await["macaroon"].take();
    let as_admin = trial.scene.offerer.consume_details(OFFER_URL, "admin").unwrap()["macaroon"].take();
    let stamp = format!("declared {} {}", grant_key(&granted), grant_in(&granted).unwrap());
    trial.refuses_macaroons(json!([with_condition(&as_admin, &stamp)]), "grant_mismatch").await;
    trial.refuses_macaroons(json!([granted, as_admin]), "grant_mismatch").await;
    trial.finish().await;
}

#[tokio::test]
async fn a_refused_saas_shows_why_before_4_0_and_recovers_by_itself() {
    for release in [Release::V2_9, Release::V3_6, Release::V4_0] {
        let scene = Scene::start("").await;
        let consumer =
            Consumer::of_release(release, scene.gateway.routes.clone(), Duration::from_millis(100));
        let (saas, relation) = relate(&scene.offerer, &consumer, &scene.grant().await).await;
        let revoke = ["revoke", "--user=alice", "--controller=prod"];
        scene.gateway.folder.succeed(&revoke).await;
        let is_told = |status| {
            matches!(status, SaasStatus::Error(Fault { code, message, .. })
                if code == Fault::DISCHARGE_REQUIRED && message.contains("is revoked"))
        };
        until("the refusal", || is_told(saas.status())).await;
        assert_eq!(is_told(saas.shown_status()), release != Release::V4_0, "{release:?}");

        scene.gateway.folder.succeed(&[&revoke[..], &["--undo"]].concat()).await;
        exchange(&scene.offerer, &relation, "again").await;
        assert_eq!(saas.shown_status(), SaasStatus::Active);
        assert_unharmed(&consumer);
    }
}

#[tokio::test]
async fn forbidden_facades_logins_and_paths() {
    let mut trial = Trial::start("").await;
    trial.refuses(request("Client", 8, "FullStatus", json!({})), "forbidden_method").await;
    trial.refuses(request("ApplicationOffers", 5, "GetConsumeDetails", json!({})), "forbidden_method").await;
    trial
        .refuses(request("CrossModelRelations", 1, "RelationUnitSettings", json!({})), "forbidden_method")
        .await;

    let remote = trial.scene.gateway.remote("prod");
    for tag in ["machine-0", "user-alice"] {
        let login = remote.open("/api").await.unwrap().login(tag, MARK, json!(null)).await;
        assert_eq!(login.unwrap_err().code, Fault::UNAUTHORIZED);
        trial.reasons.push("forbidden_login");
    }
    for (method, path) in [("GET", "/"), ("GET", "/charms"), ("POST", "/register"), ("POST", "/auth/form")] {
        assert_eq!(remote.http(method, &format!("{path}?{MARK}"), "").await.unwrap().0, 403, "{path}");
        trial.reasons.push("forbidden_path");
    }
    trial.finish().await;
}

#[tokio::test]
async fn json_that_go_would_read_differently() {
    let mut trial = Trial::start("").await;
    let good = watch_offer(json!([trial.item(json!([trial.scene.grant().await["macaroon"]]))]));
    for (original, twisted) in [
        (r#""type":"#, r#""TYPE":"Client","type":"#),
        (r#""type":"#, r#""type":"Client","\u0074ype":"#),
        (r#""macaroons":"#, "\"macaroon\u{17f}\":[],\"macaroons\":"),
        (r#""offer-uuid":"#, r#""Offer-UUID":"other","offer-uuid":"#),
        (r#""macaroons":["#, r#""macaroons":[null,"#),
    ] {
        assert!(good.contains(original));
        trial.refuses(good.replacen(original, twisted, 1), "malformed").await;
    }
    trial.finish().await;
}

#[tokio::test]
async fn messages_that_cannot_be_answered_end_their_connection() {
    let mut trial = Trial::start("[limits]\nstranger_max_message = \"16KiB\"").await;
    let ping = request("Pinger", 1, "Ping", json!({}));
    trial.closes_on(ping.trim_end_matches('}').to_owned(), "malformed").await;
    trial.closes_on(ping.replace("request-id", "RequestId"), "malformed").await;
    trial.closes_on(format!("{ping}{ping}"), "malformed").await;
    trial
        .closes_on(request("Pinger", 1, "Ping", json!({"pad": "x".repeat(20_000)})), "stranger_max_message")
        .await;
    trial.finish().await;
}
