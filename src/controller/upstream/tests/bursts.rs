//! Many consumers at once.

use std::time::Duration;

use futures_util::future::join_all;

use super::network::{Link, World, log_in, pass};
use crate::controller::upstream::Upstream;

const BEST: &str = "203.0.113.1";
const NEXT: &str = "10.0.0.2";

/// How many log in within their two seconds, when one arrives every `gap` seconds.
async fn served(upstream: &Upstream, consumers: u32, gap: f64) -> usize {
    let arrive = async |number| {
        pass(f64::from(number) * gap).await;
        log_in(upstream).await
    };
    join_all((0..consumers).map(arrive)).await.iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn a_busy_node_serves_nearly_all_that_it_can_and_stays_healthy() {
    // It can shake hands 40 times a second.
    for (consumers, gap, at_least) in [(200, 0.0, 64), (1000, 0.01, 380)] {
        let world = World::new();
        world.edit(BEST, |node| node.handshake_work = Duration::from_millis(25));
        let upstream = world.start(&[BEST]);
        pass(5.0).await;
        let served = served(&upstream, consumers, gap).await;
        assert!(served >= at_least, "{served} of {consumers}");
        let status = upstream.status();
        assert_eq!((status.failed_checks_total, status.unreachable_total), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_turn_is_no_reason_to_fail_over() {
    let world = World::new();
    world.edit(BEST, |node| node.handshake_work = Duration::from_millis(5));
    let upstream = world.start(&[BEST, NEXT]);
    pass(5.0).await;
    assert_eq!(served(&upstream, 200, 0.0).await, 200);
    assert_eq!((upstream.status().failovers_total, world.node(BEST).logins), (0, 201));
}

#[tokio::test(start_paused = true)]
async fn a_burst_leaves_an_address_that_hangs() {
    for link in [Link::Hanging, Link::Dropping] {
        let world = World::new();
        let upstream = world.start(&[BEST, NEXT]);
        pass(5.0).await;
        world.edit(BEST, |node| (node.link, node.forgotten) = (link, node.dials));
        let start = tokio::time::Instant::now();
        assert_eq!(served(&upstream, 200, 0.0).await, 200);
        assert!(start.elapsed() < Duration::from_millis(600), "{link:?}: {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_over_a_long_link_is_served_whole() {
    for milliseconds in [20, 100, 200, 300] {
        let world = World::new();
        world.edit(BEST, |node| node.round_trip = Duration::from_millis(milliseconds));
        let upstream = world.start(&[BEST]);
        pass(5.0).await;
        assert_eq!(served(&upstream, 200, 0.0).await, 200, "at {milliseconds} ms");
    }
}
