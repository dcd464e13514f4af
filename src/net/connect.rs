//! Dialling through an HTTP CONNECT proxy.

use super::HostPort;
use crate::telemetry::Secret;

/// An HTTP CONNECT proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub address: HostPort,
    /// `user:password`, percent-decoded.
    pub credentials: Option<Secret>,
}
