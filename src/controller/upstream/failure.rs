//! Why an address did not work, and what to do about it.

use std::fmt;
use std::io;

use rustls::CertificateError;
use serde::{Deserialize, Serialize};

use crate::juju::client::ClientError;
use crate::net::connect::ConnectError;
use crate::text::excerpt;

/// The steps of a health check, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Dns,
    /// Reaching the proxy, and its CONNECT.
    Proxy,
    Tcp,
    Tls,
    Upgrade,
    Login,
    /// The controller's UUID is the configured one.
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
    Timeout,
    Refused,
    Credentials,
    /// The proxy works, but not what lies behind it.
    BeyondProxy,
    Untrusted,
    WrongName,
    OutOfDate,
    /// The controller answered with an error, so it is alive.
    Answered,
    Other,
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

    pub fn timeout(stage: Stage, limit: std::time::Duration) -> Self {
        Self::new(
            stage,
            Cause::Timeout,
            format_args!("no answer within {}", humantime::format_duration(limit)),
        )
    }

    pub fn of_io(stage: Stage, error: &io::Error) -> Self {
        use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
        let cause = match (error.kind(), error.get_ref().and_then(|inner| inner.downcast_ref())) {
            (_, Some(rustls::Error::InvalidCertificate(why))) => match why {
                Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => Cause::OutOfDate,
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
                    Cause::WrongName
                }
                _ => Cause::Untrusted,
            },
            (io::ErrorKind::ConnectionRefused, _) => Cause::Refused,
            (io::ErrorKind::TimedOut, _) => Cause::Timeout,
            _ => Cause::Other,
        };
        Self::new(stage, cause, error)
    }

    pub fn of_client(stage: Stage, error: &ClientError) -> Self {
        let cause = if matches!(error, ClientError::Juju { .. }) { Cause::Answered } else { Cause::Other };
        Self::new(stage, cause, error)
    }

    /// For a consumer: fixed text, so that it cannot name an address.
    pub fn summary(&self) -> &'static str {
        match (self.stage, self.cause) {
            (Stage::Dns, _) => "its name does not resolve",
            (Stage::Proxy, Cause::BeyondProxy) => "the HTTP proxy cannot reach it",
            (Stage::Proxy, Cause::Refused | Cause::Credentials) => "the HTTP proxy refused the tunnel",
            (Stage::Proxy, _) => "the HTTP proxy does not answer",
            (Stage::Tcp, Cause::Refused) => "it refuses connections",
            (Stage::Tcp, _) => "there is no route to it",
            (Stage::Tls, Cause::Untrusted | Cause::WrongName | Cause::OutOfDate) => {
                "its certificate is not trusted"
            }
            (Stage::Tls, _) => "the TLS handshake with it failed",
            (Stage::Identity, _) => "another controller answers in its place",
            (Stage::Upgrade | Stage::Login | Stage::Ping, _) => "it did not accept the request",
        }
    }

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
                "Check that the controller is up and that the proxy can reach it."
            }
            (Stage::Proxy, _) => {
                "Check that `proxy` names a running HTTP proxy, which can reach this address."
            }
            (Stage::Tcp, Cause::Refused) => {
                "Nothing listens there. Check the port, and that the controller is running."
            }
            (Stage::Tcp, Cause::Timeout) => {
                "Packets are dropped. Open the port in the firewall or security group, or set `proxy`. \
                 If the network is not meant for clients, put it in a space with use = \"never\"."
            }
            (Stage::Tcp, _) => {
                "Give this machine a route there, or put the network in a space with use = \"never\"."
            }
            (Stage::Tls, Cause::Untrusted) => {
                "Set `ca_cert` to this controller's CA (`juju show-controller`), or remove the address if it is \
                 another server's."
            }
            (Stage::Tls, Cause::WrongName) => {
                "The certificate must name juju-apiserver, or with ca_cert = \"system\" the host that is dialled. \
                 Look for a load balancer that ends TLS."
            }
            (Stage::Tls, Cause::OutOfDate) => {
                "Check this machine's clock, then renew the controller's certificate."
            }
            (Stage::Tls, Cause::Timeout) => {
                "The port opens but says nothing. Look for a hung controller, a load balancer with no backend, \
                 or an MTU that is too large for the path."
            }
            (Stage::Tls | Stage::Upgrade, _) => {
                "Check that this is the controller's API port, and that anything in between passes TCP through."
            }
            (Stage::Identity, _) => "Remove the address, or correct `uuid` (`juju show-controller`).",
            (Stage::Login | Stage::Ping, Cause::Timeout) => {
                "The controller is slow. Check its load and its database, or raise `timeout` under [health]."
            }
            (Stage::Login | Stage::Ping, _) => {
                "The controller is not serving. Wait for an upgrade to end, or read `juju debug-log -m controller`."
            }
        }
    }
}

impl From<ConnectError> for Failure {
    fn from(error: ConnectError) -> Self {
        let cause = match error {
            ConnectError::CredentialsMissing | ConnectError::CredentialsRejected => Cause::Credentials,
            ConnectError::Refused(_) => Cause::Refused,
            ConnectError::TargetUnreachable(_) => Cause::BeyondProxy,
            ConnectError::NotHttp | ConnectError::Io(_) => Cause::Other,
        };
        Self::new(Stage::Proxy, cause, error)
    }
}
