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
