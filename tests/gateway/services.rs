//! Services: which target a caller gets, and what reloads and `doctor` make of them.

use std::io::ErrorKind;
use std::net::SocketAddr;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::*;

const PODS: &str = "pg-endpoints.db.svc.cluster.local";
const LISTEN: &str = "127.0.0.1:0";

fn service(dns: &Dns, target: &str, extra: &str) -> String {
    format!(
        "{}[health]\ninterval = \"100ms\"\n[services.pg]\ntargets = [\"{target}\"]\nlisten = \"{LISTEN}\"\n\
         advertise = \"pg.test:5432\"\nallow_from = [\"127.0.0.1\"]\n{extra}\n",
        dns.table()
    )
}

/// Pods on one port, each of which greets with its IP.
fn pods<const N: usize>(ips: [&str; N]) -> ([Server; N], u16) {
    let mut port = 0;
    let pods = ips.map(|ip| {
        let pod = Server::workload(SocketAddr::new(ip.parse().unwrap(), port), ip).unwrap();
        port = pod.address().port();
        pod
    });
    (pods, port)
}

struct Caller {
    stream: BufReader<TcpStream>,
    pod: String,
}

impl Caller {
    async fn to(gateway: &Gateway) -> Self {
        Self::saying(gateway, "").await.unwrap()
    }

    /// A caller that is turned away is reset, perhaps before it has seen its connection open.
    async fn saying(gateway: &Gateway, first: &str) -> Result<Self, ErrorKind> {
        let call = async {
            let mut stream = BufReader::new(TcpStream::connect(gateway.bound(LISTEN).unwrap()).await?);
            stream.write_all(first.as_bytes()).await?;
            let mut line = String::new();
            stream.read_line(&mut line).await?;
            std::io::Result::Ok(Self { stream, pod: line.trim().to_owned() })
        };
        call.await.map_err(|error| error.kind())
    }

    async fn is_reset(gateway: &Gateway, first: &str) -> bool {
        matches!(Self::saying(gateway, first).await, Err(ErrorKind::ConnectionReset))
    }

    async fn is_served(&mut self) -> bool {
        self.stream.write_u8(7).await.is_ok() && self.stream.read_u8().await.is_ok()
    }
}

/// Waits until the status lists exactly these targets, each as its state and its connections.
async fn targets_become(gateway: &Gateway, expected: &[&str]) {
    let mut seen = Vec::new();
    for _ in 0..1500 {
        let status = gateway.status().await;
        let row = |target: &Value| format!("{} {}", target["state"].as_str().unwrap(), target["connections"]);
        seen = status["services"][0]["targets"].as_array().unwrap().iter().map(row).collect();
        if seen == expected {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("the targets are {seen:?}, not {expected:?}");
}

#[tokio::test]
async fn a_headless_name_follows_its_pods() {
    let (dns, ([first, _second], port)) = (Dns::start().await, pods(["127.6.0.1", "127.6.0.2"]));
    let gateway = Gateway::start(&service(&dns, &format!("{PODS}:{port}"), "")).await;
    assert!(Caller::is_reset(&gateway, "").await);
    targets_become(&gateway, &["unresolved 0"]).await;

    dns.set(PODS, &["127.6.0.1"]);
    targets_become(&gateway, &["healthy 0"]).await;
    let mut early = Caller::to(&gateway).await;
    dns.set(PODS, &["127.6.0.2", "127.6.0.3"]);
    targets_become(&gateway, &["healthy 0", "unhealthy 0"]).await;
    assert!(early.is_served().await);
    assert_eq!((&*early.pod, &*Caller::to(&gateway).await.pod), ("127.6.0.1", "127.6.0.2"));

    first.stop().await;
    assert!(!early.is_served().await);
}

#[tokio::test]
async fn callers_go_to_the_least_busy_pod_and_past_a_dead_one() {
    let ips = ["127.6.1.1", "127.6.1.2"];
    let (dns, ([first, _second], port)) = (Dns::start().await, pods(ips));
    dns.set(PODS, &ips);
    let gateway = Gateway::start(&service(&dns, &format!("{PODS}:{port}"), "")).await;
    targets_become(&gateway, &["healthy 0", "healthy 0"]).await;
    let mut callers = Vec::new();
    for _ in 0..4 {
        callers.push(Caller::to(&gateway).await);
    }
    callers.retain(|caller| caller.pod == ips[1]);
    targets_become(&gateway, &["healthy 0", "healthy 2"]).await;
    let refilled = [Caller::to(&gateway).await, Caller::to(&gateway).await];
    assert!(refilled.iter().all(|caller| caller.pod == ips[0]));

    first.stop().await;
    assert_eq!(Caller::to(&gateway).await.pod, ips[1]);
    assert_eq!(gateway.status().await["services"][0]["failures_total"], 0);
}

#[tokio::test]
async fn a_name_that_resolves_to_the_unspecified_address_is_not_dialled() {
    // Dialling it would reach this pod.
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.0.0.1"]));
    dns.set(PODS, &["0.0.0.0"]);
    let gateway = Gateway::start(&service(&dns, &format!("{PODS}:{port}"), "")).await;
    targets_become(&gateway, &["refused 0"]).await;
    assert!(Caller::is_reset(&gateway, "").await);
    gateway.refusal("no_target").await;
}

#[tokio::test]
async fn a_reload_keeps_connections_until_it_forbids_them() {
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.6.2.1", "127.6.2.2"]));
    let gateway = Gateway::start(&service(&dns, &format!("127.6.2.1:{port}"), "")).await;
    let mut old = Caller::to(&gateway).await;
    let moved = service(&dns, &format!("127.6.2.2:{port}"), "");
    gateway.folder.configure(&moved);
    gateway.reload().await.unwrap();
    assert!(old.is_served().await);
    assert_eq!((&*old.pod, &*Caller::to(&gateway).await.pod), ("127.6.2.1", "127.6.2.2"));

    gateway.folder.configure(&moved.replace(r#"["127.0.0.1"]"#, r#"["127.0.0.9"]"#));
    gateway.reload().await.unwrap();
    assert_eq!(old.stream.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(gateway.status().await["services"][0]["connections"], 0);
}

#[tokio::test]
async fn allow_from_judges_the_caller_that_a_load_balancer_names() {
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.6.3.1"]));
    let config = service(&dns, &format!("127.6.3.1:{port}"), r#"proxy_protocol_from = ["127.0.0.1"]"#);
    let gateway = Gateway::start(&config).await;
    let mut allowed = Caller::saying(&gateway, "PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n!").await.unwrap();
    assert_eq!(allowed.stream.read_u8().await.unwrap(), b'!');
    assert!(Caller::is_reset(&gateway, "PROXY TCP4 198.51.100.7 127.0.0.1 1 2\r\n").await);
    assert_eq!(gateway.refusal("allow_from").await["source"], "198.51.100.7");
}

#[tokio::test]
async fn health_checks_are_no_refusals_and_no_way_around_allow_from() {
    const LOCAL: &str = "\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.6.5.1"]));
    for (balancers, headers) in
        [("[]", &[""][..]), ("['127.0.0.1']", &["", LOCAL, "PROXY TCP4 127.0.0.1 127.0.0.1 OWN 2\r\n"])]
    {
        let config =
            service(&dns, &format!("127.6.5.1:{port}"), &format!("proxy_protocol_from = {balancers}"));
        let gateway = Gateway::start(&config.replace(r#"["127.0.0.1"]"#, r#"["127.0.0.9"]"#)).await;
        for header in headers {
            let mut check = TcpStream::connect(gateway.bound(LISTEN).unwrap()).await.unwrap();
            let header = header.replace("OWN", &check.local_addr().unwrap().port().to_string());
            check.write_all(header.as_bytes()).await.unwrap();
            check.shutdown().await.unwrap();
            assert_eq!(check.read(&mut [0]).await.unwrap(), 0);
        }
        assert!(gateway.refusal_counts().await.is_empty());
        let header = if headers.contains(&LOCAL) { LOCAL } else { "" };
        assert!(Caller::is_reset(&gateway, header).await);
        assert!(Caller::is_reset(&gateway, &format!("{header}select 1")).await);
        assert_eq!(gateway.refusal_counts().await["allow_from"], 2);
    }
}

#[tokio::test]
async fn a_drain_serves_new_callers_and_does_not_wait_for_them() {
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.6.6.1"]));
    let config = service(&dns, &format!("127.6.6.1:{port}"), "[limits]\ndrain_timeout = '10m'");
    let mut gateway = Gateway::start(&config).await;
    let earlier = Caller::to(&gateway).await;
    gateway.signal(rustix::process::Signal::TERM);
    until("the drain", || !gateway.logged("draining").is_empty()).await;
    let mut later = Caller::to(&gateway).await;
    assert!(later.is_served().await);
    drop(earlier);
    assert!(eventually("the exit", || gateway.process.try_wait().unwrap()).await.unwrap().success());
    assert_eq!(later.stream.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn doctor_tells_a_placeholder_port_from_a_dead_application() {
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.6.4.1"]));
    dns.set("pg.db.svc.cluster.local", &["127.6.4.100"]);
    let folder = Folder::new(&service(&dns, &format!("pg.db.svc.cluster.local:{port}"), "")).await;
    let down = folder.run(&["doctor"]).await;
    assert!(down.code == Some(1) && down.stdout.contains("lists no pods"), "{down:?}");

    dns.set(PODS, &["127.6.4.1"]);
    let placeholder = folder.run(&["doctor", "--json"]).await;
    let says = |words: &str| placeholder.stdout.contains(words);
    assert!(says("\"placeholder_port\"") && says(&format!("{PODS}:{port}")), "{placeholder:?}");
}

#[tokio::test]
async fn a_workload_connection_is_audited_even_when_a_reload_closes_it() {
    let (dns, (_pods, port)) = (Dns::start().await, pods(["127.6.7.1"]));
    let gateway = Gateway::start(&service(&dns, &format!("127.6.7.1:{port}"), "")).await;
    let mut caller = Caller::to(&gateway).await;
    assert!(caller.is_served().await);
    gateway.folder.configure(&dns.table());
    gateway.reload().await.unwrap();
    let line = eventually("the audit line", || gateway.logged("workload connection").pop()).await.unwrap();
    for (field, expected) in [("target", "audit::workload"), ("source", "127.0.0.1"), ("host", "127.6.7.1")] {
        assert_eq!(line[field], expected, "{line}");
    }
    assert!(
        line["port"] == port && line["bytes_in"] == 1 && line["bytes_out"] == caller.pod.len() + 2,
        "{line}"
    );
}

#[tokio::test]
async fn idle_admin_connections_make_way_for_a_health_check() {
    let (gateway, mut idle) = (Gateway::start("").await, Vec::new());
    for _ in 0..100 {
        idle.push(TcpStream::connect(gateway.admin_address()).await.unwrap());
    }
    assert_eq!(gateway.admin("/healthz").await.0, 200);
    gateway.refusal("admin_busy").await;
    assert!(idle[0].read_u8().await.is_err());
}
