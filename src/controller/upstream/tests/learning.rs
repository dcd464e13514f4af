//! Following a controller's own list of addresses, and remembering it.

use std::fs;
use std::time::Duration;

use super::network::{Link, World, candidate, is_lost, landing, log_in, pass};
use super::{OTHER_UUID, UUID, address, controller};
use crate::controller::upstream::learned::{Cache, Learned};
use crate::controller::upstream::policy::candidates;
use crate::controller::upstream::{AddressOrigin, CandidateStatus, Eligibility, UpstreamStatus};
use crate::juju::address::Server;

const CONFIGURED: &str = "10.0.0.1";
const PUBLIC: &str = "203.0.113.2";
const OTHER_PUBLIC: &str = "203.0.113.3";
const NEIGHBOUR: &str = "10.0.0.4";
const PRIVATE: &str = "10.0.1.4";

#[tokio::test(start_paused = true)]
async fn changes_are_followed_at_once_and_private_addresses_are_only_listed() {
    let world = World::new();
    world.edit(CONFIGURED, |node| node.servers = vec![CONFIGURED]);
    let upstream = world.start(&[CONFIGURED]);
    pass(10.0).await;
    world.edit(CONFIGURED, |node| {
        (node.servers, node.public_dns_address) = (vec![CONFIGURED, PUBLIC, PRIVATE], Some(OTHER_PUBLIC));
    });
    pass(0.5).await;
    let (public, private) = (candidate(&upstream, PUBLIC).unwrap(), candidate(&upstream, PRIVATE).unwrap());
    assert_eq!((public.source, public.rank, public.is_healthy()), (AddressOrigin::Learned, Some(4), true));
    assert_eq!((private.verdict, world.node(PRIVATE).dials), (Eligibility::Never, 0));
    assert!(world.node(OTHER_PUBLIC).logins > 0);
    assert_eq!(world.node(CONFIGURED).logins, 2);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_joins_on_the_same_network_takes_over_and_one_elsewhere_is_a_warning() {
    let world = World::new();
    world.edit(CONFIGURED, |node| node.servers = vec![CONFIGURED]);
    let upstream = world.start(&[CONFIGURED]);
    pass(10.0).await;
    assert_eq!(upstream.status().warnings(), [""; 0]);
    for address in [CONFIGURED, NEIGHBOUR] {
        world.edit(address, |node| node.servers = vec![CONFIGURED, NEIGHBOUR, PRIVATE]);
    }
    pass(5.0).await;
    assert_eq!(landing(&upstream).await, CONFIGURED);
    let warnings = upstream.status().warnings();
    assert!(matches!(&warnings[..], [only] if only.contains(PRIVATE)), "{warnings:?}");

    world.set_link(CONFIGURED, Link::Dropping);
    assert_eq!((landing(&upstream).await, world.node(PRIVATE).dials), (NEIGHBOUR.to_owned(), 0));
}

#[test]
fn a_warning_is_for_a_whole_node_and_only_beside_one_that_is_dialled() {
    let warnings = |configured: &str, nodes: &[&[&str]]| {
        let node = |node: &&[&str]| node.iter().map(|text| Server::from(&address(text))).collect();
        let (mut learned, answers) = (Learned::default(), Default::default());
        learned.set_servers(&Vec::from_iter(nodes.iter().map(node)));
        let all = candidates(&(&controller(&[configured])).into(), &learned.addresses(), &answers);
        let candidates =
            all.iter().map(|found| CandidateStatus::new(found, &learned, &answers, None)).collect();
        UpstreamStatus { candidates, ..Default::default() }.warnings().len()
    };
    let first = &[CONFIGURED, "192.168.0.1", "127.0.0.1"][..];
    assert_eq!(warnings(CONFIGURED, &[first, &[NEIGHBOUR, "192.168.0.2", "127.0.0.1"]]), 0);
    assert_eq!(warnings(CONFIGURED, &[first, &[PRIVATE, "192.168.0.2", "127.0.0.1"]]), 1);
    assert_eq!(warnings(PUBLIC, &[first, &[PRIVATE]]), 0);
    assert_eq!(warnings("127.0.0.1", &[first]), 0);
    assert_eq!(warnings("127.0.0.1", &[first, &[PRIVATE, "127.0.0.1"]]), 2);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_leaves_the_list_keeps_its_connections_and_is_then_forgotten() {
    let world = World::new();
    world.edit(CONFIGURED, |node| node.servers = vec![PUBLIC]);
    let upstream = world.start(&[CONFIGURED]);
    pass(1.0).await;
    world.set_link(CONFIGURED, Link::Dropping);
    let lease = log_in(&upstream).await.unwrap();
    world.edit(PUBLIC, |node| node.servers = vec![OTHER_PUBLIC]);
    pass(30.0).await;
    assert_eq!(landing(&upstream).await, OTHER_PUBLIC);
    assert!(!is_lost(&lease) && candidate(&upstream, PUBLIC).is_none());

    drop(lease);
    pass(15.0).await;
    let dials = world.node(PUBLIC).dials;
    pass(200.0).await;
    assert_eq!(world.node(PUBLIC).dials, dials);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_learned_from_another_controller() {
    let world = World::new();
    world.edit(CONFIGURED, |node| (node.uuid, node.servers) = (Some(OTHER_UUID), vec![PUBLIC]));
    let upstream = world.start(&[CONFIGURED]);
    pass(30.0).await;
    assert_eq!((upstream.status().candidates.len(), world.node(PUBLIC).dials), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_learned_address_serves_after_a_restart() {
    let world = World::new();
    world.edit(CONFIGURED, |node| node.servers = vec![PUBLIC]);
    let first_run = world.start(&[CONFIGURED]);
    tokio::time::sleep(Duration::from_secs(1)).await;
    drop(first_run);
    world.set_link(CONFIGURED, Link::Dropping);
    assert_eq!(landing(&world.start(&[CONFIGURED])).await, PUBLIC);
}

#[test]
fn the_cache_has_a_version_and_bad_ones_are_reported() {
    let dir = tempfile::tempdir().unwrap();
    let (cache, path) =
        (Cache::new(dir.path(), UUID.parse().unwrap()), dir.path().join(format!("addresses-{UUID}.json")));
    assert_eq!(cache.load().unwrap(), None);
    fs::write(&path, r#"{"version": 1, "servers": ["A.test:1", "\u001b"], "later": true}"#).unwrap();
    assert_eq!(cache.load().unwrap().unwrap().addresses(), ["\\u{1b}", "a.test:1"]);
    for (text, why) in
        [("{", "it is corrupt"), (r#"{"version": 2, "servers": []}"#, "its format is version 2")]
    {
        fs::write(&path, text).unwrap();
        assert!(cache.load().unwrap_err().to_string().contains(why));
    }
}

#[test]
fn what_a_controller_lists_is_bounded_and_an_empty_list_is_ignored() {
    let servers: Vec<Server> =
        (0..1000).map(|port| Server { value: "x".repeat(999), port, ..Server::default() }).collect();
    let mut learned = Learned::default();
    learned.set_servers(std::slice::from_ref(&servers));
    assert!(learned.addresses().concat().len() < 100);
    learned.set_servers(
        &servers.into_iter().map(|server| vec![Server { value: "a".into(), ..server }]).collect::<Vec<_>>(),
    );
    learned.set_servers(&[vec![]]);
    assert_eq!(learned.addresses().len(), 128);
}

#[tokio::test(start_paused = true)]
async fn advice_on_a_learned_address_is_something_that_the_operator_can_do() {
    let world = World::new();
    world.edit(CONFIGURED, |node| node.servers = vec![NEIGHBOUR, PRIVATE, "127.0.0.1", "252.0.0.1"]);
    world.edit(NEIGHBOUR, |node| node.uuid = Some(OTHER_UUID));
    let upstream = world.start(&[CONFIGURED]);
    pass(5.0).await;
    let advice = |address| candidate(&upstream, address).unwrap().remedy;
    assert_eq!((advice("127.0.0.1"), advice("252.0.0.1")), (None, None));
    assert!(advice(PRIVATE).unwrap().contains("add it to `addresses`"));
    assert!(advice(NEIGHBOUR).unwrap().contains("use = \"never\""));
}
