//! Every method that may pass, and what it carries. Anything not in this table is refused.

use Args::*;
use Audience::*;
use ReplyKind::*;

pub struct Method {
    pub facade: &'static str,
    pub name: &'static str,
    pub audience: Audience,
    pub args: Args,
    pub reply: ReplyKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Before logging in.
    Newcomer,
    /// Anyone who has logged in, on either path.
    Anyone,
    /// Anyone who has logged in on `/api`.
    ControllerPath,
    /// Anyone who has logged in on `/model/<uuid>/api`.
    ModelPath,
    /// A named user.
    User,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Args {
    /// Nothing that needs a check.
    Plain,
    LoginParams,
    /// The gateway answers for as long as the connection has no controller.
    Ping,
    /// The gateway always answers.
    Updater(UpdaterCall),
    /// A way of logging in that `juju login` tries first, and that only JAAS has.
    Unsupported,
    /// The gateway answers, with this response.
    Local(&'static str),
    /// Ends a watcher.
    Stop,
    /// Items under this key, each with macaroons that must hold a grant.
    Granted(&'static str, Item),
    /// Items under this key for which Juju sends no macaroon.
    Ungranted(&'static str, Item),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UpdaterCall {
    Addresses,
    Watch,
    Next,
    Stop,
}

/// What an item is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Item {
    Offer,
    /// An offer's endpoint.
    Endpoint,
    Relation,
    /// A relation's settings.
    Settings,
    /// The firewaller's two calls about a relation.
    Networks,
    Egress,
    SecretUri,
}

/// What a reply holds. One to a [`Args::Granted`] call may hold challenges too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplyKind {
    Unread,
    /// Unread too, but the one reply in which a refusal reaches `juju status`.
    OfferStatus,
    Login,
    ConsumeDetails,
    /// Offers as the results themselves.
    OfferList,
    /// Offers under each result's `result`.
    OfferResults,
    RelationMacaroon,
    /// A relation watcher's id and its first event.
    FirstEvent,
    SecretContent,
    /// The three kinds that wait for as long as nothing happens.
    NextEvent,
    NextAddressChange,
    NextUnread,
}

impl ReplyKind {
    pub fn waits(self) -> bool {
        matches!(self, NextEvent | NextAddressChange | NextUnread)
    }
}

const fn row(
    facade: &'static str,
    name: &'static str,
    audience: Audience,
    args: Args,
    reply: ReplyKind,
) -> Method {
    Method { facade, name, audience, args, reply }
}

const RELATIONS: &str = "CrossModelRelations";
const SECRETS: &str = "CrossModelSecrets";
const OFFERS: &str = "ApplicationOffers";

#[rustfmt::skip]
pub static METHODS: &[Method] = &[
    row(RELATIONS, "PublishRelationChanges",           ModelPath, Granted("changes", Item::Settings),      Unread),
    row(RELATIONS, "WatchOfferStatus",                 ModelPath, Granted("args", Item::Offer),            OfferStatus),
    row(RELATIONS, "RegisterRemoteRelations",          ModelPath, Granted("relations", Item::Endpoint),    RelationMacaroon),
    row(RELATIONS, "WatchRelationsSuspendedStatus",    ModelPath, Granted("args", Item::Relation),         Unread),
    row(RELATIONS, "WatchRelationChanges",             ModelPath, Granted("args", Item::Relation),         FirstEvent),
    row(RELATIONS, "WatchConsumedSecretsChanges",      ModelPath, Granted("relations", Item::Offer),       Unread),
    row(RELATIONS, "PublishIngressNetworkChanges",     ModelPath, Granted("changes", Item::Networks),      Unread),
    row(RELATIONS, "WatchEgressAddressesForRelations", ModelPath, Granted("args", Item::Egress),           Unread),
    row(SECRETS,   "GetSecretAccessScope",             ModelPath, Ungranted("relations", Item::SecretUri), Unread),
    row(SECRETS,   "GetSecretContentInfo",             ModelPath, Granted("relations", Item::SecretUri),   SecretContent),

    row("RemoteRelationWatcher",  "Next", ModelPath,      Plain, NextEvent),
    row("RemoteRelationWatcher",  "Stop", ModelPath,      Stop,  Unread),
    row("OfferStatusWatcher",     "Next", ModelPath,      Plain, NextUnread),
    row("OfferStatusWatcher",     "Stop", ModelPath,      Stop,  Unread),
    row("RelationStatusWatcher",  "Next", ModelPath,      Plain, NextUnread),
    row("RelationStatusWatcher",  "Stop", ModelPath,      Stop,  Unread),
    row("SecretsRevisionWatcher", "Next", ModelPath,      Plain, NextUnread),
    row("SecretsRevisionWatcher", "Stop", ModelPath,      Stop,  Unread),
    row("StringsWatcher",         "Next", ModelPath,      Plain, NextUnread),
    row("StringsWatcher",         "Stop", ModelPath,      Stop,  Unread),

    row("Admin",  "Login", Newcomer, LoginParams, Login),
    row("Pinger", "Ping",  Anyone,   Ping,        Unread),

    row("CrossController", "ControllerInfo",      ControllerPath, Updater(UpdaterCall::Addresses), Unread),
    row("CrossController", "WatchControllerInfo", ControllerPath, Updater(UpdaterCall::Watch),     Unread),
    row("NotifyWatcher",   "Next",                ControllerPath, Updater(UpdaterCall::Next),      NextAddressChange),
    row("NotifyWatcher",   "Stop",                ControllerPath, Updater(UpdaterCall::Stop),      Unread),

    row(OFFERS, "GetConsumeDetails",     User, Plain, ConsumeDetails),
    row(OFFERS, "ApplicationOffers",     User, Plain, OfferResults),
    row(OFFERS, "FindApplicationOffers", User, Plain, OfferList),
    row(OFFERS, "ListApplicationOffers", User, Plain, OfferList),

    // `juju login` and python-libjuju fail without these, but a user's models are no business of the gateway's.
    row("ModelManager", "ListModels",         User, Local(r#"{"user-models":[]}"#), Unread),
    row("ModelManager", "ListModelSummaries", User, Local(r#"{"results":[]}"#),     Unread),
    row("Admin", "LoginWithSessionToken",      Newcomer, Unsupported, Unread),
    row("Admin", "LoginWithClientCredentials", Newcomer, Unsupported, Unread),
];

pub fn find(facade: &str, name: &str) -> Option<&'static Method> {
    METHODS.iter().find(|method| method.name == name && method.facade == facade)
}
