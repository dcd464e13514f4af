//! The running gateways that a command asks, and waiting until all of them have taken up a change.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use futures_util::future::join_all;
use http::StatusCode;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};

use super::state::State;
use super::{ConfigFile, Usage};
use crate::clock::unix_seconds;
use crate::config::AdminUrl;
use crate::credentials::List;
use crate::files;
use crate::keys::{self, AdminToken, Keys, LabelledClaims};
use crate::secret::Secret;
use crate::status::{Endpoint, FetchError, Status};

/// How long a replica has to take up a change.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The life of the token that a command makes for itself: long enough for a replica whose clock is ahead.
const OWN_TOKEN_SECONDS: u64 = 300;

/// The flags that say which gateways to ask.
#[derive(clap::Args, Default)]
pub struct Gateways {
    /// An admin listener to ask; repeat it for replicas [default: admin.replicas, or else admin.listen]
    #[arg(long = "admin", value_name = "URL")]
    pub urls: Vec<AdminUrl>,
    /// A file that holds an admin token [default: if one is needed, it is made from the configuration's keys]
    #[arg(long, value_name = "FILE", env = "CMR_GATEWAY_TOKEN_FILE")]
    token_file: Option<PathBuf>,
}

/// The gateways that the flags or the configuration name.
pub struct Replicas {
    pub endpoints: Vec<Endpoint>,
    /// Each must answer. Otherwise there is only this machine's, which need not be running.
    pub are_listed: bool,
    token: Option<Secret>,
    keys_dir: Option<PathBuf>,
}

pub struct Answer {
    pub endpoint: Endpoint,
    /// With the document that it was read from.
    pub result: Result<(Status, Value), FetchError>,
}

impl Gateways {
    /// The status of each.
    pub async fn ask(&self, config: &ConfigFile) -> anyhow::Result<Vec<Answer>> {
        let replicas = self.find(config, true).await?;
        if replicas.endpoints.is_empty() {
            bail!(Usage(
                "[admin] listen has port 0; give the port from the gateway's log with --admin".into()
            ));
        }
        let answers = replicas.ask(async |endpoint, token| endpoint.status(token).await).await;
        Ok(answers
            .into_iter()
            .map(|(endpoint, result)| Answer { endpoint: endpoint.clone(), result })
            .collect())
    }

    /// There is none if this machine's listens on port 0.
    pub async fn find(&self, config: &ConfigFile, with_replicas: bool) -> anyhow::Result<Replicas> {
        let location = config.locate();
        let (urls, are_listed) = match location.as_ref().map(|location| location.admin.clone()) {
            _ if !self.urls.is_empty() => (self.urls.clone(), true),
            Ok(Some((_, replicas))) if with_replicas && !replicas.is_empty() => (replicas, true),
            Ok(Some((listen, _))) => (Vec::from_iter((listen.port() != 0).then(|| listen.into())), false),
            Ok(None) => bail!(Usage(format!(
                "a mistake in {} hides the admin listener; give it with --admin, or see `cmr-gateway check`",
                config.path.display()
            ))),
            Err(error) if config.path.exists() => {
                return Err(
                    anyhow::Error::from(error.clone()).context("give the admin listener with --admin")
                );
            }
            Err(error) => return Err(error.clone().into()),
        };
        let (keys_dir, dns_servers) = location.ok().map(|it| (it.keys_dir, it.dns_servers)).unzip();
        let dns_servers = dns_servers.unwrap_or_default();
        let endpoints = join_all(urls.iter().map(|url| Endpoint::all_of(url, &dns_servers))).await.concat();
        Ok(Replicas { endpoints, are_listed, token: self.given_token()?, keys_dir })
    }

    /// Every credential that the files or a gateway know. If the gateways cannot be found, the list is partial.
    pub async fn credentials(&self, config: &ConfigFile, state: Option<&State>) -> List {
        let (mut known, mut warnings) = state.map(State::records).unwrap_or_default();
        let (mut listed, mut partial) = (Vec::new(), false);
        match self.find(config, true).await {
            Ok(replicas) => {
                for (endpoint, answer) in replicas.ask(async |it, token| it.credentials(token).await).await {
                    match answer {
                        Ok(list) if replicas.are_listed => {
                            listed.extend(list.credentials);
                            warnings.extend(list.warnings);
                        }
                        // This gateway runs from these files, and may not have read their latest edit yet.
                        Ok(list) => {
                            known.extend(list.credentials.into_iter().map(|listed| listed.record));
                            warnings.extend(list.warnings);
                        }
                        Err(FetchError::NotListening) if !replicas.are_listed => {
                            let is_shared =
                                state.is_some_and(|state| state.location.kubernetes_state.is_some());
                            let warning =
                                format!("no gateway answers at {endpoint}, so only the files were read");
                            warnings.extend((!is_shared).then_some(warning));
                        }
                        Err(error) => {
                            partial = true;
                            warnings.push(format!("no credentials from {endpoint}: {error}"));
                        }
                    }
                }
            }
            Err(error) => {
                partial = true;
                warnings.push(format!("no gateway was asked: {error:#}"));
            }
        }
        warnings.sort();
        warnings.dedup();
        let access = state.map(State::access);
        List { partial, ..List::with_answers(access.as_ref(), known, listed, warnings) }
    }

    fn given_token(&self) -> Result<Option<Secret>, Usage> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let text = files::read_input(path).map_err(|error| Usage(error.to_string()))?;
        let token = text.trim();
        if token.is_empty() || !token.chars().all(|c| c.is_ascii_graphic()) {
            return Err(Usage(format!(
                "{} holds no token; write one with `cmr-gateway token`",
                path.display()
            )));
        }
        Ok(Some(Secret::new(token)))
    }
}

impl Replicas {
    /// Asks all of them at once.
    pub async fn ask<T>(
        &self,
        get: impl AsyncFn(&Endpoint, Option<&Secret>) -> Result<T, FetchError>,
    ) -> Vec<(&Endpoint, Result<T, FetchError>)> {
        join_all(self.endpoints.iter().map(async |endpoint| (endpoint, self.ask_one(endpoint, &get).await)))
            .await
    }

    /// Waits until `has` is true of every gateway, and returns how many there are. Fails with each that it is not true
    /// of: `remedy` is for one that answers.
    pub async fn wait_until(
        &self,
        has: impl AsyncFn(&Endpoint, Option<&Secret>) -> Result<bool, FetchError>,
        remedy: &str,
    ) -> Result<usize, String> {
        let deadline = Instant::now() + CHANGE_TIMEOUT;
        let wait = async |endpoint| {
            let mut why = "it does not answer".to_owned();
            while let Ok(answer) = timeout_at(deadline, self.ask_one(endpoint, &has)).await {
                why = match answer {
                    Ok(true) => return Ok(1),
                    Err(FetchError::NotListening) if !self.are_listed => return Ok(0),
                    Ok(false) => remedy.to_owned(),
                    Err(FetchError::Refused(StatusCode::NOT_FOUND, _)) => {
                        "it runs an older release; upgrade it".into()
                    }
                    Err(error) => error.to_string(),
                };
                if Instant::now() + POLL_INTERVAL >= deadline {
                    break;
                }
                sleep(POLL_INTERVAL).await;
            }
            Err(format!("\n  {endpoint}: {why}"))
        };
        let outcomes = join_all(self.endpoints.iter().map(wait)).await;
        let lacking: String = outcomes.iter().filter_map(|outcome| outcome.clone().err()).collect();
        if lacking.is_empty() { Ok(outcomes.into_iter().flatten().sum()) } else { Err(lacking) }
    }

    async fn ask_one<T>(
        &self,
        endpoint: &Endpoint,
        get: &impl AsyncFn(&Endpoint, Option<&Secret>) -> Result<T, FetchError>,
    ) -> Result<T, FetchError> {
        let answer = get(endpoint, self.token.as_ref()).await;
        match (self.token.is_none() && matches!(answer, Err(FetchError::Unauthorized(_))))
            .then(|| self.own_token())
        {
            Some(Some(token)) => get(endpoint, Some(&token)).await,
            _ => answer,
        }
    }

    /// Whoever can read the keys could run `token`, so they are spared the step.
    fn own_token(&self) -> Option<Secret> {
        let expires = Some(unix_seconds(SystemTime::now()) + OWN_TOKEN_SECONDS);
        let claims = AdminToken { id: keys::new_id(), expires };
        let token = LabelledClaims { claims, label: None, issued: None, is_own: true };
        Keys::load(self.keys_dir.as_ref()?).ok()?.sign(&token).ok().map(Secret::new)
    }
}

impl Answer {
    /// Something answered there, if not with a status.
    pub fn is_running(&self) -> bool {
        !matches!(self.result, Err(FetchError::Unreachable(_) | FetchError::NotListening))
    }

    pub fn status(&self) -> Option<&Status> {
        self.result.as_ref().ok().map(|(status, _)| status)
    }
}
