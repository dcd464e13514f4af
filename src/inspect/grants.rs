//! Finds and verifies the credential in the macaroons of one item of a call.

use std::sync::Arc;

use super::{Credential, Event, Observer, Rules, StoredMacaroon};
use crate::config::Auth;
use crate::juju::json::{Json, JsonError, Object, ParsePlan};
use crate::juju::macaroon::{self, Macaroon};
use crate::juju::{ModelUuid, OfferUuid, canonical_user};
use crate::keys::{Grant, TokenError, unverified_id};
use crate::secret::Secret;
use crate::telemetry::{Reason, Refusal};
use crate::text::excerpt;

const MAX_MACAROONS: usize = 16;
/// Enough for a macaroon with its discharge.
const MAX_REMEMBERED: usize = 4096;

/// The credential that last passed on a connection. A consumer repeats it until it expires, and the same
/// text under the same rules has the same outcome.
pub(super) struct LastVerified {
    offer_argument: String,
    macaroons: String,
    credential: Arc<Credential>,
}

/// `known` and `latest` hold what is valid under `rules`; finding a credential there saves verifying it again.
pub(super) fn check(
    item: &mut Object<'_>,
    model: ModelUuid,
    rules: &Rules,
    known: &[Arc<Credential>],
    latest: &mut Option<LastVerified>,
    observer: &mut dyn Observer,
) -> Result<Arc<Credential>, Refusal> {
    let offer_argument = item.text("offer-uuid")?;
    let macaroons = item.field("macaroons")?.map_or(Some("[]"), |list| list.unopened());
    let macaroons = macaroons.ok_or(JsonError::Expected("an array"))?;
    if let Some(latest) = latest
        && latest.macaroons == macaroons
        && latest.offer_argument == offer_argument
    {
        return Ok(latest.credential.clone());
    }
    let credential = examine(macaroons, &offer_argument, model, rules, known, observer)?;
    if credential.grant().is_some() && macaroons.len() + offer_argument.len() <= MAX_REMEMBERED {
        let (offer_argument, macaroons) = (offer_argument.into_owned(), macaroons.to_owned());
        *latest = Some(LastVerified { offer_argument, macaroons, credential: credential.clone() });
    }
    Ok(credential)
}

/// The check on a call that is repeated with renewed macaroons. A relation call names no offer, and the
/// controller renews for whichever the relation token belongs to, so only the discharge shows a mismatch.
pub(super) fn check_renewed(
    macaroons: &[Macaroon<'_>],
    offer_argument: &str,
    model: ModelUuid,
    credential: &Arc<Credential>,
    rules: &Rules,
) -> Result<Arc<Credential>, Refusal> {
    let declared_values = Declared::gather(macaroons, offer_argument, rules)?;
    let (Some(offer), Some(user)) = (declared_values.offer, declared_values.user) else {
        return Err(Refusal::new(
            Reason::GrantMismatch,
            "the controller's discharge names no offer and user",
        ));
    };
    declared_values.check_against(credential, model)?;
    let credential = match &**credential {
        Credential::Granted { .. } => credential.clone(),
        Credential::Ungranted { fingerprint, .. } => {
            let (user, fingerprint) = (Some(excerpt(user, 256)), fingerprint.clone());
            Arc::new(Credential::Ungranted { model, offer: Some(offer), user, fingerprint })
        }
    };
    credential.check_policy(rules)?;
    Ok(credential)
}

fn examine(
    macaroons: &str,
    offer_argument: &str,
    model: ModelUuid,
    rules: &Rules,
    known: &[Arc<Credential>],
    observer: &mut dyn Observer,
) -> Result<Arc<Credential>, Refusal> {
    let mut macaroons = Json::parse_with(macaroons, &ParsePlan::Each(&macaroon::PARSE_PLAN))?;
    let macaroons = macaroons.array()?;
    if macaroons.len() > MAX_MACAROONS {
        return Err(JsonError::Expected("at most 16 macaroons in an item").into());
    }
    let macaroons = macaroons.iter_mut().map(Macaroon::read).collect::<Result<Vec<_>, _>>()?;
    let declared_values = Declared::gather(&macaroons, offer_argument, rules)?;

    let credential = match known
        .iter()
        .find(|credential| declared_values.token.is_some() && credential.token() == declared_values.token)
    {
        Some(credential) => credential.clone(),
        None => {
            let credential = identify(&macaroons, &declared_values, model, rules, observer)?;
            credential.check_policy(rules)?;
            known.iter().find(|old| ***old == credential).cloned().unwrap_or_else(|| Arc::new(credential))
        }
    };
    declared_values.check_against(&credential, model)?;
    Ok(credential)
}

fn identify(
    macaroons: &[Macaroon<'_>],
    declared_values: &Declared<'_>,
    model: ModelUuid,
    rules: &Rules,
    observer: &mut dyn Observer,
) -> Result<Credential, Refusal> {
    let (keys, auth) = (&rules.shared.keys, rules.controller.auth);
    if let Some(token) = declared_values.token {
        match keys.verify::<Grant>(token) {
            Ok(grant) => return Ok(Credential::Granted { grant, token: Secret::new(token) }),
            // Its key may have been retired, and then `admit` can stand in for it.
            Err(TokenError::UnknownKey) => {}
            Err(error) => return Err(invalid_grant(error)),
        }
    }

    // The grant whose key is retired. If that is revoked, so is whatever stands in for it.
    let retired = declared_values.token.and_then(unverified_id);
    let fingerprint = macaroons.first().filter(|_| auth != Auth::Off).map(Macaroon::fingerprint);
    let access = &rules.shared.access;
    if let Some(id) = &fingerprint
        && let Some((_, entry)) = access.admission(id, rules.controller.uuid, model)
    {
        let (id, user) = (id.clone(), entry.user.clone());
        let (model, offer) = (entry.model, entry.offer);
        let grant = Grant {
            id,
            model,
            offer,
            user,
            label: None,
            endpoints: Vec::new(),
            admitted: true,
            offer_url: None,
            replaces: retired,
            controller: None,
        };
        let token = keys.sign(&grant).map_err(|error| Refusal::new(Reason::Signing, error.to_string()))?;
        return Ok(Credential::Granted { grant, token: Secret::new(token) });
    }

    // The others are renewals and relation macaroons, which come and go.
    let fingerprint =
        fingerprint.filter(|_| matches!(macaroons, [only] if only.declared("relation-key").is_none()));
    let user = declared_values.user.map(|user| excerpt(user, 256));
    if let (Auth::Observe, Some(fingerprint), Some(offer), Some(user)) =
        (auth, fingerprint.clone(), declared_values.offer, user.clone())
    {
        observer.observe(Event::Unadmitted(StoredMacaroon {
            fingerprint,
            model,
            offer,
            user,
            grant: retired.clone(),
        }));
    }
    retired.iter().try_for_each(|id| access.check_id(id))?;
    match declared_values.token {
        Some(_) => Err(invalid_grant(TokenError::UnknownKey)),
        None => Ok(Credential::Ungranted { model, offer: declared_values.offer, user, fingerprint }),
    }
}

/// The one value that the whole item gives for each thing that a grant names.
#[derive(Default)]
struct Declared<'m> {
    token: Option<&'m str>,
    user: Option<&'m str>,
    offer: Option<OfferUuid>,
    model: Option<ModelUuid>,
}

impl<'m> Declared<'m> {
    /// Juju silently drops a key that is declared with two values. Here that would hide one, so it is refused.
    fn gather(macaroons: &'m [Macaroon<'_>], offer_argument: &str, rules: &Rules) -> Result<Self, Refusal> {
        let grant_key =
            Some(rules.shared.keys.caveat_key().as_bytes()).filter(|_| rules.controller.auth != Auth::Off);
        let mut declared_values = Self::default();
        if !offer_argument.is_empty() {
            agree(&mut declared_values.offer, offer_argument.parse().ok(), "offer-uuid")?;
        }
        for (key, value) in macaroons.iter().flat_map(Macaroon::declarations) {
            let text = || str::from_utf8(value).ok();
            match key {
                b"username" => agree(&mut declared_values.user, text(), "username")?,
                b"offer-uuid" => {
                    agree(&mut declared_values.offer, text().and_then(|t| t.parse().ok()), "offer-uuid")?
                }
                b"source-model-uuid" => {
                    agree(&mut declared_values.model, text().and_then(|t| t.parse().ok()), "model")?
                }
                _ if Some(key) == grant_key => agree(&mut declared_values.token, text(), "grant")?,
                _ => {}
            }
        }
        Ok(declared_values)
    }

    fn check_against(&self, credential: &Credential, path: ModelUuid) -> Result<(), Refusal> {
        let Some(grant) = credential.grant() else { return Ok(()) };
        let differs = if grant.model != path || self.model.is_some_and(|model| model != path) {
            "model"
        } else if self.offer.is_some_and(|offer| offer != grant.offer) {
            "offer"
        } else if self.user.is_some_and(|user| !is_grantee(user, grant)) {
            "user"
        } else {
            return Ok(());
        };
        Err(Refusal::new(Reason::GrantMismatch, format!("grant {} is for another {differs}", grant.id)))
    }
}

/// The configuration holds an admitted user's name in its canonical form, and macaroons as it was typed.
fn is_grantee(user: &str, grant: &Grant) -> bool {
    user == grant.user || grant.admitted && canonical_user(user) == grant.user
}

fn agree<T: PartialEq>(held: &mut Option<T>, found: Option<T>, what: &str) -> Result<(), Refusal> {
    if found.is_none() || held.is_some() && *held != found {
        return Err(Refusal::new(Reason::GrantMismatch, format!("the call does not name one valid {what}")));
    }
    *held = found;
    Ok(())
}

pub(super) fn invalid_grant(error: TokenError) -> Refusal {
    Refusal::new(Reason::InvalidGrant, format!("the grant is not valid at this gateway: {error}"))
}
