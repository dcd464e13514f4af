//! Several links and many callers.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use super::pattern;
use super::world::*;

#[tokio::test]
async fn a_caller_moves_on_from_a_link_that_has_gone_silent() {
    let (hub, silence) = (TestHub::start(&new_keys()).await, CancellationToken::new());
    let mut doomed = hub.invite("dc1");
    doomed.invitation.addresses = vec![cable(hub.address, silence.clone()).await.into()];
    let _doomed = TestSite::start("doomed", doomed);
    hub.await_links(1).await;
    let _survivor = TestSite::start("survivor", hub.invite("dc1"));
    hub.await_links(2).await;

    silence.cancel();
    // Of two idle links the older is asked first.
    assert_eq!(hub.answerer().await.unwrap(), "survivor");
    let links = &hub.status("dc1").links;
    assert_eq!(links.iter().map(|link| link.session.responsive).collect::<Vec<_>>(), [false, true]);
}

#[tokio::test]
async fn a_draining_site_gets_callers_only_while_it_is_the_last() {
    let hub = TestHub::start(&new_keys()).await;
    let old = TestSite::start("old", hub.invite("dc1"));
    hub.await_links(1).await;
    old.site.drain();
    eventually("the notice", || hub.status("dc1").links[0].session.peer_draining).await;
    assert_eq!(hub.answerer().await.unwrap(), "old");

    let new = TestSite::start("new", hub.invite("dc1"));
    hub.await_links(2).await;
    let (greeting, held) = hub.call("dc1", "prod").await.unwrap();
    assert!(greeting.starts_with("new"));
    assert_eq!(hub.answerer().await.unwrap(), "new");

    drop(new);
    assert_closed(held).await;
    assert_eq!(hub.answerer().await.unwrap(), "old");
    old.site.close();
    assert_eq!(hub.answerer().await, None);
}

#[tokio::test]
async fn a_site_can_decline_a_draining_hubs_callers_while_it_has_another() {
    let keys = new_keys();
    let (old, new) = (TestHub::start(&keys).await, TestHub::start(&keys).await);
    let mut link = old.invite("dc1");
    link.invitation.addresses.extend([new.address, old.address].map(crate::net::HostPort::from));
    let site = TestSite::start("one", link);
    old.await_links(1).await;
    new.await_links(1).await;
    assert_eq!(site.site.status().hubs.len(), 2);
    let mut held = old.call("dc1", "prod").await.unwrap().1;

    let await_serving = async |expected: bool| {
        let settle = async {
            while old.answerer().await.is_some() != expected {
                tokio::task::yield_now().await
            }
        };
        tokio::time::timeout(PATIENCE, settle).await.unwrap();
    };
    old.current().sites["dc1"].acceptor.drain();
    await_serving(false).await;
    refusal(&old.refusals, "link_declined").await;
    assert!(old.call("dc1", "pg").await.is_some());
    assert!(new.answerer().await.is_some() && echoes(&mut held).await);

    new.current().sites["dc1"].acceptor.close();
    await_serving(true).await;
}

#[tokio::test]
async fn a_site_cannot_have_links_without_limit() {
    let hub = TestHub::start(&new_keys()).await;
    let _replicas: Vec<TestSite> = (0..65).map(|_| TestSite::start("", hub.invite("dc1"))).collect();
    assert!(refusal(&hub.refusals, "link_full").await.contains("already has 64 links"));
    hub.await_links(64).await;
}

#[tokio::test]
async fn five_thousand_callers_share_one_link_and_may_all_leave_at_once() {
    let hub = TestHub::start(&new_keys()).await;
    let site = TestSite::start("", hub.invite("dc1"));
    hub.await_links(1).await;
    let mut streams = Vec::new();
    for _ in 0..50 {
        let batch = join_all((0..100).map(|_| hub.call("dc1", "prod"))).await;
        streams.extend(batch.into_iter().map(|call| call.unwrap().1));
    }
    for batch in streams.chunks_mut(100) {
        assert!(join_all(batch.iter_mut().map(echoes)).await.into_iter().all(|echoed| echoed));
    }
    assert_eq!(hub.status("dc1").links[0].session.streams, 5000);

    let (mut reader, mut writer) = tokio::io::split(streams.pop().unwrap());
    drop(streams);
    let (sent, mut echoed) = (pattern(2 << 20), Vec::new());
    let send = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
    tokio::try_join!(send, reader.read_to_end(&mut echoed)).unwrap();
    assert!(echoed == sent);
    let streams_at_site = || site.site.status().hubs[0].session.as_ref().map(|session| session.streams);
    eventually("every stream to close", || streams_at_site() == Some(0)).await;
    assert_eq!(site.site.status().totals.links_total, 1);
}
