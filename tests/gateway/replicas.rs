//! Stopping a gateway, and running two.

use std::net::SocketAddr;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::harness::*;

/// Stands in front of `target`, and holds its answers back while the switch is false.
async fn valve(target: SocketAddr) -> (SocketAddr, watch::Sender<bool>) {
    let (listener, (switch, is_open)) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::channel(true));
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let (mut from_near, mut to_near) = near.into_split();
            let (mut from_far, mut to_far) = TcpStream::connect(target).await.unwrap().into_split();
            let (mut is_open, mut buffer) = (is_open.clone(), [0; 4096]);
            tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
            tokio::spawn(async move {
                while let Ok(length @ 1..) = from_far.read(&mut buffer).await
                    && is_open.wait_for(|&is_open| is_open).await.is_ok()
                    && to_near.write_all(&buffer[..length]).await.is_ok()
                {}
            });
        }
    });
    (address, switch)
}

fn watch_offer(offerer: &Offerer, macaroons: Value) -> Value {
    json!({"args": [{"offer-uuid": offerer.world().offers[0].uuid, "macaroons": macaroons, "bakery-version": 3}]})
}

/// Offers an expired macaroon, and returns the controller's challenge.
async fn challenge(offerer: &Offerer, connection: &Connection, details: &Value) -> Value {
    offerer.expire_macaroons();
    let params = watch_offer(offerer, json!([details["macaroon"]]));
    let fault = connection.call_one("CrossModelRelations", "WatchOfferStatus", params).await.unwrap_err();
    assert_eq!(fault.code, Fault::DISCHARGE_REQUIRED);
    fault.info["bakery-macaroon"].clone()
}

async fn connect(offerer: &Offerer, gateway: &Gateway) -> Result<Connection, Fault> {
    gateway.remote("prod").anonymous(Some(&offerer.world().offers[0].model_uuid)).await
}

#[tokio::test]
async fn a_drain_stops_readiness_then_calls_then_discharges() {
    let (offerer, workload) = (offerer(1), Server::workload(Port::ANY_ON_LOOPBACK, "hello").unwrap());
    let ((address, answers), service) =
        (valve(offerer.address(0)).await, Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    let rest = format!(
        "renew = false\n[services.db]\ntargets = '{}'\nadvertise = 'db.test:1'\nallow_from = '127.0.0.1'\nlisten = '{}'\n\
         [health]\ntimeout = '60s'\n[limits]\ndrain_timeout = '60s'",
        workload.address(),
        service.address(),
    );
    let config =
        controller("prod", &offerer, &rest).replace(&offerer.address(0).to_string(), &address.to_string());
    let mut gateway = Gateway::start(&config).await;
    let details = gateway.folder.grant("prod", OFFER_URL, &[]).await;
    let (idle, busy) =
        (connect(&offerer, &gateway).await.unwrap(), connect(&offerer, &gateway).await.unwrap());
    // A first call ties each connection to the controller.
    challenge(&offerer, &busy, &details).await;
    let challenge = challenge(&offerer, &idle, &details).await;
    // An open connection to a service keeps the gateway draining for as long as the test needs.
    let mut holder = TcpStream::connect(service.address()).await.unwrap();
    holder.read_u8().await.unwrap();

    answers.send_replace(false);
    let in_flight = busy.call(
        "CrossModelRelations",
        "WatchOfferStatus",
        watch_offer(&offerer, json!([details["macaroon"]])),
    );
    let stop = async {
        until("the call", || {
            offerer.history().calls_named("CrossModelRelations.WatchOfferStatus").len() == 3
        })
        .await;
        gateway.signal(Signal::TERM);
        gateway.await_route("/readyz", 503).await;
        until("the idle connection to close", || !idle.is_open()).await;
        assert!(busy.is_open() && connect(&offerer, &gateway).await.is_err());
        answers.send_replace(true);
    };
    let (answer, ()) = tokio::join!(in_flight, stop);
    assert_eq!(answer.unwrap()["results"][0]["error"]["code"], Fault::DISCHARGE_REQUIRED);
    assert_eq!((idle.closed().await, busy.closed().await), (1011, 1011));

    idle.discharge(&challenge, None).await.unwrap();
    assert_eq!(gateway.admin("/healthz").await.0, 200);
    assert!(gateway.folder.run(&["status"]).await.stdout.starts_with("cmr-gateway is draining"));
    drop(holder);
    assert!(eventually("the exit", || gateway.process.try_wait().unwrap()).await.unwrap().success());
}

#[tokio::test]
async fn a_drain_answers_a_caller_that_had_only_connected() {
    let mut scene = Scene::start("[limits]\nhandshake_timeout = '60s'\ndrain_timeout = '60s'").await;
    let remote = scene.gateway.remote("prod");
    let mut slow = remote.tls().await.unwrap();
    scene.gateway.signal(Signal::TERM);
    poll("the listener to close", async || remote.tcp().await.err()).await;

    slow.write_all(b"GET /offeraccess/publickey HTTP/1.1\r\nHost: prod.test\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    slow.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    assert!(eventually("the exit", || scene.gateway.process.try_wait().unwrap()).await.unwrap().success());
}

/// Two gateways with the same configuration, but for the admin port, and the same keys.
async fn pair(offerer: &Offerer) -> (Gateway, Gateway) {
    let config = controller("prod", offerer, "user_logins = true\nrenew = false");
    let (first, folder) = (Gateway::start(&config).await, Folder::empty());
    folder.configure(&format!("keys_dir = {:?}\n{config}", first.folder.path("keys")));
    folder.write("keys/ca.pem", &first.folder.read("keys/ca.pem"));
    (first, Gateway::start_in(folder, "info").await)
}

#[tokio::test]
async fn replicas_accept_each_others_grants_and_discharges() {
    let offerer = offerer(1);
    let (first, second) = pair(&offerer).await;
    for (one, other) in [(&first, &second), (&second, &first)] {
        let alice = one.remote("prod").user("alice", "alice-password").await.unwrap();
        let details = alice.consume_details(OFFER_URL).await.unwrap();
        let (at_one, at_other) =
            (connect(&offerer, one).await.unwrap(), connect(&offerer, other).await.unwrap());
        let renewed = at_one.discharge(&challenge(&offerer, &at_other, &details).await, None).await.unwrap();
        for connection in [at_one, at_other] {
            let params = watch_offer(&offerer, renewed.clone());
            connection.call_one("CrossModelRelations", "WatchOfferStatus", params).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_relation_moves_to_the_other_replica_when_its_own_stops() {
    let offerer = offerer(1);
    let (mut first, second) = pair(&offerer).await;
    let (consumer, details) = (first.consumer(), first.folder.grant("prod", OFFER_URL, &[]).await);
    let (_saas, relation) = relate(&offerer, &consumer, &details).await;
    second.add_routes(&first.routes);

    first.signal(Signal::TERM);
    assert!(eventually("the exit", || first.process.try_wait().unwrap()).await.unwrap().success());
    offerer.expire_macaroons();
    exchange(&offerer, &relation, "moved").await;
    assert_eq!(second.status().await["controllers"][0]["traffic"]["consumers"][0]["user"], "alice");
    assert_eq!(consumer.counts().updaters_ended, 0);
    assert_unharmed(&consumer);
}

#[tokio::test]
async fn a_killed_gateway_resets_its_callers_so_that_juju_sees_no_normal_close() {
    let offerer = offerer(1);
    let (gateway, _second) = pair(&offerer).await;
    let mut raw = raw::Raw::login(&gateway.remote("prod"), "/api").await.unwrap();
    gateway.signal(Signal::KILL);
    let error = raw.0.get_mut().read_u8().await.unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_normal_exit_writes_the_last_log_lines() {
    let gateway = Gateway::start(&controller("prod", &offerer(1), "")).await;
    gateway.signal(Signal::TERM);
    until("the last line", || !gateway.logged("stopped").is_empty()).await;
}

#[tokio::test]
async fn a_log_that_nobody_reads_costs_lines_and_holds_up_nothing() {
    let (offerer, port) = (offerer(1), Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    let folder = Folder::new(&controller("prod", &offerer, &format!("listen = '{}'", port.address()))).await;
    let (_unread, pipe) = std::io::pipe().unwrap();
    let mut command = folder.command(&["run"]);
    let mut process = command.stdout(pipe.try_clone().unwrap()).stderr(pipe).spawn().unwrap();
    let pid = Pid::from_raw(process.id().unwrap().cast_signed()).unwrap();
    poll("the start", async || (folder.run(&["status", "--ready"]).await.code == Some(0)).then_some(()))
        .await;

    // Each reload logs a line, and a line for each socket that it opens.
    let (config, admin) = (folder.read("cmr-gateway.toml"), folder.config()["admin"]["listen"].clone());
    let metrics = async || {
        let mut stream = TcpStream::connect(admin.as_str().unwrap()).await.unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n").await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        answer
    };
    let mut round = 0;
    poll("a dropped line", async || {
        round += 1;
        let ports: String = (1..=250).map(|n| format!("p{n} = '127.1.{}.{n}:0'\n", round % 250)).collect();
        let hub = "[hub]\nlisten = '127.0.0.2:0'\nadvertise = 'hub.test:443'\n[hub.sites.dc1.ports]";
        folder.write("cmr-gateway.toml", &format!("{config}\n{hub}\n{ports}"));
        kill_process(pid, Signal::HUP).unwrap();
        (!metrics().await.contains("cmr_gateway_log_lines_dropped_total 0\n")).then_some(())
    })
    .await;

    assert!(folder.run(&["status"]).await.stdout.contains("the log has lost"));
    let remote = Remote::at(port.address(), &folder.read("keys/ca.pem")).unwrap();
    remote.anonymous(None).await.unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    assert!(eventually("the exit", || process.try_wait().unwrap()).await.unwrap().success());
}
