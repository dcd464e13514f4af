//! Name servers on loopback. The addresses in their answers are only data.

use std::net::SocketAddr;

use super::*;
use crate::dial::name_server::{Says, name_server as server};

const RIGHT: [u8; 4] = [203, 0, 113, 1];
const WILDCARD: [u8; 4] = [203, 0, 113, 99];

const DENIAL: Says = Some(Err(ResponseCode::NXDomain));
const FAILURE: Says = Some(Err(ResponseCode::ServFail));

/// With the search list of a pod.
async fn look_up(servers: &[SocketAddr], name: &str, known: Option<&str>) -> Result<IpAddr, LookupError> {
    let pods = ResolvConf::parse("search cluster.local corp.example\noptions ndots:5 timeout:3");
    let settings = ResolvConf { servers: ResolvConf::of(servers).servers, ..pods };
    let (client, known) =
        (Client::new(settings, Hosts::default()).unwrap(), known.map(|name| name.parse().unwrap()));
    Ok(client.lookup(name, known.as_ref()).await?.addresses[0])
}

#[tokio::test]
async fn a_second_server_is_asked_only_when_the_first_fails() {
    let slow = Duration::from_millis(20);
    for (first, second, expected) in [
        (Some(Ok(RIGHT)), DENIAL, Ok(RIGHT.into())),
        (Some(Ok(RIGHT)), Some(Ok(WILDCARD)), Ok(RIGHT.into())),
        (DENIAL, Some(Ok(WILDCARD)), Err(LookupError::NoSuchName)),
        (FAILURE, Some(Ok(RIGHT)), Ok(RIGHT.into())),
        (Some(Err(ResponseCode::Refused)), Some(Ok(RIGHT)), Ok(RIGHT.into())),
        (None, Some(Ok(RIGHT)), Ok(RIGHT.into())),
    ] {
        let servers = [server(slow, move |_| first).await, server(Duration::ZERO, move |_| second).await];
        assert_eq!(look_up(&servers, "juju.example.", None).await, expected, "{first:?}, then {second:?}");
    }
}

#[tokio::test]
async fn a_failure_on_any_candidate_is_an_outage() {
    for failing in ["juju.cluster.local.", "juju.corp.example.", "juju."] {
        let servers =
            [server(Duration::ZERO, move |name| if name == failing { FAILURE } else { DENIAL }).await];
        assert!(matches!(look_up(&servers, "juju", None).await, Err(LookupError::Outage(_))), "{failing}");
    }
}

#[tokio::test]
async fn a_failing_search_domain_neither_hides_a_name_nor_lets_another_take_its_place() {
    let says = |name: &str| if name.ends_with(".cluster.local.") { FAILURE } else { Some(Ok(RIGHT)) };
    let servers = [server(Duration::ZERO, says).await];
    for known in [None, Some("juju.corp.example.")] {
        assert_eq!(look_up(&servers, "juju", known).await, Ok(RIGHT.into()));
    }
    let outcome = look_up(&servers, "juju", Some("juju.cluster.local.")).await;
    assert!(matches!(outcome, Err(LookupError::Outage(_))), "{outcome:?}");
}

#[tokio::test]
async fn a_final_dot_or_enough_dots_keep_a_name_from_a_wildcard() {
    let says = |name: &str| Some(Ok(if name.ends_with(".cluster.local.") { WILDCARD } else { RIGHT }));
    let servers = [server(Duration::ZERO, says).await];
    for (name, ip) in [("juju.example.", RIGHT), ("a.b.c.d.e.f", RIGHT), ("a.b.c.d.e", WILDCARD)] {
        assert_eq!(look_up(&servers, name, None).await, Ok(ip.into()), "{name}");
    }
}

/// Its servers would take longer to time out than any test runs.
fn patient_client(servers: &[SocketAddr]) -> Client {
    Client::new(
        ResolvConf { timeout: Duration::from_secs(3600), ..ResolvConf::of(servers) },
        Hosts::default(),
    )
    .unwrap()
}

async fn found_by(client: &Client) -> Vec<IpAddr> {
    timeout(Duration::from_secs(60), client.lookup("juju.example.", None)).await.unwrap().unwrap().addresses
}

#[tokio::test]
async fn a_silent_server_is_overtaken_before_its_timeout() {
    let servers = [server(Duration::ZERO, |_| None).await, server(Duration::ZERO, |_| Some(Ok(RIGHT))).await];
    assert_eq!(found_by(&patient_client(&servers)).await, [IpAddr::from(RIGHT)]);
}

#[tokio::test]
async fn a_slow_server_is_not_overtaken_by_a_denial() {
    let servers =
        [server(HEAD_START * 3 / 2, |_| Some(Ok(RIGHT))).await, server(Duration::ZERO, |_| DENIAL).await];
    assert_eq!(found_by(&patient_client(&servers)).await, [IpAddr::from(RIGHT)]);
}

#[tokio::test]
async fn a_server_that_drops_aaaa_questions_still_gives_its_a_answer() {
    let servers = [server(Duration::ZERO, |_| Some(Ok(RIGHT))).await];
    let filter = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let client = patient_client(&[filter.local_addr().unwrap()]);
    tokio::spawn(async move {
        let (mut packet, mut askers) = ([0; 512], std::collections::HashMap::new());
        while let Ok((length, from)) = filter.recv_from(&mut packet).await {
            let message = hickory_resolver::proto::op::Message::from_vec(&packet[..length]).unwrap();
            let to = if from == servers[0] { askers[&message.metadata.id] } else { servers[0] };
            askers.entry(message.metadata.id).or_insert(from);
            if message.queries[0].query_type == RecordType::A {
                filter.send_to(&packet[..length], to).await.unwrap();
            }
        }
    });
    assert_eq!(found_by(&client).await, [IpAddr::from(RIGHT)]);
}
