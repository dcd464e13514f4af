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
mod secrets;
mod session;
mod side;
pub mod workload;

pub use credential::{Credential, StoredMacaroon};
pub use login::Path;
pub use observer::{Event, Observer};
pub use renewal::{RenewalCache, RenewalOutcome};
pub use rules::{Advertised, Rules, SharedRules};
pub use secrets::FetchOutcome;
pub use session::{Session, Verdict};
pub use side::{Discharge, SideRequest, SideResponse};

#[cfg(test)]
mod tests;
