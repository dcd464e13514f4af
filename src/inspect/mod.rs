//! No I/O: a message goes in and a verdict comes out.

mod addresses;
mod calls;
mod credential;
mod grants;
mod local;
mod login;
mod methods;
mod observer;
pub mod offers;
mod renewal;
mod replies;
mod requests;
mod rules;
mod secret_reads;
mod secrets;
mod session;
mod updater;
pub mod workload;

pub use credential::{Credential, StoredMacaroon};
pub use local::LoginReply;
pub use login::Path;
pub use observer::{Discharge, Event, Observer, Subrequest, Subresponse};
pub use renewal::{RenewalCache, RenewalOutcome};
pub use rules::{Advertised, Rules, SharedRules};
pub use secret_reads::{ReadResult, SecretRead, SecretReader};
pub use secrets::FetchOutcome;
pub use session::{Session, Verdict};

#[cfg(test)]
mod tests;
