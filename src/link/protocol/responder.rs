//! The end of a link that is asked for streams, as HTTP/2's server: a site's, or an exporter's.

use std::sync::Arc;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Request, Response, StatusCode};

use super::channel::{Channel, Pump};
use super::message::Opening;
use super::session::{LinkConnection, MAX_STREAMS, Started, configured};
use crate::net::Io;
use crate::telemetry::{Reason, Refusal};

/// A stream that the other end asks for. Dropping it declines.
pub struct Incoming {
    pub(in crate::link) link: Arc<LinkConnection>,
    is_caller: bool,
    request: Option<Request<RecvStream>>,
    respond: SendResponse<Bytes>,
}

impl Incoming {
    pub fn accept(self) -> Channel {
        let (channel, pump) = self.channel();
        self.accept_with(pump, std::future::pending());
        channel
    }

    /// Neither accepts nor declines, until the link ends.
    pub async fn hold(self) {
        self.link.closed.cancelled().await;
    }

    /// For a stream that is handed on before it is known whether to accept it.
    pub(in crate::link) fn channel(&self) -> (Channel, Pump) {
        Channel::new(self.link.meter.clone(), self.is_caller)
    }

    /// See [`Pump::run`] for `reset`.
    pub(in crate::link) fn accept_with(
        mut self,
        pump: Pump,
        reset: impl Future<Output = ()> + Send + 'static,
    ) {
        // If this fails, the other end has already given the caller to another link.
        let halves = self.respond.send_response(Response::new(()), false).ok().zip(self.request.take());
        tokio::spawn(pump.run(halves.map(|(send, request)| (send, request.into_body())), reset));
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

impl LinkConnection {
    /// Drives the connection until it ends.
    pub(super) async fn answer_streams(
        self: &Arc<Self>,
        io: Box<dyn Io>,
        started: Started,
        on_stream: impl Fn(Result<Opening, Refusal>, Incoming),
    ) -> Result<(), h2::Error> {
        // The opening end counts callers; the margin is for the control stream and those that are closing.
        let mut driver = configured!(h2::server::Builder::new())
            .max_concurrent_streams(2 * MAX_STREAMS)
            .handshake(io)
            .await?;
        let mut started = Some(started);
        while let Some((request, respond)) = driver.accept().await.transpose()? {
            let opening = Opening::parse(&request).map_err(|error| Refusal::new(Reason::LinkStream, error.0));
            let is_caller = matches!(opening, Ok(Opening::Caller { .. }));
            let incoming = Incoming { link: self.clone(), is_caller, request: Some(request), respond };
            if opening != Ok(Opening::Control) {
                on_stream(opening, incoming);
            } else if let Some(started) = started.take() {
                let _ = started.send((driver.ping_pong(), incoming.accept()));
            }
            // Streams that are waiting already need no read, so nothing else here would yield.
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }
}
