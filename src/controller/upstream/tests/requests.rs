//! HTTP requests: which nodes are asked, on which connections, and what an answer says about a node.

use std::time::Duration;

use futures_util::future::join_all;
use http::Request;
use tokio::time::{Instant, timeout};

use super::network::{Link, World, log_in, pass};
use crate::controller::upstream::{Node, StatusClass, Upstream};

const NODES: [&str; 3] = ["203.0.113.1", "10.0.0.2", "10.0.0.3"];
const BEST: &str = NODES[0];

/// The status of the answer, if there is one within a renewal's ten seconds.
async fn ask(upstream: &Upstream, first: Option<&Node>) -> Option<u16> {
    let request = Request::post("/discharge").header("host", "gw.test").body(Default::default()).unwrap();
    let judge = |status: http::StatusCode| match status.as_u16() {
        200 => StatusClass::Final,
        500 => StatusClass::Refusal,
        _ => StatusClass::NoAnswer,
    };
    let answer = timeout(Duration::from_secs(10), upstream.request(first, &request, judge)).await;
    Some(answer.ok()?.status().as_u16())
}

fn requests(world: &World) -> [usize; 3] {
    NODES.map(|ip| world.node(ip).requests)
}

#[tokio::test(start_paused = true)]
async fn the_named_node_is_asked_first_while_it_may_be_dialled() {
    let world = World::new();
    let upstream = world.start(&NODES[2..]);
    let node = log_in(&upstream).await.unwrap().node();
    world.reload(&upstream, world.controller(&NODES));
    pass(1.0).await;
    assert_eq!((ask(&upstream, Some(&node)).await, requests(&world)), (Some(200), [0, 0, 1]));
    world.reload(&upstream, world.controller(&NODES[..2]));
    assert_eq!((ask(&upstream, Some(&node)).await, requests(&world)), (Some(200), [1, 0, 1]));
    pass(0.1).await;
    assert_eq!(world.node(NODES[2]).http_connections, 0);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_costs_each_node_one_request_and_is_no_outage() {
    let world = World::new();
    NODES.iter().for_each(|ip| world.edit(ip, |node| node.status = Some(500)));
    let upstream = world.start(&NODES);
    pass(3.0).await;
    let before = NODES.map(|ip| world.node(ip));
    for _ in 0..20 {
        assert_eq!(ask(&upstream, None).await, Some(500));
    }
    pass(5.0).await;
    assert_eq!(requests(&world), [20; 3]);
    for (ip, before) in NODES.iter().zip(before) {
        assert_eq!((world.node(ip).dials, world.node(ip).logins), (before.dials + 1, before.logins));
    }
    let status = upstream.status();
    assert_eq!((status.unreachable_total, status.warm_connections, status.failed_checks_total), (0, 2, 0));

    world.edit(NODES[2], |node| node.status = None);
    assert_eq!(ask(&upstream, None).await, Some(200));
}

#[tokio::test(start_paused = true)]
async fn nodes_that_are_down_do_not_hold_a_refusal_back() {
    for link in [Link::Refusing, Link::Hanging, Link::Dropping] {
        for refusing in NODES {
            let world = World::new();
            let upstream = world.start(&NODES);
            pass(1.0).await;
            for ip in NODES {
                world
                    .edit(ip, |node| if ip == refusing { node.status = Some(500) } else { node.link = link });
            }
            let start = Instant::now();
            assert_eq!(ask(&upstream, None).await, Some(500));
            assert!(start.elapsed() < Duration::from_millis(4100), "{link:?}: {:?}", start.elapsed());
            assert_eq!((world.node(refusing).requests, upstream.status().unreachable_total), (1, 0));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_is_repeated_until_some_node_answers() {
    let world = World::new();
    world.edit(BEST, |node| node.status = Some(503));
    let upstream = world.start(&[BEST]);
    assert_eq!(ask(&upstream, None).await, None);
    assert!((4..=10).contains(&world.node(BEST).requests) && upstream.status().unreachable_total > 0);
    let recover = async {
        pass(3.0).await;
        world.edit(BEST, |node| node.status = None);
    };
    assert_eq!(tokio::join!(ask(&upstream, None), recover).0, Some(200));
}

#[tokio::test(start_paused = true)]
async fn a_stale_connection_is_replaced_and_an_idle_one_closed_in_time() {
    for is_silent in [false, true] {
        let world = World::new();
        world.edit(BEST, |node| node.round_trip = Duration::from_millis(20));
        let upstream = world.start(&[BEST]);
        pass(1.0).await;
        assert_eq!(ask(&upstream, None).await, Some(200));
        world.edit(BEST, |node| *if is_silent { &mut node.forgotten } else { &mut node.closed } = node.dials);
        assert_eq!(ask(&upstream, None).await, Some(200));
        assert_eq!((world.node(BEST).requests, upstream.status().unreachable_total), (2, 0));
    }
    let world = World::new();
    let upstream = world.start(&[BEST]);
    ask(&upstream, None).await.unwrap();
    pass(15.0).await;
    assert_eq!(world.node(BEST).http_connections, 1);
    pass(14.0).await;
    assert_eq!(world.node(BEST).http_connections, 0);
}

#[tokio::test(start_paused = true)]
async fn a_burst_shares_few_connections_and_leaves_a_node_only_if_it_hangs() {
    let world = World::new();
    world.edit(BEST, |node| node.slowness = Duration::from_millis(200));
    let upstream = world.start(&NODES);
    pass(3.0).await;
    let dials = world.node(BEST).dials;
    let burst = || join_all((0..2000).map(|_| ask(&upstream, None)));
    assert!(burst().await.iter().all(|status| *status == Some(200)));
    assert_eq!((requests(&world), world.node(BEST).dials - dials), ([2000, 0, 0], 64));

    world.set_link(BEST, Link::Dropping);
    assert!(burst().await.iter().all(|status| *status == Some(200)));
    assert!(world.node(BEST).dials - dials < 200, "{}", world.node(BEST).dials - dials);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_answered_or_refused_counts_as_one_open() {
    let world = World::new();
    let upstream = world.start(&NODES);
    for (status, opened) in [(200, 1), (500, 2), (503, 2)] {
        NODES.iter().for_each(|ip| world.edit(ip, |node| node.status = Some(status)));
        ask(&upstream, None).await;
        assert_eq!(upstream.status().opened_total, opened, "{status}");
    }
}
