//! The admin routes, and `status`.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use base64::prelude::*;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

/// Returns the status code of a request with exactly these headers.
async fn ask(address: SocketAddr, request: &str, headers: &str) -> u16 {
    whole_answer(address, request, headers).await.split(' ').nth(1).unwrap().parse().unwrap()
}

async fn whole_answer(address: SocketAddr, request: &str, headers: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    stream.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn readiness_is_the_gateways_own_and_each_controller_has_another() {
    let Scene { offerer, gateway, .. } = Scene::start("[health]\ninterval = \"50ms\"").await;
    gateway.await_route("/readyz/prod", 200).await;
    assert!(gateway.folder.succeed(&["status"]).await.starts_with("cmr-gateway is healthy"));

    offerer.stop_node(0).await;
    offerer.stop_node(1).await;
    gateway.await_route("/readyz/prod", 503).await;
    for (route, code) in [("/healthz", 200), ("/readyz", 200), ("/readyz/other", 404), ("/other", 404)] {
        assert_eq!(gateway.admin(route).await.0, code, "{route}");
    }
    gateway.folder.succeed(&["status", "--ready"]).await;
    let output = gateway.folder.run(&["status"]).await;
    assert_eq!(output.code, Some(1));
    assert!(output.stdout.contains("problem: controller prod has no healthy address"), "{output:?}");
    assert!(output.stdout.contains("tcp: "), "{output:?}");
}

#[tokio::test]
async fn on_loopback_a_foreign_host_is_refused_and_nothing_can_be_written() {
    let gateway = Gateway::start("").await;
    let address = gateway.admin_address();
    for route in ["GET /", "GET /v1/status", "GET /metrics"] {
        assert_eq!(ask(address, route, "Host: localhost:17080").await, 200, "{route}");
        assert_eq!(ask(address, route, "Host: rebound.test:17080").await, 403, "{route}");
    }
    assert_eq!(ask(address, "POST /v1/status", "Host: localhost").await, 405);
}

#[tokio::test]
async fn head_has_no_body_and_other_methods_and_paths_are_refused() {
    let gateway = Gateway::start("").await;
    for (request, code, header, body) in [
        ("GET /healthz", 200, "content-type: text/plain; charset=utf-8", "ok\n"),
        ("HEAD /healthz", 200, "content-length: 3", ""),
        ("HEAD /", 200, "content-security-policy: default-src 'none'", ""),
        ("PUT /readyz/prod", 405, "allow: GET,HEAD", ""),
        ("GET /readyz/%ff", 404, "content-length: 19", "no such controller\n"),
        ("POST /readyz/", 404, "content-type: text/plain", "try /, /v1/status"),
    ] {
        let answer = whole_answer(gateway.admin_address(), request, "Host: localhost").await;
        let (head, found) = answer.split_once("\r\n\r\n").unwrap();
        for part in [&format!("HTTP/1.1 {code}"), header, "cache-control: no-store", "nosniff"] {
            assert!(head.contains(part), "{request}: no {part:?} in {head}");
        }
        assert!(found.starts_with(body) && found.is_empty() == body.is_empty(), "{request}: {found}");
    }
}

#[tokio::test]
async fn a_request_that_never_ends_is_dropped() {
    let gateway = Gateway::start("").await;
    let mut stream = TcpStream::connect(gateway.admin_address()).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nHost: loc").await.unwrap();
    let mut answer = Vec::new();
    tokio::time::timeout(std::time::Duration::from_secs(25), stream.read_to_end(&mut answer))
        .await
        .unwrap()
        .unwrap();
    assert!(!answer.starts_with(b"HTTP/1.1 200"));
}

#[tokio::test]
async fn off_loopback_the_status_needs_a_live_admin_token() {
    let gateway = Gateway::start("[admin]\nlisten = \"0.0.0.0:0\"").await;
    let (address, folder) = (gateway.admin_address(), &gateway.folder);
    let made = folder.run(&["token"]).await;
    let (token, id) = (made.stdout.trim(), made.stderr.split(' ').nth(1).unwrap());
    let bearer = format!("Host: gw.test\r\nAuthorization: Bearer {token}");
    let basic =
        format!("Host: gw.test\r\nAuthorization: Basic {}", BASE64_STANDARD.encode(format!(":{token}")));
    for route in ["GET /healthz", "GET /readyz", "GET /metrics"] {
        assert_eq!(ask(address, route, "Host: gw.test").await, 200, "{route}");
    }
    for route in ["GET /", "GET /v1/status"] {
        assert_eq!(ask(address, route, "Host: localhost").await, 401, "{route}");
        assert_eq!(
            (ask(address, route, &bearer).await, ask(address, route, &basic).await),
            (200, 200),
            "{route}"
        );
    }

    let (elsewhere, admin) = (Folder::empty(), format!("--admin={address}"));
    folder.succeed(&["status", &admin]).await;
    assert!(elsewhere.run(&["status", &admin]).await.stderr.contains("an admin token is required"));
    let unread = elsewhere.run(&["status", &admin, "--token-file=token"]).await;
    assert!(unread.code == Some(2) && unread.stderr.ends_with("; check the path\n"), "{unread:?}");
    elsewhere.write("token", &made.stdout);
    elsewhere.succeed(&["status", &admin, "--token-file=token"]).await;

    folder.succeed(&["revoke", "--id", id]).await;
    gateway.reload().await.unwrap();
    let output = elsewhere.run(&["status", &admin, "--token-file=token"]).await;
    assert!(output.code == Some(1) && output.stderr.contains("is revoked"), "{output:?}");
}

#[tokio::test]
async fn status_shows_addresses_consumers_and_refusals() {
    let scene = Scene::start("").await;
    let (gateway, label) = (&scene.gateway, "<b>shop</b>");
    let details = gateway.folder.grant("prod", OFFER_URL, &["--label", label]).await;
    let _related = relate(&scene.offerer, &scene.consumer, &details).await;
    scene.connect().await.call("Evil\u{1b}[2J<i>", "Call", json!({})).await.unwrap_err();
    let status = gateway.await_status("learned addresses", |s| s.to_string().contains("10.10.0.2")).await;

    let prod = &status["controllers"][0];
    let learned =
        prod["upstream"]["candidates"].as_array().unwrap().iter().find(|c| c["address"] == "10.10.0.2:17070");
    assert_eq!(learned.unwrap()["verdict"], "never");
    let consumer = &prod["traffic"]["consumers"][0];
    assert_eq!(
        [&consumer["label"], &consumer["user"], &consumer["offer"]],
        [label, "alice", &scene.offer().uuid]
    );
    assert_eq!(status["recent_refusals"][0]["reason"], "forbidden_method");
    let listener =
        status["listeners"].as_array().unwrap().iter().find(|l| l["role"] == "controller").unwrap();
    assert_eq!(listener["address"], gateway.bound("127.0.0.1:0").unwrap().to_string());

    let (tables, page) = (gateway.folder.run(&["status"]).await.stdout, gateway.admin("/").await.1);
    for text in ["never dialled", consumer["grant"].as_str().unwrap(), "Evil\\u{1b}[2J"] {
        assert!(tables.contains(text) && page.contains(text), "{text}\n{tables}");
    }
    assert!(tables.contains(label) && page.contains("&lt;b&gt;shop"));
    assert!(!page.contains("<b>") && !page.contains("<i>") && !(tables + &page).contains('\u{1b}'));
}

#[tokio::test]
async fn status_asks_every_replica_and_fails_if_one_is_gone() {
    let (alive, gone) = (Gateway::start("").await, Port::reserve(Port::ANY_ON_LOOPBACK).unwrap());
    let [first, second] = [alive.admin_address(), gone.address()].map(|address| format!("--admin={address}"));
    let output = Folder::empty().run(&["status", "--json", &first, &second]).await;
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!((output.code, &report["healthy"]), (Some(1), &json!(false)));
    assert_eq!(report["gateways"][0]["status"]["gateway_id"], alive.status().await["gateway_id"]);
    assert_eq!(
        (&report["gateways"][0]["problems"], &report["gateways"][1]["status"]),
        (&json!([]), &Value::Null)
    );
    assert_eq!(Folder::empty().run(&["status", "--ready", &second]).await.code, Some(1));
}

#[tokio::test]
async fn the_metrics_are_those_documented_and_count_exactly() {
    let scene = Scene::start("").await;
    let _related = scene.relate().await;
    let connection = scene.connect().await;
    for index in 0..50 {
        connection.call("Client", &format!("Method{index}"), json!({})).await.unwrap_err();
    }
    scene.gateway.await_route("/readyz/prod", 200).await;
    let metrics = scene.gateway.admin("/metrics").await.1;
    for line in [
        r#"cmr_gateway_refusals_total{at="prod",reason="forbidden_method"} 50"#,
        r#"cmr_gateway_controller_healthy{controller="prod"} 1"#,
        "cmr_gateway_ready 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line}\n{metrics}");
    }
    assert!(scene.gateway.logged("refused").len() < 50, "the log is not paced");

    let served =
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE cmr_gateway_")?.split(' ').next());
    let section = include_str!("../../docs/reference/monitoring.md")
        .split("\n## ")
        .find(|s| s.starts_with("Metrics"))
        .unwrap();
    let cells =
        section.lines().filter(|line| line.starts_with("| `")).filter_map(|row| row.split('|').nth(1));
    let documented = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    assert_eq!(BTreeSet::from_iter(served), BTreeSet::from_iter(documented));
}
