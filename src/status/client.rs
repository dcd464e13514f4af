//! Asks a running gateway's admin listener.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::{Request, StatusCode};

use super::{FORMAT_VERSION, Status};
use crate::access::Standing;
use crate::config::{AdminUrl, CaCert, Subject};
use crate::credentials::{self, List};
use crate::dial::{self, Cause, Failure, Resolver};
use crate::keys::tls;
use crate::net::http::{Client, Error};
use crate::net::{Host, Stream};
use crate::secret::Secret;
use crate::text::excerpt;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 64 << 20;

/// One replica's admin listener.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    url: AdminUrl,
    /// Empty if the name did not resolve.
    ips: Vec<IpAddr>,
    is_one_of_several: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("{0}; check that the gateway is running and that this is its [admin] listen")]
    Unreachable(String),
    /// The connection was refused, which alone shows that no gateway runs there.
    #[error("nothing listens there; check that the gateway is running and that this is its [admin] listen")]
    NotListening,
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
    /// One for each IP of the URL's name. IPv6 counts only where there is no IPv4, since one machine often has both.
    pub async fn all_of(url: &AdminUrl, dns_servers: &[SocketAddr]) -> Vec<Self> {
        let lookup = async {
            match &url.address.host {
                Host::Name(_) if !dns_servers.is_empty() => Some(
                    Resolver::new(dns_servers)
                        .lookup_host(&url.address.host)
                        .await
                        .ok()?
                        .into_iter()
                        .collect(),
                ),
                // The system's own resolver, because an operator's machine may know the name by other means than DNS.
                _ => Some(
                    tokio::net::lookup_host(url.address.text_for_lookup())
                        .await
                        .ok()?
                        .map(|it| it.ip())
                        .collect(),
                ),
            }
        };
        let found: BTreeSet<IpAddr> =
            tokio::time::timeout(TIMEOUT, lookup).await.ok().flatten().unwrap_or_default();
        let has_ipv4 = found.iter().any(IpAddr::is_ipv4);
        let replicas: Vec<_> = found.iter().filter(|ip| ip.is_ipv4() == has_ipv4).collect();
        let endpoint = |ips| Self { url: url.clone(), ips, is_one_of_several: replicas.len() > 1 };
        match replicas.len() {
            0 | 1 => vec![endpoint(found.iter().copied().collect())],
            _ => replicas.iter().map(|&&ip| endpoint(vec![ip])).collect(),
        }
    }

    pub async fn standing(&self, subject: &Subject, token: Option<&Secret>) -> Result<Standing, FetchError> {
        let mut query =
            form_urlencoded::Serializer::for_suffix("/v1/access?".to_owned(), "/v1/access?".len());
        match subject {
            Subject::Id { id } => query.append_pair("id", id),
            Subject::User { user, controller } => {
                query.append_pair("user", user).append_pair("controller", &controller.to_string())
            }
        };
        let route = query.finish();
        serde_json::from_slice(&self.get(&route, token).await?).map_err(unreadable)
    }

    /// The status, and the same as it came, with whatever a newer gateway adds.
    pub async fn status(&self, token: Option<&Secret>) -> Result<(Status, serde_json::Value), FetchError> {
        let body = self.get("/v1/status", token).await?;
        let document: serde_json::Value = serde_json::from_slice(&body).map_err(unreadable)?;
        if document["format_version"] != FORMAT_VERSION {
            return Err(FetchError::Unreadable(format!("its format_version is not {FORMAT_VERSION}")));
        }
        Ok((serde::Deserialize::deserialize(&document).map_err(unreadable)?, document))
    }

    pub async fn credentials(&self, token: Option<&Secret>) -> Result<List, FetchError> {
        let list: List =
            serde_json::from_slice(&self.get("/v1/credentials", token).await?).map_err(unreadable)?;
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
            .map_err(|error| match error.downcast_ref::<Failure>() {
                Some(failure) if failure.cause == Cause::Refused => FetchError::NotListening,
                Some(failure) => FetchError::Unreachable(failure.detail.clone()),
                None => FetchError::Unreachable(error.to_string()),
            })?;
        let reason = || excerpt(String::from_utf8_lossy(&body).trim(), 200);
        match code {
            StatusCode::OK => Ok(body),
            StatusCode::UNAUTHORIZED => Err(FetchError::Unauthorized(reason())),
            _ => Err(FetchError::Refused(code, reason())),
        }
    }

    async fn exchange(&self, route: &str, token: Option<&Secret>) -> Result<(StatusCode, Bytes), Error> {
        let mut request =
            Request::get(format!("{}{route}", self.url.prefix)).header(HOST, self.url.address.to_string());
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose()));
        }
        let AdminUrl { is_https, address, .. } = &self.url;
        let addresses: Vec<_> = self.ips.iter().map(|&ip| SocketAddr::new(ip, address.port)).collect();
        if addresses.is_empty() {
            return Err("its name does not resolve".into());
        }
        let stream = Stream::Tcp(dial::tcp_any(&addresses, TIMEOUT).await?);
        let mut client = if *is_https {
            let (config, name) =
                (tls::client_config(&CaCert::System)?, tls::server_name(&CaCert::System, &address.host));
            Client::over(dial::tls(stream, config, name, TIMEOUT).await?).await?
        } else {
            Client::over(stream).await?
        };
        let response = client.send(request.body(Default::default())?, MAX_BODY_BYTES).await?;
        Ok((response.status(), response.into_body()))
    }
}

fn unreadable(error: serde_json::Error) -> FetchError {
    FetchError::Unreadable(excerpt(&error.to_string(), 200))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)?;
        self.ips
            .iter()
            .filter(|_| self.is_one_of_several)
            .try_for_each(|ip| write!(f, " ({})", SocketAddr::new(*ip, self.url.address.port)))
    }
}
