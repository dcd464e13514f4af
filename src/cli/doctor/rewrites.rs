//! Whether the offer of each rewrite still exists. Only a user who has logged in can list offers.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;

use crate::cli::login::{Account, LoginFlags};
use crate::cli::offers;
use crate::config::Config;
use crate::status::Assessment;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A rule names no controller, so `config` must have them all.
pub async fn assess(config: &Config, login: &LoginFlags, all: &mut Assessment) {
    if config.rewrites.is_empty() || config.controllers.is_empty() {
        return;
    }
    let lists = config.controllers.values().map(async |controller| {
        let account = Account::configured(config, controller, login)?;
        let listed = tokio::time::timeout(TIMEOUT, offers::list(&account, controller)).await;
        listed.with_context(|| format!("{} did not list its offers in time", controller.name))?
    });
    match try_join_all(lists).await {
        Ok(lists) => {
            let offers = Vec::from_iter(lists.into_iter().flatten());
            let stale = offers::stale_rules(config, &offers);
            all.warnings.extend(stale.iter().map(|rule| rule.warning("any controller")));
        }
        Err(error) => {
            let why = format!("{error:#}").replace('\n', " ");
            all.notes.push(format!("the offers that rewrites name were not looked up: {why}"));
        }
    }
}
