//! One connection to a controller's port: TLS, one HTTP request, and perhaps a relay after it.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderValue, Request};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::relay::{Prepared, Relay};
use super::routes::{HttpResponse, Route, closing, host_of, refused, route};
use super::throttle::Throttle;
use super::{Backend, Caller, ControllerPort, Phase, Rate, bakery, upgrade};
use crate::dial::{Cause, Patience};
use crate::inspect::Path;
use crate::juju::SERVER_NAME;
use crate::keys::tls::SniWitness;
use crate::net::{HostPort, Stream, Tls};
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

/// A discharge carries its caveat in the query string, which takes a few kilobytes.
const MAX_REQUEST_HEAD: usize = 16 << 10;

impl ControllerPort {
    pub async fn serve(self: Arc<Self>, stream: Stream, caller: Caller) {
        let source = caller.peer.ip();
        let mut throttle = Throttle::new(source.into());
        let evicted = caller.slot.evicted();
        let conversation = std::pin::pin!(self.handshake_and_serve(stream, caller));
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

    async fn handshake_and_serve(
        self: &Arc<Self>,
        stream: Stream,
        caller: Caller,
    ) -> Result<Option<Box<Relay>>, Refusal> {
        let (source, deadline) = (caller.peer.ip(), caller.trace.accepted + self.limits.handshake_timeout);
        let (config, sni) = SniWitness::attach(&self.tls);
        let tls = match timeout_at(deadline, Tls::accept(config, stream)).await {
            Ok(Ok(tls)) => tls,
            Ok(Err(error)) => {
                if Cause::of(&error) == Cause::RejectedByPeer && sni.asked_for_juju() {
                    self.note_rejected_certificate(source);
                }
                return explain_failed_handshake(&error, sni.asked_for_juju()).map_or(Ok(None), Err);
            }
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

/// The HTTP part of one connection.
struct HttpConnection<'p> {
    port: &'p Arc<ControllerPort>,
    source: IpAddr,
    deadline: Instant,
    caller: Mutex<Caller>,
    /// Set when the answer is an upgrade.
    prepared: Mutex<Option<Prepared>>,
}

impl HttpConnection<'_> {
    async fn answer(&self, request: Request<Incoming>) -> HttpResponse {
        let host = host_of(&request).map(|(header, address)| (header.clone(), address));
        let backend = host.as_ref().and_then(|(_, address)| self.port.backend_for(address));
        let (Some((host, address)), Some(backend)) = (&host, backend) else {
            let host = host.map_or("the Host".to_owned(), |(_, address)| address.to_string());
            let detail = format!("{host} is in no controller's advertise or aliases");
            let refusal = Refusal::new(Reason::UnknownHost, detail);
            self.port.refuse(&refusal, self.source);
            return refused(&refusal);
        };
        self.serve(request, host, address, backend).await.unwrap_or_else(|refusal| {
            backend.refuse(&refusal, self.source);
            refused(&refusal)
        })
    }

    async fn serve(
        &self,
        request: Request<Incoming>,
        host: &HeaderValue,
        address: &HostPort,
        backend: &Arc<Backend>,
    ) -> Result<HttpResponse, Refusal> {
        let controller = backend.rules().controller.clone();
        self.caller.lock().check(&controller)?;
        let route =
            route(request.method(), request.uri().path(), controller.user_logins).ok_or_else(|| {
                let asked = excerpt(&format!("{} {}", request.method(), request.uri().path()), 100);
                Refusal::new(Reason::ForbiddenPath, format!("{asked} is not served by this gateway"))
            })?;
        match route {
            Route::Rpc(path) => return self.upgrade(&request, host, address, path, backend).await,
            Route::LoginForm => backend.spend(Rate::FailedLogins, self.source)?,
            Route::Discharge | Route::Bakery => backend.spend(Rate::Discharges, self.source)?,
        }
        let request = bakery::outgoing(request, host, self.deadline).await?;
        let answer = match route {
            Route::Discharge => bakery::forward_discharge(backend, &request, self.source).await?,
            _ => bakery::forward(backend, &request).await?,
        };
        if route == Route::LoginForm && answer.status().is_success() {
            backend.refund(Rate::FailedLogins, self.source);
        }
        Ok(closing(answer))
    }

    async fn upgrade(
        &self,
        request: &Request<Incoming>,
        host: &HeaderValue,
        address: &HostPort,
        path: Path,
        backend: &Arc<Backend>,
    ) -> Result<HttpResponse, Refusal> {
        let answer = upgrade::acceptance(request)?;
        if backend.state.borrow().phase != Phase::Serving {
            return Err(Refusal::new(Reason::Draining, "this gateway is shutting down"));
        }
        let entered = self.caller.lock().slot.enter_as_stranger(self.port.limits.max_strangers_per_source);
        entered.map_err(Refusal::limit)?;
        // In doubt, dial before answering: a consumer tries its other addresses only after a failed upgrade.
        let controller = match backend.upstream.is_healthy() {
            true => None,
            false => Some(upgrade::open(&backend.upstream, host, path, Patience::Hurried).await?),
        };
        // A copy, because the original would keep the request's whole buffer for as long as the relay lasts.
        let host = HeaderValue::from_bytes(host.as_bytes()).unwrap_or_else(|_| host.clone());
        let (backend, address) = (backend.clone(), address.clone());
        *self.prepared.lock() = Some(Prepared { backend, path, host, address, controller });
        Ok(answer)
    }
}

/// Consumers dial all addresses at once and close all but the first to answer, so a handshake that just stops is normal.
fn explain_failed_handshake(error: &std::io::Error, is_juju: bool) -> Option<Refusal> {
    let detail = match Cause::of(error) {
        Cause::RejectedByPeer if !is_juju => {
            format!(
                "the caller does not trust this gateway's certificate, and is no consumer: it did not ask for {SERVER_NAME}"
            )
        }
        Cause::RejectedByPeer => {
            "the caller does not trust this gateway's certificate; it has probably stored another CA"
                .to_owned()
        }
        cause if cause.is_tls() => format!("the TLS handshake failed: {error}"),
        _ => return None,
    };
    Some(Refusal::new(Reason::Tls, detail))
}
