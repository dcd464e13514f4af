//! The importer: which import a host belongs to, and who may ask for it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::forwarder::Forwarder;
use super::import::Import;
use super::names::Names;
use super::self_test::{Evidence, test_dns, test_rule};
use crate::config::{self, Config, Name};
use crate::dial::Resolver;
use crate::net::{Entrance, Host, HostSet, SlotTable};
use crate::telemetry::{Refusal, Refusals};
use crate::tunnel::machine::{LINK_ADDRESS, Machine, Setup};
use crate::tunnel::status::{DnsAnswers, ImporterStatus, SetupStatus};

/// Between tests of the rule and DNS. After a failure they come sooner, so that `status` follows a repair at once.
const TEST_INTERVAL: Duration = Duration::from_secs(2);
const RETEST_INTERVAL: Duration = Duration::from_millis(500);

/// It outlives reloads, which reach its connections through it.
pub struct Importer {
    pub(super) entrance: Entrance<Settings>,
    /// DNS questions that wait for an exporter.
    pub(super) questions: SlotTable,
    pub(super) answers: Mutex<DnsAnswers>,
    pub(super) refusals: Refusals,
    pub(super) evidence: Mutex<Evidence>,
    tested: Mutex<Option<SetupStatus>>,
}

pub(super) struct Settings {
    pub config: Arc<config::Importer>,
    pub names: Arc<Names>,
    pub forwarder: Forwarder,
    imports: Vec<(Arc<config::Import>, Arc<Import>)>,
}

impl Settings {
    pub fn import_of(&self, host: &Host) -> Option<(&Name, &Arc<Import>)> {
        let (config, import) = self.imports.iter().find(|(config, _)| config.destinations.has_host(host))?;
        Some((&config.link.name, import))
    }

    pub fn hosts(&self) -> impl Iterator<Item = &HostSet> {
        self.imports.iter().flat_map(|(config, _)| &config.destinations.hosts)
    }

    /// Only this machine can send from the address of the link that `routes --apply` makes.
    pub fn check_source(&self, ip: IpAddr) -> Result<(), Refusal> {
        let is_listed = self.config.allow_from.as_ref().is_none_or(|networks| networks.contains(ip));
        if is_listed || ip.to_canonical() == LINK_ADDRESS {
            Ok(())
        } else {
            Err(Refusal::source_not_allowed())
        }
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
        let fresh = Names::new(&config.state_dir, importer.pool, super::names::runtime_folder());
        let kept = running.as_ref().map(|running| running.settings().names.clone());
        let names = kept.filter(|kept| kept.is_same_file(&fresh)).unwrap_or(fresh);
        let loading = names.clone();
        tokio::spawn(async move { loading.load().await });

        let imports = config.imports.values().cloned().zip(imports.values().cloned()).collect();
        let forwarder = Forwarder::new(&config.dns_servers);
        let settings = Settings { config: importer, names, forwarder, imports };
        let Some(running) = running else {
            let (questions, answers, evidence, tested) = Default::default();
            let (entrance, refusals) = (Entrance::new(settings), refusals.clone());
            return Arc::new(Self { entrance, questions, answers, refusals, evidence, tested });
        };
        running.entrance.reconfigure(settings);
        running
    }

    /// Tests this machine's rule and DNS for as long as `config` is in force. The importer's sockets must be open.
    pub async fn keep_testing(this: Weak<Self>, config: Arc<Config>) {
        let own =
            config.importer.as_ref().and_then(|importer| importer.own_dns()).filter(|it| it.port() != 0);
        let (own, system) = (own.map(|server| Resolver::new(&[server])), Resolver::new(&[]));
        loop {
            let config = config.clone();
            let read = tokio::task::spawn_blocking(move || Setup::of(&config, &Machine::read(), &[])).await;
            let Ok(Some(setup)) = read else { return };
            let rule_error = test_rule(&setup).await.err();
            let mut dns_error = None;
            if let Some(own) = &own {
                dns_error = test_dns(&setup, own).await.err();
            }
            // With no rule, the question would go to this machine's DNS servers.
            if setup.importer.is_local() && rule_error.is_none() && dns_error.is_none() {
                dns_error = test_dns(&setup, &system).await.err();
            }
            let mistakes = setup.mistakes.iter().map(ToString::to_string).collect();
            let found = SetupStatus { rule_error, dns_error, mistakes };
            let Some(works) = this.upgrade().map(|this| this.note_test(found)) else { return };
            tokio::time::sleep(if works { TEST_INTERVAL } else { RETEST_INTERVAL }).await;
        }
    }

    /// Returns whether the rule and DNS work.
    fn note_test(&self, mut found: SetupStatus) -> bool {
        found.rule_error.take_if(|_| self.evidence.lock().shows_another_rule(Instant::now()));
        let known = self.tested.lock().replace(found.clone()).unwrap_or_default();
        match (known.problems().is_empty(), &found.problems()[..]) {
            (true, problems) => problems.iter().for_each(|problem| tracing::warn!("{problem}")),
            (false, []) => tracing::info!("the importer's rule and DNS work"),
            _ => {}
        }
        found.rule_error.is_none() && found.dns_error.is_none()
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
            setup: self.tested.lock().clone().unwrap_or_else(|| SetupStatus {
                rule_error: Some("its first test has not ended".into()),
                ..SetupStatus::default()
            }),
            dns_answers: *self.answers.lock(),
        }
    }
}
