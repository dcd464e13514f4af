//! What a session needs from the connection that owns it.

use super::workload::FindingObserver;
use super::{Credential, FetchOutcome, RenewalCache, RenewalOutcome, StoredMacaroon};
use crate::juju::{ControllerUuid, ModelUuid};
use crate::telemetry::Refusal;

/// What a session tells the connection that owns it, which logs and counts.
pub enum Event<'a> {
    Refused(&'a Refusal),
    /// The first call on this connection that this credential authorised.
    FirstUse(&'a Credential),
    /// A grant for the user who has logged in as `issuer`, or for another at that user's request.
    Issued {
        credential: &'a Credential,
        issuer: &'a str,
    },
    /// A stored offer macaroon that `admit` could turn into a grant.
    Unadmitted(StoredMacaroon),
    /// The controller found nothing wrong with a user's login.
    LoginAccepted,
    /// The address answered as another controller.
    WrongController,
    Renewal(RenewalOutcome, &'a Credential),
    /// A secret's value was asked of its backend.
    Fetch(FetchOutcome),
    /// The consumer was sent on to another controller of this gateway.
    Redirected(ModelUuid, ControllerUuid),
}

pub trait Observer {
    fn observe(&mut self, event: Event<'_>);

    /// Counts a user's login as failed until [`Event::LoginAccepted`], and says whether it may be tried.
    fn may_try_login(&mut self) -> bool;

    fn findings(&mut self) -> &mut dyn FindingObserver;

    /// Lends the cache that this controller's connections share.
    fn with_renewals(&mut self, work: &mut dyn FnMut(&mut RenewalCache));
}
