//! How a site knows its hub.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use crate::config::CaCert;
use crate::juju::SERVER_NAME;
use crate::keys::tls::{self, TlsError};
use crate::net::Host;

/// Trusts the invitation's CA alone, and verifies the one name that all of a gateway's certificates carry.
/// The CA is the hub's identity, so an invitation outlives a change to `hub.advertise`.
pub fn client_config(ca_pem: &str) -> Result<Arc<ClientConfig>, TlsError> {
    let mut config = tls::client_config_for(
        &tls::pinned(ca_pem)?,
        Some(tls::name_of(&Host::Name(SERVER_NAME.to_owned()))),
    )?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

/// The hub's own name, as any HTTPS client would send it. Proxies compare it with what was asked for.
pub fn server_name(host: &Host) -> ServerName<'static> {
    tls::server_name(&CaCert::System, host)
}
