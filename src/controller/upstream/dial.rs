//! Where a controller is, and verified TLS connections to it.

use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;

use crate::config::{CaCert, Controller, Name, Space};
use crate::dial::{self, Dialer, Failure, Pace, Route};
use crate::juju::ControllerUuid;
use crate::keys::tls;
use crate::net::{HostPort, Networks, Proxy, Stream, Tls};

/// Leaves the last attempt some time inside a consumer's two seconds.
pub const PACE: Pace = Pace::AllBy(Duration::from_millis(1200));

/// All that is needed to dial a controller.
#[derive(Clone, Debug)]
pub struct Destination {
    pub name: Name,
    pub uuid: ControllerUuid,
    pub addresses: Vec<HostPort>,
    pub ca_cert: CaCert,
    pub proxy: Option<Proxy>,
    pub spaces: Vec<Space>,
    pub subnets: Networks,
}

impl From<&Controller> for Destination {
    fn from(controller: &Controller) -> Self {
        let Controller { name, uuid, addresses, ca_cert, proxy, spaces, subnets, .. } = controller.clone();
        Self { name, uuid, addresses, ca_cert, proxy, spaces, subnets }
    }
}

/// A dialer that verifies the controller's certificate. Each `limit` is for one stage.
#[derive(Clone)]
pub struct TlsDialer {
    pub tcp: Dialer,
    pub tls: Arc<ClientConfig>,
    pub ca: CaCert,
}

impl TlsDialer {
    pub async fn dial(&self, route: &Route, limit: Duration) -> Result<Tls, Failure> {
        self.shake_hands(self.tcp.connect(&route.target, limit).await?, route, limit).await
    }

    pub async fn shake_hands(&self, stream: Stream, route: &Route, limit: Duration) -> Result<Tls, Failure> {
        dial::tls(stream, self.tls.clone(), tls::server_name(&self.ca, &route.host.host), limit).await
    }
}
