//! What authorises one item of a call.

use super::Rules;
use crate::config::Auth;
use crate::juju::{ModelUuid, OfferUuid};
use crate::keys::Grant;
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};

/// A verified grant, or what stands in for one.
#[derive(PartialEq)]
pub enum Credential {
    Granted {
        grant: Grant,
        token: Secret,
    },
    /// Outside `enforce`: only what the macaroons claim, which nothing vouches for.
    Ungranted {
        model: ModelUuid,
        offer: Option<OfferUuid>,
        user: Option<String>,
        fingerprint: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredMacaroon {
    pub fingerprint: String,
    pub model: ModelUuid,
    pub offer: OfferUuid,
    pub user: String,
    /// The id of a grant in it whose key is retired.
    pub grant: Option<String>,
}

impl Credential {
    pub fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Granted { grant, .. } => Some(grant),
            Self::Ungranted { .. } => None,
        }
    }

    pub fn token(&self) -> Option<&str> {
        match self {
            Self::Granted { token, .. } => Some(token.expose()),
            Self::Ungranted { .. } => None,
        }
    }

    pub fn offer(&self) -> Option<OfferUuid> {
        match self {
            Self::Granted { grant, .. } => Some(grant.offer),
            Self::Ungranted { offer, .. } => *offer,
        }
    }

    pub fn user(&self) -> Option<&str> {
        match self {
            Self::Granted { grant, .. } => Some(&grant.user),
            Self::Ungranted { user, .. } => user.as_deref(),
        }
    }

    /// Checks `auth`, revocations and `allow_offers`, but not the signature.
    pub(super) fn check_policy(&self, rules: &Rules) -> Result<(), Refusal> {
        let controller = &rules.controller;
        match self {
            Self::Granted { grant, .. } if controller.auth == Auth::Off => {
                rules.check_user(&grant.user, Some(grant.model))?
            }
            Self::Granted { grant, .. } => rules.shared.access.check_grant(grant, controller.uuid)?,
            Self::Ungranted { .. } if controller.auth == Auth::Enforce => return Err(no_grant()),
            Self::Ungranted { model, user, fingerprint, .. } => {
                let fingerprint = fingerprint.as_ref().filter(|_| controller.auth != Auth::Off);
                fingerprint.map_or(Ok(()), |id| rules.shared.access.check_id(id))?;
                user.iter().try_for_each(|user| rules.check_user(user, Some(*model)))?
            }
        }
        self.offer().map_or(Ok(()), |offer| rules.controller.check_offer(offer))
    }
}

pub(super) fn no_grant() -> Refusal {
    Refusal::new(
        Reason::NoGrant,
        "the macaroon holds no grant of this gateway; ask its operator to grant or admit it",
    )
}
