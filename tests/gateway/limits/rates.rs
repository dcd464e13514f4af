//! The three rates. Each is set so low that no allowance comes back during a test.

use serde_json::json;

use super::{TRY_AGAIN, assert_names, soon};
use crate::harness::*;

#[tokio::test]
async fn max_handshakes_per_minute() {
    let scene = Scene::with_limits("max_handshakes_per_minute = 2").await;
    for _ in 0..2 {
        scene.stranger_from(2).await.unwrap();
    }
    assert!(soon(scene.seen_from(2).tls()).await.is_err());
    scene.stranger_from(3).await.unwrap();
    scene.assert_refused("max_handshakes_per_minute", 1).await;
}

#[tokio::test]
async fn max_discharges_per_minute() {
    let scene = Scene::start("renew = false\n[limits]\nmax_discharges_per_minute = 2").await;
    let details = scene.grant().await;
    scene.offerer.expire_macaroons();
    for _ in 0..2 {
        scene.grantee_from(2, &details).await;
    }
    let (status, body) = soon(scene.seen_from(2).http("POST", "/offeraccess/discharge", "")).await.unwrap();
    assert_eq!(status, 503);
    assert_names(body, "max_discharges_per_minute");
    scene.grantee_from(3, &details).await;
    assert_eq!(scene.offerer.history().discharges, 3);
    scene.assert_refused("max_discharges_per_minute", 1).await;
}

#[tokio::test]
async fn max_failed_logins_per_minute_counts_only_failures() {
    let scene = Scene::with_limits("max_failed_logins_per_minute = 2").await;
    let remote = scene.seen_from(2);
    let form = async |password: &str| {
        let body = json!({"form": {"user": "alice", "password": password}}).to_string();
        remote.http("POST", "/auth/form", &body).await.unwrap()
    };
    let succeed = async || {
        for _ in 0..5 {
            remote.user("alice", "alice-password").await.unwrap();
            assert_eq!(form("alice-password").await.0, 200);
            scene.stranger_from(2).await.unwrap();
        }
    };
    succeed().await;
    assert_eq!(remote.user("alice", "guess").await.err().unwrap().code, Fault::UNAUTHORIZED);
    succeed().await;
    assert_eq!(form("guess").await.0, 401);

    let fault = soon(remote.user("alice", "one-guess-too-many")).await.err().unwrap();
    assert_eq!(fault.code, TRY_AGAIN);
    assert_names(fault, "max_failed_logins_per_minute");
    assert_names(form("one-guess-too-many").await.1, "max_failed_logins_per_minute");
    assert!(!scene.offerer.history().calls.iter().any(|call| call.text.contains("one-guess-too-many")));

    scene.grantee_from(2, &scene.grant().await).await;
    scene.seen_from(3).user("alice", "alice-password").await.unwrap();
    scene.assert_refused("max_failed_logins_per_minute", 2).await;
}
