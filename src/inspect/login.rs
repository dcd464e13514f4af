//! Who may log in through the gateway, and who has.

use super::methods::Audience;
use super::{Event, Observer, Rules, addresses};
use crate::juju::json::{Json, JsonError, Object};
use crate::juju::{ANONYMOUS_TAG, ControllerUuid, ModelUuid, envelope};
use crate::net::HostPort;
use crate::telemetry::{Reason, Refusal};

/// The path that the connection was upgraded on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    Controller,
    Model(ModelUuid),
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Login {
    NotTried,
    Sent {
        as_user: bool,
    },
    /// The login failed, or needs a discharge first. The client may try again.
    Unfinished,
    Anonymous,
    User(String),
}

impl Login {
    pub fn belongs_to(&self, audience: Audience, path: Path) -> bool {
        let is_logged_in = matches!(self, Self::Anonymous | Self::User(_));
        match audience {
            Audience::Newcomer => matches!(self, Self::NotTried | Self::Unfinished),
            Audience::Anyone => is_logged_in,
            Audience::ControllerPath => is_logged_in && path == Path::Controller,
            Audience::ModelPath => is_logged_in && path != Path::Controller,
            Audience::User => matches!(self, Self::User(_)),
        }
    }

    pub fn check_policy(&self, rules: &Rules) -> Result<(), Refusal> {
        match self {
            Self::User(_) | Self::Sent { as_user: true } if !rules.controller.user_logins => {
                Err(users_are_off())
            }
            Self::User(name) => rules.check_user(name, None),
            _ => Ok(()),
        }
    }

    /// With a token or macaroons, Juju takes the identity from those, whatever the tag says.
    pub fn is_anonymous(params: &mut Object<'_>) -> Result<bool, JsonError> {
        let has_other_identity = !params.text("token")?.is_empty() || !params.list("macaroons")?.is_empty();
        Ok(params.text("auth-tag")? == ANONYMOUS_TAG && !has_other_identity)
    }

    /// The state after forwarding a Login request with these parameters.
    pub fn requested(
        params: &mut Object<'_>,
        path: Path,
        rules: &Rules,
        observer: &mut dyn Observer,
    ) -> Result<Self, Refusal> {
        if Self::is_anonymous(params)? {
            return Ok(Self::Sent { as_user: false });
        }
        let tag = params.text("auth-tag")?;
        let user = tag.strip_prefix("user-");
        if user.is_none() && !tag.is_empty() {
            return Err(Refusal::new(Reason::ForbiddenLogin, "agents may not log in through the gateway"));
        }
        if !rules.controller.user_logins {
            return Err(users_are_off());
        }
        if path != Path::Controller {
            return Err(Refusal::new(
                Reason::ForbiddenLogin,
                "users may log in to the controller, not to a model",
            ));
        }
        user.map_or(Ok(()), |user| rules.check_user(user, None))?;
        if !observer.may_try_login() {
            return Err(Refusal::limit(Reason::MaxFailedLoginsPerMinute));
        }
        Ok(Self::Sent { as_user: true })
    }

    /// Takes in the controller's reply, and puts the gateway's addresses into it.
    pub fn answered(
        &mut self,
        reply: &mut Object<'_>,
        path: Path,
        host: &HostPort,
        rules: &Rules,
        observer: &mut dyn Observer,
    ) -> Result<(), Refusal> {
        let as_user = std::mem::replace(self, Self::Unfinished) == Self::Sent { as_user: true };
        if let (Some(target), Path::Model(model)) = (addresses::rewrite_redirect(reply, rules)?, path) {
            observer.observe(Event::Redirected(model, target));
        }
        if envelope::is_failure(reply)? {
            return Ok(reply.set_field("response", Json::Object(Object::default()))?);
        }
        if as_user {
            observer.observe(Event::LoginAccepted);
        }
        let result = reply.fields("response")?.ok_or(JsonError::Expected("a login result"))?;
        // The `juju` command stores these beside the address that it dialled. A consumer's workers ignore them.
        let is_withheld = as_user && addresses::check_host(host, rules).is_err();
        addresses::rewrite_login(result, if is_withheld { &[] } else { &rules.advertised.addresses })?;
        if result.field("discharge-required")?.is_some()
            || result.field("bakery-discharge-required")?.is_some()
        {
            return Ok(());
        }
        if ControllerUuid::from_tag(&result.text("controller-tag")?) != Some(rules.controller.uuid) {
            observer.observe(Event::WrongController);
            return Err(Refusal::wrong_controller());
        }
        let identity = result.fields("user-info")?.map(|info| info.text("identity")).transpose()?;
        let user = identity.as_deref().filter(|&tag| as_user && tag != ANONYMOUS_TAG);
        let login = match user.and_then(|tag| tag.strip_prefix("user-")) {
            Some(name) => Self::User(name.to_owned()),
            None => Self::Anonymous,
        };
        login.check_policy(rules)?;
        *self = login;
        Ok(())
    }
}

impl Refusal {
    pub fn wrong_controller() -> Self {
        Self::new(
            Reason::WrongController,
            "another controller answered than the one whose uuid is configured",
        )
    }
}

fn users_are_off() -> Refusal {
    Refusal::new(
        Reason::ForbiddenLogin,
        "users may not log in through this gateway; its operator can set user_logins",
    )
}
