//! The stage and cause of a failed dial, and the remedy that holds whatever was dialled.

use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::lookup::LookupError;
use crate::keys::tls::BrokenChain;
use crate::text::excerpt;

/// The steps of a dial and of what follows it, in order. A protocol need not have all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Dns,
    /// Reaching the proxy, and its CONNECT.
    Proxy,
    Tcp,
    Tls,
    /// The HTTP request that opens the protocol.
    Upgrade,
    Login,
    /// The server is the one that was meant.
    Identity,
    Ping,
}

impl Stage {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::Proxy => "proxy",
            Self::Tcp => "tcp",
            Self::Tls => "tls",
            Self::Upgrade => "upgrade",
            Self::Login => "login",
            Self::Identity => "identity",
            Self::Ping => "ping",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A name has no IP that may be dialled. At [`Stage::Proxy`] it is the proxy's own.
    Unresolved,
    Timeout,
    Refused,
    Credentials,
    /// The proxy works, but not what lies behind it.
    BeyondProxy,
    /// The peer's certificate is from no trusted CA.
    Untrusted,
    /// The peer's certificate is for another name.
    WrongName,
    /// The peer's certificate has expired, or is not valid yet.
    OutOfDate,
    /// The peer sent an alert that rejects our certificate.
    RejectedByPeer,
    /// Any other TLS error, such as a peer that does not speak TLS.
    TlsProtocol,
    /// The server, or a load balancer before it, says that it cannot serve now.
    Unavailable,
    /// The server answered with an error, so it is alive.
    Answered,
    Other,
}

impl Cause {
    /// Classifies the error of a socket, or of either end of a TLS handshake.
    pub fn of(error: &io::Error) -> Self {
        use rustls::AlertDescription::{BadCertificate, CertificateUnknown, DecryptError, UnknownCA};
        use rustls::CertificateError::*;
        use rustls::Error::{AlertReceived, InvalidCertificate};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(InvalidCertificate(why)) => match why {
                Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => Self::OutOfDate,
                NotValidForName | NotValidForNameContext { .. } => Self::WrongName,
                _ => Self::Untrusted,
            },
            Some(AlertReceived(UnknownCA | BadCertificate | CertificateUnknown | DecryptError)) => {
                Self::RejectedByPeer
            }
            Some(_) => Self::TlsProtocol,
            None if error.kind() == io::ErrorKind::ConnectionRefused => Self::Refused,
            None if error.kind() == io::ErrorKind::TimedOut => Self::Timeout,
            None => Self::Other,
        }
    }

    /// The peer's certificate did not verify.
    pub fn is_certificate(self) -> bool {
        matches!(self, Self::Untrusted | Self::WrongName | Self::OutOfDate)
    }

    /// TLS itself failed, and not the connection under it.
    pub fn is_tls(self) -> bool {
        self.is_certificate() || matches!(self, Self::RejectedByPeer | Self::TlsProtocol)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {detail}", stage.as_str())]
pub struct Failure {
    pub stage: Stage,
    pub cause: Cause,
    /// For the operator. Safe to print, but it may name addresses.
    pub detail: String,
}

impl Failure {
    pub fn new(stage: Stage, cause: Cause, detail: impl fmt::Display) -> Self {
        Self { stage, cause, detail: excerpt(&detail.to_string(), 400) }
    }

    pub fn timeout(stage: Stage, limit: Duration) -> Self {
        let limit = humantime::format_duration(limit);
        Self::new(stage, Cause::Timeout, format_args!("no answer within {limit}"))
    }

    pub fn of_io(stage: Stage, error: &io::Error) -> Self {
        match BrokenChain::behind(error) {
            Some(why) => Self::new(stage, Cause::Untrusted, format_args!("untrusted certificate: {why}")),
            None => Self::new(stage, Cause::of(error), error),
        }
    }

    /// Callers that know what they dialled put their own remedies in front of these.
    pub fn remedy(&self) -> &'static str {
        match (self.stage, self.cause) {
            (Stage::Dns, _) => "Check the name's spelling and its DNS record, and `servers` under [dns].",
            (Stage::Proxy, Cause::Credentials) => {
                "Give `proxy` the right credentials: http://USER:PASSWORD@HOST:PORT."
            }
            (Stage::Proxy, Cause::Refused) => {
                "Have the proxy allow CONNECT to this address and port. Many allow only port 443."
            }
            (Stage::Proxy, Cause::BeyondProxy) => {
                "Check that the server is up and that the proxy can reach it."
            }
            (Stage::Proxy, _) => {
                "Check that `proxy` names a running HTTP proxy, which can reach this address."
            }
            (Stage::Tcp, Cause::Refused) => {
                "Nothing listens there. Check the port, and that the server runs."
            }
            (Stage::Tcp, _) => "Check the route there, and open the port in the firewall or security group.",
            (_, Cause::OutOfDate) => "Check this machine's clock, then renew the server's certificate.",
            (_, Cause::Untrusted | Cause::WrongName) => {
                "Check the CA and the name that are expected, and look for TLS inspection on the way."
            }
            _ => "Check that this is the right port, and that anything in between passes TCP through.",
        }
    }
}

impl From<LookupError> for Failure {
    fn from(error: LookupError) -> Self {
        Self::new(Stage::Dns, Cause::Unresolved, error)
    }
}

/// Fails `stage` if `work` takes longer than `limit`.
pub async fn within<T>(
    limit: Duration,
    stage: Stage,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(Failure::timeout(stage, limit)))
}
