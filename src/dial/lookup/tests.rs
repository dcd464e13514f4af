//! Name servers on loopback. The addresses in their answers are only data.

use super::*;
use crate::dial::name_server::{Says, name_server as server};

const RIGHT: [u8; 4] = [203, 0, 113, 1];
const WILDCARD: [u8; 4] = [203, 0, 113, 99];

const DENIAL: Says = Some(Err(ResponseCode::NXDomain));
const FAILURE: Says = Some(Err(ResponseCode::ServFail));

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
