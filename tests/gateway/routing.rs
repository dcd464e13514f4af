//! Which controller a caller reaches, under which certificate, and who may.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn controllers_share_a_port_or_have_their_own() {
    let offerers = [offerer(1), offerer(1), offerer(1)];
    let tables = [("east", ""), ("west", ""), ("apart", "listen = \"127.0.0.2:0\"")];
    let config =
        tables.iter().zip(&offerers).map(|((name, extra), offerer)| controller(name, offerer, extra));
    let gateway = Gateway::start(&config.collect::<String>()).await;
    let consumer = gateway.consumer();
    for ((name, _), offerer) in tables.iter().zip(&offerers) {
        let details = gateway.folder.grant(name, OFFER_URL, &[]).await;
        // A discharge request has only its Host to say where it belongs.
        offerer.expire_macaroons();
        relate(offerer, &consumer, &details).await;
        let history = offerer.history();
        assert_eq!(
            (history.relations.len(), &history.calls_named("POST")[0].host),
            (1, &format!("{name}.test:17070"))
        );
    }
    assert_unharmed(&consumer);

    let ca = gateway.folder.read("keys/ca.pem");
    let by_ip = |listen| Remote::at(gateway.bound(listen).unwrap(), &ca).unwrap();
    let updater = by_ip("127.0.0.2:0").anonymous(None).await.expect("a lone controller takes any Host");
    let refused = updater.call_one("CrossController", "ControllerInfo", json!({})).await.unwrap_err();
    assert_eq!(refused.code, "try again");
    assert!(by_ip("127.0.0.1:0").open("/api").await.is_err());
    assert_eq!(gateway.refusal_counts().await["unknown_host"], 2);
    let status = gateway.folder.run(&["status"]).await.stdout;
    for listen in ["127.0.0.1:0", "127.0.0.2:0"] {
        assert!(status.contains(&format!("{} is", gateway.bound(listen).unwrap())), "{status}");
    }
}

#[tokio::test]
async fn an_operators_certificate_is_served_and_its_ca_handed_out() {
    let (offerer, operator, folder) = (offerer(1), Identity::generate().unwrap(), Folder::empty());
    folder.write("leaf.pem", &operator.leaf_pem);
    folder.write("leaf.key", &operator.leaf_key_pem);
    folder.write("ca.pem", &operator.ca_pem);
    folder.configure(&controller(
        "prod",
        &offerer,
        r#"tls = { cert = "leaf.pem", key = "leaf.key", ca = "ca.pem" }"#,
    ));
    folder.succeed(&["init"]).await;
    let gateway = Gateway::start_in(folder, "info").await;

    let (consumer, details) = (gateway.consumer(), gateway.folder.grant("prod", OFFER_URL, &[]).await);
    assert_eq!(details["external-controller"]["ca-cert"], operator.ca_pem);
    offerer.expire_macaroons();
    relate(&offerer, &consumer, &details).await;
    assert!(gateway.remote("prod").open("/api").await.is_err(), "the gateway's own CA still verifies");
}

#[tokio::test]
async fn a_controller_with_another_ca_is_never_spoken_to() {
    let (offerer, other) = (offerer(1), Identity::generate().unwrap());
    let table = controller("prod", &offerer, "")
        .replace(&format!("{:?}", offerer.ca_pem()), &format!("{:?}", other.ca_pem));
    let gateway = Gateway::start(&table).await;
    let refused = gateway.remote("prod").open("/api").await.err().unwrap();
    assert!(refused.message.starts_with("HTTP 503"), "{refused}");
    assert!(offerer.history().calls.is_empty());
}

#[tokio::test]
async fn allow_from_and_allow_offers_narrow_who_passes() {
    let scene = Scene::start("").await;
    let (gateway, macaroon) = (&scene.gateway, scene.grant().await["macaroon"].take());
    let set = async |key: &str, entry: &str| {
        gateway.folder.edit(|config| {
            config["controllers"]["prod"][key] = toml_edit::value(toml_edit::Array::from_iter([entry]))
        });
        gateway.reload().await.unwrap();
    };
    set("allow_offers", "0ffe0ffe-0000-4000-8000-000000000001").await;
    scene.assert_watch_refused(&macaroon).await;
    set("allow_offers", &scene.offer().uuid).await;
    scene.watch_offer(&macaroon).await.unwrap();

    set("allow_from", "192.168.0.0/24").await;
    assert!(gateway.remote("prod").open("/api").await.is_err());
    gateway.refusal("source_not_allowed").await;
    set("allow_from", "127.0.0.0/8").await;
    scene.watch_offer(&macaroon).await.unwrap();
}

#[tokio::test]
async fn a_migration_redirect_never_names_the_real_target() {
    let (scene, target) = (Scene::start("").await, offerer(1));
    let redirect = Redirect {
        controller_uuid: target.uuid().into(),
        addresses: vec!["10.20.0.1:17070".into()],
        ca_pem: target.ca_pem().into(),
    };
    scene.offerer.edit(|world| world.models[1].migrated_to = Some(redirect));
    let (gateway, model) = (&scene.gateway, scene.offer().model_uuid);
    let login = async || gateway.remote("prod").anonymous(Some(&model)).await.err().unwrap();

    let unknown = login().await;
    assert_eq!((&*unknown.code, &unknown.info), ("try again", &json!(null)));
    assert!(!unknown.message.contains("10.20.0.1"));

    gateway.folder.configure(&(controller("prod", &scene.offerer, "") + &controller("next", &target, "")));
    gateway.reload().await.unwrap();
    let known = login().await;
    assert_eq!((&*known.code, &known.info["servers"][0][0]["value"]), (Fault::REDIRECT, &json!("next.test")));
    assert_eq!(known.info["ca-cert"], gateway.folder.read("keys/ca.pem"));
}
