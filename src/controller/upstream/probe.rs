//! A full health check, and the logged-in connection that it leaves behind for pings and address changes.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use super::context::TlsDialer;
use crate::dial::{Cause, Failure, Route, Stage, within};
use crate::juju::ControllerUuid;
use crate::juju::client::{Client, ClientError, Credentials, Facade, Login, PINGER, Reply};
use crate::keys::tls;
use crate::net::Tls;

const CROSS_CONTROLLER: Facade = Facade { name: "CrossController", versions: &[1] };
const NOTIFY_WATCHER: Facade = Facade { name: "NotifyWatcher", versions: &[1] };
const MAX_UNANSWERED: usize = 16;

/// What a check found when every stage passed.
pub struct Passed {
    pub probe: Probe,
    pub login: Login,
    pub round_trip: Duration,
    /// The earliest in the controller's chain.
    pub certificate_expiry: Option<SystemTime>,
}

/// `limit` is for each stage.
pub async fn check(
    dialer: &TlsDialer,
    route: &Route,
    uuid: ControllerUuid,
    limit: Duration,
) -> Result<Passed, Failure> {
    let stream = dialer.dial(route, limit).await?;
    let certificate_expiry = stream.peer_certificates().iter().filter_map(tls::expiry).min();
    let mut client =
        stage(limit, Stage::Upgrade, Client::open(stream, &route.host.to_string(), "/api")).await?;
    let login = stage(limit, Stage::Login, client.login(&Credentials::Anonymous)).await?;
    if login.controller != uuid {
        let detail = format!("controller {} answers here, not {uuid}", login.controller);
        return Err(Failure::new(Stage::Identity, Cause::Other, detail));
    }
    let sent = Instant::now();
    stage(limit, Stage::Ping, client.call::<IgnoredAny>(PINGER, "Ping", &json!({}))).await?;
    let probe = Probe { client, unanswered: BTreeMap::new(), watcher: String::new(), listed: None };
    Ok(Passed { probe, login, round_trip: sent.elapsed(), certificate_expiry })
}

pub async fn stage<T>(
    limit: Duration,
    stage: Stage,
    work: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, Failure> {
    within(limit, stage, async { work.await.map_err(|error| client_failure(stage, &error)) }).await
}

fn client_failure(stage: Stage, error: &ClientError) -> Failure {
    let cause = match error {
        ClientError::Juju { .. } => Cause::Answered,
        ClientError::UpgradeRefused { status: 502..=504, .. } | ClientError::Closed => Cause::Unavailable,
        _ => Cause::Other,
    };
    Failure::new(stage, cause, error)
}

pub struct Probe {
    client: Client<Tls>,
    unanswered: BTreeMap<u64, Asked>,
    watcher: String,
    /// The latest addresses from `ControllerInfo`.
    listed: Option<Vec<String>>,
}

enum Asked {
    Ping(Instant),
    Watch,
    Next,
    Addresses,
}

/// What a reply meant, besides that the controller is alive.
pub enum ProbeEvent {
    /// The round trip of a ping.
    Pong(Result<Duration, Failure>),
    /// The first address of `ControllerInfo`, which is the `public-dns-address` if there is one.
    FirstAddress(Option<String>),
    /// Only a Login gives the whole client-facing set on every version of Juju, so one is due.
    AddressesChanged,
    Nothing,
}

impl Probe {
    pub async fn ping(&mut self) -> Result<(), ClientError> {
        if self.unanswered.len() >= MAX_UNANSWERED {
            return Ok(());
        }
        self.ask(Asked::Ping(Instant::now())).await
    }

    /// Asks for the controller's addresses, now and whenever they change.
    pub async fn follow_addresses(&mut self) -> Result<(), ClientError> {
        self.ask(Asked::Watch).await
    }

    /// Dropping the future loses nothing. Pass the reply to [`Self::interpret`].
    pub async fn next_reply(&mut self) -> Result<Reply, ClientError> {
        self.client.next_reply().await
    }

    pub async fn interpret(&mut self, reply: Reply) -> Result<ProbeEvent, ClientError> {
        match self.unanswered.remove(&reply.request_id) {
            Some(Asked::Ping(sent)) => {
                let outcome = reply.into_result::<IgnoredAny>().map(|_| sent.elapsed());
                return Ok(ProbeEvent::Pong(outcome.map_err(|error| client_failure(Stage::Ping, &error))));
            }
            // A controller that will not be watched is still learned from at every full check.
            Some(Asked::Watch) => {
                self.watcher = first_result(reply).map(|result| result.watcher).unwrap_or_default();
                self.ask(Asked::Addresses).await?;
            }
            Some(Asked::Next) => {
                let has_changed = reply.into_result::<IgnoredAny>().is_ok();
                if has_changed {
                    self.ask(Asked::Addresses).await?;
                }
            }
            Some(Asked::Addresses) => {
                let Some(addresses) = first_result(reply).and_then(|result| result.addresses) else {
                    return Ok(ProbeEvent::Nothing);
                };
                if !self.watcher.is_empty() {
                    self.ask(Asked::Next).await?;
                }
                return Ok(match self.listed.replace(addresses.clone()) {
                    None => ProbeEvent::FirstAddress(addresses.into_iter().next()),
                    Some(before) if before != addresses => ProbeEvent::AddressesChanged,
                    Some(_) => ProbeEvent::Nothing,
                });
            }
            None => {}
        }
        Ok(ProbeEvent::Nothing)
    }

    /// For a probe that is used once.
    pub async fn first_address(&mut self) -> Result<Option<String>, ClientError> {
        let results: Results = self.client.call(CROSS_CONTROLLER, "ControllerInfo", &json!({})).await?;
        Ok(results.results.into_iter().find_map(|result| result.addresses?.into_iter().next()))
    }

    pub fn close(self) {
        self.client.close();
    }

    async fn ask(&mut self, what: Asked) -> Result<(), ClientError> {
        let (facade, id, method) = match what {
            Asked::Ping(_) => (PINGER, "", "Ping"),
            Asked::Watch => (CROSS_CONTROLLER, "", "WatchControllerInfo"),
            Asked::Next => (NOTIFY_WATCHER, self.watcher.as_str(), "Next"),
            Asked::Addresses => (CROSS_CONTROLLER, "", "ControllerInfo"),
        };
        match self.client.send(facade, id, method, &json!({})).await {
            Ok(request_id) => drop(self.unanswered.insert(request_id, what)),
            Err(ClientError::NoSharedVersion(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Results {
    results: Vec<ControllerResult>,
}

#[derive(Deserialize)]
struct ControllerResult {
    #[serde(default, rename = "NotifyWatcherId")]
    watcher: String,
    addresses: Option<Vec<String>>,
}

fn first_result(reply: Reply) -> Option<ControllerResult> {
    reply.into_result::<Results>().ok()?.results.into_iter().next()
}
