//! What a running gateway tells the admin routes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::credentials::{self, CredentialFiles};
use super::{ApplyError, Running};
use crate::access::Access;
use crate::clock::unix_seconds;
use crate::config::Config;
use crate::credentials::{History, Kind, List, Record};
use crate::keys::Keys;
use crate::link::HubStatus;
use crate::status::{
    ControllerStatus, FindingStatus, ListenerStatus, ReplicaFingerprint, Status, StatusProvider,
};
use crate::telemetry::{Refusals, dropped_audit_lines, dropped_log_lines};

impl Running {
    pub(super) fn record_reload(&self, outcome: &Result<(), ApplyError>) {
        let error = outcome.as_ref().err().map(ToString::to_string);
        match &error {
            None => tracing::info!("reloaded"),
            Some(error) => {
                tracing::error!(error, "the reload failed; the old configuration is still serving")
            }
        }
        self.reloads.lock().record(SystemTime::now(), error);
    }
}

impl StatusProvider for Running {
    fn status(&self) -> Status {
        let generation = self.current();
        let listeners = generation.listeners.iter().filter_map(|(&configured, listener)| {
            let (role, name) = listener.target.role();
            Some(ListenerStatus {
                role: role.into(),
                name: name.into(),
                configured,
                address: self.sockets.bound(configured)?,
            })
        });
        let controllers = generation.backends.values().map(|backend| {
            ControllerStatus::new(&backend.rules().controller, backend.upstream.status(), backend.traffic())
        });
        let imports = generation.imports.iter();
        let findings = self.process.proxy.findings.status(&generation.config, SystemTime::now()).into_iter();
        let findings = findings
            .map(|finding| FindingStatus { offer_url: self.history().offer_url(finding.offer), finding });
        Status {
            draining: self.is_draining.load(Relaxed),
            listeners: listeners.collect(),
            reload: self.reloads.lock().clone(),
            warnings: generation.warnings(),
            controllers: controllers.collect(),
            services: generation.services.values().map(|service| service.status()).collect(),
            exports: generation.exports.values().map(|export| export.status()).collect(),
            imports: imports
                .map(|(name, import)| import.status(&generation.config.imports[name].destinations))
                .collect(),
            importer: generation.importer.as_ref().map(|importer| importer.status()),
            kubernetes_importer: generation.service_importer.as_ref().map(|importer| importer.status()),
            links: generation.links.values().map(|link| link.status()).collect(),
            hub: generation.config.hub.as_ref().map(|_| HubStatus {
                sites: generation.sites.iter().map(|(name, site)| site.status(name)).collect(),
            }),
            findings: findings.collect(),
            started: unix_seconds(self.started),
            recent_refusals: self.process.proxy.refusals.recent(),
            refusal_counts: self.process.proxy.refusals.counts(),
            log_lines_dropped_total: dropped_log_lines(),
            audit_lines_dropped_total: dropped_audit_lines(),
            trust: Some(ReplicaFingerprint::new(&generation.keys, &self.access())),
            access: self.access.status(),
            ..Status::new(&generation.config, Some(&generation.keys))
        }
    }

    fn credentials(&self) -> List {
        credentials::list(self)
    }

    fn history(&self) -> &History {
        &self.process.proxy.credentials
    }

    fn is_ready(&self) -> bool {
        let has_been_ready = &self.process.has_been_ready;
        has_been_ready.fetch_or(self.current().is_settled(), Relaxed);
        has_been_ready.load(Relaxed) && !self.is_draining() && self.access.is_ready()
    }

    fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    fn is_controller_healthy(&self, name: &str) -> Option<bool> {
        self.current().backends.get(name).map(|backend| backend.upstream.is_healthy())
    }

    fn config(&self) -> Arc<Config> {
        self.current().config.clone()
    }

    fn access(&self) -> Arc<Access> {
        self.access.current()
    }

    fn refusals(&self) -> &Refusals {
        &self.process.proxy.refusals
    }

    fn keys(&self) -> Arc<Keys> {
        self.current().keys.clone()
    }
}

impl credentials::CredentialSource for Running {
    fn files(&self) -> &CredentialFiles {
        &self.credential_files
    }

    fn linked_invitations(&self) -> Vec<Record> {
        let generation = self.current();
        let sites = generation.sites.iter().map(|(name, site)| (Kind::Site, name, &site.acceptor));
        let exports = generation.exports.iter().map(|(name, export)| (Kind::Export, name, &export.acceptor));
        let records = sites.chain(exports).flat_map(|(kind, name, acceptor)| {
            acceptor.status().links.into_iter().map(move |link| Record::new(kind, &link.token_id, Some(name)))
        });
        records.collect()
    }
}
