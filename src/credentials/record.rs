//! What is known of one credential.

use serde::{Deserialize, Serialize};

use crate::config::Admitted;
use crate::juju::OfferUuid;
use crate::keys::{self, AdminToken, Grant, LabelledClaims};
use crate::text::excerpt;

const MAX_TEXT_CHARS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Grant,
    Site,
    Export,
    Admin,
    Admitted,
}

impl Kind {
    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Grant => "grant",
            Self::Site => "site",
            Self::Export => "export",
            Self::Admin => "admin",
            Self::Admitted => "admitted",
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Grant => "grant",
            Self::Site => "site invitation",
            Self::Export => "export invitation",
            Self::Admin => "admin token",
            Self::Admitted => "admitted macaroon",
        }
    }
}

/// Times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub kind: Kind,
    pub label: Option<String>,
    /// Of its controller, site or export, in the configuration.
    pub name: Option<String>,
    pub user: Option<String>,
    pub offer: Option<OfferUuid>,
    pub offer_url: Option<String>,
    pub issued: Option<u64>,
    pub expires: Option<u64>,
    pub last_used: Option<u64>,
    /// Who ran the command, or the Juju user who logged in.
    pub issuer: Option<String>,
    /// The id of the key that signed it.
    pub key: Option<String>,
    /// Of a grant's token, by which the grant outlives its key.
    pub digest: Option<String>,
}

impl Record {
    pub fn new(kind: Kind, id: &str, name: Option<&str>) -> Self {
        Self {
            id: id.to_owned(),
            kind,
            label: None,
            name: name.map(str::to_owned),
            user: None,
            offer: None,
            offer_url: None,
            issued: None,
            expires: None,
            last_used: None,
            issuer: None,
            key: None,
            digest: None,
        }
    }

    pub fn of_grant(grant: &Grant, controller: Option<&str>) -> Self {
        let kind = if grant.admitted { Kind::Admitted } else { Kind::Grant };
        Self {
            label: grant.label.as_deref().map(|label| excerpt(label, MAX_TEXT_CHARS)),
            user: Some(excerpt(&grant.user, MAX_TEXT_CHARS)),
            offer: Some(grant.offer),
            offer_url: grant.offer_url.clone(),
            ..Self::new(kind, &grant.id, controller)
        }
    }

    pub fn of_admitted(fingerprint: &str, entry: &Admitted, controller: &str) -> Self {
        Self {
            label: entry.label.clone(),
            user: Some(entry.user.clone()),
            offer: Some(entry.offer),
            ..Self::new(Kind::Admitted, fingerprint, Some(controller))
        }
    }

    pub fn of_admin_token(token: &LabelledClaims<AdminToken>) -> Self {
        Self { expires: token.claims.expires, ..Self::new(Kind::Admin, &token.claims.id, None) }
            .labelled_as(token)
    }

    pub fn signed(self, token: &str) -> Self {
        let digest = self.offer.map(|_| keys::token_digest(token));
        Self { key: keys::signing_key_id(token), digest, ..self }
    }

    pub fn labelled_as<C>(self, token: &LabelledClaims<C>) -> Self {
        Self { label: token.label.clone(), issued: token.issued, ..self }
    }

    /// Adds what another record of the same credential knows. Where they differ, this one stands.
    pub fn absorb(&mut self, other: Self) {
        self.label = self.label.take().or(other.label);
        self.name = self.name.take().or(other.name);
        self.user = self.user.take().or(other.user);
        self.offer = self.offer.or(other.offer);
        self.offer_url = self.offer_url.take().or(other.offer_url);
        self.issued = self.issued.or(other.issued);
        self.expires = self.expires.or(other.expires);
        self.last_used = self.last_used.max(other.last_used);
        self.issuer = self.issuer.take().or(other.issuer);
        if self.key.is_none() || self.key == other.key && self.digest.is_none() {
            (self.key, self.digest) = (other.key, other.digest);
        }
    }

    pub fn has_expired(&self, now: u64) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }

    /// What it gives access to: an offer, a site or an export.
    pub fn target(&self) -> Option<String> {
        match (&self.name, self.offer_url.clone().or_else(|| self.offer.map(String::from))) {
            (Some(controller), Some(offer)) => Some(format!("{controller}:{offer}")),
            (name, offer) => offer.or_else(|| name.clone()),
        }
    }

    /// One line for a person.
    pub fn summary(&self) -> String {
        let details = [
            self.label.as_ref().map(|label| format!(", labelled \"{label}\"")),
            self.user.as_ref().map(|user| format!(", of user {user}")),
            self.target().map(|target| format!(", for {target}")),
        ];
        let details: String = details.into_iter().flatten().collect();
        excerpt(&format!("{} {}{details}", self.kind.noun(), self.id), 4 * MAX_TEXT_CHARS)
    }
}
