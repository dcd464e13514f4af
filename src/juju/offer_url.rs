//! Offer URLs: `[CONTROLLER:][OWNER/]MODEL.OFFER`.

use std::fmt;
use std::str::FromStr;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadOfferUrl {
    #[error("not an offer URL; write CONTROLLER:OWNER/MODEL.OFFER, as in prod:admin/db.postgresql")]
    Shape,
    #[error("the offer URL ends with an endpoint; leave out the last colon and what follows it")]
    Endpoint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfferUrl {
    /// A local name, which means nothing to the controller itself.
    pub controller: Option<String>,
    pub owner: Option<String>,
    pub model: String,
    pub offer: String,
}

impl FromStr for OfferUrl {
    type Err = BadOfferUrl;

    fn from_str(text: &str) -> Result<Self, BadOfferUrl> {
        let parts: Vec<&str> = text.trim().split(':').collect();
        let (controller, path) = match parts[..] {
            [path] => (None, path),
            [controller, path] if path.contains('.') => (Some(controller), path),
            [path, _] | [_, path, _] if path.contains('.') => return Err(BadOfferUrl::Endpoint),
            _ => return Err(BadOfferUrl::Shape),
        };
        let (owner, path) = path.split_once('/').map_or((None, path), |(owner, path)| (Some(owner), path));
        let (model, offer) = path.split_once('.').ok_or(BadOfferUrl::Shape)?;
        let is_valid = controller.is_none_or(|name| is_word(name, "-_.@+"))
            && owner.is_none_or(is_user_name)
            && is_word(model, "-_")
            && is_word(offer, "-_");
        if !is_valid {
            return Err(BadOfferUrl::Shape);
        }
        let (controller, owner) = (controller.map(Into::into), owner.map(Into::into));
        Ok(Self { controller, owner, model: model.into(), offer: offer.into() })
    }
}

impl fmt::Display for OfferUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(controller) = &self.controller {
            write!(f, "{controller}:")?;
        }
        if let Some(owner) = &self.owner {
            write!(f, "{owner}/")?;
        }
        write!(f, "{}.{}", self.model, self.offer)
    }
}

/// Whether this could name a Juju user, with or without a domain.
pub fn is_user_name(text: &str) -> bool {
    is_word(text, "-_.@+")
}

/// Whether this could name an application, SAAS or endpoint. The controller has the last word.
pub fn is_entity_name(text: &str) -> bool {
    is_word(text, "-_")
}

fn is_word(text: &str, punctuation: &str) -> bool {
    text.len() <= 255
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read_and_written_back() {
        for text in ["db.pg", "admin/db.pg", "east:db.pg", "jaas.example:a.b@example.com/my-db.pg-14"] {
            assert_eq!(text.parse::<OfferUrl>().unwrap().to_string(), text);
        }
        let url: OfferUrl = "east:a.b@c/db.pg".parse().unwrap();
        assert_eq!((url.controller.as_deref(), url.owner.as_deref()), (Some("east"), Some("a.b@c")));
        assert_eq!((url.model.as_str(), url.offer.as_str()), ("db", "pg"));
    }

    #[test]
    fn mistakes_are_told_apart() {
        for text in ["admin/db.pg:db", "east:admin/db.pg:db-admin"] {
            assert_eq!(text.parse::<OfferUrl>(), Err(BadOfferUrl::Endpoint), "{text}");
        }
        for text in ["", "pg", "east:pg", ":db.pg", "/db.pg", "a/b/c.d", "a/db.", "a/d b.pg", "a/db.pg\x1b"] {
            assert_eq!(text.parse::<OfferUrl>(), Err(BadOfferUrl::Shape), "{text}");
        }
    }
}
