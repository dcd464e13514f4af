//! The long-lived workers: one for each consumed offer, and an address updater for each controller.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::connection::NO_DISCHARGE;
use super::state::{Consumed, Shared};
use super::{Connection, Remote, Saas, SaasStatus};
use crate::sim::{Fault, Release, items, strings, text};

const PING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn keep_relating(saas: Saas) {
    let (offer, consumer) = (&saas.offer, &saas.offer.consumer);
    while let Err(fault) = relate_until_terminated(&saas).await {
        *offer.status.lock() = SaasStatus::Error(fault);
        consumer.counts.lock().restarts += 1;
        sleep(consumer.restart_delay).await;
    }
    offer.show(SaasStatus::Terminated);
    consumer.counts.lock().terminations += 1;
}

async fn relate_until_terminated(saas: &Saas) -> Result<(), Fault> {
    let offer = &saas.offer;
    let connection = &offer.connect().await.inspect_err(|fault| {
        // In 4.0 another worker dials, and tells nobody of a failure.
        if !offer.is_v4() {
            offer.show(SaasStatus::Error(fault.clone()));
        }
    })?;
    offer.consumer.counts.lock().logins += 1;
    let item = json!({"offer-uuid": offer.uuid, "macaroons": [offer.macaroon], "bakery-version": 3});
    let first = match offer.call(connection, "WatchOfferStatus", item).await {
        Err(fault) if fault.code == Fault::NOT_FOUND => return Ok(()),
        first => first?,
    };
    offer.show(SaasStatus::Active);

    let until_terminated = async {
        let mut event = first.clone();
        while !items(&event["changes"]).iter().any(|change| change["status"]["status"] == "terminated") {
            event = connection.next("OfferStatusWatcher", &first["watcher-id"]).await?;
        }
        Ok(())
    };
    let mut running = FuturesUnordered::new();
    let outcome = tokio::select! {
        outcome = until_terminated => outcome,
        Err(fault) = run_relations(saas, connection, &mut running) => Err(fault),
        never = ping(connection) => match never {},
    };
    // Juju's worker waits for a discharge whatever becomes of its connection, and so acts on a failure.
    tokio::select! {
        () = connection.finish_discharges() => {}
        _ = running.count() => {}
    }
    outcome
}

async fn run_relations<'c>(
    saas: &Saas,
    connection: &'c Connection,
    running: &mut FuturesUnordered<BoxFuture<'c, Result<(), Fault>>>,
) -> Result<Infallible, Fault> {
    let (mut relations, mut started) = (saas.relations.subscribe(), 0);
    loop {
        for relation in relations.borrow_and_update().iter().skip(started) {
            running.push(Box::pin(relation.clone().run(connection)));
            started += 1;
        }
        tokio::select! {
            Some(outcome) = running.next() => outcome?,
            added = relations.changed() => added.map_err(Fault::uncoded)?,
        }
    }
}

/// Juju 2.9 and 3.x do nothing about a failed ping but stop sending them.
async fn ping(connection: &Connection) -> Infallible {
    loop {
        sleep(PING_INTERVAL).await;
        if connection.call("Pinger", "Ping", json!({})).await.is_err() {
            return std::future::pending().await;
        }
    }
}

impl Consumed {
    /// Follows one redirect, and stores its target if that works.
    async fn connect(&self) -> Result<Connection, Fault> {
        let target = match self.controller()?.anonymous(Some(&self.model_uuid)).await {
            Err(fault) if fault.code == Fault::REDIRECT => fault.info,
            outcome => return outcome,
        };
        let addresses =
            items(&target["servers"]).iter().flat_map(items).map(|server| match text(&server["value"]) {
                ipv6 if ipv6.contains(':') => format!("[{ipv6}]:{}", server["port"]),
                host => format!("{host}:{}", server["port"]),
            });
        let remote = Remote::new(&self.consumer.routes, addresses.collect(), text(&target["ca-cert"]))?;
        let connection = remote.anonymous(Some(&self.model_uuid)).await?;
        let tag = text(&target["controller-tag"]).to_owned();
        self.consumer.controllers.lock().insert(tag.clone(), remote);
        // 4.0.15 does not note the model's new home, and so is redirected at every dial.
        if !self.is_v4() {
            *self.controller_tag.lock() = tag;
        }
        Ok(connection)
    }

    pub(super) async fn call(
        &self,
        connection: &Connection,
        method: &str,
        item: Value,
    ) -> Result<Value, Fault> {
        let count_discharge = || self.consumer.counts.lock().discharges += 1;
        let outcome = connection.call_counting(method, item, count_discharge).await;
        if let Some(fault) = outcome.as_ref().err().filter(|fault| fault.message.starts_with(NO_DISCHARGE)) {
            *self.consumer.failed_discharges.lock().entry(fault.message.clone()).or_default() += 1;
        }
        if let Some(fault) = outcome.as_ref().err().filter(|fault| self.is_shown(method, fault)) {
            self.show(SaasStatus::Error(fault.clone()));
        }
        outcome
    }

    /// Whether a failed call reaches `juju status`. After any other failure the SAAS stays as it was.
    fn is_shown(&self, method: &str, fault: &Fault) -> bool {
        let has_tried_a_discharge = !fault.info.is_null() || fault.message.starts_with(NO_DISCHARGE);
        fault.code == Fault::DISCHARGE_REQUIRED
            && match method {
                "WatchOfferStatus" | "RegisterRemoteRelations" => !self.is_v4() || has_tried_a_discharge,
                "WatchRelationsSuspendedStatus" | "WatchRelationChanges" | "WatchConsumedSecretsChanges" => {
                    !self.is_v4()
                }
                _ => false,
            }
    }
}

pub(super) async fn keep_addresses(consumer: Arc<Shared>, tag: String) {
    while update_addresses(&consumer, &tag).await.is_err() {
        sleep(consumer.restart_delay).await;
    }
    consumer.counts.lock().updaters_ended += 1;
}

/// Saves the addresses that the controller reports, untested, along with the CA that was stored at the start.
async fn update_addresses(consumer: &Shared, tag: &str) -> Result<(), Fault> {
    let mut remote = consumer.controller(tag)?;
    loop {
        let connection = remote.anonymous(None).await?;
        let outcome = tokio::select! {
            outcome = follow_addresses(consumer, tag, &connection, &mut remote) => outcome,
            never = ping(&connection) => match never {},
        };
        let recovers = consumer.release == Release::V4_0;
        match outcome {
            Err(fault) if fault.code.is_empty() && connection.ended_cleanly() && !recovers => return Ok(()),
            Err(fault) if fault.code == "not supported" => return Ok(()),
            outcome => outcome?,
        }
    }
}

/// Returns when it is time to reconnect.
async fn follow_addresses(
    consumer: &Shared,
    tag: &str,
    connection: &Connection,
    remote: &mut Remote,
) -> Result<(), Fault> {
    let watcher = connection.call_one("CrossController", "WatchControllerInfo", json!({})).await?;
    let compares_sets = consumer.release != Release::V2_9;
    loop {
        let info = connection.call_one("CrossController", "ControllerInfo", json!({})).await?;
        let reported = strings(&info["addresses"]);
        if reported.is_empty() {
            return Err(Fault::new("not valid", "no controller addresses"));
        }
        // From 3.6.9 only a new address counts, so a mere removal never arrives.
        let has_new = reported.iter().any(|address| !remote.addresses.contains(address));
        if has_new || !compares_sets && reported != remote.addresses {
            remote.addresses = reported;
            consumer.controllers.lock().insert(tag.to_owned(), remote.clone());
            if !compares_sets || !remote.addresses.contains(&connection.address()) {
                return Ok(());
            }
        }
        connection.next("NotifyWatcher", &watcher["NotifyWatcherId"]).await?;
    }
}
