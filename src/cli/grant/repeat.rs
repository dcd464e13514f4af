//! Whether an earlier `grant` already wrote what this one would.

use std::collections::BTreeSet;
use std::path::Path;

use crate::cli::Usage;
use crate::cli::offer_file::OfferFile;
use crate::juju::canonical_user;
use crate::keys::{Grant, Keys};

/// The grant in the file at `path`, if that serves as well as `new`, which holds `wanted`.
pub fn held_grant(
    path: &Path,
    new: &OfferFile,
    wanted: &Grant,
    keys: &Keys,
    revoked: &BTreeSet<String>,
) -> Result<Grant, Usage> {
    let unlike = |why: &str| {
        Usage(format!("{} exists, and {why}; choose another file, or pass --force", path.display()))
    };
    let old = OfferFile::read(path).map_err(|_| unlike("cannot be read as an offer file"))?;
    let held = old.declared(keys.caveat_key()).and_then(|token| keys.verify::<Grant>(&token).ok());
    let held = held.ok_or_else(|| unlike("holds no valid grant of this gateway"))?;
    let differences = [
        (revoked.contains(&held.id), "its grant is revoked"),
        (
            (old.controller, held.model, held.offer) != (new.controller, wanted.model, wanted.offer),
            "is for another offer",
        ),
        (canonical_user(&held.user) != canonical_user(&wanted.user), "is for another user"),
        (held.label.as_deref().map(str::trim) != wanted.label.as_deref(), "has another label"),
        (
            BTreeSet::from_iter(&held.endpoints) != BTreeSet::from_iter(&wanted.endpoints),
            "is for other endpoints",
        ),
        (old.addresses != new.addresses, "names other addresses than `advertise`"),
        (old.ca != new.ca, "names another CA"),
    ];
    differences.into_iter().find(|(differs, _)| *differs).map_or(Ok(held), |(_, why)| Err(unlike(why)))
}
