//! The configuration file, parsed once into types that cannot be wrong.

mod access;
mod controller;
mod cross_checks;
mod diagnostic;
pub mod edit;
mod invitation;
mod limits;
mod links;
mod load;
mod locate;
mod model;
mod pem;
mod reader;
mod secret_backends;
mod service;
mod sockets;
mod tunnel;
mod values;

pub use access::{Lifted, create_if_missing as create_access_file, lifted_revocations};
pub use cross_checks::cross_check;
pub use diagnostic::{ConfigError, Diagnostic, ValueError};
pub use invitation::SiteInvitation;
pub use load::{DEFAULT_ADMIN_LISTEN, load, load_for_setup, parse};
pub use locate::{locate, problem_at};
pub use model::*;
pub use secret_backends::SecretBackend;
pub use values::{
    address as parse_address, advertised as parse_advertised, fingerprint as parse_fingerprint,
    label as parse_label, listen as parse_listen, name as parse_name, token_id as parse_id,
    user as parse_user, uuid as parse_uuid,
};

#[cfg(test)]
mod tests;
