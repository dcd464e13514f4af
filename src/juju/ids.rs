//! The UUIDs that Juju names things by, one type each so that they cannot be mixed up.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("not a UUID; expected lower-case hexadecimal in groups of 8-4-4-4-12")]
pub struct NotAUuid;

/// Juju compares UUIDs as text, so only its own spelling is accepted: then equal values mean equal text.
fn parse_canonical(text: &str) -> Result<uuid::Uuid, NotAUuid> {
    if text.len() != uuid::fmt::Hyphenated::LENGTH || text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        return Err(NotAUuid);
    }
    uuid::Uuid::try_parse(text).map_err(|_| NotAUuid)
}

macro_rules! uuid_type {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(uuid::Uuid);

        impl FromStr for $name {
            type Err = NotAUuid;

            fn from_str(text: &str) -> Result<Self, NotAUuid> {
                parse_canonical(text).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.hyphenated().fmt(f)
            }
        }

        impl TryFrom<String> for $name {
            type Error = NotAUuid;

            fn try_from(text: String) -> Result<Self, NotAUuid> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }
    };
}

uuid_type!(ControllerUuid);
uuid_type!(ModelUuid);
uuid_type!(OfferUuid);

impl ControllerUuid {
    pub fn from_tag(tag: &str) -> Option<Self> {
        tag.strip_prefix("controller-")?.parse().ok()
    }
}

impl OfferUuid {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl ModelUuid {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn from_tag(tag: &str) -> Option<Self> {
        tag.strip_prefix("model-")?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jujus_spelling_is_a_uuid() {
        let canonical = "0ffe0ffe-0000-4000-8000-000000000001";
        assert_eq!(canonical.parse::<OfferUuid>().unwrap().to_string(), canonical);
        for other in [canonical.to_uppercase(), canonical.replace('-', ""), format!("{{{canonical}}}")] {
            assert!(other.parse::<OfferUuid>().is_err(), "{other}");
        }
    }
}
