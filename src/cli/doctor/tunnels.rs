//! `doctor`'s checks of imports and exports.

use anyhow::bail;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::AT_ONCE;
use crate::cli::Usage;
use crate::config::{Config, Name};
use crate::dial::Resolver;
use crate::net::{Destinations, HostPort};
use crate::status::Assessment;
use crate::status::table::{Cell, State, Table, Tone, code, joined, text};
use crate::tunnel::{self, Check, Policy};

#[derive(Serialize)]
pub struct TunnelCheck {
    #[serde(skip)]
    pub kind: &'static str,
    name: Name,
    healthy: bool,
    stages: Vec<Check>,
}

impl TunnelCheck {
    fn new(kind: &'static str, name: &Name, stages: Vec<Check>) -> Self {
        // One address of the exporter is enough.
        let is_linked = stages.iter().any(|check| check.stage == "token" && check.error.is_none());
        let is_spare = |check: &Check| is_linked && ["link", "token"].contains(&check.stage);
        let healthy = stages.iter().all(|check| check.error.is_none() || is_spare(check));
        Self { kind, name: name.clone(), healthy, stages }
    }

    pub fn assess(&self, all: &mut Assessment) {
        let (kind, name) = (self.kind, &self.name);
        let Some(failed) = self.stages.iter().rfind(|check| check.error.is_some()) else { return };
        match self.healthy {
            true => {
                all.warnings.push(format!("{kind} {name} works, but not to every address of its exporter"))
            }
            false => all.problems.push(format!(
                "{kind} {name} fails at {}: {}",
                failed.stage,
                joined(&failed.error)
            )),
        }
    }
}

/// `whole` is the configuration before it was narrowed to `config`: every controller's `never` spaces count.
pub async fn check_all(
    config: &Config,
    whole: &Config,
    target: Option<&HostPort>,
    resolver: &Resolver,
) -> anyhow::Result<Vec<TunnelCheck>> {
    let listed = |destinations: &Destinations| target.filter(|target| destinations.has_host(&target.host));
    let imports = config
        .importer
        .iter()
        .flat_map(|importer| config.imports.values().map(move |import| (importer, import)));
    let imports = stream::iter(imports).map(async |(importer, import)| {
        let stages =
            tunnel::diagnose_import(importer, import, listed(&import.destinations), resolver).await?;
        anyhow::Ok(TunnelCheck::new("import", &import.link.name, stages))
    });
    let exports = config.exports.values().filter_map(|export| Some((export, listed(&export.destinations)?)));
    let is_imported = config.imports.values().any(|import| listed(&import.destinations).is_some());
    if let Some(target) = target.filter(|_| !is_imported && exports.clone().next().is_none()) {
        bail!(Usage(format!(
            "{} is in the `hosts` of no import or export; check its spelling, or add it to one",
            target.host
        )));
    }
    let mut all: Vec<_> = imports.buffered(AT_ONCE).try_collect().await?;
    for (export, target) in exports {
        let policy = Policy::new(export.clone(), whole, resolver.clone());
        all.push(TunnelCheck::new("export", &export.name, tunnel::diagnose_export(&policy, target).await));
    }
    Ok(all)
}

pub fn table(tunnels: &[TunnelCheck]) -> Table {
    let all = || tunnels.iter().flat_map(|tunnel| tunnel.stages.iter().map(move |check| (tunnel, check)));
    let remedies =
        all().filter_map(|(_, check)| Some((format!("{}: {}", check.subject, check.remedy.as_ref()?), None)));
    Table::new("Imports and exports", all(), |(tunnel, check)| {
        let state =
            if check.error.is_none() { State("passed", Tone::Good) } else { State("failed", Tone::Bad) };
        [
            ("Name", text(format!("{} {}", tunnel.kind, tunnel.name))),
            ("Stage", text(check.stage)),
            ("Subject", code(&check.subject)),
            ("State", Cell::State(state)),
            ("Why", text(joined(&check.error))),
        ]
    })
    .with_advice(remedies)
}
