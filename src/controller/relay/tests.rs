//! The relay's deadlines, on a paused clock. Both of its legs are pipes in memory.

use std::task::Poll;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncWriteExt, duplex};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::*;
use crate::access::Access;
use crate::config;
use crate::controller::Phase;
use crate::controller::upstream::Upstream;
use crate::dial::{Patience, Resolver};
use crate::inspect::{Discharge, Rules, SharedRules, Subrequest, Subresponse};
use crate::juju::SERVER_NAME;
use crate::keys::{Keys, tls};
use crate::net::{Capacity, SlotTable, Stream};
use crate::telemetry::{ConnectionSpan, Reason, Refusal};

const UUID: &str = "c0c0c0c0-0000-4000-8000-000000000001";
const SECOND: Duration = Duration::from_secs(1);

struct Fixture {
    backend: Arc<Backend>,
    consumer: WebSocketStream<Tls>,
    controller: WebSocketStream<Tls>,
    accepted: Instant,
    _state_dir: TempDir,
}

impl Fixture {
    /// Only a dial gives a lease, so a node on loopback completes handshakes and then says nothing. The clock
    /// is paused after that dial.
    async fn start(path: Path) -> Self {
        let keys = Arc::new(Keys::generate().unwrap());
        let server = tls::server_config(&keys, &[]).unwrap();
        let client = tls::client_config(&tls::pinned(keys.ca_pem()).unwrap()).unwrap();
        let (node, node_tls) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.clone());
        let text = format!(
            "[health]\ninterval = '1h'\ntimeout = '1h'\n[controllers.prod]\nuuid = '{UUID}'\naddresses = ['{}']\n\
             ca_cert = {:?}\nadvertise = ['gw.test:443']\nlisten = '127.0.0.1:0'",
            node.local_addr().unwrap(),
            keys.ca_pem()
        );
        tokio::spawn(async move {
            let mut open = Vec::new();
            while let Ok((socket, _)) = node.accept().await {
                open.push(Tls::accept(node_tls.clone(), Stream::Tcp(socket)).await);
            }
        });
        let (config, state_dir) =
            (config::parse(&text, "test.toml".as_ref()).unwrap(), TempDir::new().unwrap());
        let (settings, resolver) =
            (&config.controllers["prod"], Resolver::new(&[([127, 0, 0, 1], 0).into()]));
        let upstream =
            Upstream::start(settings.clone(), client.clone(), config.health, resolver, state_dir.path());
        let ((), lease) = upstream.open(SECOND, Patience::Hurried, |_| async { Ok(()) }).await.unwrap();
        let rules = Rules::new(settings.clone(), SharedRules::new(&config, keys, Access::listed(&config)));
        let backend = Backend::new(rules, upstream, Arc::default());
        tokio::time::pause();

        let pipe = async || {
            let (near, far) = duplex(1 << 16);
            let connect =
                Tls::connect(client.clone(), SERVER_NAME.try_into().unwrap(), Stream::Other(Box::new(near)));
            tokio::try_join!(connect, Tls::accept(server.clone(), Stream::Other(Box::new(far)))).unwrap()
        };
        let ((consumer, from_consumer), (to_controller, controller)) = (pipe().await, pipe().await);
        let peer: std::net::SocketAddr = ([127, 0, 0, 1], 1).into();
        let slot =
            SlotTable::default().open_slot(peer.ip(), Capacity { total: 1, per_source: 1, strangers: 1 });
        let trace = ConnectionSpan::open(("controller", "prod"), peer, None);
        let (accepted, caller) = (trace.accepted, Caller { peer, link: None, trace, slot: slot.unwrap() });
        let host = HeaderValue::from_static("gw.test:443");
        let address = settings.advertise[0].clone();
        let prepared = Prepared {
            backend: backend.clone(),
            path,
            host,
            address,
            controller: Some((to_controller, lease)),
        };
        tokio::spawn(Relay::new(from_consumer, caller, prepared).run());
        Self {
            backend,
            consumer: WebSocketStream::from_raw_socket(consumer, Role::Client, None).await,
            controller: WebSocketStream::from_raw_socket(controller, Role::Server, None).await,
            accepted,
            _state_dir: state_dir,
        }
    }

    async fn logged_in(path: Path) -> Self {
        let mut fixture = Self::start(path).await;
        fixture.send_login().await;
        fixture.answer_login().await;
        fixture
    }

    async fn send_login(&mut self) {
        let params = json!({"auth-tag": "user-jujuanonymous"});
        let login =
            json!({"request-id": 1, "type": "Admin", "version": 3, "request": "Login", "params": params});
        self.consumer.send(Message::text(login.to_string())).await.unwrap();
        assert!(self.controller.next().await.unwrap().unwrap().is_text());
    }

    async fn answer_login(&mut self) {
        let reply = json!({"request-id": 1, "response": {"controller-tag": format!("controller-{UUID}"), "servers": []}});
        self.controller.send(Message::text(reply.to_string())).await.unwrap();
        assert_eq!(self.reply().await["response"]["controller-tag"], format!("controller-{UUID}"));
    }

    async fn reply(&mut self) -> Value {
        serde_json::from_slice(&self.consumer.next().await.unwrap().unwrap().into_data()).unwrap()
    }

    async fn stays_open_for(&mut self, seconds: u32) {
        let next = timeout(seconds * SECOND, self.consumer.next()).await;
        assert!(next.is_err(), "{next:?}");
    }

    /// Expects the close frame for `refusal`, this many whole seconds after the connection was accepted.
    async fn closes_at(&mut self, seconds: u64, refusal: Refusal) {
        let next = timeout(100 * SECOND, self.consumer.next()).await;
        let Ok(Some(Ok(Message::Close(Some(frame))))) = next else { panic!("{next:?}") };
        assert_eq!((u16::from(frame.code), &*frame.reason), (refusal.reason.close_code(), &*refusal.detail));
        assert_eq!(self.accepted.elapsed().as_secs(), seconds);
    }
}

fn model() -> Path {
    Path::Model("11111111-1111-4111-8111-111111111111".parse().unwrap())
}

fn stopping() -> Refusal {
    Refusal::new(Reason::Draining, "no longer served here; reconnect")
}

#[tokio::test]
async fn a_login_must_come_within_handshake_timeout() {
    Fixture::start(Path::Controller).await.closes_at(10, Refusal::limit(Reason::HandshakeTimeout)).await;
}

#[tokio::test]
async fn on_a_model_a_grant_must_come_within_stranger_timeout() {
    Fixture::logged_in(model()).await.closes_at(60, Refusal::limit(Reason::StrangerTimeout)).await;
}

#[tokio::test]
async fn the_address_updater_needs_no_grant() {
    Fixture::logged_in(Path::Controller).await.stays_open_for(120).await;
}

#[tokio::test]
async fn an_unfinished_message_must_grow_by_16_kib_in_each_handshake_timeout() {
    let mut fixture = Fixture::logged_in(Path::Controller).await;
    // The header of a masked text frame of 60,000 bytes, enough of it to count, and too little.
    for bytes in [&[0x81, 0xfe, 0xea, 0x60, 0, 0, 0, 0][..], &[b' '; 16 << 10], b" "] {
        sleep(7 * SECOND).await;
        fixture.consumer.get_mut().write_all(bytes).await.unwrap();
    }
    fixture.closes_at(14 + 10, Refusal::limit(Reason::HandshakeTimeout)).await;
}

#[tokio::test]
async fn a_drain_waits_for_the_call_in_flight_and_no_longer() {
    let mut fixture = Fixture::start(model()).await;
    fixture.send_login().await;
    fixture.backend.set_phase(Phase::Draining);
    fixture.stays_open_for(5).await;
    fixture.answer_login().await;
    fixture.closes_at(5, stopping()).await;
}

#[tokio::test]
async fn the_end_of_a_drain_answers_the_call_in_flight() {
    let mut fixture = Fixture::start(model()).await;
    fixture.send_login().await;
    fixture.backend.set_phase(Phase::Draining);
    fixture.stays_open_for(19).await;
    fixture.backend.set_phase(Phase::Stopped);
    let reply = fixture.reply().await;
    assert!(reply["request-id"] == 1 && reply["error"] == stopping().message(), "{reply}");
    fixture.closes_at(19, stopping()).await;
}

#[tokio::test]
async fn a_renewal_gives_a_silent_controller_ten_seconds() {
    let fixture = Fixture::start(model()).await;
    let host = HeaderValue::from_static("gw.test:443");
    let mut subrequests = Subrequests::new(fixture.backend.clone(), host, [127, 0, 0, 1].into());
    subrequests.start(1, None, Subrequest::Discharge("/offeraccess/discharge".into()));
    assert!((2 << 10..6 << 10).contains(&subrequests.held()), "{}", subrequests.held());
    let (_, outcome) = poll_fn(|cx| subrequests.poll_next(cx).map_or(Poll::Pending, Poll::Ready)).await;
    assert!(matches!(outcome, Subresponse::Discharge(Discharge::Failed(_))) && subrequests.held() == 0);
    assert_eq!(fixture.accepted.elapsed().as_secs(), 10);
}
