//! No I/O: a message goes in and a verdict comes out.

mod addresses;
mod answers;
mod calls;
mod grants;
mod login;
mod methods;
pub mod offers;
mod renewal;
mod replies;
mod requests;
mod rules;
mod session;
pub mod workload;

pub use grants::{Credential, StoredMacaroon};
pub use renewal::{Discharge, RenewalCache, RenewalOutcome};
pub use rules::{Advertised, Rules, SharedRules};
pub use session::{Path, Session, Verdict};

use crate::juju::{ControllerUuid, ModelUuid};
use crate::keys::Grant;
use crate::telemetry::Refusal;

/// What a session tells the connection that owns it, which logs and counts.
pub enum Event<'a> {
    Refused(&'a Refusal),
    /// The first call on this connection that was let through on this pass.
    FirstUse(&'a Credential),
    Issued(&'a Grant),
    /// A stored offer macaroon that `admit` could turn into a grant.
    Unadmitted(StoredMacaroon),
    /// The controller found nothing wrong with a user's login.
    LoginAccepted,
    /// The address answered as another controller.
    WrongController,
    Renewal(RenewalOutcome, &'a Credential),
    /// The consumer was sent on to another controller of this gateway.
    Redirected(ModelUuid, ControllerUuid),
}

pub trait Observer {
    fn observe(&mut self, event: Event<'_>);

    /// Counts a user's login as failed until [`Event::LoginAccepted`], and says whether it may be tried.
    fn may_try_login(&mut self) -> bool;

    fn findings(&mut self) -> &mut dyn workload::FindingObserver;

    /// Lends the cache that this controller's connections share.
    fn with_renewals(&mut self, work: &mut dyn FnMut(&mut RenewalCache));
}

#[cfg(test)]
mod tests;
