//! Secrets that Juju keeps in Kubernetes or Vault: from a reply's `backend-config` to the request that reads
//! the value, and from the answer to `content.data`.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD, STANDARD};
use http::header::{ACCEPT, AUTHORIZATION, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;

use super::json::{Json, JsonError, Object};
use crate::net::{Host, HostPort};
use crate::secret::Secret;

/// What Go takes unescaped in a URL, and [`Uri`] may not.
const NOT_IN_URL: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'`');
const NOT_IN_SEGMENT: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'@').remove(b':');
/// Go ignores the bits that are left over in the last digit.
const GO_BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub address: HostPort,
    pub has_tls: bool,
    /// For the `Host` header: as it was written, so with no port if it had none.
    pub host: String,
    pub path: PathAndQuery,
    /// `USER:PASSWORD`, decoded.
    login: Option<Secret>,
}

impl Url {
    /// No scheme means `https`.
    pub fn parse(text: &str) -> Option<Self> {
        let scheme = if text.contains("://") { "" } else { "https://" };
        let uri: Uri = format!("{scheme}{}", utf8_percent_encode(text, NOT_IN_URL)).parse().ok()?;
        let (has_tls, port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let authority = uri.authority()?.as_str();
        let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let host = host.trim_end_matches(':').to_owned();
        let colon = if login.contains(':') { "" } else { ":" };
        let login =
            (!login.is_empty()).then(|| Secret::new(percent_decode_str(login).decode_utf8_lossy() + colon));
        let (address, path) = (HostPort::parse(&host, Some(port)).ok()?, uri.path_and_query()?.clone());
        Some(Self { address, has_tls, host, path, login })
    }

    /// Where a redirect from here leads. `location` is a URL, or a path from the root.
    pub fn join(&self, location: &str) -> Option<Self> {
        let scheme = if self.has_tls { "https" } else { "http" };
        match location.as_bytes() {
            [b'/', b'/', ..] => Self::parse(&format!("{scheme}:{location}")),
            [b'/', ..] => Self::parse(&format!("{scheme}://{}{location}", self.host)),
            _ => Self::parse(location).filter(|_| location.contains("://")),
        }
    }
}

/// The GET that reads one revision of a secret.
#[derive(Debug, PartialEq, Eq)]
pub struct SecretRequest {
    pub url: Url,
    /// Credentials among them are marked as sensitive, and never print.
    pub headers: HeaderMap,
    pub tls: BackendTls,
    /// As many as the backend's own client follows.
    pub max_redirects: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendTls {
    /// PEM. If it is empty, the system's roots apply.
    pub ca: String,
    /// Verified in place of the host that is dialled.
    pub server_name: Option<Host>,
    /// A certificate and its key, in PEM.
    pub client: Option<(String, Secret)>,
}

/// The URL of the backend that a result of `GetSecretContentInfo` names. Empty if there is none.
pub fn endpoint(result: &mut Object<'_>) -> Result<String, JsonError> {
    let Some(backend) = result.fields("backend-config")? else { return Ok(String::new()) };
    let Some(config) = backend.fields("config")? else { return Ok(String::new()) };
    config.field("params")?.map_or(Ok(String::new()), |params| setting(params.map()?, "endpoint"))
}

impl SecretRequest {
    /// `backend` is a result's `backend-config`, in either version of `CrossModelSecrets`.
    pub fn new(backend: &mut Object<'_>, revision_id: &str) -> Result<Self, JsonError> {
        let (model_name, model_uuid) = (backend.text("model-name")?, backend.text("model-uuid")?);
        let config = backend.fields("config")?.ok_or(JsonError::Expected("a backend's config"))?;
        let kind = config.text("type")?;
        let params = config.field("params")?.ok_or(JsonError::Expected("a backend's params"))?.map()?;
        let endpoint = setting(params, "endpoint")?;
        let url = Url::parse(&endpoint).ok_or(JsonError::Expected("an HTTP endpoint"))?;
        let mut request =
            Self { url, headers: HeaderMap::new(), tls: BackendTls::default(), max_redirects: 1 };
        request.headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        request
            .headers
            .insert(USER_AGENT, HeaderValue::from_static(concat!("cmr-gateway/", env!("CARGO_PKG_VERSION"))));
        if let Some(login) = request.url.login.take() {
            request.set_header(AUTHORIZATION, &format!("Basic {}", STANDARD.encode(login.expose())))?;
        }
        let folder = match &*kind {
            "kubernetes" => request.for_kubernetes(params, &model_name, &endpoint)?,
            "vault" => request.for_vault(params, &model_name, &model_uuid)?,
            _ => return Err(JsonError::Expected("a backend of type kubernetes or vault")),
        };
        let prefix = segments(&percent_decode_str(request.url.path.path()).decode_utf8_lossy())?;
        let path = format!("{prefix}{folder}/{}", segment(revision_id)?);
        request.url.path = path.parse().map_err(|_| JsonError::Expected("a shorter path"))?;
        Ok(request)
    }

    /// Returns the path under which the revisions are.
    fn for_kubernetes(
        &mut self,
        params: &mut Object<'_>,
        model_name: &str,
        endpoint: &str,
    ) -> Result<String, JsonError> {
        self.max_redirects = 10;
        self.tls.ca = match params.entry("ca-certs").filter(|list| !list.is_null()) {
            Some(list) => list.decode::<Vec<String>>("a list of certificates")?.join("\n"),
            None => setting(params, "ca-cert")?,
        };
        // Version 1 has a cloud credential, as JSON in a string, and no namespace.
        let credential = setting(params, "credential")?;
        let has_certificate = if credential.is_empty() {
            self.authorise(params, ["token", "client-cert", "client-key"])?
        } else {
            let mut credential = Json::parse(&credential)?;
            let attributes = credential.map()?.entry("Attributes");
            let attributes = attributes.ok_or(JsonError::Expected("a credential's attributes"))?.map()?;
            self.authorise(attributes, ["Token", "ClientCertificateData", "ClientKeyData"])?
        };
        // Kubernetes' client takes a bare address for TLS only if it was given some certificate.
        self.url.has_tls &= endpoint.contains("://")
            || has_certificate
            || !self.tls.ca.is_empty()
            || self.url.address.port == 443;
        let namespace = setting(params, "namespace")?;
        let namespace = segment(if namespace.is_empty() { model_name } else { &namespace })?;
        Ok(format!("/api/v1/namespaces/{namespace}/secrets"))
    }

    /// Each model has a KV store of version 1.
    fn for_vault(
        &mut self,
        params: &mut Object<'_>,
        model_name: &str,
        model_uuid: &str,
    ) -> Result<String, JsonError> {
        self.tls.ca = setting(params, "ca-cert")?;
        let name = setting(params, "tls-server-name")?;
        if !name.is_empty() {
            let name = Host::parse(&name).map_err(|_| JsonError::Expected("a host as tls-server-name"))?;
            self.tls.server_name = Some(name);
        }
        self.tls.client = client(params, "client-cert", "client-key")?;
        // Vault Agent and Vault Proxy can be set to demand it.
        self.headers.insert("x-vault-request", HeaderValue::from_static("true"));
        for (header, key) in [("x-vault-token", "token"), ("x-vault-namespace", "namespace")] {
            let value = setting(params, key)?;
            if !value.is_empty() {
                self.set_header(HeaderName::from_static(header), &value)?;
            }
        }
        let suffix = model_uuid.len().checked_sub(6).and_then(|start| model_uuid.get(start..));
        let store = format!("{model_name}-{}", suffix.ok_or(JsonError::Expected("a model's UUID"))?);
        Ok(format!("/v1{}/{}", segments(&setting(params, "mount-path")?)?, segment(&store)?))
    }

    /// A token is sent alone: it is for this unit's secrets, while a password or a certificate is the cluster
    /// administrator's. Returns whether there is a certificate, sent or not.
    fn authorise(
        &mut self,
        settings: &mut Object<'_>,
        [token, certificate, key]: [&str; 3],
    ) -> Result<bool, JsonError> {
        let (token, user) = (setting(settings, token)?, setting(settings, "username")?);
        let client = client(settings, certificate, key)?;
        let has_certificate = client.is_some();
        self.tls.client = client.filter(|_| token.is_empty());
        if !token.is_empty() {
            self.set_header(AUTHORIZATION, &format!("Bearer {token}"))?;
        } else if !user.is_empty() {
            let pair = STANDARD.encode(format!("{user}:{}", setting(settings, "password")?));
            self.set_header(AUTHORIZATION, &format!("Basic {pair}"))?;
        }
        Ok(has_certificate)
    }

    fn set_header(&mut self, name: HeaderName, value: &str) -> Result<(), JsonError> {
        let mut value = HeaderValue::from_str(value)
            .map_err(|_| JsonError::Expected("a token and a namespace with no control character"))?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        Ok(())
    }
}

/// A backend's answer as `content.data`. Both backends put it under `data`, in base64 as Juju wants it.
pub fn data(body: &[u8]) -> Option<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Answer {
        data: BTreeMap<String, Option<String>>,
    }
    let Answer { data } = serde_json::from_slice(body).ok()?;
    // Go skips line ends, which `base64` puts into the values that charms hand to Juju.
    let canonical = |(key, value): (String, Option<String>)| {
        let bytes = GO_BASE64.decode(value.unwrap_or_default().replace(['\r', '\n'], "")).ok()?;
        Some((key, STANDARD.encode(bytes)))
    };
    // Juju stores no secret without a key.
    data.into_iter().map(canonical).collect::<Option<BTreeMap<_, _>>>().filter(|data| !data.is_empty())
}

fn client(
    settings: &mut Object<'_>,
    certificate: &str,
    key: &str,
) -> Result<Option<(String, Secret)>, JsonError> {
    let (certificate, key) = (setting(settings, certificate)?, setting(settings, key)?);
    Ok((!certificate.is_empty() && !key.is_empty()).then(|| (certificate, Secret::new(key))))
}

/// A string in a Go map. An absent string is empty.
fn setting(map: &mut Object<'_>, key: &str) -> Result<String, JsonError> {
    let value = map.entry(key).filter(|value| !value.is_null());
    value.map_or(Ok(String::new()), |value| Ok(value.as_str()?.into_owned()))
}

/// Servers decode a path before they route it, so escaping does not tame a slash or two dots.
fn segment(text: &str) -> Result<String, JsonError> {
    if matches!(text, "" | "." | "..") || text.contains('/') {
        return Err(JsonError::Expected("a name, with no slash, in each part of the secret's path"));
    }
    Ok(utf8_percent_encode(text, NOT_IN_SEGMENT).to_string())
}

/// The parts of `path`, escaped, each with a slash before it.
fn segments(path: &str) -> Result<String, JsonError> {
    let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
    parts.map(|part| Ok(format!("/{}", segment(part)?))).collect()
}

#[cfg(test)]
mod tests;
