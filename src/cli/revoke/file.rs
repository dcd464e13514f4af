//! The credential in a file that `grant`, `invite` or `token` wrote.

use std::path::Path;

use anyhow::{anyhow, bail};
use serde_json::Value;

use crate::cli::Usage;
use crate::cli::offer_file::{OfferFile, read_input};
use crate::cli::state::State;
use crate::credentials::{Kind, Record};
use crate::keys::{self, AdminToken, ExportToken, Grant, Keys, LabelledClaims, SiteToken, TokenError};

pub fn credential_in(path: &Path, state: &State) -> anyhow::Result<Record> {
    let (text, shown) = (read_input(path)?, path.display());
    let keys = Keys::load(&state.location.keys_dir)?;
    let json = serde_json::from_str::<Value>(&text).unwrap_or_default();
    if json.get("macaroon").is_some() {
        let file = OfferFile::parse(&text).map_err(|problem| Usage(format!("{shown}: {problem}")))?;
        return in_offer_file(&file, &keys, state).ok_or_else(|| {
            anyhow!("{shown} holds no grant of this gateway; to shut out its holder, use --user")
        });
    }
    match of_token(json["token"].as_str().unwrap_or(&text).trim(), &keys) {
        Ok(record) => Ok(record),
        Err(TokenError::Malformed) => {
            bail!(Usage(format!("{shown} is not an offer file, an invitation or an admin token")))
        }
        Err(error) => bail!("nothing was revoked, because this gateway refuses {shown} as it is: {error}"),
    }
}

fn in_offer_file(file: &OfferFile, keys: &Keys, state: &State) -> Option<Record> {
    let access = state.access();
    let name = access.name_of(file.controller);
    let token = file.declared(keys.caveat_key());
    let verified = token.as_deref().map(|token| keys.verify::<Grant>(token));
    if let Some(Ok(grant)) = &verified {
        return Some(Record::of_grant(grant, Some(&name)));
    }
    let fingerprint = file.fingerprint()?;
    if let Some((_, entry)) = access.admission(&fingerprint, file.controller, file.model) {
        return Some(Record::of_admitted(&fingerprint, entry, &name));
    }
    // Its key is retired, and revoking it keeps it from being admitted.
    let id = token.filter(|_| verified == Some(Err(TokenError::UnknownKey)));
    let id = id.as_deref().and_then(keys::unverified_id)?;
    Some(Record { offer: Some(file.uuid), ..Record::new(Kind::Grant, &id, Some(&name)) })
}

fn of_token(token: &str, keys: &Keys) -> Result<Record, TokenError> {
    if let Ok(token) = keys.verify::<LabelledClaims<SiteToken>>(token) {
        return Ok(Record::new(Kind::Site, &token.claims.id, Some(&token.claims.site)).labelled_as(&token));
    }
    if let Ok(token) = keys.verify::<LabelledClaims<ExportToken>>(token) {
        return Ok(
            Record::new(Kind::Export, &token.claims.id, Some(&token.claims.export)).labelled_as(&token)
        );
    }
    keys.verify::<LabelledClaims<AdminToken>>(token).map(|token| Record::of_admin_token(&token))
}
