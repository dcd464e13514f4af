//! What a session needs from the connection that owns it: records, the shared cache and subrequests.

use std::sync::Arc;

use http::StatusCode;

use super::workload::FindingObserver;
use super::{
    Credential, FetchOutcome, LoginReply, Path, ReadResult, RenewalCache, RenewalOutcome, SecretRead,
    SecretReader, StoredMacaroon,
};
use crate::juju::secret_backend::SecretRequest;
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
    /// How many seconds the controller's clock is ahead by the latest renewal, if it is far off.
    ClockSkew(Option<i64>),
    /// A secret's value was asked of its backend.
    Fetch(FetchOutcome),
    SecretRead(&'a SecretRead, SecretReader<'a>, ReadResult),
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

/// A request that the gateway makes beside the relay, while it holds a call's reply back.
#[derive(Debug, PartialEq, Eq)]
pub enum Subrequest {
    /// A POST to this path and query on the controller.
    Discharge(String),
    /// For the result at this index.
    Secret(usize, Box<SecretRequest>),
    /// The controller's answer to an anonymous Login on this path, which may be a remembered one.
    Login(Path),
}

pub enum Subresponse {
    Discharge(Discharge),
    /// The backend's status and body, or why there are none, for the operator.
    Secret(usize, Result<(StatusCode, Vec<u8>), Refusal>),
    Login(Result<Arc<LoginReply>, Refusal>),
}

/// How a discharge request ended.
pub enum Discharge {
    /// With the body of the answer.
    Issued(Vec<u8>),
    /// The user may not consume the offer.
    Refused,
    /// With the cause, for the operator.
    Failed(Refusal),
}

impl Subresponse {
    pub fn size(&self) -> usize {
        match self {
            Self::Discharge(Discharge::Issued(body)) | Self::Secret(_, Ok((_, body))) => body.len(),
            Self::Login(Ok(reply)) => reply.size(),
            _ => 0,
        }
    }
}
