//! No I/O: a message goes in and a verdict comes out.

mod addresses;
mod answers;
mod calls;
mod credential;
mod grants;
mod login;
mod methods;
mod observer;
pub mod offers;
mod renewal;
mod replies;
mod requests;
mod rules;
mod session;
pub mod workload;

pub use credential::{Credential, StoredMacaroon};
pub use login::Path;
pub use observer::{Event, Observer};
pub use renewal::{Discharge, RenewalCache, RenewalOutcome};
pub use rules::{Advertised, Rules, SharedRules};
pub use session::{Session, Verdict};

#[cfg(test)]
mod tests;
