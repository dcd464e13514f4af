//! The end of a link that is asked for streams, as HTTP/2's server: a site's, or an exporter's.

use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Request, Response, StatusCode};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::channel::{Channel, Pump};
use super::hello::Malformed;
use super::message::{Notice, Opening};
use super::meter::LinkCounters;
use super::session::{
    LinkConnection, MAX_STREAMS, SETUP_TIMEOUT, Upgraded, configured, ended, with_room_for_frames,
};

/// A stream that the other end asks for. Dropping it declines.
pub struct Incoming {
    request: Option<Request<RecvStream>>,
    respond: SendResponse<Bytes>,
}

impl Incoming {
    /// Returns the work of carrying the stream, to be spawned.
    pub fn accept(mut self, pump: Pump) -> impl Future<Output = ()> + use<> {
        // If this fails, the other end has already given the caller to another link.
        let halves = self.respond.send_response(Response::new(()), false).ok().zip(self.request.take());
        async move {
            if let Some((send, request)) = halves {
                pump.run(send, request.into_body()).await;
            }
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if self.request.is_some() {
            let mut response = Response::new(());
            *response.status_mut() = StatusCode::FORBIDDEN;
            let _ = self.respond.send_response(response, true);
        }
    }
}

/// Keeps the link until it ends, and returns why it did. It is ready at the first call of `on_notice`.
/// `on_stream` must not block.
pub async fn respond(
    Upgraded { tls, heard, version, peer_release }: Upgraded,
    counters: Arc<LinkCounters>,
    changes: watch::Receiver<()>,
    own: impl Fn() -> Notice,
    mut on_notice: impl FnMut(&Arc<LinkConnection>),
    mut on_stream: impl FnMut(&Arc<LinkConnection>, Result<Opening, Malformed>, Incoming),
) -> String {
    // The opening end counts callers; the margin is for the control stream and those that are closing.
    let handshake = configured!(h2::server::Builder::new())
        .max_concurrent_streams(2 * MAX_STREAMS)
        .handshake(with_room_for_frames(tls));
    let mut driver = match timeout(SETUP_TIMEOUT, handshake).await {
        Ok(Ok(driver)) => driver,
        Ok(Err(error)) => return ended(Err(error)),
        Err(_) => return "the other end did not start HTTP/2".to_owned(),
    };
    let (connection, pings) =
        (LinkConnection::new(version, peer_release, heard, counters), driver.ping_pong());
    let (control_opened, control) = oneshot::channel();
    let streams = async {
        let mut control_opened = Some(control_opened);
        loop {
            let (request, respond) = match driver.accept().await.transpose() {
                Ok(Some(stream)) => stream,
                outcome => return ended(outcome.map(drop)),
            };
            let (opening, incoming) =
                (Opening::parse(&request), Incoming { request: Some(request), respond });
            if opening != Ok(Opening::Control) {
                on_stream(&connection, opening, incoming);
            } else if let Some(opened) = control_opened.take() {
                let (channel, pump) = Channel::new(Arc::default());
                let _ = opened.send(channel);
                tokio::spawn(incoming.accept(pump));
            }
            // Streams that are waiting already need no read, so nothing else here would yield.
            tokio::task::coop::consume_budget().await;
        }
    };
    let notices = async {
        let Ok(Ok(control)) = timeout(SETUP_TIMEOUT, control).await else {
            return "the other end did not open the control stream".to_owned();
        };
        connection.exchange_notices(control, changes, own, || on_notice(&connection)).await
    };
    let work = async {
        tokio::select! {
            why = streams => why,
            why = notices => why,
        }
    };
    connection.supervise(pings, work).await
}
