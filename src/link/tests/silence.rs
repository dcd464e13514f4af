//! Links whose other end completes the hello, and then sends no first notice.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, DuplexStream, duplex};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::world::new_keys;
use crate::access::Access;
use crate::keys::{ExportToken, SiteToken, tls};
use crate::link::hello::{Answer, Hello, Purpose};
use crate::link::{Acceptor, AcceptorSettings, LinkContext, LinkPort, Roles, client_config};
use crate::net::{HostPort, Origin, Stream};
use crate::secret::Secret;

struct Listener {
    port: Arc<LinkPort>,
    acceptor: Arc<Acceptor>,
    token: Secret,
}

impl Listener {
    fn new(roles: Roles) -> Self {
        let (keys, id, name) = (new_keys(), "1d".to_owned(), "db".to_owned());
        let (token, on_stream) = match roles {
            Roles::HUB => (keys.sign(&SiteToken { id, site: name }), None),
            _ => (keys.sign(&ExportToken { id, export: name }), Some(Box::new(|_: &_, _, _| Ok(())) as _)),
        };
        let settings = AcceptorSettings {
            keys: keys.clone(),
            access: Access::revoking(&[]),
            check_origin: Arc::new(|_| Ok(())),
            targets: Vec::new(),
        };
        let acceptor = Acceptor::new(roles, "db".into(), settings, &LinkContext::default(), on_stream);
        let (tls, acceptors) =
            (tls::server_config(&keys, &[]).unwrap(), [("db".into(), acceptor.clone())].into());
        Self {
            port: Arc::new(LinkPort { roles, tls, keys, acceptors }),
            acceptor,
            token: Secret::new(token.unwrap()),
        }
    }

    async fn say_hello(&self) -> (Answer, TlsStream<DuplexStream>) {
        let ((near, far), port) = (duplex(1 << 16), self.port.clone());
        let origin = Origin { peer: ([192, 0, 2, 1], 1).into(), link: None };
        let (host, deadline) = (HostPort::from(origin.peer), Instant::now() + Duration::from_secs(60));
        tokio::spawn(async move { port.serve(Stream::Other(Box::new(far)), &origin, deadline, || {}).await });
        let connector = TlsConnector::from(client_config(self.port.keys.ca_pem()).unwrap());
        let mut tls = connector.connect("gateway.test".try_into().unwrap(), near).await.unwrap();
        let head = Hello::new(&host, Purpose::Serve, self.token.clone()).send(&mut tls).await.unwrap();
        (Answer::parse(&head).unwrap(), tls)
    }
}

/// Speaks HTTP/2, answers pings and has a control stream, on which it says nothing. Ends with the link.
fn stay_silent(roles: Roles, tls: TlsStream<DuplexStream>) -> JoinHandle<()> {
    tokio::spawn(async move {
        if roles == Roles::HUB {
            let mut server: h2::server::Connection<_, &[u8]> =
                h2::server::Builder::new().handshake(tls).await.unwrap();
            let (_request, mut respond) = server.accept().await.unwrap().unwrap();
            let _control = respond.send_response(http::Response::new(()), false).unwrap();
            while let Some(Ok(_)) = server.accept().await {}
        } else {
            let (mut requests, client) = h2::client::handshake(tls).await.unwrap();
            let _control =
                requests.send_request(crate::link::message::Opening::Control.render().unwrap(), false);
            let _ = client.await;
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_silent_link_is_listed_and_timed_out() {
    for roles in [Roles::HUB, Roles::TUNNEL] {
        let (listener, start) = (Listener::new(roles), Instant::now());
        let silent = stay_silent(roles, listener.say_hello().await.1);
        sleep(Duration::from_secs(9)).await;
        let link = listener.acceptor.status().links.remove(0);
        assert_eq!((&*link.token_id, link.session.responsive), ("1d", false));
        silent.await.unwrap();
        let status = listener.acceptor.status();
        assert_eq!((status.links.len(), start.elapsed().as_secs()), (0, 10));
        assert_eq!(status.last_error.unwrap(), "the other end sent no first notice in 10 s");
    }
}

#[tokio::test(start_paused = true)]
async fn silent_links_count_against_the_limit_and_are_revoked() {
    for roles in [Roles::HUB, Roles::TUNNEL] {
        let (listener, start, mut links) = (Listener::new(roles), Instant::now(), Vec::new());
        for _ in 0..roles.max_links {
            links.push(listener.say_hello().await.1);
        }
        assert!(matches!(listener.say_hello().await.0, Answer::Refusal { code, .. } if code == "link_full"));
        listener.acceptor.set_access(Access::revoking(&["1d"]));
        for mut link in links {
            let _ = link.read_to_end(&mut Vec::new()).await;
        }
        assert_eq!((listener.acceptor.status().links.len(), start.elapsed()), (0, Duration::ZERO));
    }
}
