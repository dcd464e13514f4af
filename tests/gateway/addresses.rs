//! Which of a controller's addresses the gateway uses: learning, DNS, proxies and failover.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::*;

const QUICK: &str = "[health]\ninterval = \"200ms\"\n";
const ALLOW_LOOPBACK: &str = "spaces.lo = { cidrs = [\"127.0.0.0/8\"], use = \"allow\" }\n";

async fn scene(offerer: Offerer, addresses: &[String], extra: &str) -> Scene {
    let gateway = Gateway::start(&controller_at("prod", &offerer, addresses, extra)).await;
    Scene { consumer: gateway.consumer(), offerer, gateway }
}

/// Waits for a state of the controller's part of the status.
async fn upstream(gateway: &Gateway, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
    let mut upstream = Value::Null;
    for _ in 0..1500 {
        upstream = gateway.status().await["controllers"][0]["upstream"].take();
        if condition(&upstream) {
            return upstream;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("gave up waiting for {what}: {upstream:#}");
}

fn candidates(upstream: &Value) -> impl Iterator<Item = &Value> {
    upstream["candidates"].as_array().unwrap().iter()
}

async fn refusal_of(scene: &Scene) -> String {
    scene.gateway.remote("prod").open("/api").await.err().unwrap().message
}

fn cache_of(offerer: &Offerer) -> String {
    format!("state/addresses-{}.json", offerer.uuid())
}

#[tokio::test]
async fn a_node_that_joins_is_learned_and_serves_alone_after_a_restart() {
    let offerer = offerer(2);
    let (first, second) = (offerer.address(0).to_string(), offerer.address(1).to_string());
    offerer.edit(|world| world.addresses.truncate(1));
    let mut scene = scene(offerer, &[first], ALLOW_LOOPBACK).await;
    let known =
        upstream(&scene.gateway, "the first list", |upstream| candidates(upstream).count() == 3).await;
    let verdicts: Vec<_> = candidates(&known).map(|found| found["reason"].as_str().unwrap()).collect();
    assert_eq!(verdicts, ["configured", "learned and not public", "cluster-internal name"]);

    until("the watcher", || !scene.offerer.history().calls_named("NotifyWatcher.Next").is_empty()).await;
    scene.offerer.edit(|world| world.addresses.push(vec![second.clone()]));
    let (folder, cache) = (scene.gateway.folder.clone(), cache_of(&scene.offerer));
    until("the cache", || folder.path(&cache).exists() && folder.read(&cache).contains(&second)).await;

    scene.gateway.process.kill().await.unwrap();
    scene.offerer.stop_node(0).await;
    scene.gateway = Gateway::start_in(folder, "info").await;
    scene.consumer = scene.gateway.consumer();
    scene.relate().await;
}

#[tokio::test]
async fn a_corrupt_cache_is_a_warning_and_is_replaced() {
    let offerer = offerer(1);
    let folder = Folder::new(&controller("prod", &offerer, "")).await;
    folder.write(&cache_of(&offerer), "{\"version\": 1, \"serv");
    let gateway = Gateway::start_in(folder.clone(), "info").await;
    let warns = |line: &Value| line["level"] == "WARN" && line.to_string().contains("corrupt");
    until("the warning", || gateway.log().iter().any(warns)).await;
    until("a new cache", || folder.read(&cache_of(&offerer)).contains("10.10.0.1")).await;
    upstream(&gateway, "the warning to go", |upstream| upstream["cache_warning"].is_null()).await;
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_is_a_warning_and_learning_goes_on() {
    let offerer = offerer(2);
    let config = controller_at("prod", &offerer, &[offerer.address(0).to_string()], ALLOW_LOOPBACK);
    let folder = Folder::new(&format!("state_dir = \"a-file/state\"\n{config}")).await;
    // Permissions would not stop root.
    folder.write("a-file", "");
    let gateway = Gateway::start_in(folder, "info").await;
    let says_so = |upstream: &Value| upstream["cache_warning"].to_string().contains("cannot write");
    upstream(&gateway, "the warning", says_so).await;
    offerer.stop_node(0).await;
    gateway.remote("prod").anonymous(None).await.unwrap();
}

#[tokio::test]
async fn the_last_answer_outlasts_a_dns_outage_but_not_the_names_removal() {
    let (dns, offerer) = (Dns::start().await, offerer(1));
    let name = format!("juju.test.:{}", offerer.address(0).port());
    dns.set("juju.test", &["127.0.0.1"]);
    let scene = scene(offerer, &[name], &dns.table()).await;
    let (_saas, relation) = scene.relate().await;

    for (count, outage) in [(1, Outage::ServerFailure), (2, Outage::Silent)] {
        dns.set_outage(Some(outage));
        until("the outage", || scene.gateway.logged("a name does not resolve").len() == count).await;
        scene.connect().await;
        dns.set_outage(None);
        until("its end", || scene.gateway.logged("a name resolves again").len() == count).await;
    }

    dns.set("juju.test", &[]);
    upstream(&scene.gateway, "the name to go", |upstream| upstream["candidates"][0]["verdict"] == "skipped")
        .await;
    assert!(refusal_of(&scene).await.contains("its name does not resolve"));
    exchange(&scene.offerer, &relation, "still connected").await;
    assert_eq!(scene.consumer.counts().restarts, 0);
    assert_eq!(dns.queries_for("controller-service.controller-prod.svc.cluster.local"), 0);
}

#[tokio::test]
async fn a_name_is_judged_anew_when_its_ttl_ends_and_not_before() {
    let (dns, offerer) = (Dns::start().await, offerer(1));
    let names = ["short", "long"].map(|name| format!("{name}.test:{}", offerer.address(0).port()));
    dns.set("short.test", &["127.0.0.1"]);
    dns.set_with_ttl("long.test", &["127.0.9.1"], 3600);
    let extra = format!("spaces.ha = {{ cidrs = [\"127.0.9.0/24\"], use = \"never\" }}\n{}", dns.table());
    let scene = scene(offerer, &names, &extra).await;
    scene.connect().await;

    dns.set("long.test", &["127.0.0.1"]);
    dns.set("short.test", &["127.0.9.2"]);
    let in_ha = |upstream: &Value| candidates(upstream).filter(|found| found["space"] == "ha").count() == 2;
    upstream(&scene.gateway, "the new answer", in_ha).await;
    assert!(refusal_of(&scene).await.contains("none of its addresses may be dialled"));
}

#[tokio::test]
async fn status_and_doctor_warn_of_a_node_that_is_not_dialled() {
    let offerer = offerer(2);
    let (first, second) = (offerer.address(0).to_string(), offerer.address(1).to_string());
    let Scene { gateway, offerer: _running, .. } = scene(offerer, &[first], QUICK).await;
    upstream(&gateway, "the nodes", |upstream| candidates(upstream).any(|found| found["address"] == second))
        .await;
    for command in ["status", "doctor"] {
        let said = gateway.folder.run(&[command]).await.stdout;
        let said = Vec::from_iter(said.split_whitespace()).join(" ");
        assert_eq!(said.matches("is not dialled").count(), 1, "{said}");
        assert!(said.contains(&format!("its node at 10.10.0.2:17070, {second} is")), "{said}");
    }
}

#[tokio::test]
async fn a_proxy_resolves_what_the_gateway_cannot_and_its_refusals_are_its_own() {
    let (dns, proxy, offerer) = (Dns::start().await, ConnectProxy::start(Some("gw:p@ss")).await, offerer(1));
    dns.set("proxy.test", &["127.0.0.1"]);
    let url = |credentials: &str| format!("http://{credentials}proxy.test:{}", proxy.address.port());
    let extra = format!("proxy = {:?}\n{QUICK}{}", url(""), dns.table());
    let scene = scene(offerer, &["hidden.test:17070".into()], &extra).await;

    for (credentials, error) in
        [("", "wants credentials"), ("gw:no@", "rejected the"), ("gw:p%40ss@", "HTTP 403")]
    {
        scene.gateway.folder.edit(|config| config["controllers"]["prod"]["proxy"] = url(credentials).into());
        scene.gateway.reload().await.unwrap();
        let says_so = |upstream: &Value| upstream["candidates"][0]["error"].to_string().contains(error);
        assert_eq!(upstream(&scene.gateway, error, says_so).await["candidates"][0]["failed_stage"], "proxy");
        let told = refusal_of(&scene).await;
        assert!(told.contains("the HTTP proxy refused the tunnel") && !told.contains(".test"), "{told}");
    }

    proxy.route("hidden.test:17070", scene.offerer.address(0));
    let details = scene.grant().await;
    scene.offerer.expire_macaroons();
    relate(&scene.offerer, &scene.consumer, &details).await;
    assert!(scene.offerer.history().discharges > 0);
    let seen = format!("{:?}{}", scene.gateway.log(), scene.gateway.status().await);
    assert!(!seen.contains("p@ss") && !seen.contains("p%40ss"));
}

#[tokio::test]
async fn a_proxy_is_asked_for_the_name_until_a_space_forbids_its_ip() {
    let (dns, proxy, offerer) = (Dns::start().await, ConnectProxy::start(None).await, offerer(1));
    dns.set("juju.test", &["127.0.0.9"]);
    proxy.route("juju.test:17070", offerer.address(0));
    let extra = format!("proxy = '{}'\n{QUICK}{}", proxy.address, dns.table());
    let scene = scene(offerer, &["juju.test:17070".into()], &extra).await;
    let _relation = scene.relate().await;

    let never: toml_edit::Value = "{ ha = { cidrs = ['127.0.0.9'], use = 'never' } }".parse().unwrap();
    scene.gateway.folder.edit(|config| config["controllers"]["prod"]["spaces"] = never.into());
    scene.gateway.reload().await.unwrap();
    assert!(refusal_of(&scene).await.contains("none of its addresses may be dialled"));
}

#[tokio::test]
async fn a_discharge_moves_on_from_a_node_that_still_counts_as_healthy() {
    for hangs in [false, true] {
        // So rare that no check notices.
        let scene = Scene::start("[health]\ninterval = \"1m\"\n").await;
        let details = scene.grant().await;
        let both =
            |upstream: &Value| candidates(upstream).filter(|found| found["health"] == "healthy").count() == 2;
        upstream(&scene.gateway, "both nodes", both).await;
        scene.offerer.stop_node(0).await;
        let _never_accepting =
            if hangs { Some(TcpListener::bind(scene.offerer.address(0)).await.unwrap()) } else { None };

        scene.offerer.expire_macaroons();
        scene.watch_offer(&details["macaroon"]).await.unwrap();
        let nodes: Vec<usize> =
            scene.offerer.history().calls_named("POST").iter().map(|call| call.node).collect();
        assert_eq!(nodes, [1]);
        let after = upstream(&scene.gateway, "the status", both).await;
        assert_eq!(after["best"], scene.offerer.address(0).to_string());
    }
}

/// A load balancer that says each caller is at `source`.
async fn balancer(gateway: SocketAddr, source: &'static str) -> (SocketAddr, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let task = tokio::spawn(async move {
        let (mut caller, _) = listener.accept().await.unwrap();
        let mut onward = TcpStream::connect(gateway).await.unwrap();
        onward.write_all(format!("PROXY TCP4 {source} 192.0.2.1 4000 17070\r\n").as_bytes()).await.unwrap();
        let _ = tokio::io::copy_bidirectional(&mut caller, &mut onward).await;
    });
    (address, AbortOnDropHandle::new(task))
}

#[tokio::test]
async fn proxy_headers_count_only_from_the_named_balancers() {
    for (balancers, source, passes) in [
        ("127.0.0.1/32", "198.51.100.7", true),
        ("127.0.0.1/32", "203.0.113.7", false),
        ("127.0.9.0/24", "198.51.100.7", false),
    ] {
        let extra = format!("proxy_protocol_from = [{balancers:?}]\nallow_from = [\"198.51.100.0/24\"]");
        let Scene { gateway, offerer: _offerer, .. } = Scene::start(&extra).await;
        let (front, _task) = balancer(gateway.bound("127.0.0.1:0").unwrap(), source).await;
        let outcome = Remote::at(front, &gateway.folder.read("keys/ca.pem")).unwrap().open("/api").await;
        assert_eq!(outcome.is_ok(), passes, "{source} through {balancers}: {:?}", outcome.err());
    }
}
