//! One relayed connection's entries in the logs, counters and status, closed when it is dropped.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use tokio::time::Instant;

use super::findings;
use super::traffic::ConsumerActivity;
use super::{Backend, Rate};
use crate::clock::unix_seconds;
use crate::credentials::Record;
use crate::inspect::workload::FindingObserver;
use crate::inspect::{
    Credential, Event, Observer, ReadResult, RenewalCache, RenewalOutcome, SecretRead, SecretReader,
};
use crate::keys::Grant;
use crate::telemetry::Refusal;
use crate::text::excerpt;

/// How many failed reads with no grant are logged for one source.
const STRANGERS_READS_PER_MINUTE: u32 = 120;

pub struct ConnectionRecorder {
    pub backend: Arc<Backend>,
    pub source: IpAddr,
    activities: Vec<Arc<ConsumerActivity>>,
    last_activity: u64,
    findings: findings::Writer,
    pub met_wrong_controller: bool,
}

impl ConnectionRecorder {
    pub fn open(backend: Arc<Backend>, source: IpAddr) -> Self {
        backend.traffic.connections_total.fetch_add(1, Relaxed);
        let last_activity = unix_seconds(SystemTime::now());
        let findings = backend
            .proxy
            .findings
            .writer(backend.name.clone())
            .with_offer_urls(backend.proxy.credentials.clone());
        Self { backend, source, findings, activities: Vec::new(), last_activity, met_wrong_controller: false }
    }

    pub fn count_call(&self) {
        self.backend.traffic.calls_total.fetch_add(1, Relaxed);
    }

    pub fn note_activity(&mut self, now: SystemTime) {
        let now = unix_seconds(now);
        let before = std::mem::replace(&mut self.last_activity, now);
        if before != now {
            self.activities.iter().for_each(|activity| activity.last_activity.store(now, Relaxed));
        }
        // Once a minute, because all connections share the history's lock.
        if before / 60 != now / 60 {
            let grants = self.activities.iter().filter_map(|activity| activity.grant());
            grants.for_each(|id| self.backend.proxy.credentials.note_still_used(id, now));
        }
    }

    pub fn refuse(&self, refusal: &Refusal) {
        self.backend.refuse(refusal, self.source);
    }

    fn audit(&self, grant: &Grant, what: &str) {
        tracing::info!(
            target: "audit",
            controller = &*self.backend.name,
            grant = grant.id,
            offer = %grant.offer,
            offer_url = self.backend.proxy.credentials.offer_url(grant.offer),
            user = excerpt(&grant.user, 200),
            label = grant.label.as_deref().map(|label| excerpt(label, 200)),
            source = %self.source,
            "{what}"
        );
    }

    fn audit_read(&self, read: &SecretRead, reader: SecretReader<'_>, result: ReadResult) {
        let SecretReader { grant, offer, user } = reader;
        let backend = &self.backend;
        // A stranger must not push the other audit lines out of the log. Its refusals are still counted.
        if grant.is_none()
            && matches!(result, ReadResult::Refused | ReadResult::Failed)
            && !backend.proxy.strangers_reads.lock().spend(
                self.source.into(),
                STRANGERS_READS_PER_MINUTE,
                Instant::now(),
            )
        {
            return;
        }
        let offer_url = offer.and_then(|offer| backend.proxy.credentials.offer_url(offer));
        tracing::info!(
            target: "audit",
            controller = &*backend.name,
            uri = read.uri,
            revision = read.revision,
            grant = grant.map(|grant| &grant.id),
            offer = offer.map(tracing::field::display),
            offer_url = offer_url.or_else(|| grant?.offer_url.clone()),
            user = user.map(|user| excerpt(user, 200)),
            source = %self.source,
            result = result.label(),
            "secret read"
        );
    }

    fn first_use(&mut self, credential: &Credential) {
        if self.activities.is_empty() {
            self.backend.proxy.lockouts.lock().enter(&self.backend.name);
        }
        let activity = self.backend.traffic.join(credential, self.source, self.last_activity);
        // Macaroons with no grant are told apart, yet several of them are one consumer.
        if self.activities.iter().any(|known| Arc::ptr_eq(known, &activity)) {
            self.backend.traffic.leave(&activity);
        } else {
            self.activities.reserve_exact(1);
            self.activities.push(activity);
        }
        if let Credential::Granted { grant, token } = credential {
            let record = Record::of_grant(grant, Some(&self.backend.name)).signed(token.expose());
            self.backend.proxy.credentials.note_used(record, self.last_activity);
            self.audit(grant, "grant used");
        }
    }
}

impl Observer for ConnectionRecorder {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Refused(refusal) => self.refuse(refusal),
            Event::FirstUse(credential) => self.first_use(credential),
            Event::Issued { credential, issuer } => {
                let Credential::Granted { grant, token } = credential else { return };
                self.backend.traffic.grants_issued_total.fetch_add(1, Relaxed);
                let record = Record::of_grant(grant, Some(&self.backend.name)).signed(token.expose());
                let record = Record { issuer: Some(excerpt(issuer, 200)), ..record };
                self.backend.proxy.credentials.note_issued(record, self.last_activity);
                self.audit(grant, "grant issued");
            }
            Event::Unadmitted(macaroon) => {
                let (fingerprint, offer, source) =
                    (macaroon.fingerprint.clone(), macaroon.offer, self.source);
                let is_revoked = macaroon
                    .grant
                    .as_ref()
                    .is_some_and(|id| self.backend.rules().shared.access.is_revoked(id));
                if self.backend.traffic.note_unadmitted(macaroon, source, self.last_activity) && !is_revoked {
                    let (controller, offer_url) =
                        (&*self.backend.name, self.backend.proxy.credentials.offer_url(offer));
                    tracing::info!(target: "audit", controller, fingerprint, %offer, offer_url, %source, "macaroon to admit");
                }
            }
            Event::LoginAccepted => self.backend.refund(Rate::FailedLogins, self.source),
            Event::WrongController => self.met_wrong_controller = true,
            Event::Renewal(outcome, credential) => {
                self.backend.traffic.renewals_total[outcome as usize].fetch_add(1, Relaxed);
                match outcome {
                    RenewalOutcome::Renewed => self.backend.traffic.note_access(credential),
                    RenewalOutcome::Refused => self.backend.note_refused_discharge(credential, self.source),
                    RenewalOutcome::Failed => {}
                }
            }
            Event::ClockSkew(seconds) => *self.backend.traffic.clock_skew.lock() = seconds,
            Event::Fetch(outcome) => {
                self.backend.traffic.secret_fetches_total[outcome as usize].fetch_add(1, Relaxed);
            }
            Event::SecretRead(read, reader, result) => self.audit_read(read, reader, result),
            Event::Redirected(model, target) => {
                let rules = self.backend.rules();
                rules.shared.access.note_move(model, rules.controller.uuid);
                self.backend.traffic.note_redirect(model, target, self.source)
            }
        }
    }

    fn findings(&mut self) -> &mut dyn FindingObserver {
        &mut self.findings
    }

    fn with_renewals(&mut self, work: &mut dyn FnMut(&mut RenewalCache)) {
        work(&mut self.backend.renewals.lock());
    }

    fn may_try_login(&mut self) -> bool {
        self.backend.spend(Rate::FailedLogins, self.source).is_ok()
    }
}

impl Drop for ConnectionRecorder {
    fn drop(&mut self) {
        self.backend.traffic.connections_ended.fetch_add(1, Relaxed);
        if !self.activities.is_empty() {
            self.backend.proxy.lockouts.lock().leave(&self.backend.name);
        }
        self.activities.iter().for_each(|activity| self.backend.traffic.leave(activity));
    }
}
