//! Changing the files under a running gateway.

use std::cell::Cell;
use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use base64::prelude::*;
use serde_json::{Value, json};

use crate::harness::*;

const ONE_UNBROKEN_CONNECTION: Counts = Counts {
    logins: 1,
    restarts: 0,
    discharges: 0,
    suspensions: 0,
    terminations: 0,
    losses: 0,
    updaters_ended: 0,
};

#[tokio::test]
async fn a_hundred_reloads_under_traffic_drop_nothing() {
    let (scene, west) = (Scene::start("").await, offerer(1));
    let ((_saas, relation), idle) = (scene.relate().await, scene.connect().await);
    let alone = controller("prod", &scene.offerer, "");
    let shared_port = alone.clone() + &controller("west", &west, "");
    let own_port = alone.clone() + &controller("west", &west, "listen = \"0.0.0.0:0\"");
    let is_done = Cell::new(false);
    let reloads = async {
        for config in [&alone, &shared_port, &alone, &own_port, &alone].into_iter().cycle().take(100) {
            scene.gateway.folder.configure(config);
            scene.gateway.reload().await.unwrap();
            let controllers = scene.gateway.status().await["controllers"].as_array().unwrap().len();
            assert_eq!(controllers, if *config == alone { 1 } else { 2 });
        }
        is_done.set(true);
    };
    let traffic = async {
        for round in (0..100_000).take_while(|_| !is_done.get()) {
            exchange(&scene.offerer, &relation, &format!("round {round}")).await;
            scene.connect().await;
        }
    };
    tokio::join!(reloads, traffic);
    assert_eq!((scene.consumer.counts(), relation.view().joins), (ONE_UNBROKEN_CONNECTION, 1));
    idle.call("Pinger", "Ping", json!({})).await.unwrap();
}

#[tokio::test]
async fn a_bad_file_or_a_port_in_use_changes_nothing_and_shows_in_status() {
    let scene = Scene::start("").await;
    let ((_saas, relation), gateway) = (scene.relate().await, &scene.gateway);
    let (good, taken) = (gateway.folder.read("cmr-gateway.toml"), TcpListener::bind("127.0.0.1:0").unwrap());
    // If any part of a bad file but its revocations were applied, this would close the relation's connection.
    let harsh =
        good.replace("listen = \"127.0.0.1:0\"", "listen = \"127.0.0.1:0\"\nallow_from = [\"192.0.2.1\"]");
    let on_taken_port =
        controller("west", &scene.offerer, &format!("listen = \"{}\"", taken.local_addr().unwrap()));
    for (addition, expected) in [
        ("[unfinished", "not valid TOML"),
        ("[limits]\nmax_conections = 1", "did you mean `max_connections`?"),
        (&on_taken_port, "cannot listen on"),
    ] {
        gateway.folder.write("cmr-gateway.toml", &format!("{harsh}{addition}"));
        gateway
            .await_status(expected, |status| status["reload"]["error"].to_string().contains(expected))
            .await;
        let output = gateway.folder.run(&["status"]).await;
        assert!(output.code == Some(1) && output.stdout.contains(expected), "{output:?}");
        assert!(gateway.admin("/metrics").await.1.contains("cmr_gateway_last_reload_successful 0"));
        exchange(&scene.offerer, &relation, expected).await;
        scene.connect().await;
    }
    gateway.folder.write("cmr-gateway.toml", &good);
    gateway.await_status("the error to clear", |status| status["reload"]["error"].is_null()).await;
    assert_eq!(scene.consumer.counts(), ONE_UNBROKEN_CONNECTION);
}

/// Kubernetes writes a new directory and swaps the link `..data`. The file's own link never changes.
#[tokio::test]
async fn a_config_map_update_is_noticed() {
    let offerer = offerer(1);
    let folder = Folder::new(&controller("prod", &offerer, "")).await;
    let text = folder.read("cmr-gateway.toml");
    let publish = |version: &str, text: &str| {
        folder.write(&format!("{version}/cmr-gateway.toml"), text);
        symlink(version, folder.path("..data_tmp")).unwrap();
        fs::rename(folder.path("..data_tmp"), folder.path("..data")).unwrap();
    };
    publish("..0", &text);
    fs::remove_file(folder.path("cmr-gateway.toml")).unwrap();
    symlink("..data/cmr-gateway.toml", folder.path("cmr-gateway.toml")).unwrap();

    let gateway = Gateway::start_in(folder.clone(), "info").await;
    for (old, new, name) in [("..0", "..1", "west"), ("..1", "..2", "east")] {
        publish(new, &text.replace("controllers.prod", &format!("controllers.{name}")));
        fs::remove_dir_all(folder.path(old)).unwrap();
        gateway.await_status(name, |status| status["controllers"][0]["name"] == name).await;
    }
}

#[tokio::test]
async fn a_new_signing_key_is_noticed() {
    let scene = Scene::start("user_logins = true").await;
    let (_saas, relation) = scene.relate().await;
    let alice = scene.gateway.remote("prod").user("alice", "alice-password").await.unwrap();
    let signing_key = async || {
        let grant = grant_in(&alice.consume_details(OFFER_URL).await.unwrap()["macaroon"]).unwrap();
        let header = BASE64_URL_SAFE_NO_PAD.decode(grant.split('.').next().unwrap()).unwrap();
        serde_json::from_slice::<Value>(&header).unwrap()["kid"].as_str().unwrap().to_owned()
    };
    let first = signing_key().await;
    scene.gateway.folder.succeed(&["rotate-key"]).await;
    scene.gateway.folder.succeed(&["rotate-key", "--activate"]).await;
    poll("the new key to sign", async || (signing_key().await != first).then_some(())).await;
    exchange(&scene.offerer, &relation, "old grant").await;
    assert_eq!(scene.consumer.counts(), ONE_UNBROKEN_CONNECTION);
}

#[tokio::test]
async fn a_changed_advertise_reaches_connected_consumers() {
    let scene = Scene::start("").await;
    let ((saas, relation), gateway) = (scene.relate().await, &scene.gateway);
    until("the updater", || {
        !scene.offerer.history().calls_named("CrossController.ControllerInfo").is_empty()
    })
    .await;
    gateway.routes.add("new.test:17070", gateway.bound("127.0.0.1:0").unwrap());
    gateway.folder.edit(|config| {
        config["controllers"]["prod"]["advertise"] = "new.test:17070".into();
        config["controllers"]["prod"]["aliases"] = "prod.test:17070".into();
    });
    until("the new address", || saas.controller().unwrap().addresses == ["new.test:17070"]).await;
    exchange(&scene.offerer, &relation, "moved").await;
    assert_unharmed(&scene.consumer);
}

#[tokio::test]
async fn a_removed_address_is_warned_of_until_another_is_added() {
    let gateway = &Scene::start("").await.gateway;
    let warnings_with = async |addresses: &[&str]| {
        let list = toml_edit::Array::from_iter(addresses.iter().copied());
        gateway.folder.edit(|config| config["controllers"]["prod"]["advertise"] = toml_edit::value(list));
        gateway.reload().await.unwrap();
        gateway.status().await["warnings"].to_string()
    };
    assert!(!warnings_with(&["prod.test:17070", "old.test:17070"]).await.contains("aliases"));
    let warnings = warnings_with(&["prod.test:17070"]).await;
    assert!(warnings.contains("old.test:17070") && warnings.contains("`aliases`"), "{warnings}");
    assert_eq!(gateway.log().iter().filter(|line| line.to_string().contains("`aliases`")).count(), 1);
    assert!(!warnings_with(&["prod.test:17070", "new.test:17070"]).await.contains("aliases"));
}

#[tokio::test]
async fn a_file_that_hangs_stops_neither_traffic_nor_the_exit() {
    use rustix::fs::{CWD, Mode, OFlags};
    let mut scene = Scene::start("").await;
    let ((_saas, relation), folder) = (scene.relate().await, &scene.gateway.folder);
    let (pipe, ca) = (folder.path("pipe"), folder.path("keys/ca.pem"));
    rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    fs::rename(pipe, &ca).unwrap();
    // This opens only once the gateway is reading, and then keeps it waiting.
    let open =
        || rustix::fs::open(&ca, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok();
    let _writer = eventually("the gateway to read the file", open).await.unwrap();

    exchange(&scene.offerer, &relation, "meanwhile").await;
    scene.gateway.signal(rustix::process::Signal::TERM);
    assert!(eventually("the exit", || scene.gateway.process.try_wait().unwrap()).await.unwrap().success());
}
