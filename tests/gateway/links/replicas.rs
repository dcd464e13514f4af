//! More than one hub, and more than one site.

use rustix::process::Signal;

use super::*;

/// A folder that shares the keys and invitation of `original`.
fn twin(original: &Folder, config: &str) -> Folder {
    let folder = Folder::empty();
    for shared in ["keys", "public.invite"] {
        std::os::unix::fs::symlink(original.path(shared), folder.path(shared)).unwrap();
    }
    folder.configure(config);
    folder
}

#[tokio::test]
async fn a_relation_outlives_one_of_two_hubs_and_one_of_two_sites() {
    let (ports, offerer) = ([reserve(), reserve()], offerer(1));
    let advertise = ports.each_ref().map(|port| port.address().to_string());
    let mut hub = Gateway::start(&hub_table(&ports[0], &advertise)).await;
    let other_hub = Gateway::start_in(twin(&hub.folder, &hub_table(&ports[1], &advertise)), "info").await;
    let table = controller("prod", &offerer, LINKED);
    let site = Gateway::start_in(site_of(&hub, "dc1", &table).await, "info").await;

    let routes = Routes::default();
    routes.add("prod.test:17070", hub.bound(PROD).unwrap());
    let consumer = consumer(&routes);
    let (_, relation) = relate(&offerer, &consumer, &site.folder.grant("prod", OFFER_URL, &[]).await).await;
    let folder = twin(&site.folder, &format!("links.public.invitation = \"public.invite\"\n{table}"));
    let _other_site = Gateway::start_in(folder, "info").await;
    await_links(&hub, 2).await;
    await_links(&other_hub, 2).await;
    routes.add("prod.test:17070", other_hub.bound(PROD).unwrap());

    let remote =
        Remote::new(&routes, vec!["prod.test:17070".into()], &site.folder.read("keys/ca.pem")).unwrap();
    site.signal(Signal::TERM);
    await_links(&hub, 1).await;
    exchange(&offerer, &relation, "one site").await;
    hub.process.kill().await.unwrap();
    offerer.expire_macaroons();
    exchange(&offerer, &relation, "one hub").await;
    remote.anonymous(None).await.unwrap();
    assert_unharmed(&consumer);
}

#[tokio::test]
async fn a_stopping_site_gets_its_close_frames_through() {
    let Federation { site, routes, .. } = &Federation::start().await;
    let remote = Remote::new(routes, vec!["prod.test:17070".into()], &site.folder.read("keys/ca.pem"));
    let connection = remote.unwrap().anonymous(None).await.unwrap();
    site.signal(Signal::TERM);
    assert_eq!(connection.closed().await, 1011);
}

#[tokio::test]
async fn a_site_follows_the_hubs_name_without_cutting_callers_off() {
    let (offerer, workload, old_port) = (offerer(1), workload(), reserve());
    let number = old_port.address().port();
    let new_port = Port::reserve(([127, 0, 0, 9], number).into()).unwrap();
    let advertise = [format!("hub.test:{number}")];
    let old = Gateway::start(&hub_table(&old_port, &advertise)).await;
    let new = Gateway::start_in(twin(&old.folder, &hub_table(&new_port, &advertise)), "info").await;
    let dns = Dns::start().await;
    dns.set("hub.test", &["127.0.0.1"]);
    let site =
        Gateway::start_in(site_of(&old, "dc1", &(targets(&offerer, &workload) + &dns.table())).await, "info")
            .await;
    await_links(&old, 1).await;
    let mut held = call("127.0.0.1", old.bound(PG).unwrap()).await.unwrap();

    dns.set("hub.test", &["127.0.0.9"]);
    await_links(&new, 1).await;
    assert_echoes(&mut held).await;
    drop(held);
    await_links(&old, 0).await;
    assert_eq!(site.status().await["links"][0]["hubs"].as_array().unwrap().len(), 1);

    dns.set("hub.test", &["127.0.0.1", "127.0.0.9"]);
    await_links(&old, 1).await;
    assert_eq!(new.logged("link up").len(), 1);
}

/// Stops a hub or a site while a consumer holds a challenge, and a service's caller prolongs the drain.
async fn discharge_during_drain(stop_hub: bool) {
    let (ports, offerer, workload) = ([reserve(), reserve()], offerer(1), workload());
    let advertise = ports.each_ref().map(|port| port.address().to_string());
    let limits = "[limits]\ndrain_timeout = '60s'\nhandshake_timeout = '60s'\n";
    let hub = Gateway::start(&(hub_table(&ports[0], &advertise) + limits)).await;
    let other_hub = Gateway::start_in(twin(&hub.folder, &hub_table(&ports[1], &advertise)), "info").await;
    let config = targets(&offerer, &workload) + limits;
    let site = Gateway::start_in(site_of(&hub, "dc1", &config).await, "info").await;
    await_links(&hub, 1).await;
    await_links(&other_hub, 1).await;
    let details = site.folder.grant("prod", OFFER_URL, &[]).await;
    let routes = Routes::default();
    routes.add("prod.test:17070", hub.bound(PROD).unwrap());
    let remote =
        Remote::new(&routes, vec!["prod.test:17070".into()], &site.folder.read("keys/ca.pem")).unwrap();
    let model = offerer.world().offers[0].model_uuid.clone();

    let connection = remote.anonymous(Some(&model)).await.unwrap();
    offerer.expire_macaroons();
    let params = serde_json::json!({"args": [raw::offer_item(&details)]});
    let fault = connection.call_one("CrossModelRelations", "WatchOfferStatus", params).await.unwrap_err();
    let mut held = call("127.0.0.1", hub.bound(PG).unwrap()).await.unwrap();
    let mut slow = remote.tls().await.unwrap();

    let (mut stopping, _staying) = if stop_hub { (hub, site) } else { (site, hub) };
    stopping.signal(Signal::TERM);
    // 1006 is a reset here. Juju would take 1000 for the end of its work.
    assert_eq!(connection.closed().await, if stop_hub { 1006 } else { 1011 });
    connection.discharge(&fault.info["bakery-macaroon"], None).await.unwrap();
    assert!(remote.anonymous(Some(&model)).await.is_err(), "a relay began during the drain");
    if stop_hub {
        assert!(call("127.0.0.1", stopping.bound(PG).unwrap()).await.is_none());
    }
    assert_echoes(&mut held).await;
    drop(held);

    slow.write_all(b"GET /offeraccess/publickey HTTP/1.1\r\nHost: prod.test\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    slow.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    drop(slow);
    assert!(eventually("the exit", || stopping.process.try_wait().unwrap()).await.unwrap().success());
}

#[tokio::test]
async fn a_draining_hub_ends_relays_and_carries_their_discharges() {
    discharge_during_drain(true).await;
}

#[tokio::test]
async fn a_draining_site_ends_relays_and_serves_their_discharges() {
    discharge_during_drain(false).await;
}

#[tokio::test]
async fn a_stopping_hub_leaves_the_address_updater_running() {
    let mut federation = Federation::start().await;
    let consumer = consumer(&federation.routes);
    let _relation = federation.relate(&consumer).await;
    until("the updater", || {
        !federation.offerer.history().calls_named("CrossController.ControllerInfo").is_empty()
    })
    .await;
    federation.hub.signal(Signal::TERM);
    assert!(eventually("the exit", || federation.hub.process.try_wait().unwrap()).await.unwrap().success());
    assert_eq!(consumer.counts().updaters_ended, 0);
    assert_unharmed(&consumer);
}

#[tokio::test]
async fn strangers_cannot_evict_a_link_whose_token_has_verified() {
    let (port, offerer, workload) = (reserve(), offerer(1), workload());
    let limits = "[limits]\nmax_strangers = 4\nhandshake_timeout = '60s'\n";
    let hub = Gateway::start(&(hub_table(&port, &[port.address().to_string()]) + limits)).await;
    let _site = Gateway::start_in(site_of(&hub, "dc1", &targets(&offerer, &workload)).await, "info").await;
    await_links(&hub, 1).await;
    let mut held = call("127.0.0.1", hub.bound(PG).unwrap()).await.unwrap();

    let mut strangers = Vec::new();
    for _ in 0..5 {
        strangers.push(TcpStream::connect(port.address()).await.unwrap());
    }
    // The oldest goes first, and the link is older.
    assert!(tokio::time::timeout(PATIENCE, strangers[0].read_u8()).await.unwrap().is_err());
    assert_echoes(&mut held).await;
}
