//! What passes over a link, and what does not.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use toml_edit::{Array, value};

use super::*;

#[tokio::test]
async fn a_relation_and_its_discharges_cross_a_link() {
    let federation = Federation::start().await;
    let consumer = consumer(&federation.routes);
    let (saas, relation) = federation.relate(&consumer).await;
    federation.offerer.expire_macaroons();
    exchange(&federation.offerer, &relation, &"long ".repeat(100_000)).await;
    until("a discharge", || consumer.counts().discharges > 0).await;
    assert_eq!(saas.controller().unwrap().ca_pem(), federation.site.folder.read("keys/ca.pem"));
    assert_eq!(consumer.counts().restarts, 0);
    assert_unharmed(&consumer);
}

#[tokio::test]
async fn a_service_sees_half_closes_and_a_broken_link_is_a_reset() {
    let mut federation = Federation::start().await;
    let (mut stream, mut echoed) = (federation.call_from("127.0.0.1").await.unwrap(), String::new());
    stream.write_all(b"last").await.unwrap();
    stream.shutdown().await.unwrap();
    stream.read_to_string(&mut echoed).await.unwrap();
    assert_eq!(echoed, "last");

    let held = federation.call_from("127.0.0.1").await.unwrap();
    federation.site.process.kill().await.unwrap();
    assert_reset(held).await;
    assert!(federation.call_from("127.0.0.1").await.is_none());
    federation.hub.refusal("link_down").await;
}

#[tokio::test]
async fn allow_from_and_limits_judge_the_caller_and_not_the_hub() {
    let federation = Federation::start().await;
    let site = &federation.site;
    site.folder.edit(|config| {
        config["services"]["pg"]["allow_from"] = value(Array::from_iter(["127.0.0.8/31"]));
        config["controllers"]["prod"]["allow_from"] = value(Array::from_iter(["127.0.0.8/31"]));
        config["limits"]["max_connections_per_source"] = value(2);
    });
    site.reload().await.unwrap();

    assert!(federation.call_from("127.0.0.7").await.is_none());
    assert_eq!(site.refusal("allow_from").await["source"], "127.0.0.7");
    let _held =
        [federation.call_from("127.0.0.8").await.unwrap(), federation.call_from("127.0.0.8").await.unwrap()];
    assert!(federation.call_from("127.0.0.8").await.is_none());
    assert_eq!(site.refusal("max_connections_per_source").await["source"], "127.0.0.8");
    assert!(federation.call_from("127.0.0.9").await.is_some());

    assert!(call("127.0.0.6", federation.hub.bound(PROD).unwrap()).await.is_none());
    let is_controllers = |line: &Value| line["at"] == "prod" && line["source"] == "127.0.0.6";
    until("the controller's refusal", || site.logged("refused").iter().any(is_controllers)).await;
}

#[tokio::test]
async fn a_hub_reaches_only_what_lists_its_link() {
    let federation = Federation::start().await;
    federation.site.folder.edit(|config| {
        config["services"]["pg"]["listen"] = value("127.0.0.1:0");
        config["services"]["pg"].as_table_mut().unwrap().remove("links");
    });
    federation.site.reload().await.unwrap();
    assert!(call("127.0.0.1", federation.site.bound("127.0.0.1:0").unwrap()).await.is_some());
    assert!(federation.call_from("127.0.0.1").await.is_none());
    federation.site.refusal("not_linked").await;
    federation.hub.refusal("link_declined").await;
}

#[tokio::test]
async fn a_port_that_the_site_does_not_serve_is_a_problem_before_anyone_calls() {
    let Federation { hub, site, .. } = &Federation::start().await;
    hub.folder.succeed(&["status"]).await;
    let (served, is_unserved) =
        (site.folder.config(), |s: &Value| s["hub"]["sites"][0]["ports"][0]["unserved"] == true);
    site.folder.edit(|config| drop(config.remove("services")));
    site.reload().await.unwrap();
    await_status(hub, "the unserved port", is_unserved).await;
    let output = hub.folder.run(&["status"]).await;
    assert!(output.code == Some(1) && output.stdout.contains("site dc1 does not serve pg"), "{output:?}");
    assert!(hub.admin("/metrics").await.1.contains("site_unserved_ports{site=\"dc1\"} 1"));

    site.folder.edit(|config| *config = served);
    site.reload().await.unwrap();
    await_status(hub, "the port to be served", |status| !is_unserved(status)).await;
    hub.folder.succeed(&["status"]).await;
}

#[tokio::test]
async fn one_gateway_is_a_hub_of_two_sites_a_site_and_a_plain_gateway() {
    let Federation { hub: outer, site: middle, offerer: own, _workload, routes, _hub_port } =
        Federation::start().await;
    let port = reserve();
    let added = format!(
        "[hub]\nlisten = \"{0}\"\nadvertise = [\"{0}\"]\n\
         sites.east.ports.east = \"127.0.0.4:0\"\nsites.west.ports.west = \"127.0.0.5:0\"\n",
        port.address()
    );
    middle.folder.edit(|config| config["controllers"]["prod"]["listen"] = value("127.0.0.1:0"));
    middle.folder.configure(&(middle.folder.config().to_string() + &added));
    middle.reload().await.unwrap();

    let (through_hubs, mut inner) = (consumer(&routes), Vec::new());
    for (name, listen) in [("east", "127.0.0.4:0"), ("west", "127.0.0.5:0")] {
        let offerer = offerer(1);
        let folder = site_of(&middle, name, &controller(name, &offerer, LINKED)).await;
        let site = Gateway::start_in(folder, "info").await;
        routes.add(&format!("{name}.test:17070"), middle.bound(listen).unwrap());
        let related = relate(&offerer, &through_hubs, &site.folder.grant(name, OFFER_URL, &[]).await).await;
        inner.push((offerer, related, site));
    }
    let details = middle.folder.grant("prod", OFFER_URL, &[]).await;
    middle.add_routes(&middle.routes);
    relate(&own, &through_hubs, &details).await;
    relate(&own, &middle.consumer(), &details).await;
    for (offerer, (_, relation), _) in &inner {
        exchange(offerer, relation, "again").await;
        assert_eq!(offerer.history().relations.len(), 1);
    }
    assert_eq!(outer.logged("link up").len(), 1);
}

#[tokio::test]
async fn a_site_links_through_a_connect_proxy() {
    let (port, offerer, proxy) = (reserve(), offerer(1), ConnectProxy::start(Some("user:secret")).await);
    proxy.route("hub.test:443", port.address());
    let hub = Gateway::start(&hub_table(&port, &["hub.test:443".into()])).await;
    let key = format!("proxy = \"http://user:secret@{}\"\n", proxy.address);
    let folder = site_of(&hub, "dc1", &(key + &controller("prod", &offerer, LINKED))).await;
    let site = Gateway::start_in(folder, "info").await;

    hub.routes.add("prod.test:17070", hub.bound(PROD).unwrap());
    relate(&offerer, &hub.consumer(), &site.folder.grant("prod", OFFER_URL, &[]).await).await;
}

/// The hub copies a caller's bytes unchanged, so what a tap in front of its port records is what it sees.
#[tokio::test]
async fn the_hub_sees_only_ciphertext_of_controller_traffic() {
    const MARKER: &str = "a-value-that-only-the-two-ends-may-read";
    let federation = Federation::start().await;
    let (hub, offerer) = (&federation.hub, &federation.offerer);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let has_seen = |text: &str| memchr::memmem::find(&seen.lock(), text.as_bytes()).is_some();

    let routes = Routes::default();
    routes.add("prod.test:17070", tap(hub.bound(PROD).unwrap(), seen.clone()).await);
    let consumer = consumer(&routes);
    let (_, relation) = federation.relate(&consumer).await;
    offerer.expire_macaroons();
    exchange(offerer, &relation, &MARKER.repeat(1000)).await;
    until("a discharge", || consumer.counts().discharges > 0).await;
    assert!(seen.lock().len() > 2000 * MARKER.len());
    for text in [MARKER, relation.token(), "macaroon", "Login", "HTTP/1.1"] {
        assert!(!has_seen(text), "{text}");
    }

    // The session that hides them is the site's: the hub's own keys could not have made it.
    let trusting_hub = Remote::at(hub.bound(PROD).unwrap(), &hub.folder.read("keys/ca.pem")).unwrap();
    assert!(trusting_hub.open("/api").await.is_err());

    // The tap does show what is sent in the clear.
    call("127.0.0.1", tap(hub.bound(PG).unwrap(), seen.clone()).await).await.unwrap();
    assert!(has_seen("hello"));
}

async fn tap(to: SocketAddr, seen: Arc<Mutex<Vec<u8>>>) -> SocketAddr {
    async fn record(
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        seen: Arc<Mutex<Vec<u8>>>,
    ) -> std::io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = from.read(&mut buffer).await? {
            seen.lock().extend(&buffer[..count]);
            to.write_all(&buffer[..count]).await?;
        }
        Ok(())
    }

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let (near, far) = (near.into_split(), TcpStream::connect(to).await.unwrap().into_split());
            tokio::spawn(record(near.0, far.1, seen.clone()));
            tokio::spawn(record(far.0, near.1, seen.clone()));
        }
    });
    address
}
