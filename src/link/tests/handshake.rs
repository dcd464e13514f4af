//! Who gets a link, who loses one, and what each end says about it.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use tokio_rustls::TlsConnector;

use super::world::*;
use crate::dial::{CheckStage, Fault};
use crate::keys::{AdminToken, tls};
use crate::link::hello::{Answer, read_head};
use crate::link::{Roles, diagnose};
use crate::net::{Host, HostPort, HttpProxy, Origin, Stream};
use crate::secret::Secret;

#[tokio::test]
async fn each_site_gets_its_own_callers_with_their_addresses() {
    let hub = TestHub::start(&new_keys()).await;
    assert!(hub.call("dc1", "prod").await.is_none());
    assert!(refusal(&hub.refusals, "link_down").await.contains("no link to the site is up"));

    let sites = [TestSite::start("one", hub.invite("dc1")), TestSite::start("two", hub.invite("dc2"))];
    hub.await_links(2).await;
    let (greeting, mut stream) = hub.call("dc1", "pg").await.unwrap();
    assert_eq!(greeting, format!("one public pg {CALLER}"));
    assert_eq!(hub.call("dc2", "prod").await.unwrap().0, format!("two public prod {CALLER}"));
    assert!(hub.call("dc2", "pg").await.is_none());
    assert!(hub.call("dc1", "unserved").await.is_none());
    assert!(refusal(&hub.refusals, "link_declined").await.contains("unserved"));

    assert!(echoes(&mut stream).await);
    let (at_hub, at_site) = (&hub.status("dc1"), sites[0].site.status());
    assert_eq!((&*at_hub.links[0].token_id, at_hub.links[0].session.streams), ("id-dc1", 1));
    assert_eq!((&*at_hub.ports[0].target, at_hub.ports[0].connections), ("pg", 1));
    assert_eq!((at_hub.totals.sent_bytes_total, at_site.totals.received_bytes_total), (1, 1));
    assert_eq!((at_hub.totals.streams_total, at_site.totals.streams_total), (1, 1));
    assert!(sites[0].is_up());
}

#[tokio::test]
async fn bad_tokens_are_refused_with_the_reason_on_both_sides() {
    let keys = new_keys();
    let stranger = TestHub::start(&new_keys()).await.invite("dc1").invitation.token;
    let admin = Secret::new(keys.sign(&AdminToken { id: "1".into(), expires: None }).unwrap());
    for (site, token, reason, words) in [
        ("dc1", Some(Secret::new("nonsense")), "link_token", "malformed"),
        ("dc1", Some(stranger), "link_token", "does not hold"),
        ("dc1", Some(admin), "link_token", "another purpose"),
        ("dc2", None, "link_revoked", "id-dc2 of site dc2 is revoked"),
        ("dc3", None, "link_unknown_site", "no site dc3"),
    ] {
        let hub = TestHub::start(&keys).await;
        hub.reconfigure(TestHub::SITES, &["id-dc2"]);
        let mut link = hub.invite(site);
        link.invitation.token = token.unwrap_or(link.invitation.token);
        let site = TestSite::start("", link.clone());
        for detail in [refusal(&hub.refusals, reason).await, refusal(&site.refusals, "link_refused").await] {
            assert!(detail.contains(words) && !detail.contains(link.invitation.token.expose()), "{detail}");
        }
        assert!(site.site.status().hubs[0].error.as_ref().unwrap().contains(words));
        hub.await_links(0).await;
    }
}

#[tokio::test]
async fn a_hub_with_another_ca_never_gets_a_hello() {
    let (hub, impostor) = (TestHub::start(&new_keys()).await, TestHub::start(&new_keys()).await);
    let mut link = hub.invite("dc1");
    link.invitation.addresses = vec![impostor.address.into()];
    let site = TestSite::start("", link);
    assert!(refusal(&site.refusals, "link_hub_certificate").await.contains("not from the CA"));
    assert!(refusal(&impostor.refusals, "link_tls").await.contains("does not trust"));
    assert!(impostor.refusals.counts().iter().all(|count| count.reason == "link_tls"));
}

#[tokio::test]
async fn garbage_and_other_versions_are_refused_but_a_health_check_is_not() {
    let hub = TestHub::start(&new_keys()).await;
    drop(TcpStream::connect(hub.address).await.unwrap());
    let ca = tls::pinned(hub.keys.ca_pem()).unwrap();
    let later = "GET /cmr-gateway/link HTTP/1.1\r\nCmr-Versions: 8, 9\r\nCmr-Purpose: serve\r\n\r\n";
    for (request, reason, words) in [
        ("SSH-2.0\r\n", "link_hello", "not an HTTP request"),
        ("GET / HTTP/1.1\r\n\r\n", "link_hello", "not for a link"),
        (later, "link_version", "protocol [1] and the site [8, 9]"),
    ] {
        let socket = TcpStream::connect(hub.address).await.unwrap();
        let name = tls::server_name(&ca, &Host::Ip(hub.address.ip()));
        let mut tls =
            TlsConnector::from(tls::client_config(&ca).unwrap()).connect(name, socket).await.unwrap();
        tls.write_all(request.as_bytes()).await.unwrap();
        let answer = Answer::parse(&read_head(&mut tls).await.unwrap()).unwrap();
        assert!(
            matches!(answer, Answer::Refusal { code, detail, .. } if code == reason && detail.contains(words))
        );
        refusal(&hub.refusals, reason).await;
    }
    assert!(hub.refusals.counts().iter().all(|count| count.reason != "link_tls"));

    TcpStream::connect(hub.address).await.unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    refusal(&hub.refusals, "link_tls").await;
    let (_mute, stream) = tokio::io::duplex(1);
    let (stream, origin) = (Stream::Other(Box::new(stream)), Origin { peer: hub.address, link: None });
    let outcome =
        hub.current().port.serve(stream, &origin, Instant::now(), || panic!("no token was shown")).await;
    assert_eq!(outcome.unwrap_err().reason.label(), "handshake_timeout");
}

#[tokio::test]
async fn a_reload_closes_what_it_forbids_and_nothing_else() {
    let mut hub = TestHub::start(&new_keys()).await;
    let sites = [TestSite::start("", hub.invite("dc1")), TestSite::start("", hub.invite("dc2"))];
    hub.await_links(2).await;
    let mut prod = hub.call("dc1", "prod").await.unwrap().1;
    let (pg, mut other) = (hub.call("dc1", "pg").await.unwrap().1, hub.call("dc2", "prod").await.unwrap().1);

    let fewer_ports: &[(&str, &[&str])] = &[("dc1", &["prod"]), ("dc2", &["prod"])];
    hub.reconfigure(fewer_ports, &["unrelated"]);
    assert_closed(pg).await;
    assert!(echoes(&mut prod).await && echoes(&mut other).await);

    hub.reconfigure(fewer_ports, &["id-dc2"]);
    assert_closed(other).await;
    assert!(refusal(&sites[1].refusals, "link_refused").await.contains("revoked"));
    assert!(hub.status("dc2").last_error.as_ref().unwrap().contains("revoked"));
    assert!(echoes(&mut prod).await);
    assert_eq!(sites[0].site.status().totals.links_total, 1);

    hub.reconfigure(&fewer_ports[1..], &[]);
    assert_closed(prod).await;
    assert!(refusal(&sites[0].refusals, "link_refused").await.contains("no site dc1"));
    eventually("the pardoned site", || sites[1].is_up()).await;

    hub.keys = new_keys();
    hub.reconfigure(fewer_ports, &[]);
    refusal(&sites[1].refusals, "link_hub_certificate").await;
}

#[tokio::test]
async fn a_diagnosis_makes_no_link() {
    let hub = TestHub::start(&new_keys()).await;
    let check =
        async |site| diagnose(Arc::new(hub.invite(site)), &resolver(), Roles::HUB).await.unwrap().remove(0);
    assert_eq!(check("dc1").await.answer.unwrap().1, ["pg", "prod", "unserved"]);
    let refused = check("dc3").await;
    assert_eq!((refused.stage, refused.fault), (CheckStage::Hello, Some(Fault::Refused)));
    assert_eq!(hub.status("dc1").totals.links_total, 0);
}

#[tokio::test]
async fn a_proxy_sees_an_unresolved_name_and_ordinary_https() {
    let (hub, proxy) = (TestHub::start(&new_keys()).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let mut link = hub.invite("dc1");
    link.invitation.addresses = vec![HostPort::parse("hub.invalid:443", None).unwrap()];
    link.proxy = Some(HttpProxy { address: proxy.local_addr().unwrap().into(), credentials: None });
    let _site = TestSite::start("one", link);

    let (mut near, _) = proxy.accept().await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(near.read_u8().await.unwrap());
    }
    assert!(head.starts_with(b"CONNECT hub.invalid:443 HTTP/1.1\r\n"));
    near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    let mut first = [0; 4096];
    let count = near.peek(&mut first).await.unwrap();
    let mut acceptor = rustls::server::Acceptor::default();
    acceptor.read_tls(&mut &first[..count]).unwrap();
    let accepted = acceptor.accept().map_err(|(error, _)| error).unwrap().unwrap();
    assert_eq!(accepted.client_hello().server_name(), Some("hub.invalid"));
    assert_eq!(accepted.client_hello().alpn().unwrap().collect::<Vec<_>>(), [b"http/1.1"]);

    let mut far = TcpStream::connect(hub.address).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
    hub.await_links(1).await;
    assert_eq!(hub.answerer().await.unwrap(), "one");
}
