//! The importer: which import a host belongs to, and who may ask for it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::import::Import;
use super::names::Names;
use crate::config::{self, Config, Name};
use crate::net::{Entrance, Host, SlotTable};
use crate::telemetry::{Refusal, Refusals};
use crate::tunnel::status::{DnsAnswers, ImporterStatus};

/// It outlives reloads, which reach its connections through it.
pub struct Importer {
    pub(super) entrance: Entrance<Settings>,
    /// DNS questions that wait for an exporter.
    pub(super) questions: SlotTable,
    pub(super) answers: Mutex<DnsAnswers>,
    pub(super) refusals: Refusals,
}

pub(super) struct Settings {
    pub config: Arc<config::Importer>,
    pub names: Arc<Names>,
    imports: Vec<(Arc<config::Import>, Arc<Import>)>,
}

impl Settings {
    pub fn import_of(&self, host: &Host) -> Option<(&Name, &Arc<Import>)> {
        let (config, import) = self.imports.iter().find(|(config, _)| config.destinations.has_host(host))?;
        Some((&config.link.name, import))
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.imports.iter().any(|(config, _)| config.destinations.has_port(port))
    }

    pub fn check_source(&self, ip: IpAddr) -> Result<(), Refusal> {
        if self.config.allow_from.contains(ip) { Ok(()) } else { Err(Refusal::source_not_allowed()) }
    }
}

impl Importer {
    /// Starts an importer, or gives `running` these settings. That closes only the connections that they forbid.
    pub fn reconfigure(
        running: Option<Arc<Self>>,
        importer: Arc<config::Importer>,
        config: &Config,
        imports: &BTreeMap<Name, Arc<Import>>,
        refusals: &Refusals,
    ) -> Arc<Self> {
        let fresh = Names::new(&config.state_dir, importer.pool);
        let kept = running.as_ref().map(|running| running.settings().names.clone());
        let names = kept.filter(|kept| kept.is_same_file(&fresh)).unwrap_or(fresh);
        let loading = names.clone();
        tokio::spawn(async move { loading.load().await });

        let imports = config.imports.values().cloned().zip(imports.values().cloned()).collect();
        let settings = Settings { config: importer, names, imports };
        let Some(running) = running else {
            let (questions, answers) = Default::default();
            return Arc::new(Self {
                entrance: Entrance::new(settings),
                questions,
                answers,
                refusals: refusals.clone(),
            });
        };
        running.entrance.reconfigure(settings);
        running
    }

    /// Resets every connection, and refuses new ones.
    pub fn close(&self) {
        self.entrance.close();
    }

    pub fn check_source(&self, ip: IpAddr) -> Result<(), Refusal> {
        self.settings().check_source(ip)
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.entrance.settings()
    }

    pub(super) fn refuse(&self, at: &str, refusal: &Refusal, source: IpAddr) {
        self.refusals.record(at, refusal.reason, Some(source.to_canonical()), &refusal.detail);
    }

    pub fn status(&self) -> ImporterStatus {
        let Settings { config, names, .. } = &*self.settings();
        let (used, capacity) = names.usage();
        ImporterStatus {
            listen: config.listen,
            dns_listen: config.dns_listen,
            pool: config.pool,
            names: used,
            capacity,
            table_error: names.error(),
            table_warning: names.damage(),
            dns_answers: *self.answers.lock(),
        }
    }
}
