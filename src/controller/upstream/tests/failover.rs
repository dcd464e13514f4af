//! New and established connections while addresses fail, with the default settings.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::network::{HEDGE, Link, World, candidate, is_lost, landing, log_in, pass};
use super::{OTHER_UUID, space};
use crate::config::{Controller, SpaceUse};
use crate::dial::{HealthState, Stage};

/// Configured and public, so it outranks the others.
const BEST: &str = "203.0.113.1";
const NEXT: &str = "10.0.0.2";
const THIRD: &str = "10.0.0.3";

#[tokio::test(start_paused = true)]
async fn one_working_address_is_found_in_time_behind_many_bad_ones() {
    let bad: Vec<String> = (1..=40).map(|n| format!("203.0.113.{n}")).collect();
    let all: Vec<&str> = bad.iter().map(String::as_str).chain([NEXT]).collect();
    let (refusing, hanging, dropping) = (Link::Refusing, Link::Hanging, Link::Dropping);
    for faults in [[refusing; 3], [hanging; 3], [dropping; 3], [refusing, hanging, dropping]] {
        // First before any check has ended, then just after they all looked healthy.
        for healthy_for in [None, Some(5.0)] {
            let world = World::new();
            let upstream = world.start(&all);
            if let Some(seconds) = healthy_for {
                pass(seconds).await;
            }
            for (ip, link) in bad.iter().zip(faults.iter().cycle()) {
                world.edit(ip, |node| (node.link, node.forgotten) = (*link, node.dials));
            }
            assert_eq!(landing(&upstream).await, NEXT, "{faults:?} after {healthy_for:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn new_connections_return_to_a_better_rank_but_not_to_an_equal_one() {
    for (first, after_recovery) in [(BEST, BEST), (THIRD, NEXT)] {
        let world = World::new();
        let upstream = world.start(&[first, NEXT]);
        pass(1.0).await;
        assert_eq!(landing(&upstream).await, first);

        world.set_link(first, Link::Dropping);
        pass(7.0).await;
        let (start, moved) = (Instant::now(), log_in(&upstream).await.unwrap());
        assert!(start.elapsed() < HEDGE, "a known bad address was still tried first");

        world.set_link(first, Link::Up);
        pass(15.0).await;
        assert_eq!(landing(&upstream).await, after_recovery);
        assert!(!is_lost(&moved));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_death_closes_connections_within_ten_seconds_whenever_it_comes() {
    for tenths in 0..25 {
        let world = World::new();
        let upstream = world.start(&[BEST]);
        pass(5.0 + f64::from(tenths) / 10.0).await;
        let lease = log_in(&upstream).await.unwrap();
        world.set_link(BEST, Link::Dropping);
        timeout(Duration::from_secs(9), lease.lost()).await.unwrap();
        assert!(!upstream.is_healthy());
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_to_an_address_that_has_just_come_back_stays() {
    let world = World::new();
    world.set_link(BEST, Link::Refusing);
    let upstream = world.start(&[BEST]);
    pass(60.0).await;
    world.set_link(BEST, Link::Up);
    let lease = log_in(&upstream).await.unwrap();
    assert!(timeout(Duration::from_secs(60), lease.lost()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn trouble_short_of_death_moves_new_connections_and_closes_none() {
    type Trouble = fn(&mut super::network::Node);
    let troubles: [(Trouble, Stage); 5] = [
        (|node| node.slowness = Duration::from_secs(5), Stage::Login),
        (|node| node.fails_logins = true, Stage::Login),
        (|node| (node.fails_logins, node.closed) = (true, node.dials), Stage::Login),
        (|node| node.link = Link::Refusing, Stage::Tcp),
        (|node| node.link = Link::Hanging, Stage::Tls),
    ];
    for (trouble, stage) in troubles {
        let world = World::new();
        let upstream = world.start(&[BEST, NEXT]);
        pass(5.0).await;
        let lease = log_in(&upstream).await.unwrap();
        world.edit(BEST, trouble);
        assert!(timeout(Duration::from_secs(200), lease.lost()).await.is_err(), "{stage:?}");
        assert_eq!(candidate(&upstream, BEST).unwrap().failed_stage, Some(stage));
        assert_eq!(landing(&upstream).await, NEXT);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reported_failure_is_checked_at_once_and_a_flood_of_them_is_paced() {
    let world = World::new();
    let upstream = world.start(&[BEST, NEXT]);
    pass(5.0).await;
    let lease = log_in(&upstream).await.unwrap();
    world.edit(BEST, |node| (node.fails_logins, node.logins) = (true, 0));
    lease.report_failure();
    pass(0.1).await;
    assert_eq!(landing(&upstream).await, NEXT);
    for _ in 0..1000 {
        lease.report_failure();
        pass(0.01).await;
    }
    assert!(world.node(BEST).logins <= 7, "{} logins in 10 s", world.node(BEST).logins);
}

#[tokio::test(start_paused = true)]
async fn a_flapping_link_is_left_alone_and_its_connections_stay() {
    for (down, up) in [(2.0, 2.0), (3.0, 3.0), (4.0, 3.0), (5.0, 3.0)] {
        let world = World::new();
        let upstream = world.start(&[BEST, NEXT]);
        pass(5.0).await;
        let lease = log_in(&upstream).await.unwrap();
        let flap = async {
            for _ in 0..80 {
                world.set_link(BEST, Link::Dropping);
                pass(down).await;
                world.set_link(BEST, Link::Up);
                pass(up).await;
            }
        };
        let consume = async {
            pass(60.0).await;
            for _ in 0..200 {
                assert_eq!(landing(&upstream).await, NEXT, "down {down} s, up {up} s");
                pass(1.0).await;
            }
        };
        tokio::select! {
            () = lease.lost() => panic!("closed by outages of {down} s"),
            _ = async { tokio::join!(flap, consume) } => {}
        }
        pass(120.0).await;
        assert_eq!(landing(&upstream).await, BEST);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_link_is_healthy_and_needs_warm_connections() {
    let world = World::new();
    world.edit(BEST, |node| node.round_trip = Duration::from_millis(600));
    let upstream = world.start(&[BEST]);
    assert_eq!(log_in(&upstream).await.err().unwrap(), "out of time");
    pass(5.0).await;
    // Across several lifetimes of a warm connection.
    for round in 0..40 {
        let burst = futures_util::future::join_all((0..8).map(|_| log_in(&upstream))).await;
        assert!(burst.iter().all(Result::is_ok));
        pass(2.0 + f64::from(round) * 1.7).await;
    }
    let status = upstream.status();
    assert_eq!((status.opened_warm_total, status.failed_checks_total), (320, 0));
}

#[tokio::test(start_paused = true)]
async fn a_dead_warm_connection_costs_one_hedge_and_no_rank() {
    for (is_silent, allowed) in [(true, HEDGE), (false, Duration::ZERO)] {
        let world = World::new();
        let upstream = world.start(&[BEST, NEXT]);
        pass(1.0).await;
        assert_eq!(upstream.status().warm_connections, 2);
        world.edit(BEST, |node| *if is_silent { &mut node.forgotten } else { &mut node.closed } = node.dials);
        let start = Instant::now();
        assert_eq!(landing(&upstream).await, BEST);
        assert_eq!(landing(&upstream).await, BEST);
        assert!(start.elapsed() < allowed + Duration::from_millis(50), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_or_broken_controller_gets_few_logins() {
    let world = World::new();
    world.edit(NEXT, |node| node.fails_logins = true);
    let upstream = world.start(&[BEST, NEXT]);
    pass(600.0).await;
    let (healthy, broken) = (world.node(BEST), world.node(NEXT));
    assert!(healthy.logins <= 14 && healthy.dials <= 55, "{} of {}", healthy.logins, healthy.dials);
    assert!(broken.logins <= 90, "{}", broken.logins);
    assert_eq!(upstream.status().health_changes_total, 2);

    drop(upstream);
    pass(600.0).await;
    assert_eq!(world.node(BEST).dials, healthy.dials);
}

#[tokio::test(start_paused = true)]
async fn another_controller_is_never_used_and_errors_name_no_address() {
    let world = World::new();
    world.edit(BEST, |node| node.uuid = Some(OTHER_UUID));
    world.set_link(NEXT, Link::Refusing);
    let upstream = world.start(&[BEST, NEXT]);
    pass(1.0).await;
    let error = log_in(&upstream).await.err().unwrap();
    assert_eq!(error, "the gateway cannot reach the controller: it refuses connections");
    let impostor = candidate(&upstream, BEST).unwrap();
    assert_eq!(
        (impostor.health, impostor.failed_stage),
        (Some(HealthState::Unhealthy), Some(Stage::Identity))
    );

    world.reload(&upstream, world.controller(&[BEST]));
    assert!(log_in(&upstream).await.err().unwrap().ends_with("another controller answers in its place"));
    assert_eq!(upstream.status().unreachable_total, 2);
}

#[tokio::test(start_paused = true)]
async fn a_reload_closes_only_what_it_forbids() {
    let world = World::new();
    let base = || world.controller(&[BEST, NEXT]);
    for (what, reloaded, closes) in [
        ("nothing", base(), false),
        (
            "a better address",
            Controller { spaces: vec![space("a", SpaceUse::Prefer, "10.0.0.0/8")], ..base() },
            false,
        ),
        ("another address gone", world.controller(&[BEST]), false),
        ("its address gone", world.controller(&[NEXT]), true),
        (
            "a never space",
            Controller { spaces: vec![space("a", SpaceUse::Never, "203.0.113.0/24")], ..base() },
            true,
        ),
        ("the UUID", Controller { uuid: OTHER_UUID.parse().unwrap(), ..base() }, true),
        ("the CA", World::new().controller(&[BEST, NEXT]), true),
    ] {
        let upstream = world.start_with(base());
        pass(1.0).await;
        let lease = log_in(&upstream).await.unwrap();
        world.reload(&upstream, reloaded);
        assert_eq!(is_lost(&lease), closes, "{what}");
        assert!(closes || upstream.is_healthy(), "{what}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_controller_is_up_as_soon_as_it_works_however_often_it_has_restarted() {
    let world = World::new();
    let upstream = world.start(&[BEST]);
    pass(5.0).await;
    for _ in 0..5 {
        world.edit(BEST, |node| (node.link, node.closed) = (Link::Refusing, node.dials));
        pass(6.0).await;
        assert!(!upstream.is_healthy());
        world.set_link(BEST, Link::Up);
        let _lease = log_in(&upstream).await.unwrap();
        pass(3.0).await;
        assert!(upstream.is_healthy() && upstream.status().healthy);
    }
    assert_eq!(candidate(&upstream, BEST).unwrap().health, Some(HealthState::Unhealthy));
}
