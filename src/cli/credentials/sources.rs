//! Where the list of credentials comes from: this machine's files, and the running gateways.

use std::time::Duration;

use anyhow::bail;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::cli::status::{Gateways, own_token};
use crate::cli::{ConfigFile, Usage};
use crate::config::Config;
use crate::credentials::{History, List, Record, issued};
use crate::status::{Endpoint, FetchError};

/// The cause of a failed reload may have been mended a moment ago.
const RELOAD_PATIENCE: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub struct Sources {
    #[command(flatten)]
    pub gateways: Gateways,
}

impl Sources {
    pub fn names_gateways(&self) -> bool {
        !self.gateways.endpoints.is_empty()
    }

    /// Fails if a gateway that answers cannot take up an edit that was just made.
    pub async fn check_reloads(&self, config: &ConfigFile) -> anyhow::Result<()> {
        let deadline = Instant::now() + RELOAD_PATIENCE;
        loop {
            let answers = self.gateways.ask(config).await.unwrap_or_default();
            let mut failures = answers
                .iter()
                .filter_map(|answer| Some((&answer.endpoint, answer.status()?.reload.error.as_ref()?)));
            match failures.next() {
                None => return Ok(()),
                Some((endpoint, error)) if Instant::now() >= deadline => {
                    bail!(
                        "this is not in force at {endpoint}, which serves its old configuration until this is mended: {error}"
                    )
                }
                Some(_) => sleep(RELOAD_PATIENCE / 20).await,
            }
        }
    }

    /// The list, and whether every gateway that should have answered did.
    pub async fn gather(&self, config: Option<&Config>) -> Result<(List, bool), Usage> {
        let own = config.map(|config| config.admin_listen).filter(|listen| listen.port() != 0);
        let endpoints = match self.names_gateways() {
            true => self.gateways.endpoints.clone(),
            false => own.into_iter().map(Endpoint::from).collect(),
        };
        let token = &self.gateways.given_token()?;
        let answers = join_all(endpoints.iter().map(|endpoint| async move {
            match endpoint.credentials(token.as_ref()).await {
                Err(FetchError::Unauthorized(_)) if token.is_none() => {
                    endpoint.credentials(config.and_then(|config| own_token(&config.keys_dir)).as_ref()).await
                }
                answer => answer,
            }
        }));
        let answers = answers.await;

        let (mut known, mut warnings) = config.map(from_files).unwrap_or_default();
        let (mut listed, mut is_complete) = (Vec::new(), true);
        for (endpoint, answer) in endpoints.iter().zip(answers) {
            match answer {
                Ok(list) => {
                    listed.extend(list.credentials);
                    warnings.extend(list.warnings);
                }
                Err(FetchError::Unreachable(_)) if !self.names_gateways() => {
                    warnings.push(format!("no gateway answers at {endpoint}, so only the files were read"));
                }
                Err(error) => {
                    is_complete = false;
                    warnings.push(format!("no credentials from {endpoint}: {error}"));
                }
            }
        }
        warnings.sort();
        warnings.dedup();
        if !self.names_gateways() {
            // That gateway runs from this configuration, and may not have read its latest edit yet.
            known.extend(listed.drain(..).map(|listed| listed.record));
        }
        Ok((List::with_answers(config, known, listed, warnings), is_complete))
    }
}

/// With a warning for each file that cannot be read.
pub fn from_files(config: &Config) -> (Vec<Record>, Vec<String>) {
    let issued::Contents { mut records, mut warnings } = issued::read(&config.issued_dir);
    match History::read(&config.state_dir) {
        Ok(seen) => records.extend(seen),
        Err(warning) => warnings.push(warning),
    }
    (records, warnings)
}
