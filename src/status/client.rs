//! Asks a running gateway's admin listener.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::{Request, StatusCode};

use super::{FORMAT_VERSION, Status};
use crate::config::CaCert;
use crate::credentials::{self, List};
use crate::dial::{self, Failure};
use crate::keys::tls;
use crate::net::http::{Client, Error};
use crate::net::{BadAddress, HostPort, Stream};
use crate::secret::Secret;
use crate::text::excerpt;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 64 << 20;

/// The URL of an admin listener, or of an HTTPS proxy in front of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    is_https: bool,
    address: HostPort,
    /// Empty, or a path with no final slash.
    prefix: String,
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("{0}; check that the gateway is running and that this is its [admin] listen")]
    Unreachable(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("it answered {0}: {1}")]
    Refused(StatusCode, String),
    #[error(
        "the answer is not a status that this cmr-gateway reads ({0}); ask with the gateway's own release"
    )]
    Unreadable(String),
}

impl Endpoint {
    /// The status, and the same as it came, with whatever a newer gateway adds.
    pub async fn status(&self, token: Option<&Secret>) -> Result<(Status, serde_json::Value), FetchError> {
        let unreadable = |error: serde_json::Error| FetchError::Unreadable(excerpt(&error.to_string(), 200));
        let body = self.get("/v1/status", token).await?;
        let document: serde_json::Value = serde_json::from_slice(&body).map_err(unreadable)?;
        if document["format_version"] != FORMAT_VERSION {
            return Err(FetchError::Unreadable(format!("its format_version is not {FORMAT_VERSION}")));
        }
        Ok((serde::Deserialize::deserialize(&document).map_err(unreadable)?, document))
    }

    pub async fn credentials(&self, token: Option<&Secret>) -> Result<List, FetchError> {
        let list: List = serde_json::from_slice(&self.get("/v1/credentials", token).await?)
            .map_err(|error| FetchError::Unreadable(excerpt(&error.to_string(), 200)))?;
        match list.format_version {
            credentials::FORMAT_VERSION => Ok(list),
            other => Err(FetchError::Unreadable(format!("its format_version is {other}"))),
        }
    }

    pub async fn ready(&self) -> Result<(), FetchError> {
        self.get("/readyz", None).await.map(drop)
    }

    async fn get(&self, route: &str, token: Option<&Secret>) -> Result<Bytes, FetchError> {
        let (code, body) = tokio::time::timeout(TIMEOUT, self.exchange(route, token))
            .await
            .map_err(|_| FetchError::Unreachable(format!("no answer within {TIMEOUT:?}")))?
            .map_err(|error| FetchError::Unreachable(error.to_string()))?;
        let reason = || excerpt(String::from_utf8_lossy(&body).trim(), 200);
        match code {
            StatusCode::OK => Ok(body),
            StatusCode::UNAUTHORIZED => Err(FetchError::Unauthorized(reason())),
            _ => Err(FetchError::Refused(code, reason())),
        }
    }

    async fn exchange(&self, route: &str, token: Option<&Secret>) -> Result<(StatusCode, Bytes), Error> {
        let mut request =
            Request::get(format!("{}{route}", self.prefix)).header(HOST, self.address.to_string());
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose()));
        }
        // The system's own resolver, because an operator's machine may know the name by other means than DNS.
        let addresses: Vec<_> = tokio::net::lookup_host(self.address.to_string()).await?.collect();
        let detail = |failure: Failure| failure.detail;
        let stream = Stream::Tcp(dial::tcp_any(&addresses, TIMEOUT).await.map_err(detail)?);
        let mut client = if self.is_https {
            let (config, name) =
                (tls::client_config(&CaCert::System)?, tls::server_name(&CaCert::System, &self.address.host));
            Client::over(dial::tls(stream, config, name, TIMEOUT).await.map_err(detail)?).await?
        } else {
            Client::over(stream).await?
        };
        let response = client.send(request.body(Default::default())?, MAX_BODY_BYTES).await?;
        Ok((response.status(), response.into_body()))
    }
}

/// How a listener is reached from its own machine.
impl From<SocketAddr> for Endpoint {
    fn from(mut listen: SocketAddr) -> Self {
        match listen.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => listen.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => listen.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        Self { is_https: false, address: listen.into(), prefix: String::new() }
    }
}

impl FromStr for Endpoint {
    type Err = BadAddress;

    fn from_str(url: &str) -> Result<Self, BadAddress> {
        let (is_https, default_port, rest) = match url.trim().split_once("://") {
            Some(("http", rest)) => (false, 80, rest),
            Some(("https", rest)) => (true, 443, rest),
            Some(_) => return Err(BadAddress::Host),
            None => (false, crate::config::DEFAULT_ADMIN_LISTEN.port(), url.trim()),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let prefix = path.trim_end_matches('/').trim_end_matches("/v1/status").to_owned();
        Ok(Self { is_https, address: HostPort::parse(authority, Some(default_port))?, prefix })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", if self.is_https { "https" } else { "http" }, self.address, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_read_as_people_give_it() {
        for (given, meant) in [
            ("gw-1", "http://gw-1:17080"),
            ("http://[::1]:9/v1/status", "http://[::1]:9"),
            ("https://ops.example.com/gateway/", "https://ops.example.com:443/gateway"),
        ] {
            assert_eq!(given.parse::<Endpoint>().unwrap().to_string(), meant);
        }
        assert!("ftp://gw".parse::<Endpoint>().is_err());
        assert_eq!(Endpoint::from(SocketAddr::from(([0, 0, 0, 0], 9))).to_string(), "http://127.0.0.1:9");
    }
}
