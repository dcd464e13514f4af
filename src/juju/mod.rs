//! Juju's formats, and a client that speaks them over any open stream.

pub mod address;
pub mod client;
pub mod envelope;
pub mod ids;
pub mod json;
pub mod kubernetes;
pub mod macaroon;
pub mod offer_url;
pub mod secret_backend;
pub mod store;

pub use ids::{ControllerUuid, ModelUuid, OfferUuid};

/// The name that Juju's clients send as SNI and verify, whatever address they dial.
pub const SERVER_NAME: &str = "juju-apiserver";
pub const DEFAULT_PORT: u16 = 17070;
/// The tag that consuming controllers log in with.
pub const ANONYMOUS_TAG: &str = "user-jujuanonymous";

/// The form in which user names are compared: Juju ignores case and the `@local` domain.
pub fn canonical_user(name: &str) -> String {
    let name = name.to_lowercase();
    name.strip_suffix("@local").map_or_else(|| name.clone(), str::to_owned)
}
