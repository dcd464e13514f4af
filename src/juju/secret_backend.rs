//! Secrets that Juju keeps in Kubernetes or Vault: from a reply's `backend-config` to the request that reads
//! the value, and from the answer to `content.data`.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{ACCEPT, AUTHORIZATION};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use serde::Deserialize;

use super::json::{Json, JsonError, Object};
use crate::net::{Host, HostPort};
use crate::secret::Secret;

/// The scheme, host and port of a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub address: HostPort,
    pub has_tls: bool,
}

impl Origin {
    /// With what follows it in `url`. As in Kubernetes' client, no scheme means `https`.
    pub fn split(url: &str) -> Option<(Self, &str)> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (has_tls, port) = match &*scheme.to_ascii_lowercase() {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let address = HostPort::parse(authority.rsplit('@').next()?, Some(port)).ok()?;
        Some((Self { address, has_tls }, rest))
    }
}

/// The GET that reads one revision of a secret.
#[derive(Debug, PartialEq, Eq)]
pub struct SecretRequest {
    pub origin: Origin,
    pub path: Uri,
    /// Credentials among them are marked as sensitive, and never print.
    pub headers: HeaderMap,
    pub tls: BackendTls,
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
        let (origin, prefix) = Origin::split(&endpoint).ok_or(JsonError::Expected("an HTTP endpoint"))?;
        let mut request =
            Self { origin, path: Uri::default(), headers: HeaderMap::new(), tls: BackendTls::default() };
        request.headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        request.set_client(setting(params, "client-cert")?, setting(params, "client-key")?);
        let folder = match &*kind {
            "kubernetes" => request.for_kubernetes(params, &model_name)?,
            "vault" => request.for_vault(params, &model_name, &model_uuid)?,
            _ => return Err(JsonError::Expected("a backend of type kubernetes or vault")),
        };
        let path = format!("{}{folder}/{}", segments(prefix)?, segment(revision_id)?);
        request.path = path.parse().map_err(|_| JsonError::Expected("a shorter path"))?;
        Ok(request)
    }

    /// Returns the path under which the revisions are.
    fn for_kubernetes(&mut self, params: &mut Object<'_>, model_name: &str) -> Result<String, JsonError> {
        if let Some(list) = params.entry("ca-certs").filter(|list| !list.is_null()) {
            self.tls.ca = list.decode::<Vec<String>>("a list of certificates")?.join("\n");
        }
        // Version 1 has a cloud credential, as JSON in a string, and no namespace.
        let credential = setting(params, "credential")?;
        if credential.is_empty() {
            self.authorise(params, "token")?;
        } else {
            let mut credential = Json::parse(&credential)?;
            let attributes = credential.map()?.entry("Attributes");
            let attributes = attributes.ok_or(JsonError::Expected("a credential's attributes"))?.map()?;
            self.authorise(attributes, "Token")?;
            self.set_client(
                setting(attributes, "ClientCertificateData")?,
                setting(attributes, "ClientKeyData")?,
            );
        }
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
        self.set_header(HeaderName::from_static("x-vault-token"), &setting(params, "token")?)?;
        if let Some(namespace) = segments(&setting(params, "namespace")?)?.strip_prefix('/') {
            self.set_header(HeaderName::from_static("x-vault-namespace"), namespace)?;
        }
        let suffix = model_uuid.len().checked_sub(6).and_then(|start| model_uuid.get(start..));
        let store = format!("{model_name}-{}", suffix.ok_or(JsonError::Expected("a model's UUID"))?);
        Ok(format!("/v1{}/{}", segments(&setting(params, "mount-path")?)?, segment(&store)?))
    }

    /// The token is preferred: it is for this unit's secrets, while a password is the administrator's.
    fn authorise(&mut self, settings: &mut Object<'_>, token_key: &str) -> Result<(), JsonError> {
        let (token, user) = (setting(settings, token_key)?, setting(settings, "username")?);
        if !token.is_empty() {
            self.set_header(AUTHORIZATION, &format!("Bearer {token}"))?;
        } else if !user.is_empty() {
            let pair = STANDARD.encode(format!("{user}:{}", setting(settings, "password")?));
            self.set_header(AUTHORIZATION, &format!("Basic {pair}"))?;
        }
        Ok(())
    }

    fn set_client(&mut self, certificate: String, key: String) {
        if !certificate.is_empty() && !key.is_empty() {
            self.tls.client = Some((certificate, Secret::new(key)));
        }
    }

    fn set_header(&mut self, name: HeaderName, value: &str) -> Result<(), JsonError> {
        let mut value = HeaderValue::from_str(value)
            .map_err(|_| JsonError::Expected("a token with no control character"))?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        Ok(())
    }
}

/// A backend's answer as `content.data`. Both backends put it under `data`, in base64 as Juju wants it.
pub fn data(body: &[u8]) -> Option<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Answer {
        data: BTreeMap<String, String>,
    }
    let Answer { data } = serde_json::from_slice(body).ok()?;
    // Juju stores no secret without a key.
    (!data.is_empty() && data.values().all(|value| STANDARD.decode(value).is_ok())).then_some(data)
}

/// A string in a Go map. An absent one is empty.
fn setting(map: &mut Object<'_>, key: &str) -> Result<String, JsonError> {
    let value = map.entry(key).filter(|value| !value.is_null());
    value.map_or(Ok(String::new()), |value| Ok(value.as_str()?.into_owned()))
}

/// Escaping would not do, because servers decode a path before they route it.
fn segment(text: &str) -> Result<&str, JsonError> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte));
    if is_plain && !matches!(text, "" | "." | "..") {
        Ok(text)
    } else {
        Err(JsonError::Expected("only letters, digits and -_.~ in each part of the secret's path"))
    }
}

/// Each with a slash before it.
fn segments(path: &str) -> Result<String, JsonError> {
    path.split('/').filter(|part| !part.is_empty()).map(|part| Ok(format!("/{}", segment(part)?))).collect()
}

#[cfg(test)]
mod tests;
