//! One connection to a controller's port: TLS, one HTTP request, and perhaps a relay after it.

use std::convert::Infallible;
use std::sync::Arc;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::relay::Relay;
use super::routes::HttpConnection;
use super::throttle::Throttle;
use super::{Caller, ControllerPort};
use crate::net::{Stream, Tls};
use crate::telemetry::{Reason, Refusal};

/// A discharge carries its caveat in the query string, which takes a few kilobytes.
const MAX_REQUEST_HEAD: usize = 16 << 10;

impl ControllerPort {
    pub async fn serve(self: Arc<Self>, stream: Stream, caller: Caller) {
        let source = caller.peer.ip();
        let mut throttle = Throttle::new(source.into());
        let evicted = caller.slot.evicted();
        let conversation = std::pin::pin!(self.converse(stream, caller));
        let outcome = tokio::select! {
            limit = evicted => Err(Refusal::limit(limit)),
            outcome = throttle.pace(&self.proxy.strangers_time, conversation) => outcome,
        };
        match outcome {
            // A task of its own, so that the handshake's much larger state is freed.
            Ok(Some(relay)) => drop(self.proxy.relays.spawn(relay.run().in_current_span())),
            Ok(None) => {}
            Err(refusal) => self.refuse(&refusal, source),
        }
    }

    async fn converse(
        self: &Arc<Self>,
        stream: Stream,
        caller: Caller,
    ) -> Result<Option<Box<Relay>>, Refusal> {
        let (source, deadline) = (caller.peer.ip(), caller.trace.accepted + self.limits.handshake_timeout);
        let tls = match timeout_at(deadline, Tls::accept(self.tls.clone(), stream)).await {
            Ok(Ok(tls)) => tls,
            Ok(Err(error)) => return explain_failed_handshake(&error).map_or(Ok(None), Err),
            Err(_) => return Err(Refusal::limit(Reason::HandshakeTimeout)),
        };

        let http = HttpConnection {
            port: self,
            source,
            deadline,
            caller: Mutex::new(caller),
            prepared: Mutex::new(None),
        };
        let service =
            service_fn(|request| Box::pin(async { Ok::<_, Infallible>(http.answer(request).await) }));
        let mut connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(deadline.saturating_duration_since(Instant::now()))
            .max_buf_size(MAX_REQUEST_HEAD)
            .serve_connection(TokioIo::new(tls), service);
        let served = std::future::poll_fn(|cx| connection.poll_without_shutdown(cx)).await;
        let http1::Parts { io, read_buf, .. } = connection.into_parts();
        match (served, http.prepared.into_inner()) {
            (Err(error), _) if error.is_timeout() => Err(Refusal::limit(Reason::HandshakeTimeout)),
            (Err(error), _) if error.is_parse() => {
                Err(Refusal::new(Reason::Malformed, "not a valid HTTP request"))
            }
            (Ok(()), Some(_)) if !read_buf.is_empty() => {
                Err(Refusal::new(Reason::Malformed, "frames were sent before the upgrade was answered"))
            }
            (Ok(()), Some(prepared)) => {
                Ok(Some(Relay::new(io.into_inner(), http.caller.into_inner(), prepared)))
            }
            (Ok(()), None) => {
                let close_notify = async { tokio::io::AsyncWriteExt::shutdown(&mut io.into_inner()).await };
                let _ = tokio::time::timeout(self.limits.handshake_timeout, close_notify).await;
                Ok(None)
            }
            (Err(_), _) => Ok(None),
        }
    }
}

/// Consumers dial all addresses at once and close all but the first to answer, so a handshake that just stops is normal.
fn explain_failed_handshake(error: &std::io::Error) -> Option<Refusal> {
    use rustls::AlertDescription::{BadCertificate, UnknownCA};
    let detail = match error.get_ref()?.downcast_ref::<rustls::Error>()? {
        rustls::Error::AlertReceived(BadCertificate | UnknownCA) => {
            "the caller does not trust this gateway's certificate; it has probably stored another CA"
                .to_owned()
        }
        other => format!("the TLS handshake failed: {other}"),
    };
    Some(Refusal::new(Reason::Tls, detail))
}
