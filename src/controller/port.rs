//! One socket or link name, and the controllers behind it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use rustls::ServerConfig;

use super::{Backend, Shared};
use crate::clock::unix_seconds;
use crate::config::{self, Limits, Name};
use crate::net::{HostPort, Origin, Slot};
use crate::telemetry::{ConnectionSpan, Reason, Refusal};

pub struct ControllerPort {
    /// For refusals that come before the controller is known.
    label: Name,
    pub(super) tls: Arc<ServerConfig>,
    backends: Vec<Arc<Backend>>,
    by_host: HashMap<HostPort, Arc<Backend>>,
    pub(super) limits: Limits,
    pub(super) proxy: Arc<Shared>,
}

impl ControllerPort {
    pub fn new(
        label: Name,
        tls: Arc<ServerConfig>,
        backends: Vec<(Arc<Backend>, Vec<HostPort>)>,
        limits: Limits,
        proxy: Arc<Shared>,
    ) -> Arc<Self> {
        let by_host =
            backends.iter().flat_map(|(backend, hosts)| hosts.iter().map(|h| (h.clone(), backend.clone())));
        let by_host = by_host.collect();
        let backends = backends.into_iter().map(|(backend, _)| backend).collect();
        Arc::new(Self { label, tls, backends, by_host, limits, proxy })
    }

    pub fn allows(&self, source: IpAddr) -> bool {
        self.backends.iter().any(|backend| backend.rules().controller.allows_source(source))
    }

    /// Juju sends the same SNI to every controller, so only `Host` can tell them apart.
    pub(super) fn backend_for(&self, host: &HostPort) -> Option<&Arc<Backend>> {
        match &self.backends[..] {
            [only] => Some(only),
            _ => self.by_host.get(host),
        }
    }

    /// Of all that can fail in TLS, a consumer does only this: it asks for Juju's name, and rejects the certificate.
    pub(super) fn note_rejected_certificate(&self, source: IpAddr) {
        let controllers = self.backends.iter().map(|backend| backend.name.clone()).collect();
        self.proxy.lockouts.lock().fail(controllers, source, Reason::Tls, unix_seconds(SystemTime::now()));
    }

    pub(super) fn refuse(&self, refusal: &Refusal, source: IpAddr) {
        self.proxy.refusals.record(&self.label, refusal.reason, Some(source), &refusal.detail);
    }
}

/// One connection, however it arrived.
pub struct Caller {
    pub peer: SocketAddr,
    /// The link that carries it, if any.
    pub link: Option<Name>,
    pub trace: ConnectionSpan,
    pub slot: Slot,
}

impl Caller {
    pub(super) fn check(&self, controller: &config::Controller) -> Result<(), Refusal> {
        let origin = Origin { peer: self.peer, link: self.link.clone() };
        origin.check(controller.allow_from.as_ref(), &controller.entrances.links)
    }
}
