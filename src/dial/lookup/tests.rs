//! Name servers on loopback. The addresses in their answers are only data.

use hickory_resolver::proto::op::Message;
use hickory_resolver::proto::rr::{RData, Record};
use tokio::net::UdpSocket;

use super::*;

const RIGHT: [u8; 4] = [203, 0, 113, 1];
const WILDCARD: [u8; 4] = [203, 0, 113, 99];

/// An IPv4 address, an error code, or silence.
type Says = Option<Result<[u8; 4], ResponseCode>>;
const DENIAL: Says = Some(Err(ResponseCode::NXDomain));
const FAILURE: Says = Some(Err(ResponseCode::ServFail));

async fn server(delay: Duration, says: impl Fn(&str) -> Says + Send + 'static) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut packet = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut packet).await {
            let mut reply = Message::from_vec(&packet[..length]).unwrap().into_response();
            let question = reply.queries[0].clone();
            match says(&question.name().to_ascii()) {
                None => continue,
                Some(Err(code)) => reply.metadata.response_code = code,
                Some(Ok(ip)) if question.query_type() == RecordType::A => {
                    reply.add_answer(Record::from_rdata(
                        question.name().clone(),
                        1,
                        RData::from(IpAddr::from(ip)),
                    ));
                }
                Some(Ok(_)) => {}
            }
            tokio::time::sleep(delay).await;
            socket.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
        }
    });
    address
}

/// With the search list of a pod.
async fn look_up(servers: &[SocketAddr], name: &str, known: Option<&str>) -> Result<IpAddr, LookupError> {
    let (config, mut options) = settings_for(servers);
    options.ndots = 5;
    let search = ["cluster.local", "corp.example"].map(|domain| domain.parse().unwrap());
    let config = ResolverConfig::from_parts(None, search.into(), config.into_parts().2);
    let (client, known) =
        (Client::new(config, options, Hosts::default()).unwrap(), known.map(|name| name.parse().unwrap()));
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
