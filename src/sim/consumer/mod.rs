//! A consuming controller: what it stores, and handles on its offers and relations.

mod connection;
mod controller;
mod dial;
mod login;
mod relation;
mod state;
mod workers;

pub use self::connection::Connection;
pub use self::controller::Consumer;
pub use self::controller::Saas;
pub use self::dial::{DIAL_BUDGET, Remote, Routes};
pub use self::relation::{Relation, RelationView};
pub use self::state::{Counts, SaasStatus};
