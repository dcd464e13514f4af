//! The configuration file, parsed once into types that cannot be wrong.

mod access_file;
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

pub use access_file::{AccessLists, Action, Admitted, Change, NEW_ACCESS_FILE, Subject, users_in};
pub use cross_checks::cross_check;
pub use diagnostic::{ConfigError, Diagnostic, ValueError};
pub use invitation::SiteInvitation;
pub use links::unknown_table;
#[cfg(any(test, fuzzing))]
pub use load::parse;
pub use load::{load, load_for_setup, parse_main_file};
pub use locate::{AdminUrl, KeyLines, Location};
pub use model::*;
pub use secret_backends::SecretBackend;
pub use tunnel::{
    domain as parse_domain, host_set as parse_hosts, kubernetes_name as parse_kubernetes_name,
    port_range as parse_ports,
};
pub use values::{
    address as parse_address, advertised as parse_advertised, fingerprint as parse_fingerprint,
    label as parse_label, listen as parse_listen, name as parse_name, token_id as parse_id,
    user as parse_user, uuid as parse_uuid,
};

#[cfg(test)]
pub mod tests;
